"""Block scales in the 128 x 4 tiles that cuDNN and CUTLASS read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.storage import ceil_div, check_tensor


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


def unswizzle_scales(scales: Tensor, shape: Sequence[int]) -> Tensor:
    """The plain grid of this `shape`, from its swizzled scales in any shape."""
    codes = _bytes(scales)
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
