"""Cuts and pads operands to the sizes that kernels are built for."""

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


def buckets_up_to(size: int) -> list[int]:
    sizes = [1]
    while sizes[-1] < size:
        sizes.append(bucket(sizes[-1] + 1))
    return sizes


def override_size(rows: int) -> int:
    """Returns what to build a kernel for that takes its number of rows at each call."""
    return 128 if rows <= 128 else max(4096, 1 << (rows - 1).bit_length())


def has_rows(x: Operand) -> bool:
    """Returns whether an operand is a list of rows, whose scales do not depend on their number."""
    if not isinstance(x, QuantizedTensor):
        return x.ndim > 0
    if x.ndim == 0 or x.batch_dims:
        return False
    axes, last = axes_of(x.axis), x.ndim - 1
    has_one_scale = not x.scheme.block and shapes.pack_along(x, axes[-1]) == 1
    has_tiles = len(x.scheme.block) == 2 and axes == (last - 1, last)
    return has_one_scale or has_tiles or axes == (last,)


def as_matrix(x: _OperandT) -> _OperandT:
    """Returns an operand that `has_rows` as [rows, width]."""
    if x.ndim == 2:
        return x
    rows = math.prod(x.shape[:-1])
    shape = torch.Size([rows, x.shape[-1]])
    if isinstance(x, Tensor):
        return x.reshape(shape)
    has_plain_blocks = len(x.scheme.block) == 1 and not x.swizzled and x.zero_point is None
    if rows and has_plain_blocks and x.data.is_contiguous() and x.scale.is_contiguous():
        return x._with(
            data=x.data.view(rows, -1), scale=x.scale.view(rows, -1), shape=shape, axis=1
        )
    return shapes.regrouped(shapes.with_row_scales(x), shape)


def _filled(matrix: Tensor, rows: int, with_copies: bool) -> Tensor:
    """Returns a dense, aligned matrix. `with_copies` makes the added rows copies of the last."""
    count, width = matrix.shape
    start = matrix.storage_offset() * matrix.itemsize
    if matrix.is_contiguous() and start % 16 == 0 and matrix.data_ptr() % 16 == 0:
        if rows == count and matrix.stride() == (width, 1):
            return matrix
        # The result of a padded call has room after its rows, so the next call copies nothing.
        has_room = start + rows * width * matrix.itemsize <= matrix.untyped_storage().nbytes()
        if rows <= count or (has_room and not with_copies):
            return matrix.as_strided((rows, width), (width, 1))
    added_rows = as_bytes(matrix)[-1:].expand(max(rows - count, 0), -1)
    joined = torch.cat([as_bytes(matrix)[:rows], added_rows]).contiguous()
    return joined.view(matrix.dtype).as_strided((rows, width), (width, 1))


def _quantized_with_rows(x: QuantizedTensor, rows: int, with_copies: bool) -> QuantizedTensor:
    q = shapes.with_row_scales(as_matrix(x))
    count, width = q.shape
    if q.swizzled and with_copies and rows > count:  # The zeros that pad a tile are no scales.
        return shapes.retiled(_quantized_with_rows(shapes.retiled(q, None), rows, with_copies), 0)
    filled = {"data": _filled(q.data, rows, with_copies)}
    if q.swizzled:
        bands = q.scale.reshape(ceil_div(count, 128), -1)
        filled["scale"] = _filled(bands, ceil_div(rows, 128), with_copies=False).view(-1)
    elif q.scheme.block:
        filled["scale"] = _filled(q.scale, rows, with_copies)
        if q.zero_point is not None:
            filled["zero_point"] = _filled(q.zero_point, rows, with_copies)
    is_unchanged = all(tensor is getattr(q, name) for name, tensor in filled.items())
    if is_unchanged and count == rows and q.axis == 1:
        return q
    return q._with(shape=torch.Size([rows, width]), axis=1, **filled)


def with_rows(x: _OperandT, rows: int, with_copies: bool = False) -> _OperandT:
    """Returns an operand that `has_rows` as a dense matrix, cut or padded to so many rows."""
    if isinstance(x, Tensor):
        return _filled(as_matrix(x), rows, with_copies)
    return _quantized_with_rows(x, rows, with_copies)


def all_with_rows(
    operands: _OperandsT, places: Sequence[int], rows: int | None = None, with_copies: bool = False
) -> _OperandsT:
    """Applies `with_rows` to the operands at these places. `rows` is by default a bucket's."""
    if not places:
        return operands
    rows = rows or bucket(math.prod(operands[0].shape[:-1]))
    resized = [
        with_rows(x, rows, with_copies) if x is not None and place in places else x
        for place, x in enumerate(operands)
    ]
    return typing.cast(_OperandsT, tuple(resized))


def first_rows(result: Operand, shape: Sequence[int]) -> Operand:
    """Returns the first rows of a matrix, in this shape and the same memory. A scalar stays."""
    if result.shape == shape:
        return result
    rows = math.prod(shape[:-1])
    if isinstance(result, Tensor):
        return result[:rows].view(shape)
    if not result.swizzled:
        return shapes.regrouped(slicing.sliced(result, 0, 0, rows), shape)._with(_links=None)
    scales_per_band = len(result.scale) // ceil_div(result.shape[0], 128)
    return result._with(
        data=result.data[:rows].view(*shape[:-1], -1),
        scale=result.scale[: ceil_div(rows, 128) * scales_per_band],
        shape=torch.Size(shape),
        axis=len(shape) - 1,
    )
