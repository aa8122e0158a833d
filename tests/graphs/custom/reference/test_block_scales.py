"""Block scales in the reference, against loops and numbers worked out by hand."""

import itertools
import math

import pytest
import torch
from user_graphs import close, doubles, equal, randn, results_of, tensor

from dtype_bridge.graphs.custom.reference import block_scales


def by_a_loop(codes, scales, block):
    y = torch.empty_like(codes)
    for index in itertools.product(*map(range, codes.shape)):
        cell = zip(index, block, scales.shape, strict=True)
        y[index] = codes[index] * scales[tuple(0 if n == 1 else i // size for i, size, n in cell)]
    return y


@pytest.mark.parametrize(
    ("scales_shape", "block_size", "block"),
    [
        ((2, 7, 4), [1, 3], (1, 1, 3)),
        ((2, 3, 11), [3, 1], (1, 3, 1)),
        ((2, 4, 3), (2, 4), (1, 2, 4)),
        ((1, 2, 3), [2, 5, 4], (2, 5, 4)),
        ((1, 7, 4), [1, 3], (1, 1, 3)),  # One matrix of scales serves the batch.
        ((2, 1, 1), [1, 16], (1, 1, 16)),
        ((3, 9, 8), [1, 3], (1, 1, 3)),  # The rest is padding.
        ((2, 7, 4), 3, (1, 1, 3)),
        ((2, 3, 11), 3, (1, 3, 1)),
        ((2, 4, 16), [3], (1, 3, 1)),
        ((1, 7, 4), [3], (1, 1, 3)),
        ((1, 7, 11), 2, (2, 1, 1)),
        ((2, 8, 12), 3, (1, 1, 3)),
    ],
)
def test_each_code_takes_the_scale_of_its_block(scales_shape, block_size, block):
    values = {"input": randn(2, 7, 11), "descale": randn(scales_shape)}
    found = results_of(block_scales.dequantize, "DEQUANTIZE", values, block_size=block_size)
    equal(found["OUT_0"], by_a_loop(*values.values(), block))


@pytest.mark.parametrize(
    ("block", "whole"),
    [([3], (1, 1, 1, 1, 3)), ([2, 3], (1, 1, 1, 2, 3)), ([2, 1, 1], (1, 1, 2, 1, 1))],
)
def test_a_short_block_is_of_the_last_axes(block, whole):
    codes, scales = randn(2, 2, 2, 3, 4), randn(2, 2, 2, 3, 4)
    equal(block_scales.descaled(codes, scales, block), by_a_loop(codes, scales, whole))


def test_two_sizes_are_of_the_last_two_axes_at_any_rank():
    assert block_scales.block_sizes([2, 3], [9] * 5, [9] * 5) == [1, 1, 1, 2, 3]
    assert block_scales.block_sizes([2, 3], [9] * 2, [9] * 2) == [2, 3]


def quantized(x, scale_type, **attributes):
    outputs = {"Y": tensor(dtype="fp4"), "scale": tensor(dtype=scale_type)}
    found = results_of(block_scales.quantize, "QUANTIZE", {"input": x}, outputs, **attributes)
    return found["Y"], found["scale"]


# In blocks of 3, the largest magnitudes over FP4's 6 are 1.05, 0, 0.5 and 2.5.
ROW = doubles([1, -6.3, 3, 0, 0, 0, 3, 1, -2, 15])


@pytest.mark.parametrize(
    ("scale_type", "scales"),
    [("e4m3", [1, 0, 0.5, 2.5]), ("e8m0", [2, 2**-127, 0.5, 4]), ("float64", [1.05, 0, 0.5, 2.5])],
)
def test_a_scale_is_rounded_to_nearest_but_up_if_it_is_a_power_of_two(scale_type, scales):
    y, found = quantized(ROW.expand(2, 5, 10), scale_type, block_size=3, transpose=True)
    torch.testing.assert_close(found, doubles(scales).expand(2, 5, 4), rtol=1e-15, atol=0)
    expected = (ROW / doubles(scales).repeat_interleave(3)[:10]).nan_to_num(0)
    close(y, expected.expand(2, 5, 10))


@pytest.mark.parametrize("axis", [0, 1, -2])
@pytest.mark.parametrize("length", [9, 10])
def test_blocks_run_along_any_axis_and_may_end_short(axis, length):
    x = ROW[:length].expand(2, 5, length).movedim(-1, axis)
    y, scales = quantized(x, "e4m3", block_size=3, axis=axis)
    expected_scales = doubles([1, 0, 0.5, 2.5][: math.ceil(length / 3)])
    equal(scales, expected_scales.expand(2, 5, -1).movedim(-1, axis))
    expected = doubles([1, -6.3, 3, 0, 0, 0, 6, 2, -4, 6][:length])
    equal(y, expected.expand(2, 5, -1).movedim(-1, axis))
