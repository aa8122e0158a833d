"""q[indices] = values, where tensors hold the indices."""

from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import Links, QuantizedBase, tensor_level_fields, tensor_names
from dtype_bridge.tensors.storage import as_bytes, check_tensor
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.slicing import IndexOutOfRangeError
from dtype_bridge.tensors.views.writing import check_unexpanded, overwrite


def _axes_taken(item: object) -> int:
    """Returns how many of a tensor's axes one item of an index stands for."""
    if isinstance(item, NoneType | EllipsisType):
        return 0
    if isinstance(item, slice):
        return 1
    indexes = torch.as_tensor(item)
    is_mask = indexes.dtype in (torch.bool, torch.uint8)
    return indexes.dim() if is_mask else 1


def _keeps_last_axis(items: tuple[object, ...], rank: int) -> bool:
    """Returns whether an index leaves the last of a tensor's `rank` axes whole, and still the last.

    For a matrix, `[rows]` and `[rows, :]` do. `[rows, 2:]` and `[..., columns]` do not.
    """
    last_item = items[-1]
    if isinstance(last_item, slice) and last_item == slice(None):
        return True
    # Axes that the index does not name come last, unless an ellipsis puts them earlier.
    leaves_axes_unnamed = sum([_axes_taken(item) for item in items]) < rank
    has_inner_ellipsis = any([isinstance(item, EllipsisType) for item in items[:-1]])
    return leaves_axes_unnamed and not has_inner_ellipsis


def _check_write(
    q: QuantizedBase, items: tuple[object, ...], value: QuantizedBase | Tensor
) -> None:
    """Refuses `q[items] = value` if it would split blocks or bytes, be lost, or drop a gradient.

    It also refuses a `q` that has swizzled scales, or tensor-level scales along leading axes.
    """
    is_quantized_by_rows = len(q.scheme.block) < 2 and q.axis == q.ndim - 1
    needs_whole_rows = shapes.depends_on_axis(q)  # It has blocks or packed codes.
    if needs_whole_rows and not (is_quantized_by_rows and _keeps_last_axis(items, q.ndim)):
        raise ArgumentError(
            f"In {q}, these indices would split blocks or bytes. They can take whole rows of a "
            "tensor that is quantized along its last axis."
        )
    # A copy was returned in place of a view, so a write to it would not reach the original.
    is_copy = q._links is not None and q._links.is_copy
    if q.swizzled or q.batch_dims or is_copy:
        raise ArgumentError(
            "A tensor that is swizzled, has batch_dims or is a copy takes no tensor of indices. "
            "Assign to integers and slices."
        )
    # A quantized tensor has a `_proxy` only while its gradient is being recorded.
    needs_gradient = value.requires_grad if isinstance(value, Tensor) else value._proxy is not None
    if torch.is_grad_enabled() and (needs_gradient or q._proxy is not None):
        raise ArgumentError("No gradient flows through a write at indices. Use torch.no_grad().")


def _copy_of_entries(
    q: QuantizedBase, items: tuple[Any, ...], indexed_fields: list[str], shared_fields: list[str]
) -> QuantizedBase:
    """Returns `q[items]` as a temporary to write into.

    The fields that `indexed_fields` names, such as "data", are indexed and copied. Those that
    `shared_fields` names are marked, so that a write checks them and does not change them.
    """
    try:
        copied_fields = {
            name: shapes.map_as_bytes(getattr(q, name), lambda tensor: tensor[items].contiguous())
            for name in indexed_fields
        }
    except IndexError as error:
        raise IndexOutOfRangeError(f"In shape {tuple(q.shape)}, {error}.") from error
    shape = copied_fields["data"].shape
    if shapes.is_packed(q):  # Then the last axis is whole, and `data` counts it in bytes.
        shape = torch.Size([*shape[:-1], q.shape[-1]])
    return q._with(
        **copied_fields, shape=shape, axis=len(shape) - 1, _links=Links(shared=tuple(shared_fields))
    )


def _broadcasts_to(value: Tensor, shape: torch.Size) -> bool:
    """Returns whether `value` can be expanded to this shape."""
    if value.dim() > len(shape):
        return False
    from_the_end = zip(value.shape[::-1], shape[::-1], strict=False)
    return all([size in (1, wanted) for size, wanted in from_the_end])


def _store_entries(
    q: QuantizedBase, items: tuple[Any, ...], entries: QuantizedBase, fields: list[str]
) -> None:
    """Writes these fields of `entries` to those of `q`, at the index `items`."""
    targets = [getattr(q, name) for name in fields]
    check_unexpanded(targets)
    for name, target in zip(fields, targets, strict=True):
        as_bytes(target)[items] = as_bytes(getattr(entries, name))
    if not torch.compiler.is_compiling():  # Autograd did not see the writes to the views as bytes.
        torch.autograd.graph.increment_version(targets)


def scatter(q: QuantizedBase, index: object, value: QuantizedBase | Tensor) -> None:
    """Does `q[index] = value`, for an index that holds tensors.

    It copies the indexed entries, overwrites the copy with all the checks of `copy_`, and then
    stores the codes and scales of the copy back in `q`.
    """
    if not isinstance(value, QuantizedBase):
        check_tensor(value, "value")
    items = index if isinstance(index, tuple) else (index,)
    _check_write(q, items, value)
    fields = tensor_names(q.scheme)
    # The index applies to the codes, and to the scales and zero points of blocks.
    indexed_fields = [name for name in fields if name not in tensor_level_fields(q.scheme)]
    # A shared field also serves values that are not written, so it is kept. These are the
    # tensor-level scales, and any that `q`, as a slice, shares with the rest of its tensor.
    shared_before = q._links.shared if q._links else ()
    shared_fields = [name for name in fields if name not in indexed_fields or name in shared_before]
    written_fields = [name for name in indexed_fields if name not in shared_fields]

    entries = _copy_of_entries(q, items, indexed_fields, shared_fields)
    if isinstance(value, Tensor) and _broadcasts_to(value, entries.shape):
        value = value.expand(entries.shape)
    overwrite(entries, value)
    _store_entries(q, items, entries, written_fields)
