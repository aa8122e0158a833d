"""The CPU's integer convolution, on every instruction set, against float64."""

from unittest import mock

import pytest
import torch
from cases import ACTIVATIONS, BF16, E4M3, meta
from helpers import assert_same_quantized, threads
from hypothesis import given, settings
from hypothesis import strategies as st
from integer_operands import random_input
from route_problems import assert_near, problem_of, varied
from torch.nn import functional

import dtype_bridge as db
from dtype_bridge.graphs.ops.conv import CONV
from dtype_bridge.graphs.routes.cpu import convolution
from dtype_bridge.graphs.runtime.dispatch import dispatch
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Fusion, Upcast

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
FEW = settings(max_examples=1 + settings().max_examples // 3)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
@FEW
@given(st.data())
def test_any_convolution(data):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    rank, images, channels = one_of(2, 1), one_of(1, 3), one_of(4, 1, 3, 9)
    sizes = [one_of(9, 14, 37) for _ in range(rank)]
    kernel = [one_of(3, 1, 2, 5) for _ in range(rank)]
    options = {
        "stride": [one_of(1, 2, 3, 7) for _ in range(rank)],
        "padding": [one_of(1, 0, 4) for _ in range(rank)],
        "dilation": [one_of(1, 2) for _ in range(rank)],
    }
    if one_of(False, False, True):
        options |= {"stride": 1, "padding": "same"}
    all_but_first = tuple(range(1, rank + 2))
    x_scheme, w_scheme = one_of("int8", "uint8", "int8_row"), one_of("int8_row", "int8")
    x_axis, w_axis = (all_but_first if "row" in scheme else 1 for scheme in (x_scheme, w_scheme))
    x, inputs = random_input(x_scheme, images, channels, *sizes, axis=x_axis)
    w, weights = random_input(w_scheme, one_of(5, 30), channels, *kernel, axis=w_axis)
    bias, activation = torch.randint(-9, 9, w.shape[:1]).float(), one_of(None, "relu")
    with threads(one_of(1, 3)), mock.patch.object(CONV, "compute", None):
        y = db.conv(x, w, bias, **options, activation=activation)
    convolve = functional.conv2d if rank == 2 else functional.conv1d
    expected = convolve(inputs, weights, bias.double(), **options)
    assert torch.equal(y, (expected.relu() if activation else expected).float())


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
def test_a_convolution_writes_int8_codes_as_quantize_would():
    (x, _), (w, _) = random_input("int8", 2, 4, 9, 9), random_input("int8", 30, 4, 3, 3)
    call = db.graphs.functional.call_of(db.conv, x, w, activation="relu", out_scale=900.0)
    y = dispatch(call._replace(options=call.options._replace(out_scheme=db.Scheme("int8"))))
    expected = (db.conv(x, w, activation="relu") / 900).round().clamp(max=127)
    assert torch.equal(y.data, expected.to(torch.int8)) and y.data.max() == 127


@pytest.mark.native
@pytest.mark.usefixtures("instruction_set")
def test_a_convolution_sees_a_write_to_its_weight():
    (x, _), (w, _) = random_input("int8", 1, 4, 5, 5), random_input("int8", 2, 4, 3, 3)
    assert db.conv(x, w).any()
    w.data.numpy()[:] = 0
    assert not db.conv(x, w).any()


def problem_with(x, w, bias=None, out_scheme=None, **options):
    """No public function gives a convolution an `out_scheme`. A converted model's layers do."""
    call = db.graphs.functional.call_of(db.conv, x, w, bias, **options)
    options = call.options._replace(out_scheme=out_scheme and db.Scheme(out_scheme))
    return Problem.of(CONV, options, call.operands), call.operands


def run(x, w, bias=None, **options):
    problem, operands = problem_with(x, w, bias, **options)
    (candidate,) = convolution.candidates(problem)
    assert candidate.is_proven and candidate.upcast == Upcast.NONE
    return candidate.fusion, *next(candidate.kernels()).prepare(problem)(operands, None)


@pytest.mark.parametrize(
    ("x_scheme", "w_scheme", "x_shape", "kernel", "geometry"),
    [
        (
            "int8_row",
            "int8_row",
            (3, 4, 11, 14),
            (3, 2),
            {"stride": (2, 3), "padding": (1, 4), "dilation": (3, 2)},
        ),
        ("uint8", "int8", (4, 7, 9), (2, 3), {"padding": "same"}),
        ("int8", "int8_row", (2, 4, 13), (3,), {"stride": 2, "padding": 3, "dilation": 4}),
        ("uint8", "int8_row", (4, 13), (5,), {}),
    ],
)
def test_each_axis_has_its_own_geometry(x_scheme, w_scheme, x_shape, kernel, geometry):
    all_but_first = tuple(range(1, len(kernel) + 2))
    x, inputs = random_input(x_scheme, *x_shape, axis=all_but_first if "row" in x_scheme else -1)
    w, weights = random_input(
        w_scheme, 5, 4, *kernel, axis=all_but_first if "row" in w_scheme else -1
    )
    bias = torch.arange(10.0).half()[::2]
    with mock.patch.object(CONV, "compute", None):
        fusion, y = run(x, w, bias, **geometry)
    convolve = functional.conv2d if len(kernel) == 2 else functional.conv1d
    assert fusion == Fusion.WHOLE
    assert torch.equal(y, convolve(inputs, weights, bias.double(), **geometry).float())


@pytest.mark.parametrize(
    ("options", "fusion", "tolerance"),
    [
        ({"activation": "relu", "out_dtype": BF16}, Fusion.WHOLE, 2**-8),
        ({"out_scheme": "int8", "out_scale": 4000.0}, Fusion.WHOLE, 0.03),
        ({"activation": "silu"}, Fusion.PRODUCTS, 1e-6),
        ({"activation": "silu", "out_scheme": "int8", "out_scale": 4000.0}, Fusion.PRODUCTS, 0.03),
        ({"activation": "relu", "return_amax": True, "out_dtype": BF16}, Fusion.PRODUCTS, 2**-8),
        ({"out_scheme": "int8"}, Fusion.PRODUCTS, 2**-7),
        ({"out_dtype": E4M3, "out_scale": 4000.0}, Fusion.PRODUCTS, 2**-4),
    ],
)
def test_torch_finishes_the_epilogues_that_the_kernel_lacks(options, fusion, tolerance):
    (x, inputs), (w, weights) = random_input("int8", 2, 4, 5, 6), random_input("int8", 3, 4, 2, 2)
    bias = torch.tensor([3e4, -3e4, 0])
    found, y, *amax = run(x, w, bias, **options)
    expected = ACTIVATIONS[options.get("activation")](
        functional.conv2d(inputs, weights, bias.double())
    )
    assert found == fusion and y.dtype == (
        BF16 if options.get("out_dtype") == BF16 else torch.float32
    )
    assert_near(y, expected, tolerance)
    assert amax == ([expected.abs().max()] if "return_amax" in options else [])


def test_codes_have_the_spec_that_quantize_gives_and_a_scale_of_their_own():
    (x, inputs), (w, weights) = random_input("int8", 2, 4, 5, 6), random_input("int8", 3, 4, 2, 2)
    scale = torch.tensor([1024.0])
    _, y = run(x, w, out_scheme="int8", out_scale=scale)
    scale.zero_()
    assert_same_quantized(
        y, db.quantize(functional.conv2d(inputs, weights).float(), "int8", scale=1024.0)
    )


def test_a_channels_last_input_gives_a_channels_last_result():
    (x, inputs), (w, weights) = random_input("int8", 2, 4, 5, 6), random_input("int8", 3, 4, 2, 2)
    _, y = run(x._with(data=x.data.contiguous(memory_format=torch.channels_last)), w)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(y, functional.conv2d(inputs, weights).float())


def test_sums_that_overflow_on_the_way_are_computed_again_in_float32():
    (x, inputs), (w, weights) = random_input("int8", 1, 4, 5), random_input("int8", 3, 4, 2)
    with mock.patch.object(convolution.extension, "IntegerMultiplier") as multiplier:
        multiplier().convolve.return_value = False
        _, y = run(x, w)
    assert torch.equal(y, functional.conv1d(inputs, weights).float())


def is_taken(x, w, **options):
    return len(list(convolution.candidates(problem_of(db.conv, x, w, **options)))) == 1


@pytest.mark.parametrize(
    ("scheme", "axis", "as_input", "as_weight"),
    [
        ("int8", -1, True, True),
        ("uint8", -1, True, False),
        ("int8_row", (1, 2), True, True),
        ("int8_row", (0, 2), False, False),
        ("int8_row", 1, False, False),
        ("fp8_row", (1, 2), False, False),
        (BF16, -1, False, False),
    ],
)
def test_it_takes_integers_with_one_scale_for_each_sum(scheme, axis, as_input, as_weight):
    operand, usual = meta(scheme, 3, 4, 5, axis=axis), meta("int8", 3, 4, 5)
    assert (is_taken(operand, usual), is_taken(usual, operand)) == (as_input, as_weight)


def test_it_takes_no_groups_volumes_float64_or_scales_for_the_channels_of_one_image():
    w = varied("int8", 4, 2, 3, 3)
    assert not is_taken(varied("int8", 1, 4, 5, 5), w, groups=2)
    assert not is_taken(varied("int8", 1, 2, 3, 3, 3), varied("int8", 4, 2, 3, 3, 3))
    assert not is_taken(varied("int8", 1, 2, 5, 5, source=torch.float64), w)
    assert not is_taken(varied("int8_row", 2, 5, 5, axis=(1, 2)), w)


@pytest.mark.parametrize("excess", [-1, 0, 1])
def test_it_takes_only_sizes_and_sums_that_fit_in_32_bits(excess):
    one, deep = meta("int8", 1, 1, 1), meta("int8", 3, 2**16 + excess, 1)
    assert is_taken(one, one, stride=2**30 + excess) == (excess < 0)
    assert is_taken(deep, deep) == (excess <= 0)
