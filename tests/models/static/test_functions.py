"""Which functional calls are quantized, and the values that they then compute on."""

import operator
from unittest import mock

import pytest
import torch
from converted_models import (
    as_int8,
    calibrated_plan,
)
from networks import Function
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import dtype_bridge as db
from dtype_bridge import models
from dtype_bridge.models.plans.entries import OperatorPlan
from dtype_bridge.models.static import functions
from dtype_bridge.tensors.schemes import PRESETS

SPELLINGS = [
    ("add", operator.add),
    ("add", lambda a, b: torch.add(input=a, other=b, alpha=2)),
    ("add", lambda a, b: operator.iadd(a.clone(), b)),
    ("add", lambda a, b: a.clone().add_(b)),
    ("mul", operator.mul),
    ("mul", lambda a, b: a.clone().mul_(b)),
    ("matmul", operator.matmul),
    ("matmul", lambda a, b: torch.matmul(a, other=b.mT)),
    ("bmm", lambda a, b: a.bmm(mat2=b)),
]


@pytest.mark.parametrize(("kind", "function"), SPELLINGS)
def test_each_spelling_is_the_same_operator(kind, function):
    a, b = torch.randn(2, 2, 6, 6)
    model = Function(lambda self, a, b: function(a, b) * 2 + 1)
    plan = calibrated_plan(model, [(a, b)])
    assert list(plan.operators) == [f":{kind}#0"]
    assert_close(models.convert(model, plan)(a, b), function(as_int8(a), as_int8(b)) * 2 + 1)


def test_nested_arguments_are_reached():
    model = Function(lambda self, pair: torch.cat(tensors=[pair["a"], pair["b"][0]], dim=1))
    pair = {"a": torch.randn(2, 3), "b": [torch.randn(2, 4)]}
    expected = as_int8(model(pair))
    assert_close(models.convert(model, calibrated_plan(model, [{"pair": pair}]))(pair), expected)


@pytest.mark.parametrize(
    ("function", "w", "x", "axes"),
    [
        (functional.linear, (4, 8), (3, 8), 1),
        (
            lambda x, w: functional.conv2d(x, w, None, 2, padding=1),
            (4, 3, 3, 3),
            (2, 3, 6, 6),
            (1, 2, 3),
        ),
        (lambda x, w: functional.conv_transpose1d(x, weight=w), (3, 4, 2), (2, 3, 6), (0, 2)),
        (lambda x, w: functional.embedding_bag(torch.tensor([[0, 3]]), w), (4, 8), (1,), 1),
    ],
)
def test_functional_weights_are_quantized_per_channel(function, w, x, axes):
    w, x = torch.randn(w), torch.randn(x)
    model = Function(lambda self, x: function(x, self.w), w=w)
    models.convert(model, calibrated_plan(model, [x]))
    for recording in (True, False):
        with torch.set_grad_enabled(recording):
            assert_close(model(x), function(as_int8(x), as_int8(w, axes)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("inputs", ["int8", "uint8"])
def test_a_static_sum_is_rounded_alike_when_it_is_compiled(inputs):
    model, x = (
        Function(lambda self, x: (x + x.mT, self.layer(x)), layer=nn.Linear(64, 1)),
        torch.randn(64, 64),
    )
    models.convert(
        model, models.calibrate(model, models.plan(model, "int8_row", activations=inputs), [x])
    )
    x = x * 2
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, fullgraph=True)(x)[0], model(x)[0])
    assert not torch.equal(model(x)[0][3:, 3:], (x + x.mT)[3:, 3:])


A, B = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (torch.sub, (A, B), {}),
        (torch.relu, (A,), {}),
        (torch.add, (A, 1), {}),
        (torch.add, (A, B[0, 0]), {}),
        (torch.add, (A.long(), B), {}),
        (torch.add, (A, B.to_sparse()), {}),
        (torch.add, (A, B), {"out": A}),
        (functional.linear, (A, B[0]), {}),
        (functional.linear, (A, B.long()), {}),
        (torch.embedding_bag, (A, B), {}),
    ],
)
def test_other_functions_and_other_operands_are_not_quantized(function, args, kwargs):
    assert functions.as_call(function, args, kwargs) is None


def test_operands_are_parted_from_the_other_arguments():
    vector = A[0]
    call = functions.as_call(torch.add, (vector,), {"other": B, "alpha": 2, "out": None})
    assert (call.inputs(), call.args, call.kwargs) == (
        [[vector], [B]],
        (),
        {"alpha": 2, "out": None},
    )
    assert functions.as_call(functional.linear, (A, B, None), {})[2:] == ([A, B], (None,), {})
    assert functions.as_call(torch.cat, ((A, B), 1), {}).inputs() == [[A, B]]
    assert functions.as_call(functional.embedding_bag, (A.long(), B), {}).inputs() == []
    assert functions.OPERATORS[torch.Tensor.mT.__get__].kind == "shape"


def plan_of(scheme, *ranges, weights=None):
    return OperatorPlan(
        activations=PRESETS.get(scheme, scheme), scheme=PRESETS.get(weights), input_ranges=ranges
    )


@pytest.mark.parametrize(
    ("scheme", "span", "row"),
    [
        ("int8", (-254.0, 1.0), [2, 0]),
        ("uint8", (-100.0, 410.0), [2, 50]),
        (db.Scheme("int8", zero_point=True), (-100.0, 410.0), [2, -78]),
        ("nvfp4", (0.0, 5376.0), [2, 0]),
    ],
)
def test_each_input_has_a_row_with_its_scale_and_zero_point(scheme, span, row):
    rows = functions.scale_rows(plan_of(scheme, span, span, span))
    assert rows.dtype == torch.int32 and rows.view(torch.float32).tolist() == [row] * 3


def run(plan, function, *args, write=True):
    rows = torch.cat([functions.scale_rows(plan), torch.ones(1, 2, dtype=torch.int32)])
    return functions.run_quantized(functions.as_call(function, args, {}), plan, rows, write)


@pytest.fixture(params=["eager", "compiled", "onnx"])
def way(request, monkeypatch):
    monkeypatch.setattr(functions, "needs_no_autograd", lambda tensors: request.param == "compiled")
    monkeypatch.setattr(functions, "is_exporting_to_onnx", lambda: request.param == "onnx")


@pytest.mark.parametrize(
    ("scheme", "span", "expected"),
    [
        ("int8", (-254.0, 1.0), [-256, -2, 4, 254]),
        ("uint8", (-100.0, 410.0), [-100, -2, 4, 410]),
        ("fp8", (0.0, 896.0), [-896, -2.5, 4.5, 896]),
    ],
)
def test_an_input_is_rounded_and_clipped_under_its_static_scale(scheme, span, expected, way):
    x = torch.tensor([-1e4, -2.6, 4.6, 1e4])
    assert run(plan_of(scheme, span), torch.cat, [x[:1], x[1:]]).tolist() == expected


def test_in_torchs_operators_nan_becomes_zero_and_no_value_overflows_its_dtype(monkeypatch):
    monkeypatch.setattr(functions, "needs_no_autograd", lambda tensors: True)
    x = torch.tensor([torch.nan, torch.inf, -torch.inf]).half()
    with mock.patch.object(functions, "quantized_input", None):
        assert run(plan_of("int8", (0.0, 127000.0)), torch.cat, [x]).tolist() == [0, 65504, -65504]
        assert run(plan_of("int8", (0.0, 127.0)), torch.cat, [x]).tolist() == [0, 127, -128]
    precise = torch.tensor([2.5 + 1e-12], dtype=torch.float64)
    assert run(plan_of("int8", (0.0, 127.0)), torch.cat, [precise]) == 3


def range_of(x):
    return x.min().item(), x.max().item()


@pytest.mark.parametrize(("function", "b"), [(torch.mul, 9 * B), (torch.matmul, 9 * B.T)])
def test_each_operand_has_its_own_scale(function, b, way):
    assert_close(
        run(plan_of("int8", range_of(A), range_of(b)), function, A, b),
        function(as_int8(A), as_int8(b)),
    )


@pytest.mark.parametrize("weights", [None, "int8_row"])
@pytest.mark.parametrize("function", [functional.conv2d, functional.conv_transpose2d])
def test_a_weight_is_quantized_by_output_channel_if_the_plan_says_so(function, weights, way):
    x, w, bias = torch.randn(2, 3, 6, 7), torch.randn(3, 3, 2, 2), torch.randn(3)
    rounded = (
        as_int8(w, (1, 2, 3) if function is functional.conv2d else (0, 2, 3)) if weights else w
    )
    assert_close(
        run(plan_of("int8", range_of(x), weights=weights), function, x, w, bias),
        function(as_int8(x), rounded, bias),
    )


@pytest.mark.parametrize(
    ("function", "axis"), [(functional.conv1d, -2), (functional.conv3d, -4), (torch.mul, -1)]
)
def test_an_inputs_blocks_would_run_along_its_channels(function, axis, monkeypatch):
    x = torch.ones([2] * (1 - axis))
    monkeypatch.setattr(
        functions, "quantized_input", spy := mock.Mock(wraps=functions.quantized_input)
    )
    monkeypatch.setattr(
        functions.rounding, "rounded", for_onnx := mock.Mock(side_effect=lambda x, *_: x)
    )
    run(plan_of("fp8", (0.0, 1.0)), function, x, x)
    monkeypatch.setattr(functions, "is_exporting_to_onnx", lambda: True)
    run(plan_of("fp8", (0.0, 1.0)), function, x, x)
    assert (
        spy.call_args.args[1] == (PRESETS["fp8"], axis, False)
        and for_onnx.call_args.args[2] == axis
    )


def test_an_operator_in_place_writes_only_if_it_is_told_to(way):
    plan, a = plan_of("int8", range_of(A), range_of(B)), A.clone()
    run(plan, torch.Tensor.add_, a, B, write=False)
    run(plan, torch.Tensor.add, a, B)
    assert torch.equal(a, A)
    call = functions.as_call(torch.Tensor.add_, (a, B), {})
    assert functions.run_quantized(call, plan, functions.scale_rows(plan)) is a
    assert_close(a, as_int8(A) + as_int8(B))


def test_autocast_acts_on_products_and_not_on_sums():
    plan = plan_of("int8", range_of(A), range_of(B))
    with torch.autocast("cpu"):
        assert run(plan, torch.matmul, A, B.T).dtype == torch.bfloat16
        assert run(plan, torch.add, A, B).dtype == torch.float32
