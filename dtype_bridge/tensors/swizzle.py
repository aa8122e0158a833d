"""Block scales in the 128 x 4 tiles that cuDNN and CUTLASS read.

A grid is the plain [rows, columns] array of scales, and swizzling stores it tile after tile. A
tile's 128 rows are 4 groups of 32, and its bytes are ordered [row in a group, group, column].
CUTLASS calls a tile an atom.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.storage import as_bytes, ceil_div, check_tensor

TILE_ROWS = 128
_TILE_COLUMNS = 4
# A tile's rows are stored interleaved, as 4 groups of 32: 0, 32, 64, 96, 1, 33 and so on.
_GROUPS = 4
_GROUP_ROWS = 32
_TILE_SHAPE = _GROUP_ROWS, _GROUPS, _TILE_COLUMNS  # In the order of its bytes.


def _rows_and_columns(shape: Sequence[int]) -> tuple[int, int]:
    """Returns the last two sizes. A vector is one row, and a scalar one entry."""
    rows, columns = (1, 1, *shape)[-2:]
    return rows, columns


def padded_grid(rows: int, columns: int) -> tuple[int, int]:
    """Returns the rows and columns of scales, rounded up to whole tiles."""
    return ceil_div(rows, TILE_ROWS) * TILE_ROWS, ceil_div(columns, _TILE_COLUMNS) * _TILE_COLUMNS


def swizzled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape `[..., bytes]` that a grid `[..., rows, columns]` has once swizzled."""
    padded_rows, padded_columns = padded_grid(*_rows_and_columns(shape))
    return (*shape[:-2], padded_rows * padded_columns)


def _checked_bytes(scales: Tensor) -> Tensor:
    """Returns 8-bit scales as uint8, and refuses any others."""
    check_tensor(scales, "scales")
    if scales.dtype.itemsize != 1:
        raise ArgumentError(f"Only 8-bit scales are swizzled, but these are {scales.dtype}.")
    return scales.detach().view(torch.uint8)


def swizzle_scales(scales: Tensor) -> Tensor:
    """Lays out 8-bit scales `[..., rows, columns]` in tiles, padded with zeros: `[..., bytes]`."""
    codes = _checked_bytes(scales)
    rows, columns = _rows_and_columns(scales.shape)
    padded_rows, padded_columns = padded_grid(rows, columns)
    batch = math.prod(scales.shape[:-2])
    padded = codes.new_zeros(batch, padded_rows, padded_columns)
    padded[:, :rows, :columns] = codes.reshape(batch, rows, columns)
    # The four scales of a tile's row move together, so they are moved as one word.
    words = padded.view(-1).view(torch.int32)
    words = words.view(
        batch, padded_rows // TILE_ROWS, _GROUPS, _GROUP_ROWS, padded_columns // _TILE_COLUMNS
    )
    # [batch, tile row, group, row, tile column] becomes [batch, tile row, tile column, row, group].
    tiles = words.transpose(2, 4).reshape(-1).view(torch.uint8)
    return tiles.view(swizzled_shape(scales.shape)).view(scales.dtype)


def as_atoms(tiles: Tensor, grid_shape: Sequence[int]) -> Tensor:
    """Views swizzled scales as CUTLASS does: (32, 4, rows / 128, 4, blocks / 4, batch)."""
    *batch, rows, columns = (1, 1, *grid_shape)  # A vector is one row, and a scalar one entry.
    tile_counts = ceil_div(rows, TILE_ROWS), ceil_div(columns, _TILE_COLUMNS)
    # Its axes are [batch, tile row, tile column, row in a group, group, column in a tile].
    in_memory = as_bytes(tiles).reshape(math.prod(batch), *tile_counts, *_TILE_SHAPE)
    return in_memory.permute(3, 4, 1, 5, 2, 0).view(tiles.dtype)


def _is_permuted(tensor: Tensor) -> bool:
    """Returns whether the strides of a view ever grow from one axis to the next."""
    # Axes of size 1 and expanded axes say nothing about the order.
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [stride for size, stride in sizes_and_strides if size > 1 and stride != 0]
    return any([outer < inner for outer, inner in itertools.pairwise(strides)])


def in_tile_order(tiles: Tensor) -> Tensor:
    """Returns a view of swizzled scales that flattens to the bytes of the tiles in their order.

    CUTLASS's view of atoms, (32, 4, rows / 128, 4, blocks / 4) with or without a last batch axis,
    is permuted back. Any other permuted view is refused, and the rest are returned as they are.
    """
    shape = tuple(tiles.shape)
    # In that view, the axes 0, 1 and 3 lie within a tile, and have the sizes 32, 4 and 4.
    has_shape_of_atoms = len(shape) in (5, 6) and (shape[0], shape[1], shape[3]) == _TILE_SHAPE
    if has_shape_of_atoms and len(shape) == 6:
        # The axes become [batch, tile row, tile column, row in a group, group, column in a tile].
        return tiles.permute(5, 2, 4, 0, 1, 3)
    if has_shape_of_atoms:
        # A contiguous (32, 4, 32, 4, 4) is ambiguous, and is read as 32 x 4 unpermuted tiles.
        is_in_order_already = shape[2:] == _TILE_SHAPE and tiles.is_contiguous()
        if not is_in_order_already:
            return tiles.permute(2, 4, 0, 1, 3)  # The same order, with no batch axis.
    if tiles.numel() and _is_permuted(tiles):
        raise ArgumentError(
            f"These swizzled scales are a permuted view, with shape {shape} and strides "
            f"{tiles.stride()}, so the order of their tiles is unclear. Pass them in the order of "
            "their memory, or as the six-dimensional view of atoms."
        )
    return tiles


def unswizzle_scales(scales: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes `swizzle_scales`: returns the plain grid of `shape` `[..., rows, columns]`.

    The tiles may be flat, be CUTLASS's view of atoms, or have any shape that holds their bytes in
    order. The padding is dropped.
    """
    codes = _checked_bytes(scales)
    if tuple(codes.shape) != swizzled_shape(shape):
        codes = in_tile_order(codes)  # It may be CUTLASS's permuted view of the atoms.
    if any(size < 0 for size in shape) or scales.numel() != math.prod(swizzled_shape(shape)):
        raise ArgumentError(
            f"Scales of shape {tuple(shape)} do not swizzle to {scales.numel()} bytes. "
            "Pass the shape of the grid of scales, not that of the values."
        )
    rows, columns = _rows_and_columns(shape)
    padded_rows, padded_columns = padded_grid(rows, columns)
    batch = math.prod(shape[:-2])
    tiles = codes.reshape(
        batch, padded_rows // TILE_ROWS, padded_columns // _TILE_COLUMNS, *_TILE_SHAPE
    )
    # After the transpose, the axes are [batch, tile row, group, row, tile column, column].
    grid = tiles.transpose(2, 4).reshape(batch, padded_rows, padded_columns)[:, :rows, :columns]
    return grid.reshape(tuple(shape)).contiguous().view(scales.dtype)
