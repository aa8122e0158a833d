"""What TMA can read, and the copies that are made of the rest."""

import pytest
import torch
from helpers import raw

import dtype_bridge as db
from dtype_bridge.tensors.interop.block_scaled import (
    is_tma_aligned,
    with_aligned_rows,
    with_tiled_scales,
)


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "expected"),
    [
        ((3, 5, 7), (40, 8, 1), 0, True),
        ((3, 5, 8), (40, 8, 1), 8, True),
        ((3, 5, 8), (40, 8, 1), 4, False),
        ((3, 5, 9), (40, 8, 1), 0, False),  # The rows overlap.
        ((3, 5, 7), (48, 12, 1), 0, False),
        ((2, 5, 7), (44, 8, 1), 0, False),
        ((2, 5, 7), (0, 8, 1), 0, False),
        ((1, 5, 7), (3, 8, 1), 0, True),
        ((3, 5, 3), (40, 8, 2), 0, False),
        ((3, 5, 3), (40, 8, 0), 0, False),
    ],
)
def test_tma_needs_unit_stride_and_multiples_of_16_bytes(shape, strides, offset, expected):
    matrices = torch.empty(200, dtype=torch.float16).as_strided(shape, strides, offset)
    assert is_tma_aligned(matrices, unit_axis=2) is expected
    assert is_tma_aligned(matrices.mT, unit_axis=1) is expected
    assert not is_tma_aligned(matrices, unit_axis=1)


@pytest.mark.parametrize(("width", "stride"), [(1, 16), (48, 48), (49, 64)])
def test_rows_are_padded_with_zeros_in_memory_alone(width, stride):
    codes = torch.randint(1, 99, (3, width, 5), dtype=torch.uint8).mT
    padded = with_aligned_rows(codes.view(torch.float8_e5m2))
    assert (padded.dtype, padded.stride()) == (torch.float8_e5m2, (5 * stride, stride, 1))
    assert torch.equal(raw(padded), codes)
    assert sum(padded.untyped_storage().tolist()) == codes.sum()


@pytest.mark.parametrize("scheme", ["mxfp8", "nvfp4", db.Scheme("fp4", 16, "e8m0")], ids=str)
@pytest.mark.parametrize("shape", [(5, 96), (3, 5, 96)])
@pytest.mark.parametrize("swizzle", [False, "rows"])
def test_each_matrix_gets_its_own_tiles(scheme, shape, swizzle):
    x = torch.randn(shape)
    tiled = with_tiled_scales(db.quantize(x, scheme, swizzle=swizzle), "a")
    assert torch.equal(raw(tiled.scale), raw(db.swizzle_scales(db.quantize(x, scheme).scale)))


def test_a_square_blocks_scale_is_repeated_for_its_rows():
    q = db.quantize(torch.randn(20, 96), db.Scheme("e4m3", (8, 32), "e8m0"))
    repeated = raw(q.scale).repeat_interleave(8, 0)[:20]
    assert torch.equal(raw(with_tiled_scales(q, "a").scale), db.swizzle_scales(repeated))


@pytest.mark.parametrize(
    ("offset", "step", "is_shared"), [(0, 1, True), (16, 1, True), (8, 1, False), (0, 2, False)]
)
def test_tiles_are_copied_only_if_they_are_misaligned_or_have_gaps(offset, step, is_shared):
    q = db.quantize(torch.randn(5, 96), "mxfp8", swizzle=True)
    moved = torch.empty(1100, dtype=torch.uint8)[offset::step][:512].copy_(raw(q.scale))
    scale = with_tiled_scales(db.QuantizedTensor(q.data, moved, "mxfp8", swizzled=True), "a").scale
    assert (scale.data_ptr() == moved.data_ptr()) is is_shared
    assert scale.is_contiguous() and torch.equal(raw(scale), moved)


@pytest.mark.parametrize(
    ("scheme", "shape", "axis", "message"),
    [
        ("fp8", (4, 64), -1, "b is fp8, and block-scaled tensor cores take"),
        (db.Scheme("e4m3", 32), (4, 64), -1, "tensor cores take"),
        (db.Scheme("int8", 32, "e8m0"), (4, 64), -1, "tensor cores take"),
        (db.Scheme("fp4", 32, "e4m3"), (4, 64), -1, "tensor cores take"),
        (db.Scheme("fp4", (32, 64), "e8m0"), (4, 64), -1, "tensor cores take"),
        ("mxfp8", (64, 4), 0, "blocks of b must run along K"),
        (db.Scheme("e4m3", (32, 32), "e8m0"), (64, 64), (1, 0), "must run along K"),
        ("mxfp8", (0, 64), -1, "TMA takes no empty tensor"),
    ],
    ids=str,
)
def test_what_tensor_cores_cannot_take_is_refused(scheme, shape, axis, message):
    with pytest.raises(db.DTypeBridgeError, match=message):
        with_tiled_scales(db.quantize(torch.ones(shape), scheme, axis), "b")
