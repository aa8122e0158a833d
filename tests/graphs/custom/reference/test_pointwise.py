"""Pointwise nodes and reductions, against torch's own operators and autograd in float64."""

import functools
import math

import cudnn
import numpy
import pytest
import torch
from torch.nn import functional
from user_graphs import F64, close, computed, doubles, equal, gradients, randn, results_of, tensor

import dtype_bridge as db
from dtype_bridge.graphs.custom.reference import pointwise

ACTIVATIONS = [
    ("relu", {}, torch.relu),
    ("relu", {"lower_clip": -0.5, "upper_clip": 0.7}, lambda x: functional.hardtanh(x, -0.5, 0.7)),
    ("leaky_relu", {"negative_slope": 0.25}, lambda x: functional.leaky_relu(x, 0.25)),
    ("swish", {}, functional.silu),
    ("swish", {"swish_beta": 2.0}, lambda x: functional.silu(2 * x) / 2),
    ("gelu", {}, functional.gelu),
    ("gelu_approx_tanh", {}, functools.partial(functional.gelu, approximate="tanh")),
    ("elu", {}, functional.elu),
    ("softplus", {}, functional.softplus),
    ("sigmoid", {}, torch.sigmoid),
    ("tanh", {}, torch.tanh),
]


@pytest.mark.parametrize(("mode", "options", "function"), ACTIVATIONS)
def test_activations_forward_and_backward(mode, options, function):
    def build(graph, x, grad):
        return getattr(graph, mode)(x, **options), getattr(graph, f"{mode}_backward")(
            grad, x, **options
        )

    x, grad = torch.linspace(-4, 4, 80, dtype=F64).view(2, 5, 8), randn(2, 5, 8)
    close(computed(build, x=x, grad=grad), [function(x), *gradients(function, grad, x)])


AS_IN_TORCH = "abs ceil cos erf exp floor log neg reciprocal rsqrt sin sqrt tan"


OTHER_MODES = {
    **{name: getattr(torch, name) for name in AS_IN_TORCH.split()},
    "identity": lambda x: x, "logical_not": lambda x: x == 0,
}  # fmt: skip


BINARY_MODES = {
    "add": lambda a, b: a + b, "bias": lambda a, b: a + b, "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b, "scale": lambda a, b: a * b, "div": lambda a, b: a / b,
    "pow": lambda a, b: a**b, "add_square": lambda a, b: a + b**2, "mod": torch.fmod,
    "max": torch.maximum, "min": torch.minimum, "cmp_eq": lambda a, b: a == b,
    "cmp_neq": lambda a, b: a != b, "cmp_ge": lambda a, b: a >= b, "cmp_gt": lambda a, b: a > b,
    "cmp_le": lambda a, b: a <= b, "cmp_lt": lambda a, b: a < b,
    "logical_and": lambda a, b: a * b != 0, "logical_or": lambda a, b: a.abs() + b.abs() > 0,
}  # fmt: skip


def test_every_other_pointwise_mode():
    a, b = (
        torch.randint(-3, 4, (2, 4, 8), dtype=F64) / 2,
        torch.randint(-3, 4, (1, 1, 8), dtype=F64),
    )

    def build(graph, a, b):
        unary = [getattr(graph, mode)(a) for mode in OTHER_MODES]
        binary = [getattr(graph, mode)(a, b) for mode in BINARY_MODES]
        return [
            *unary,
            *binary,
            graph.binary_select(a, b, graph.cmp_gt(a, b)),
            graph.gen_index(a, 1),
        ]

    expected = [function(a) for function in OTHER_MODES.values()]
    expected += [function(a, b) for function in BINARY_MODES.values()]
    expected += [torch.maximum(a, b), torch.arange(4)[:, None].expand(a.shape)]
    close(computed(build, a=a, b=b), [y.double() for y in expected], equal_nan=True)
    covered = {
        *OTHER_MODES,
        *BINARY_MODES,
        "binary_select",
        *[f"{mode}{end}" for mode, *_ in ACTIVATIONS for end in ("", "_backward")],
    }
    assert covered >= set(cudnn.pygraph._POINTWISE_TENSOR_ARGS)


@pytest.mark.parametrize(
    "mode", [name for name in cudnn.reduction_mode.__members__ if name != "NOT_SET"]
)
def test_every_reduction(mode):
    x = randn(3, 4, 5) - 4 * (mode == "MAX") + 4 * (mode == "MIN")
    x[0, 0, 0] *= "MUL" not in mode
    reduce = {
        "ADD": torch.sum, "AVG": torch.mean, "MUL": torch.prod, "MIN": torch.min, "MAX": torch.max,
        "MUL_NO_ZEROS": lambda x: x[x != 0].prod(), "AMAX": lambda x: x.norm(math.inf),
        "NORM1": lambda x: x.norm(1), "NORM2": torch.norm,
    }[mode]  # fmt: skip
    (y,) = computed(
        lambda graph, x: graph.reduction(x, mode=getattr(cudnn.reduction_mode, mode)),
        [(1, 4, 1)],
        x=x,
    )
    close(y.flatten(), torch.stack([reduce(part) for part in x.unbind(1)]))


def applied(mode, *inputs, **attributes):
    values = {f"IN_{place}": torch.as_tensor(x, dtype=F64) for place, x in enumerate(inputs)}
    return results_of(pointwise.pointwise, "POINTWISE", values, mode=mode, **attributes)["OUT_0"]


def test_a_relu_leaks_from_its_lower_clip_and_has_no_gradient_at_either_clip():
    x, clips = [-5, -1, 0.5, 3, 4], {"lower_clip": -1.0, "upper_clip": 3.0}
    assert applied("relu", x, negative_slope=0.25, **clips).tolist() == [-2, -1, 0.5, 3, 3]
    grad = applied("relu_backward", [8] * 5, x, negative_slope=0.25, **clips)
    assert grad.tolist() == [2, 2, 8, 0, 0]


def test_a_relu_with_no_slope_takes_infinities():
    assert applied("relu", [-math.inf, math.inf]).tolist() == [0, math.inf]


def test_max_and_min_pass_over_nan():
    assert applied("max", [math.nan], [3]) == applied("min", [3], [math.nan]) == 3


def test_any_mask_but_zero_selects_the_first():
    assert applied("binary_select", [7] * 4, [9] * 4, [-1, 0, 1, 0.5]).tolist() == [7, 9, 7, 7]


@pytest.mark.parametrize(
    ("compute", "expected"),
    [("int32", [3, -3]), ("float32", [3.5, -3.5]), ("bool", [3.5, -3.5]), (None, [3.5, -3.5])],
)
def test_integer_arithmetic_rounds_toward_zero(compute, expected):
    assert applied("div", [7, -7], [2], compute=compute).tolist() == expected


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_an_index_counts_along_its_axis(axis):
    expected = torch.from_numpy(numpy.indices((3, 4, 5))[axis]).double()
    equal(applied("gen_index", randn(3, 4, 5), axis=axis), expected)


def reduced(mode, x, shape):
    outputs = {"OUT_0": tensor(shape)}
    return results_of(pointwise.reduction, "REDUCTION", {"input": x}, outputs, mode=mode)["OUT_0"]


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)])
def test_a_reduction_sums_the_axes_that_its_result_lacks(axes):
    x = randn(3, 2, 5)
    expected = x.sum(axes, keepdim=True)
    close(reduced("ADD", x, expected.shape), expected)


def test_a_product_without_zeros_leaves_out_only_zeros():
    assert reduced("MUL_NO_ZEROS", doubles([[-3, 0, 1, 5, -1]]), (1, 1)) == 15


@pytest.mark.parametrize("shape", [(3, 1), (3, 1, 1, 1), (3, 2, 1), (3, 1, 6)])
def test_a_result_that_is_no_reduction_of_the_input_is_refused(shape):
    with pytest.raises(db.ArgumentError, match=r"cannot reduce \[3, 4, 5\] to"):
        reduced("ADD", randn(3, 4, 5), shape)


def test_an_unknown_mode_is_named():
    with pytest.raises(db.UnsupportedGraphError, match="the pointwise mode cosh"):
        applied("cosh", [1])
    with pytest.raises(db.UnsupportedGraphError, match="the reduction mode MEDIAN"):
        reduced("MEDIAN", randn(3), (1,))
