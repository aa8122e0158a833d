"""The operators under autograd, torch.compile, vmap and on meta tensors."""

import pytest
import torch
from cases import (
    BF16,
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
from operator_calls import DEVICES
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import dtype_bridge as db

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
