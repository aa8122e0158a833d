"""Cuts and pads operands to the sizes that kernels are built for.

A bucket is such a size: a number of rows, rounded up. A quantized operand's `data` has its codes,
and its `scale` has a scale for each block of them. A tile is a 2-D block. Swizzled scales are flat,
in the order that tensor cores read. `x._with(...)` gives x with some fields replaced, unchecked.
"""

import math
import typing
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.row_buckets import bucket
from dtype_bridge.tensors.storage import as_bytes, ceil_div
from dtype_bridge.tensors.views import shapes, slicing

_OperandsT = TypeVar("_OperandsT", bound=Operands)
_OperandT = TypeVar("_OperandT", Tensor, QuantizedTensor, Operand)
_ALIGNMENT = 16  # In bytes. Kernels want their buffers to start at a multiple of it.
_BAND_ROWS = 128  # Swizzled scales lie in bands, each of which serves so many rows.


def buckets_up_to(size: int) -> list[int]:
    """Returns the bucket of every number of rows from 1 to `size`, each once: [1, 4, 8] for 5."""
    sizes = [1]
    while sizes[-1] < size:
        sizes.append(bucket(sizes[-1] + 1))
    return sizes


def override_size(rows: int) -> int:
    """Returns the rows to build a kernel for, if it takes its number of rows at each call.

    There are few such sizes, so few kernels: 128, and then the powers of two from 4096 up.
    """
    if rows <= 128:
        return 128
    next_power_of_two = 1 << (rows - 1).bit_length()
    return max(4096, next_power_of_two)


def is_matrix_of_rows(x: Operand) -> bool:
    """Returns whether an operand [..., width] can be taken as a matrix, and cut or padded by rows.

    A quantized one can if it has one scale, blocks along its last axis, or tiles on its last two.
    A scalar cannot, nor can a batch whose entries each have their own tensor-level scale.
    """
    if not isinstance(x, QuantizedTensor):
        return x.ndim > 0
    if x.ndim == 0 or x.batch_dims:  # `batch_dims` counts the leading axes of such a batch.
        return False
    quantized_axes = axes_of(x.axis)  # Always a tuple: (1,) for the axis 1.
    last = x.ndim - 1
    # Under one scale any axis will do, unless codes share bytes along it, as those of 4 bits do.
    has_one_scale = not x.scheme.block and shapes.pack_size_along(x, quantized_axes[-1]) == 1
    has_tiles = len(x.scheme.block) == 2 and quantized_axes == (last - 1, last)
    runs_along_rows = quantized_axes == (last,)
    return has_one_scale or has_tiles or runs_along_rows


def as_matrix(x: _OperandT) -> _OperandT:
    """Returns x [..., width] as [rows, width]. `is_matrix_of_rows(x)` has to hold."""
    if x.ndim == 2:
        return x
    rows = math.prod(x.shape[:-1])
    shape = torch.Size([rows, x.shape[-1]])
    if isinstance(x, Tensor):
        return x.reshape(shape)
    # 1-D blocks, with unswizzled scales and no zero point.
    has_plain_blocks = len(x.scheme.block) == 1 and not x.swizzled and x.zero_point is None
    # In the usual case, each row has its own run of codes and of scales, so both are just viewed
    # as matrices. With no rows, `view` could not infer the width.
    if rows and has_plain_blocks and x.data.is_contiguous() and x.scale.is_contiguous():
        data = x.data.view(rows, -1)
        scale = x.scale.view(rows, -1)
        return x._with(data=data, scale=scale, shape=shape, axis=1)
    # Any other takes the general reshape, once a tile's scale is repeated for each of its rows.
    return shapes.reshaped_sharing_codes(shapes.with_row_scales(x), shape)


def _matrix_with_rows(matrix: Tensor, rows: int, with_copies: bool) -> Tensor:
    """Returns the matrix cut or padded to `rows` rows, dense and aligned: a view if one will do.

    Added rows may hold anything, unless `with_copies` asks for copies of the last row.
    """
    own_rows, width = matrix.shape
    dense_strides = width, 1
    start_byte = matrix.storage_offset() * matrix.itemsize
    # A meta tensor has no address, so its offset is looked at too.
    is_aligned = start_byte % _ALIGNMENT == 0 and matrix.data_ptr() % _ALIGNMENT == 0
    if is_aligned and matrix.is_contiguous():  # A view may then do.
        if rows == own_rows and matrix.stride() == dense_strides:
            return matrix
        # The result of a padded call has room after its rows, so the next call copies nothing.
        end_byte = start_byte + rows * width * matrix.itemsize
        has_room = end_byte <= matrix.untyped_storage().nbytes()
        can_grow_in_place = has_room and not with_copies
        if rows <= own_rows or can_grow_in_place:
            return matrix.as_strided((rows, width), dense_strides)

    # No view will do, so the rows are copied, and the last is repeated for any that are added.
    stored = as_bytes(matrix)  # torch cannot join every low-precision dtype.
    added_count = max(rows - own_rows, 0)
    added_rows = stored[-1:].expand(added_count, -1)
    joined = torch.cat([stored[:rows], added_rows]).contiguous()
    # `as_strided` gives dense strides even to an axis of size 1, whose stride torch leaves free.
    return joined.view(matrix.dtype).as_strided((rows, width), dense_strides)


def _quantized_with_rows(x: QuantizedTensor, rows: int, with_copies: bool) -> QuantizedTensor:
    """Returns x as a matrix, cut or padded to so many rows.

    It resizes the codes, and the scales and zero points if each row has its own. Added rows may
    hold anything, unless `with_copies` asks for copies of the last row.
    """
    q = shapes.with_row_scales(as_matrix(x))  # A tile's scale is repeated for each of its rows.
    own_rows, width = q.shape
    if q.swizzled and with_copies and rows > own_rows:
        # Swizzled scales hold zeros past the last row, where the added rows need copies of its
        # scales. So they are unswizzled, padded and swizzled again.
        unswizzled = shapes.with_plain_scales(q)
        resized = _quantized_with_rows(unswizzled, rows, with_copies)
        return shapes.with_scale_tiles(resized, 0)  # 0 swizzles the scales as one matrix.

    data = _matrix_with_rows(q.data, rows, with_copies)
    scale = q.scale  # One scale or zero point for the whole tensor stays as it is.
    zero_point = q.zero_point
    if q.swizzled:  # The scales are flat, and are cut or padded by whole bands.
        bands = scale.reshape(ceil_div(own_rows, _BAND_ROWS), -1)
        scale = _matrix_with_rows(bands, ceil_div(rows, _BAND_ROWS), with_copies=False).view(-1)
    elif q.scheme.block:  # Each row has its own.
        scale = _matrix_with_rows(scale, rows, with_copies)
        if zero_point is not None:
            zero_point = _matrix_with_rows(zero_point, rows, with_copies)

    is_unchanged = data is q.data and scale is q.scale and zero_point is q.zero_point
    if is_unchanged and q.axis == 1:  # The result is always quantized along its width, axis 1.
        return q
    shape = torch.Size([rows, width])
    return q._with(data=data, scale=scale, zero_point=zero_point, shape=shape, axis=1)


def resized_to_rows(x: _OperandT, rows: int, with_copies: bool = False) -> _OperandT:
    """Returns x [..., width] as a dense matrix [rows, width], with rows cut off or added.

    `is_matrix_of_rows(x)` has to hold. Added rows may hold anything, unless `with_copies` asks for
    copies of the last row.
    """
    if isinstance(x, Tensor):
        return _matrix_with_rows(as_matrix(x), rows, with_copies)
    return _quantized_with_rows(x, rows, with_copies)


def all_with_rows(
    operands: _OperandsT, places: Sequence[int], rows: int | None = None, with_copies: bool = False
) -> _OperandsT:
    """Returns the operands, with those at the indexes `places` cut or padded to [rows, width].

    `rows` is by default the first operand's number of rows, rounded up to its bucket. Added rows
    may hold anything, unless `with_copies` asks for copies of the last row.
    """
    if not places:
        return operands
    rows = rows or bucket(math.prod(operands[0].shape[:-1]))
    resized = [
        resized_to_rows(x, rows, with_copies) if x is not None and place in places else x
        for place, x in enumerate(operands)
    ]
    return typing.cast(_OperandsT, tuple(resized))


def first_rows(result: Operand, shape: Sequence[int]) -> Operand:
    """Cuts the padding rows off a kernel's result, and returns the rest in `shape`, with no copy.

    For a result [8, N] and the shape [2, 3, N], it keeps 6 rows. A result that has the shape
    already, such as an amax, is returned as it is.
    """
    if result.shape == shape:
        return result
    rows = math.prod(shape[:-1])
    if isinstance(result, Tensor):
        return result[:rows].view(shape)
    if not result.swizzled:
        kept_rows = slicing.sliced(result, 0, 0, rows)  # Along axis 0, from 0 to `rows`.
        # `_links` would keep the slice tied to `result` as a view, but nobody else holds `result`.
        return shapes.reshaped_sharing_codes(kept_rows, shape)._with(_links=None)
    # Swizzled scales lie in one band for each 128 rows, and only whole bands can be cut off.
    # The scales are flat, so the kept bands are a prefix of them.
    scales_per_band = len(result.scale) // ceil_div(result.shape[0], _BAND_ROWS)
    kept_bands = ceil_div(rows, _BAND_ROWS)
    return result._with(
        data=result.data[:rows].view(*shape[:-1], -1),
        scale=result.scale[: kept_bands * scales_per_band],
        shape=torch.Size(shape),
        axis=len(shape) - 1,
    )
