"""What a caller sees: shapes, layouts, gradients, tracing, the cache, and errors."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import ACTIVATIONS, BF16, E4M3, convolutions, matmuls, meta
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs import selection as runner
from dtype_bridge.graphs.arguments import operands_of, options_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DOUBLES = (torch.float64, torch.float64)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("problems", [matmuls(DOUBLES), convolutions(DOUBLES)])
@settings(max_examples=60)
@given(st.data())
def test_gradients_are_torchs(problems, data):
    case = data.draw(problems)
    a, b, bias = (x if x is None else x.double().detach().requires_grad_() for x in case.operands)
    options = case.options | {"out_dtype": None, "out_scale": None, "return_amax": False}
    ours = case.build(a, b, bias, **options)(a, b, bias)
    theirs = case.product(a, b)
    if bias is not None:
        theirs = theirs + (bias if "groups" not in options else bias.view(-1, *[1] * (b.dim() - 2)))
    theirs = ACTIVATIONS[options["activation"]](theirs)
    leaves, grad = [x for x in (a, b, bias) if x is not None], torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (ours, theirs)))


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
    assert db.conv(x, db.quantize(w, "nvfp4", axis=1)).is_contiguous(memory_format=x_format)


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


def runner_of(a, b):
    return runner.runner_for(
        options_of("matmul", None, None, False, False), operands_of(a, b, None, None)
    )


def test_the_cache_tells_apart_what_a_plan_depends_on():
    x, room = torch.ones(8, 8), torch.ones(65)
    assert runner_of(x, x) is runner_of(x.clone(), x)
    others = [x.mT, room[1:].view(8, 8), db.quantize(x, "fp8"), db.quantize(x, "fp8_row")]
    runners = [runner_of(a, x) for a in (x, *others)]
    torch.backends.cuda.matmul.allow_tf32 = True
    assert len({*runners, runner_of(x, x)}) == 6


def test_the_cache_is_bounded_and_serves_threads():
    first = weakref.ref(runner_of(torch.ones(1, 77), torch.ones(77, 1)))
    sizes = [n // 2 + 1 for n in range(2200)]
    sums = ThreadPoolExecutor(8).map(lambda n: db.matmul(torch.ones(n), torch.ones(n)), sizes)
    assert list(sums) == sizes
    gc.collect()
    assert first() is None


def test_a_weights_scales_are_swizzled_once_until_they_change():
    a, w = db.quantize(torch.randn(8, 64), "mxfp8"), db.quantize(torch.randn(8, 64), "mxfp8")
    description = db.matmul_graph(a, w.mT)._descriptions(1000)[0]

    def tiles():
        return description.bind(operands_of(a, w.mT, None, None), torch.device("cpu"))[3]

    first = tiles()
    assert tiles() is first
    w.scale.view(torch.uint8).fill_(3)
    assert tiles().max() == 3
    kept = weakref.ref(tiles())
    w = None
    assert kept() is None


def test_ready_operands_are_bound_with_no_copy():
    a, w = (db.quantize(torch.randn(2, 128, 64), "mxfp4", swizzle=True) for _ in "aw")
    description = db.matmul_graph(a, w.mT)._descriptions(1000)[0]
    buffers = description.bind(operands_of(a, w.mT, None, None), torch.device("cpu"))
    own = a.data, a.scale, w.data, w.scale
    assert [t.data_ptr() for t in buffers[:4]] == [t.data_ptr() for t in own]


def test_a_graph_prints_its_operands_layouts_and_nodes():
    text = str(db.matmul_graph(meta("fp8", 4, 32), meta("fp8", 16, 32).mT, activation=" ReLU"))
    assert text.startswith("matmul(fp8[4, 32], fp8[32, 16], relu) -> bfloat16[4, 16]")
    assert "b: float8_e4m3fn[1, 32, 16], strides [512, 1, 32]" in text
    assert "%3 = relu(%2)" in text


X, IMAGE, KERNEL = torch.ones(4, 8), torch.ones(1, 4, 5, 5), torch.ones(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: db.matmul(X, X), "w.mT"),
        (lambda: db.matmul(X.expand(2, 4, 8), X.mT.expand(3, 8, 4)), "do not broadcast"),
        (lambda: db.matmul(X.sum(), X), "inner sizes"),
        (lambda: db.linear(X, X.numpy()), "second operand must be a torch.Tensor"),
        (lambda: db.linear(X, X[None]), r"\[out, in\]"),
        (lambda: db.linear(X, X.half()), "Cast one"),
        (lambda: db.linear(X, X.to("meta")), "b is on meta"),
        (lambda: db.linear(X, db.cast(X, "fp4")), "Wrap other codes"),
        (lambda: db.linear(X, X, torch.ones(5)), "does not fit"),
        (lambda: db.linear(X, X, torch.ones(4).int()), "bias must be a float"),
        (lambda: db.linear(X, X, activation="tanh"), "activation is one of"),
        (lambda: db.linear(X, X, out_dtype="int32"), "two plain int8"),
        (lambda: db.linear(X, X, out_scale=2.0), "goes with an FP8"),
        (lambda: db.linear(X, X, out_dtype=E4M3, out_scale=0), "positive"),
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
        (lambda: db.matmul_graph(X, X.mT).autotune(X, X.mT), "timed on a GPU"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        call()
