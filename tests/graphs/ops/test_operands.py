"""Operands, and the dtypes that they are computed in."""

import pytest
import torch
from cases import BF16, E4M3, meta
from operator_calls import blank, refusal

import dtype_bridge as db
from dtype_bridge.graphs.ops import operands

F16, F32, F64, INT8 = torch.float16, torch.float32, torch.float64, torch.int8


def of_kinds(*kinds):
    return [meta(kind, 2, 32) for kind in kinds]


@pytest.mark.parametrize(
    ("kind", "element", "name", "is_high_precision", "has_zero_point"),
    [
        (F16, "float16", "float16", True, False),
        (E4M3, "float8_e4m3fn", "float8_e4m3fn", False, False),
        ("nvfp4", "float4_e2m1fn", "nvfp4", False, False),
        ("uint8", "uint8", "uint8", False, True),
    ],
)
def test_an_operand_is_described(kind, element, name, is_high_precision, has_zero_point):
    (x,) = of_kinds(kind)
    assert (operands.element_of(x).name, operands.name_of(x)) == (element, name)
    assert operands.is_high_precision(x) is is_high_precision
    assert operands.has_zero_point(x) is has_zero_point


def test_values_are_dequantized_or_cast_and_data_are_the_codes():
    x = torch.tensor([1.0, -6, 1000])
    q = db.quantize(x, "fp8", scale=2.0)
    assert operands.values_of(x, F32) is x and operands.data_of(x) is x
    assert operands.values_of(x, E4M3).float().tolist() == [1, -6, 448]
    torch.testing.assert_close(operands.values_of(q, F16), torch.tensor([1, -6, 896], dtype=F16))
    assert operands.data_of(q).float().tolist() == [0.5, -3, 448]


@pytest.mark.parametrize(
    ("kinds", "computed_in", "summed_in"),
    [
        (("fp8", "nvfp4"), BF16, F32),
        (("fp8", F16), F16, F32),
        ((F64, "fp8"), F64, F64),
        ((INT8, "fp8"), BF16, F64),
        ((F32, INT8), F32, F32),
    ],
)
def test_a_high_precision_factor_decides_the_dtype(kinds, computed_in, summed_in):
    assert operands.compute_dtype(of_kinds(*kinds)) == computed_in
    assert operands.accumulator(of_kinds(*kinds)) == summed_in


def test_gradients_are_in_the_models_dtype_but_on_the_cpu():
    from_float16 = db.quantize(blank(2, 32, dtype=F16), "fp8")
    assert operands.gradient_dtype([from_float16] * 2, blank(dtype=F16)) == F16
    assert operands.gradient_dtype([blank(dtype=BF16), from_float16], blank(dtype=BF16)) == BF16
    assert operands.gradient_dtype([blank(dtype=BF16), from_float16], blank(dtype=F16)) == F32
    assert operands.gradient_dtype(of_kinds(BF16, BF16), torch.ones((), dtype=BF16)) == F32


def test_factors_are_float_fp8_int8_or_quantized_and_of_one_high_precision():
    operands.check_factors(of_kinds("nvfp4", F16, E4M3, INT8, F16))
    for first in "fp8", F32:
        with refusal("A plain operand is float, FP8 or int8, not torch.uint8. Wrap other codes"):
            operands.check_factors(of_kinds(first, torch.uint8))
    with refusal("The operands are torch.float32 and torch.float16. Cast one to the other."):
        operands.check_factors(of_kinds("fp8", F32, F16))


@pytest.mark.parametrize(
    ("shape", "memory_format", "strides"),
    [
        ((3, 5, 7), torch.contiguous_format, (35, 7, 1)),
        ((3, 5, 7), torch.channels_last, (1, 21, 3)),
        ((2, 3, 5, 7), torch.channels_last, (105, 1, 21, 3)),
        ((2, 3, 5, 7), torch.channels_last_3d, (1, 70, 14, 2)),
    ],
)
def test_a_memory_format_applies_to_a_batch_and_to_one_image(shape, memory_format, strides):
    x = torch.randn(shape)
    y = operands.in_format(x, memory_format)
    assert y.stride() == strides and torch.equal(y, x)
    empty = operands.empty_in_format(shape, F16, torch.device("meta"), memory_format)
    assert (empty.shape, empty.stride(), empty.dtype, empty.is_meta) == (shape, strides, F16, True)
    assert empty.untyped_storage().nbytes() == empty.nbytes
