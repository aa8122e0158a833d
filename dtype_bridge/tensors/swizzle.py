"""Block scales in the 128 x 4 tiles that cuDNN and CUTLASS read."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.storage import as_bytes, ceil_div, check_tensor


def padded_grid(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, 128) * 128, ceil_div(columns, 4) * 4


def swizzled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    rows, columns = padded_grid(*(1, 1, *shape)[-2:])
    return (*shape[:-2], rows * columns)


def _bytes(scales: Tensor) -> Tensor:
    check_tensor(scales, "scales")
    if scales.dtype.itemsize != 1:
        raise ArgumentError(f"Only 8-bit scales are swizzled, but these are {scales.dtype}.")
    return scales.detach().view(torch.uint8)


def swizzle_scales(scales: Tensor) -> Tensor:
    """Lays out 8-bit scales `[..., rows, columns]` in tiles, padded with zeros: `[..., bytes]`."""
    codes = _bytes(scales)
    rows, columns = (1, 1, *scales.shape)[-2:]
    height, width = padded_grid(rows, columns)
    batch = math.prod(scales.shape[:-2])
    padded = codes.new_zeros(batch, height, width)
    padded[:, :rows, :columns] = codes.reshape(batch, rows, columns)
    # The four scales of a tile's row move together, so they are moved as one word.
    words = padded.view(-1).view(torch.int32).view(batch, height // 128, 4, 32, width // 4)
    tiles = words.permute(0, 1, 4, 3, 2).reshape(-1).view(torch.uint8)
    return tiles.view(swizzled_shape(scales.shape)).view(scales.dtype)


def as_atoms(tiles: Tensor, grid_shape: Sequence[int]) -> Tensor:
    """Views swizzled scales as CUTLASS does: (32, 4, rows / 128, 4, blocks / 4, batch)."""
    *batch, rows, columns = (1, 1, *grid_shape)
    in_memory = math.prod(batch), ceil_div(rows, 128), ceil_div(columns, 4), 32, 4, 4
    return as_bytes(tiles).reshape(in_memory).permute(3, 4, 1, 5, 2, 0).view(tiles.dtype)


def in_tile_order(tiles: Tensor) -> Tensor:
    """Returns swizzled scales in a shape whose order of indexes is that of the tiles' bytes."""
    shape = tuple(tiles.shape)
    if len(shape) in (5, 6) and (shape[0], shape[1], shape[3]) == (32, 4, 4):
        # Without the batch axis, the bytes in their own order could have this shape too.
        if len(shape) == 6:
            return tiles.permute(5, 2, 4, 0, 1, 3)
        if shape[2:] != (32, 4, 4) or not tiles.is_contiguous():
            return tiles.permute(2, 4, 0, 1, 3)
    strides = [
        stride
        for size, stride in zip(shape, tiles.stride(), strict=True)
        if size > 1 and stride != 0
    ]
    if tiles.numel() and any([outer < inner for outer, inner in itertools.pairwise(strides)]):
        raise ArgumentError(
            f"These swizzled scales are a permuted view, with shape {shape} and strides "
            f"{tiles.stride()}, so the order of their tiles is unclear. Pass them in the order of "
            "their memory, or as the six-dimensional view of atoms."
        )
    return tiles


def unswizzle_scales(scales: Tensor, shape: Sequence[int]) -> Tensor:
    """The plain grid of this `shape`, from its swizzled scales: flat, as atoms, or in any shape."""
    codes = _bytes(scales)
    if tuple(codes.shape) != swizzled_shape(shape):
        codes = in_tile_order(codes)
    if any(size < 0 for size in shape) or scales.numel() != math.prod(swizzled_shape(shape)):
        raise ArgumentError(
            f"Scales of shape {tuple(shape)} do not swizzle to {scales.numel()} bytes. "
            "Pass the shape of the grid of scales, not that of the values."
        )
    rows, columns = (1, 1, *shape)[-2:]
    height, width = padded_grid(rows, columns)
    batch = math.prod(shape[:-2])
    tiles = codes.reshape(batch, height // 128, width // 4, 32, 4, 4).transpose(2, 4)
    grid = tiles.reshape(batch, height, width)[:, :rows, :columns]
    return grid.reshape(tuple(shape)).contiguous().view(scales.dtype)
