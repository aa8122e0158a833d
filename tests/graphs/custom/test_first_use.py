"""The first-use check of a user's graph, on outputs with errors of known size."""

import math

import pytest
import torch
from user_graphs import BF16, F64, doubles, graph_of, node, randn, tensor

from dtype_bridge.graphs.custom import first_use
from dtype_bridge.graphs.custom.reference.evaluation import Evaluation

CPU = torch.device("cpu")


def copying(values, dtype="float64", port="OUT_0", kind="POINTWISE"):
    """A reference whose one output has these values. Its node then gets this kind and port."""
    x, y = tensor(values.shape), tensor(values.shape, dtype, name="y")
    only = node("POINTWISE", {"x": x}, {"OUT_0": y}, mode="identity")
    reference = Evaluation(graph_of(only), {x.uid: values}, CPU)
    only.kind, only.outputs = kind, {"virtual": tensor(is_virtual=True), port: y}
    return reference


def fault_of(expected, written, **options):
    reference = copying(expected, written.dtype, **options)
    return first_use.fault_in(reference, {reference.graph.outputs[0].uid: written})


def off_by(error, gain=1.0, count=400):
    """Returns values of size 96, and the same with noise that is at right angles to them."""
    expected = doubles([96, 96, -96, -96]).repeat(count // 4)
    return expected, gain * expected + error * doubles([96, -96]).repeat(count // 2)


@pytest.mark.parametrize(
    ("dtype", "kind", "allowed"),
    [
        (F64, "MATMUL", 0.02),
        (F64, "SDPA", 0.02),
        (F64, "SDPA_FP8_BWD", 0.15),
        (F64, "SDPA_MXFP8", 0.15),
        (BF16, "MATMUL", 0.02 + 2**-8),
        (torch.float8_e4m3fn, "SDPA_FP8", 0.15 + 2**-4),
        (torch.int8, "MATMUL", 0.02 + 16 / 127),
        (torch.bool, "SDPA_FP8", 0.15),
    ],
    ids=str,
)
def test_the_error_that_is_allowed_grows_with_the_outputs_rounding(dtype, kind, allowed):
    found = first_use._allowed_error(graph_of(node(kind)), tensor(dtype=dtype))
    assert found == pytest.approx(allowed)


def test_noise_passes_up_to_that_error():
    assert fault_of(*off_by(0)) is None and fault_of(*off_by(0.019)) is None
    assert fault_of(*off_by(0.021)) == "y is off by 0.021, where rounding explains 0.02"


@pytest.mark.parametrize(
    ("gain", "noise", "count", "fault"),
    [
        (1.05, 0, 400, None),
        (1.07, 0, 400, "y is 1.07 times the right one"),
        (0.93, 0, 400, "y is 0.93 times the right one"),
        # The error is 0.13, and three deviations of the gain are 0.065 for 36 values, 0.078 for 24.
        (1.12, 0.05, 36, "y is 1.12 times the right one"),
        (1.12, 0.05, 24, None),
    ],
)
def test_a_wrong_scale_fails_even_within_that_error(gain, noise, count, fault):
    assert fault_of(*off_by(noise, gain, count), kind="SDPA_FP8") == fault


def test_nan_fails_unless_the_reference_has_no_number_there_either():
    expected, written = doubles([1, math.nan, math.inf, 2]), doubles([1, 5, math.nan, 2])
    assert fault_of(expected, written) is None
    assert "off by inf" in fault_of(expected, doubles([math.nan, 0, 0, 2]))


def test_an_output_that_should_be_all_zeros_is_not_judged():
    assert fault_of(doubles([0, 0]), doubles([1e-9, 0])) is None


@pytest.mark.parametrize("port", ["Amax_S", "amax_dP", "score_max", "score_sum_exp"])
def test_ports_in_which_kernels_differ_are_not_judged(port):
    assert fault_of(*off_by(9), port=port) is None


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 0], False), ([math.nan, math.inf, -math.inf, 0], False), ([0, -1e-9], True)],
)
def test_only_a_finite_value_other_than_zero_proves_anything(values, expected):
    assert first_use.proves_anything(copying(doubles(values))) == expected


@pytest.mark.parametrize("axis", [None, 1])
def test_blocks_are_judged_by_their_values_and_later_outputs_too(axis):
    x, codes = tensor((1, 6, 6)), tensor((1, 6, 6), "e4m3", name="codes")
    scales, negated = (
        tensor((1, 2, 6) if axis else (1, 6, 2), "float32"),
        tensor((1, 6, 6), name="z"),
    )
    attributes = {"block_size": 3} | ({"axis": axis} if axis else {})
    graph = graph_of(
        node("BLOCK_SCALE_QUANTIZE", {"input": x}, {"Y": codes, "scale": scales}, **attributes),
        node("POINTWISE", {"x": x}, {"OUT_0": negated}, mode="neg"),
    )
    values = randn(1, 6, 6)
    reference = Evaluation(graph, {x.uid: values}, CPU)

    def fault(code_gain, scale_gain, z):
        own_codes = (reference.value_of(codes) * code_gain).to(torch.float8_e4m3fn).contiguous()
        own_scales = (reference.value_of(scales) * scale_gain).float().contiguous()
        return first_use.fault_in(
            reference, {codes.uid: own_codes, scales.uid: own_scales, negated.uid: z}
        )

    assert fault(1, 1, -values) is None and fault(0.5, 2, -values) is None
    assert fault(1, 2, -values).startswith("codes is off by 1,")
    assert fault(1, 1, values).startswith("z is off by 2,")


def test_the_padding_of_swizzled_scales_is_not_judged():
    x, y = tensor((1, 1, 2)), tensor((1, 128, 4), reordering="F8_128x4")
    only = node("POINTWISE", {"x": x}, {"OUT_0": y}, mode="neg")
    reference = Evaluation(graph_of(only), {x.uid: doubles([3, 4])}, CPU)
    assert first_use.fault_in(reference, {y.uid: doubles([-3, -4] + [9] * 510)}) is None
