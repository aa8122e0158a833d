"""A weight's tensors are found by their names, and its blocks from the shape of its scales."""

import math
import re

import pytest
import torch
from files import fp4, fp8, shards_of, spread

from dtype_bridge import Scheme
from dtype_bridge.checkpoints import CheckpointError
from dtype_bridge.layouts.weight_layout import (
    FP8,
    WeightLayout,
    _block_size,
    check_codes,
    quantized_from,
    weights_in,
)


@pytest.mark.parametrize(
    ("size", "count", "extent"),
    [(100, 1, -1), (1, 1, -1), (300, 300, 1), (100, 50, 2), (5, 3, 2), (100, 25, 4), (100, 4, 32),
     (100, 2, 64), (129, 2, 128), (576, 3, 256), (300, 3, 128), (100, 10, 10), (90, 5, 18),
     (100, 6, None), (8, 9, None), (8, 0, None), (100, 99, None)],
)  # fmt: skip
def test_a_block_is_a_power_of_two_if_one_fits_and_else_an_exact_divisor(size, count, extent):
    assert _block_size(size, count) == extent


@pytest.mark.parametrize(
    ("shape", "grid", "declared", "block", "extents"),
    [
        ((6, 40), (), None, (), (6, 40)),
        ((6, 40), (1, 1), None, (), (6, 40)),
        ((6, 40), (1, 1), Scheme("e4m3", (128, 128)), (128, 128), (128, 128)),
        ((6, 40), (1,), Scheme("e4m3", -1), (), (6, 40)),
        ((1, 40), (1,), Scheme("e4m3", -1), (-1,), (1, 40)),
        ((6, 40), (6,), None, (-1,), (1, 40)),
        ((6, 40), (6, 1), Scheme("e4m3"), (-1,), (1, 40)),
        ((6, 40), (6, 1), Scheme("e4m3", 64), (64,), (1, 64)),
        ((6, 40), (6, 1), Scheme("int8", 64), (-1,), (1, 40)),
        ((6, 40), (6, 3), Scheme("e4m3", 14), (14,), (1, 14)),
        ((6, 40), (6, 3), None, (16,), (1, 16)),
        ((6, 40), (2, 3), None, (4, 16), (4, 16)),
        ((6, 40), (2, 3), Scheme("e4m3", (5, 15)), (5, 15), (5, 15)),
        ((6, 40), (1, 3), None, (-1, 16), (6, 16)),
        ((6, 40), (2, 1), None, (4, -1), (4, 40)),
        ((100, 300), (1, 3), None, (128, 128), (128, 128)),
        ((128, 256), (1, 2), None, (128, 128), (128, 128)),
        ((256, 128), (2, 1), None, (128, 128), (128, 128)),
        ((129, 128), (2, 1), None, (128, 128), (128, 128)),
        ((128, 129), (1, 2), None, (128, 128), (128, 128)),
        ((129, 256), (1, 2), None, (-1, 128), (129, 128)),
        ((256, 129), (2, 1), None, (128, -1), (128, 129)),
        ((3, 6, 40), (3, 6), None, (-1,), (1, 40)),
        ((3, 6, 40), (3, 6, 1), None, (-1,), (1, 40)),
        ((3, 6, 40), (3, 2, 5), None, (4, 8), (4, 8)),
    ],
    ids=str,
)
def test_the_scales_imply_the_block_and_the_config_breaks_a_tie(
    shape, grid, declared, block, extents
):
    codes, scale = fp8(*shape), torch.rand(grid) + 1
    q = quantized_from(declared, codes, scale)
    assert q.scheme == Scheme("e4m3", block)
    rows, columns = math.ceil(shape[-2] / extents[0]), math.ceil(shape[-1] / extents[1])
    scales = spread(scale.view(*shape[:-2], rows, columns), extents, shape)
    assert torch.equal(q.dequantize(), codes.float() * scales)


@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [
        ((6, 20), (6, 1), (32,)), ((1, 20), (1, 1), (32,)), ((6, 20), (6,), (-1,)),
        ((1, 20), (1,), ()), ((6, 40), (6, 1), (-1,)), ((6, 128), (6, 2), (64,)),
        ((3, 6, 20), (3, 6, 1), (32,)),
    ],
)  # fmt: skip
def test_a_grid_of_e8m0_scales_is_taken_for_mx_where_that_fits(shape, grid, block):
    q = quantized_from(None, fp8(*shape), torch.full(grid, 127, dtype=torch.uint8))
    assert q.scheme == Scheme("e4m3", block, "e8m0")


@pytest.mark.parametrize("pairs", [5, 24])
def test_bytes_are_fp4_pairs_and_e4m3_scales_are_for_blocks_of_16(pairs):
    data, levels = fp4(3, pairs)
    scale = fp8(3, math.ceil(pairs / 8))
    q = quantized_from(None, data, scale, torch.tensor(0.25).bfloat16())
    assert q.scheme.name == "nvfp4"
    assert torch.equal(q.dequantize(), levels * spread(scale, (1, 16), levels.shape) / 4)


def test_a_shape_drops_the_padding_of_the_last_byte():
    data = torch.tensor([[0x21, 0x0F]], dtype=torch.uint8)
    q = quantized_from(None, data, torch.tensor(3.0).half(), element="int4", shape=(1, 3))
    assert q.dequantize().tolist() == [[3, 6, -3]]


def test_a_zero_point_counts_only_for_integers():
    codes, zero = torch.tensor([[5, -7]], dtype=torch.int8), torch.tensor(2, dtype=torch.int8)
    affine = Scheme("int8", zero_point=True)
    assert quantized_from(affine, codes, torch.ones(()), zero_point=zero).dequantize().tolist() == [
        [3, -9]
    ]
    assert quantized_from(Scheme("int8"), codes, torch.ones(())).dequantize().tolist() == [[5, -7]]
    assert quantized_from(None, fp8(1, 2), torch.ones(()), zero_point=zero).scheme.name == "fp8"
    with pytest.raises(CheckpointError, match="asymmetric, but its zero point is missing"):
        quantized_from(affine, codes, torch.ones(()))


@pytest.mark.parametrize(
    ("declared", "scale", "global_scale", "message"),
    [
        (None, torch.ones(1, dtype=torch.int32), None, "scales are torch.int32, which no"),
        (None, fp8(6, 1), None, "float8_e4m3fn with no global scale, which"),
        (None, torch.ones(1), torch.ones(()), "float32 with a global scale, which no"),
        (None, torch.ones(5), None, r"shape \(5,\) on \(6, 8\) values fit no block size"),
        (None, torch.ones(0), None, "no block size"),
        (None, torch.ones(7, 2), None, "no block size"),
        (None, torch.ones(2, 9), None, "no block size"),
        (Scheme("e4m3", (3, 2)), torch.ones(2, 2), None, r"not the config's blocks of \(3, 2\)"),
    ],
)
def test_scales_that_no_layout_has_are_refused(declared, scale, global_scale, message):
    with pytest.raises(CheckpointError, match=message):
        quantized_from(declared, fp8(6, 8), scale, global_scale)


@pytest.mark.parametrize(("shape", "rank"), [((8,), ()), ((0, 8), ()), ((4, 8), (3,))])
def test_codes_that_are_empty_or_lack_an_axis_are_refused(shape, rank):
    check_codes(torch.ones(1, 1, 1), *rank)
    with pytest.raises(CheckpointError, match=re.escape(f"cannot have shape {shape}")):
        check_codes(torch.ones(shape), *rank)


def test_a_weight_needs_all_its_tensors_and_codes_of_the_layouts_dtype():
    codes, scale = fp8(2, 2), torch.ones(1)
    tensors = {"a.q": codes, "a.s": scale, "a.z": scale, "b.q": codes, "b.s": scale}
    tensors |= {"no_scale.q": codes, "floats.q": scale, "floats.s": codes, "c.p": codes}
    first = WeightLayout(("q", "s"), FP8, print, optional=("z",))
    second = WeightLayout(("p",), FP8, repr, leaf="w")
    assert list(weights_in(shards_of(tensors).headers, first, second)) == [
        ("a.weight", ["a.q", "a.s", "a.z"], print, ""),
        ("b.weight", ["b.q", "b.s", None], print, ""),
        ("c.w", ["c.p"], repr, ""),
    ]
