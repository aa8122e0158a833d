"""The operators under autograd, torch.compile, vmap and on meta tensors."""

import contextlib
from unittest import mock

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
from helpers import assert_same_quantized
from hypothesis import given, settings
from hypothesis import strategies as st
from operator_calls import DEVICES, refusal
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.functional import call_of
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.runtime import torch_operators
from dtype_bridge.graphs.runtime.torch_operators import (
    TORCH_OPERATORS,
    needs_no_autograd,
    recorded,
    wants_gradient,
)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_an_operand_wants_a_gradient_while_autograd_records():
    (x,) = leaves((2, 8))
    operands = [x, db.quantize(x, "fp8"), x.detach(), db.quantize(x.detach(), "fp8"), None]
    assert [wants_gradient(x) for x in operands] == [True, True, False, False, False]
    with torch.no_grad():
        assert not any(wants_gradient(x) for x in operands)


def test_a_schema_has_the_options_and_defaults_for_those_that_came_later():
    assert str(TORCH_OPERATORS["attention"]._schema) == (
        "dtype_bridge::attention(Tensor[] tensors, int[] facts, SymInt[] sizes, str? route, "
        "bool strict, str? causal, float? scale, str? out_dtype, int? window=None, "
        "float? softcap=None) -> Tensor[]"
    )


def test_a_program_from_before_the_later_operands_and_options_still_runs():
    operands = leaves(*[(1, 2, 3, 4)] * 3)
    (y,) = TORCH_OPERATORS["attention"](operands, [1, 1, 1], [0], None, False, None, None, None)
    expected = functional.scaled_dot_product_attention(*operands)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), operands) for z in (y, expected)))


@pytest.mark.parametrize("scheme", [None, "nvfp4", "fp8_row"])
def test_recorded_results_are_the_eager_ones_and_only_the_first_has_a_gradient(scheme):
    x, w = leaves((2, 3, 32), (32, 32))
    options = {"out_scheme": scheme, "return_amax": True}
    y, amax = db.linear(x, db.quantize(w, "mxfp8"), **options)
    with torch.no_grad():
        expected, expected_amax = db.linear(x, db.quantize(w, "mxfp8"), **options)
    assert amax == expected_amax and not amax.requires_grad
    assert_same = torch.testing.assert_close if scheme is None else assert_same_quantized
    assert_same(y, expected)
    plain = x @ db.quantize(w, "mxfp8").dequantize().mT
    values = y if scheme is None else y.dequantize()
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (x, w)) for z in (values, plain)))


@pytest.mark.parametrize("scheme", [None, "nvfp4"])
@pytest.mark.parametrize("wanted", [[0], [1], [0, 1]])
def test_a_total_passes_its_gradient_to_each_summand_that_wants_one(scheme, wanted):
    summands = x, residual = [torch.randn(3, 16, requires_grad=place in wanted) for place in (0, 1)]
    y, total = db.rms_norm(x, out_scheme=scheme, residual=residual)
    if scheme:
        assert not y.global_scale.requires_grad
    pairs = (y.dequantize() if scheme else y, total), (db.rms_norm(x + residual), x + residual)
    grads, inputs = list(torch.randn(2, 3, 16)), [summands[place] for place in wanted]
    torch.testing.assert_close(*(torch.autograd.grad(pair, inputs, grads) for pair in pairs))


def test_a_norm_with_no_residual_has_no_total():
    (x,) = leaves((3, 16))
    pair = db.rms_norm(x), functional.rms_norm(x, [16], eps=1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in pair))


def test_only_the_gradients_that_are_wanted_are_computed_and_with_no_autocast():
    (x,), w = leaves((3, 8)), torch.randn(5, 8)
    with (
        mock.patch.object(LINEAR, "gradients", wraps=LINEAR.gradients) as spy,
        torch.autocast("cpu"),
    ):
        (grad,) = torch.autograd.grad(db.linear(x, w).sum(), x)
    assert spy.call_args.args[3] == [True, False, False, False, False]
    torch.testing.assert_close(grad, w.sum(0).expand(3, 8))


def test_a_gradient_may_run_another_operator_and_may_be_on_meta():
    for device in "cpu", "meta":
        x, w = (
            torch.ones(3, 8, device=device, requires_grad=True),
            torch.ones(1, 5, 8, device=device),
        )
        y = db.grouped_linear(x, w, torch.tensor([3], device=device), out_dtype=BF16)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 5))


def test_a_second_gradient_reaches_the_source_of_a_quantized_operand():
    x, w = leaves((3, 8), (5, 8))
    (grad_x,) = torch.autograd.grad(db.linear(x, db.quantize(w, "fp8")).sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(grad_x.sum(), w)[0], torch.full((5, 8), 3.0))


def test_an_fp8_output_with_no_scale_drops_no_gradient_silently():
    (x,) = leaves((4, 4))
    with refusal("No gradient flows through an FP8 output"):
        db.matmul(x, x, out_dtype="fp8")
    y = db.matmul(db.quantize(x, "fp8"), x.detach(), out_dtype="fp8")
    with refusal("No gradient flows through an FP8 output"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("route", [None, "torch", "cpu"])
def test_function_transforms_take_only_the_torch_route(route):
    x = torch.ones(2, 3, 4)
    with refusal("on the route 'torch'") if route == "cpu" else contextlib.nullcontext():
        y = torch.vmap(lambda x: db.linear(x, x, route=route, strict=True))(x)
        assert torch.equal(y, x @ x.mT)


def test_function_transforms_refuse_to_be_strict_on_a_gpu():
    with FakeTensorMode():
        x = torch.empty(3, 4, device="cuda")
    with refusal("operands are upcast"):
        torch_operators._in_torch_operations(call_of(db.linear, x, x, strict=True))


def test_a_compiled_call_with_no_gradient_takes_the_inference_operator(monkeypatch):
    (leaf,), x = leaves((4, 32)), torch.randn(4, 32)
    expected, expected_amax = db.linear(x, x, out_scheme="nvfp4", return_amax=True)
    assert not needs_no_autograd([x])
    with mock.patch.object(torch.compiler, "is_compiling", return_value=True):
        assert needs_no_autograd([x]) and not needs_no_autograd([x, leaf])
        with mock.patch.object(torch_operators, "is_exporting", return_value=True):
            assert not needs_no_autograd([x])
    monkeypatch.setattr(torch_operators, "needs_no_autograd", lambda tensors: True)
    monkeypatch.setattr(torch_operators, "TORCH_OPERATORS", {})
    y, amax = recorded(call_of(db.linear, x, x, out_scheme="nvfp4", return_amax=True))
    assert_same_quantized(y, expected)
    assert amax == expected_amax


DOUBLES = (torch.float64, torch.float64)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "problems",
    [kind(DOUBLES) for kind in (matmuls, convolutions, linears, gated_layers, expert_layers)]
    + [attentions(torch.float64)],
)
@settings(max_examples=10)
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
