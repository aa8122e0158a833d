"""q[indices] = values, where tensors hold the indices."""

from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import TENSORS, Links, QuantizedBase
from dtype_bridge.tensors.storage import as_bytes, check_tensor, format_of
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.slicing import IndexOutOfRangeError
from dtype_bridge.tensors.views.writing import check_unexpanded, overwrite


def _axes_taken(item: Any) -> int:
    if isinstance(item, NoneType | EllipsisType):
        return 0
    if isinstance(item, slice):
        return 1
    indexes = torch.as_tensor(item)
    return indexes.dim() if indexes.dtype in (torch.bool, torch.uint8) else 1


def _keeps_last_axis(items: tuple[Any, ...], rank: int) -> bool:
    """Whether it stays whole, and is still the last."""
    taken, last = sum([_axes_taken(item) for item in items]), items[-1]
    has_ellipsis = any([isinstance(item, EllipsisType) for item in items])
    if taken < rank and (not has_ellipsis or isinstance(last, EllipsisType)):
        return True
    return isinstance(last, slice) and last == slice(None)


def _check(q: QuantizedBase, items: tuple[Any, ...], value: QuantizedBase | Tensor) -> None:
    has_rows = bool(q.scheme.block) or format_of(q.scheme.element).bits < 8
    takes_rows = len(q.scheme.block) < 2 and q.axis == q.ndim - 1
    if has_rows and not (takes_rows and _keeps_last_axis(items, q.ndim)):
        raise ArgumentError(
            f"In {q}, these indices would split blocks or bytes. They can take whole rows of a "
            "tensor that is quantized along its last axis."
        )
    if q.swizzled or q.batch_dims or (q._links is not None and q._links.is_copy):
        raise ArgumentError(
            "A tensor that is swizzled, has batch_dims or is a copy takes no tensor of indices. "
            "Assign to integers and slices."
        )
    is_learned = value.requires_grad if isinstance(value, Tensor) else value._proxy is not None
    if torch.is_grad_enabled() and (is_learned or q._proxy is not None):
        raise ArgumentError("No gradient flows through a write at indices. Use torch.no_grad().")


def scatter(q: QuantizedBase, index: Any, value: QuantizedBase | Tensor) -> None:
    """Writes into a copy of those entries, with all the checks of `copy_`, and stores that."""
    if not isinstance(value, QuantizedBase):
        check_tensor(value, "value")
    items = index if isinstance(index, tuple) else (index,)
    _check(q, items, value)
    names = [name for name in TENSORS if getattr(q, name) is not None]
    gridded = ["data", "scale", "zero_point"] if q.scheme.block else ["data"]
    indexed = [name for name in names if name in gridded]
    try:
        entries = {
            name: shapes.on_bytes(getattr(q, name), lambda t: t[items].contiguous())
            for name in indexed
        }
    except IndexError as error:
        raise IndexOutOfRangeError(f"In shape {tuple(q.shape)}, {error}.") from error
    shape = entries["data"].shape
    if format_of(q.scheme.element).bits < 8:
        shape = torch.Size([*shape[:-1], q.shape[-1]])
    already_shared = q._links.shared if q._links else ()
    shared = tuple([name for name in names if name not in indexed or name in already_shared])
    part = q._with(**entries, shape=shape, axis=len(shape) - 1, _links=Links(shared=shared))
    if isinstance(value, Tensor) and value.dim() <= len(shape):
        fits = [size in (1, own) for size, own in zip(value.shape[::-1], shape[::-1], strict=False)]
        value = value.expand(shape) if all(fits) else value
    overwrite(part, value)

    written = [name for name in indexed if name not in shared]
    targets = [getattr(q, name) for name in written]
    check_unexpanded(targets)
    for name, target in zip(written, targets, strict=True):
        as_bytes(target)[items] = as_bytes(getattr(part, name))
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(targets)
