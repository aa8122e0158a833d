"""The sizes that kernels are built for. This is the one place where a size is rounded up."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, ceil_div
from dtype_bridge.tensors.views import shapes, slicing


def bucket(size: int) -> int:
    """1, 4, 8 and so on to 128, then four steps to each doubling: 27 sizes up to 4096."""
    if size <= 1:
        return size
    power = 1 << (size - 1).bit_length()
    return max(power, 4) if size <= 128 else ceil_div(size, power // 8) * (power // 8)


def buckets_up_to(size: int) -> list[int]:
    found = [1]
    while found[-1] < size:
        found.append(bucket(found[-1] + 1))
    return found


def override_size(rows: int) -> int:
    """What to build a kernel for that takes its number of rows at each call."""
    return 128 if rows <= 128 else max(4096, 1 << (rows - 1).bit_length())


def has_rows(x: Any) -> bool:
    """Whether an operand is a list of rows, whose scales do not depend on how many there are."""
    if not isinstance(x, QuantizedTensor):
        return bool(x.ndim)
    axes, rank = axes_of(x.axis), x.ndim
    by_tensor = not x.scheme.block and shapes.pack_along(x, axes[-1]) == 1
    tiles = len(x.scheme.block) == 2 and axes == (rank - 2, rank - 1)
    return bool(rank) and not x.batch_dims and (by_tensor or tiles or axes == (rank - 1,))


def as_matrix(x: Any) -> Any:
    """An operand that `has_rows`, as [rows, width]."""
    if x.ndim == 2:
        return x
    shape = torch.Size([math.prod(x.shape[:-1]), x.shape[-1]])
    if isinstance(x, Tensor):
        return x.reshape(shape)
    usual = len(x.scheme.block) == 1 and not x.swizzled and x.zero_point is None and shape[0]
    if usual and x.data.is_contiguous() and x.scale.is_contiguous():
        data, scale = x.data.view(shape[0], -1), x.scale.view(shape[0], -1)
        return x._with(data=data, scale=scale, shape=shape, axis=1)
    return shapes.regrouped(shapes.with_row_scales(x), shape)


def _filled(tensor: Tensor, rows: int, repeat: bool) -> Tensor:
    """A dense, aligned matrix. With `repeat`, the added rows are copies of the last one."""
    (count, width), start = tensor.shape, tensor.storage_offset() * tensor.itemsize
    if tensor.is_contiguous() and (start | tensor.data_ptr()) % 16 == 0:
        # The result of a padded call has room after its rows, so the next call copies nothing.
        has_room = start + rows * width * tensor.itemsize <= tensor.untyped_storage().nbytes()
        if rows == count and tensor.stride() == (width, 1):
            return tensor
        if rows <= count or (has_room and not repeat):
            return tensor.as_strided((rows, width), (width, 1))
    last = as_bytes(tensor)[-1:].expand(max(rows - count, 0), -1)
    joined = torch.cat([as_bytes(tensor)[:rows], last]).contiguous()
    return joined.view(tensor.dtype).as_strided((rows, width), (width, 1))


def _with_rows(x: Any, rows: int, repeat: bool) -> Any:
    if isinstance(x, Tensor):
        return _filled(as_matrix(x), rows, repeat)
    q = shapes.with_row_scales(as_matrix(x))
    if q.swizzled and repeat and rows > q.shape[0]:  # The zeros that pad a tile are no scales.
        return shapes.retiled(_with_rows(shapes.retiled(q, None), rows, repeat), 0)
    filled = {"data": _filled(q.data, rows, repeat)}
    if q.swizzled:
        bands = q.scale.reshape(ceil_div(q.shape[0], 128), -1)
        filled["scale"] = _filled(bands, ceil_div(rows, 128), False).view(-1)
    elif q.scheme.block:
        filled["scale"] = _filled(q.scale, rows, repeat)
        if q.zero_point is not None:
            filled["zero_point"] = _filled(q.zero_point, rows, repeat)
    if (
        q.shape[0] == rows
        and q.axis == 1
        and all(t is getattr(q, name) for name, t in filled.items())
    ):
        return q
    return q._with(shape=torch.Size([rows, q.shape[1]]), axis=1, **filled)


def with_rows(
    operands: tuple[Any, ...], places: Sequence[int], rows: int | None = None, repeat: bool = False
) -> tuple[Any, ...]:
    """With the operands at these places as dense matrices of `rows` rows, or else of a bucket's."""
    if not places:
        return operands
    rows = rows or bucket(math.prod(operands[places[0]].shape[:-1]))
    return tuple(
        [_with_rows(x, rows, repeat) if n in places else x for n, x in enumerate(operands)]
    )


def first_rows(result: Any, shape: Sequence[int]) -> Any:
    """The first rows of a matrix, in this shape and the same memory. A scalar stays as it is."""
    if result.shape == shape:
        return result
    rows = math.prod(shape[:-1])
    if isinstance(result, Tensor):
        return result[:rows].view(shape)
    if not result.swizzled:
        return shapes.regrouped(slicing.sliced(result, 0, 0, rows), shape)._with(_links=None)
    band = len(result.scale) // ceil_div(result.shape[0], 128)
    data, scale = (
        result.data[:rows].view(*shape[:-1], -1),
        result.scale[: ceil_div(rows, 128) * band],
    )
    return result._with(data=data, scale=scale, shape=torch.Size(shape), axis=len(shape) - 1)
