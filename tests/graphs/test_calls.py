"""What a caller sees: shapes, layouts, gradients, tracing and errors."""

import pytest
import torch
from cases import (
    BF16,
    E4M3,
    attentions,
    convolutions,
    expert_layers,
    gated_layers,
    linears,
    matmuls,
    meta,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import dtype_bridge as db

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DOUBLES = (torch.float64, torch.float64)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "problems",
    [kind(DOUBLES) for kind in (matmuls, convolutions, linears, gated_layers, expert_layers)]
    + [attentions(torch.float64)],
)
@settings(max_examples=30)
@given(st.data())
def test_gradients_are_torchs(problems, data):
    case = data.draw(problems)

    def leaf(x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.double().detach().requires_grad_() if is_float else x

    operands = [leaf(x) for x in case.operands]
    options = {k: leaf(v) for k, v in case.options.items() if not k.startswith(("out_", "return"))}
    ours = case.function(*operands, **options)
    theirs = case.reference(*operands)[0] + options.get("residual", 0)
    leaves = [x for x in (*operands, options.get("residual")) if getattr(x, "requires_grad", False)]
    grad = torch.randn_like(theirs)
    pair = [torch.autograd.grad(y, leaves, grad, materialize_grads=True) for y in (ours, theirs)]
    torch.testing.assert_close(*pair)


@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_gradients_pass_a_quantized_weight_and_reach_the_bias(device):
    x, bias = (torch.randn(s, device=device, requires_grad=True) for s in [(2, 3, 64), (8,)])
    w = db.quantize(torch.randn(8, 64, device=device), "nvfp4")
    pair = db.linear(x, w, bias, "silu"), functional.silu(x @ w.dequantize().mT + bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in pair))


def test_second_gradients_are_right():
    operands = [
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 3), (4, 3), 4]
    ]
    assert torch.autograd.gradgradcheck(lambda *xs: db.linear(*xs, "gelu"), operands)


def test_no_gradient_is_dropped_silently():
    x = torch.ones(4, 4, requires_grad=True)
    with pytest.raises(db.DTypeBridgeError, match="FP8 output"):
        db.matmul(x, x, out_dtype="fp8")
    with (
        torch.autograd.forward_ad.dual_level(),
        pytest.raises(db.DTypeBridgeError, match="Forward"),
    ):
        db.matmul(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), x.detach())


@pytest.mark.parametrize("device", ["meta", *DEVICES])
@pytest.mark.parametrize("scheme", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize(("m", "k", "n"), [(0, 32, 8), (4, 0, 8), (4, 32, 0)])
def test_empty_axes_give_what_torch_gives(device, scheme, m, k, n):
    x, w, bias = (torch.ones(shape, device=device) for shape in [(m, k), (n, k), (n,)])
    y = db.linear(*([db.quantize(t, scheme) for t in (x, w)] if scheme else (x, w)), bias)
    torch.testing.assert_close(y, functional.linear(x, w, bias))
    assert db.conv(torch.ones(0, 2, 5, device=device), x.new_ones(3, 2, 1)).shape == (0, 3, 5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("w_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_has_torchs_memory_format(device, x_format, w_format):
    x = torch.randn(2, 16, 6, 6, device=device).contiguous(memory_format=x_format)
    w = torch.randn(16, 16, 3, 3, device=device).contiguous(memory_format=w_format)
    for ours, theirs in ((db.conv, torch.conv2d), (db.conv_transpose, torch.conv_transpose2d)):
        assert ours(x, w).stride() == theirs(x, w).stride()
        assert ours(db.quantize(x, "fp8"), db.quantize(w, "fp8")).stride() == theirs(x, w).stride()
    assert db.conv(x, db.quantize(w, "nvfp4", axis=1)).stride() == torch.conv2d(x, w).stride()


@pytest.mark.parametrize("device", DEVICES)
def test_int8_accumulates_exactly(device):
    a = torch.full((16, 4112), 127, dtype=torch.int8, device=device)
    a[:, 0] = 2
    assert db.linear(a, a).unique().tolist() == [4111 * 127**2 + 4]


def test_autocast_does_not_narrow_the_accumulator():
    x = torch.randn(8, 64)
    with torch.autocast("cpu"):
        y = db.linear(x, x)
    assert torch.equal(y, x @ x.mT)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_calls_trace_whole_under_torch_compile(device):
    w, kernel = torch.randn(32, 64, device=device), torch.randn(4, 1, 3, device=device)
    graph = db.matmul_graph(meta(torch.float32, 2, 32), meta(torch.float32, 32, 2))

    def step(x, w):
        h = db.linear(x, w, activation="gelu")
        y, amax = db.matmul(
            db.quantize(h, "fp8"), w, out_dtype="fp8", out_scale=4.0, return_amax=True
        )
        z = db.conv(h[:, None], kernel, padding="same") + graph(h[:2], h[:2].mT).sum()
        return z.sum() + y.dequantize().sum() + amax

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for rows in (4, 6):
        x = torch.randn(rows, 64, device=device, requires_grad=True)
        pair = [function(x, db.quantize(w, "mxfp4")) for function in (compiled, step)]
        torch.testing.assert_close(*pair)
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in pair))


def block(x, w, stack, offsets):
    """Every newer operator at once. x is [rows, 64]."""
    h = db.linear(x, w, residual=x, out_scheme="mxfp8")
    h = db.grouped_linear(db.gated_linear(h, w, w), stack, offsets)
    return db.attention(*[h[None, None]] * 3, is_causal=True)


@pytest.mark.slow
def test_a_dynamic_number_of_rows_is_one_graph():
    w, stack = db.quantize(torch.randn(64, 64) / 8, "nvfp4"), torch.randn(2, 64, 64) / 8
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    for rows in (5, 77, 300):
        x = torch.randn(rows, 64, requires_grad=True)
        operands = x, w, db.quantize(stack, "fp8_row"), torch.tensor([2, rows])
        pair = compiled(*operands), block(*operands)
        torch.testing.assert_close(*pair)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in pair))
    assert counter.frame_count == 1


def test_meta_tensors_are_enough():
    stack, offsets = meta("nvfp4", 2, 64, 64, batch_dims=1), meta(torch.int32, 2)
    y = block(meta(BF16, 9, 64), meta("nvfp4", 64, 64), stack, offsets)
    assert (y.shape, y.dtype, y.is_meta) == ((1, 1, 9, 64), BF16, True)


def test_vmap_and_func_grad_give_what_torch_gives():
    x, w = torch.randn(3, 5, 64), db.quantize(torch.randn(8, 64), "nvfp4")
    ours, theirs = (
        lambda x: db.linear(x, w, None, "silu"),
        lambda x: functional.silu(x @ w.dequantize().mT),
    )
    for transform in (torch.vmap, lambda f: torch.func.grad(lambda x: f(x).sum())):
        torch.testing.assert_close(transform(ours)(x), transform(theirs)(x))


@pytest.mark.filterwarnings("ignore::dtype_bridge.EmulationWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_out_is_written_in_place_even_where_it_is_an_operand(device):
    x, w = (torch.randint(-2, 3, (32, 32), device=device).float() for _ in "xw")
    expected, address = x @ w.mT + x, x.data_ptr()
    assert db.linear(x, w, residual=x, out=x) is x
    assert torch.equal(x, expected) and x.data_ptr() == address
    room = db.quantize(torch.zeros_like(x), "mxfp8")
    assert db.linear(x, w, out_scheme="mxfp8", out=room) is room
    assert torch.equal(room.dequantize(), db.quantize(x @ w.mT, "mxfp8").dequantize())


def test_a_graph_prints_its_operands_layouts_and_nodes_for_each_card():
    text = str(db.matmul_graph(meta("fp8", 4, 32), meta("fp8", 16, 32).mT, activation=" ReLU"))
    assert text.startswith("matmul(fp8[4, 32], fp8[32, 16], relu) -> bfloat16[4, 16]")
    assert "b: float8_e4m3fn[1, 32, 16], strides [512, 1, 32]" in text
    assert "%3 = relu(%2)" in text
    assert torch.cuda.is_available() or "on a100:" in text


STACK = torch.ones(2, 6, 8)
X, IMAGE, KERNEL = torch.ones(4, 8), torch.ones(1, 4, 5, 5), torch.ones(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.matmul(X, X), "w.mT"),
        (lambda: db.matmul(X.expand(2, 4, 8), X.mT.expand(3, 8, 4)), "do not broadcast"),
        (lambda: db.matmul(X.sum(), X), "inner sizes"),
        (lambda: db.linear(X, X.numpy()), "w must be a torch.Tensor"),
        (lambda: db.linear(X, X[None]), r"\[out, in\]"),
        (lambda: db.linear(X, X.half()), "Cast one"),
        (lambda: db.linear(X, X.to("meta")), "w is on meta"),
        (lambda: db.linear(X, db.cast(X, "fp4")), "Wrap other codes"),
        (lambda: db.linear(X, X, torch.ones(5)), "does not fit"),
        (lambda: db.linear(X, X, torch.ones(4).int()), "bias must be a float"),
        (lambda: db.linear(X, X, activation="tanh"), "activation is one of"),
        (lambda: db.linear(X, X, out_dtype="int32"), "two plain int8"),
        (lambda: db.linear(X, X, out_scale=2.0), "goes with an FP8"),
        (lambda: db.linear(X, X, out_dtype=E4M3, out_scale=0), "positive"),
        (lambda: db.linear(X, X, out_dtype=E4M3, out_scale=torch.tensor(-1.0)), "positive"),
        (lambda: db.linear(X, X, out_dtype=E4M3, out_scale=torch.ones(()).half()), "float16"),
        (lambda: db.attention(*[X[None, None]] * 3, torch.ones(4, 4).bool()), "no mask"),
        (lambda: db.conv(IMAGE, X), "3 to 5 axes"),
        (lambda: db.conv(X, KERNEL), "2-D convolution"),
        (lambda: db.conv(IMAGE, KERNEL, groups=2), "in 2 groups"),
        (lambda: db.conv(IMAGE, KERNEL, stride=0), "stride is an integer from 1"),
        (lambda: db.conv(IMAGE, KERNEL, padding="full"), "padding is an integer"),
        (lambda: db.conv(IMAGE, KERNEL, stride=2, padding="same"), "stride of 1"),
        (lambda: db.conv(IMAGE, KERNEL, dilation=3), "too small"),
        (lambda: db.conv(IMAGE, KERNEL, torch.ones(4)), r"not \(6,\)"),
        (lambda: db.conv_transpose(IMAGE, KERNEL[:4], output_padding=1), "less than the stride"),
        (lambda: db.matmul_graph(X, X.mT)(X.to(BF16), X.mT), r"float32\[4, 8\] as a, not bfloat16"),
        (lambda: db.matmul_graph(X, X.mT)(X, X.mT, torch.ones(4)), "nothing as bias"),
        (lambda: db.matmul_graph(X, X.mT).autotune(X.to("meta"), X.mT.to("meta")), "timed on a"),
        (lambda: db.linear(X, X, route="cudn"), "Did you mean 'cudnn'"),
        (lambda: db.linear(X, X, route="cudnn"), "no kernel for linear.* on cpu"),
        (lambda: db.linear(X, X, residual=X), "not the output's"),
        (lambda: db.linear(X, X, out=X), r"out is float32\[4, 8\]"),
        (lambda: db.linear(X.clone().requires_grad_(), X, out=X[:, :4]), "through out="),
        (lambda: db.gated_linear(X, X, X[:2]), "gate and up"),
        (lambda: db.grouped_linear(X, STACK, torch.tensor([3, 2])), "starts at 3 and ends at 2"),
        (lambda: db.grouped_linear(X, STACK, torch.tensor([1, 5])), "at most the 4 rows"),
        (lambda: db.grouped_linear(X, STACK, torch.tensor([-1, 4])), "starts at 0 and ends at -1"),
        (lambda: db.grouped_linear(X, STACK, torch.tensor([0, 1, 4])), "each of the 2 experts"),
        (lambda: db.grouped_linear(X, STACK.mT, torch.tensor([1, 4])), "go in as w.mT"),
        (lambda: db.attention(X, X, X), r"\[batch, heads"),
        (lambda: db.attention(IMAGE, IMAGE[:, :3], IMAGE[:, :3]), "a multiple of those"),
        (lambda: db.attention(IMAGE, IMAGE, IMAGE, "left"), "bottom_right"),
        (lambda: db.graph(torch.matmul, X, X), "such as dtype_bridge.linear"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()


@pytest.mark.parametrize("operator", [db.linear, db.gated_linear, db.matmul, db.conv])
@pytest.mark.parametrize(
    ("weight", "dtype"),
    [
        (torch.Tensor.half, torch.float16),
        (lambda w: db.quantize(w, "fp8_row"), torch.float32),
        (lambda w: db.cast(w, "fp8"), torch.bfloat16),
    ],
)
def test_a_plain_fp8_input_does_not_clip_the_result_to_fp8(operator, weight, dtype):
    shape = (8, 8, 1) if operator is db.conv else (8, 8)
    x, w = db.cast(torch.full(shape, 64.0), "fp8"), weight(torch.ones(shape))
    if operator is db.gated_linear:
        y = operator(x, w, weight(torch.full(shape, 1 / 512)), "relu")
    else:
        y = operator(x, w)
    assert y.dtype == dtype and y.flatten().tolist() == pytest.approx([512] * 64)


@pytest.mark.slow
def test_the_experts_gradient_takes_memory_for_the_stack_a_few_times():
    w, x, offsets = torch.randn(300, 8, 8), torch.randn(300, 8), torch.arange(1, 301)
    with torch.profiler.profile(profile_memory=True) as profile:
        grad = torch.func.grad(lambda w: db.grouped_linear(x, w, offsets).sum())(w)
    torch.testing.assert_close(grad, x[:, None].expand(-1, 8, -1))
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < 20 * w.nbytes
