"""A QuantizedTensor as a pytree, whose leaves are its codes and scales.

Its spec (scheme, shape, axis, dtype and whether the scales are swizzled) is the pytree's context.
The packed axis is the last quantized axis, along which codes of fewer than 8 bits share bytes.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import GetAttrKey, is_exporting, register_pytree_node
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import Links, Quantized, QuantizedBase, tensor_names
from dtype_bridge.tensors.layout import as_axis, axes_of, layout_of, packed_shape
from dtype_bridge.tensors.spec import QuantizedSpec, spec_from_numbers, spec_to_numbers
from dtype_bridge.tensors.storage import as_saved, format_of, from_saved, packed_bytes
from dtype_bridge.tensors.views.shapes import (
    noting_shared_scales,
    packed_axis_of,
    tile_batch_dims_of,
)


@dataclass(frozen=True)
class _Context:
    spec: QuantizedSpec
    links: Links | None = field(compare=False)  # Two structures are equal whatever these are.
    # The leaves of an exported program are bytes, since torch cannot save FP4 or E8M0.
    is_exported: bool = field(default=False, compare=False)


def _flatten(q: QuantizedBase) -> tuple[list[Any], _Context]:
    """Returns the leaves, and the context that rebuilds `q`. Export gets dtypes it can save."""
    leaves = [getattr(q, name) for name in tensor_names(q.scheme)]
    is_exported = is_exporting()
    if is_exported:
        leaves = [as_saved(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return leaves, _Context(q._spec, q._links, is_exported)


def _flatten_with_keys(q: QuantizedBase) -> tuple[list[Any], _Context]:
    leaves, context = _flatten(q)
    keys = map(GetAttrKey, tensor_names(q.scheme))
    return list(zip(keys, leaves, strict=True)), context


def _parts_agree(q: QuantizedBase) -> bool:
    """Returns whether the codes, scales and zero points have the shapes that the spec calls for."""
    # Swizzled scales are [*batch, bytes]. This is the rank of that batch, or None if plain.
    tiled_batch_rank = tile_batch_dims_of(q)
    # `batch_dims` is read from the rank of a scale too. Those axes have to precede the quantized
    # ones, and the batch of tiles has to leave an axis for the matrix.
    scales_have_too_many_axes = (
        q.batch_dims > min(axes_of(q.axis)) or (tiled_batch_rank or 0) >= q.ndim
    )
    if scales_have_too_many_axes:
        return False
    layout = layout_of(q.shape, q.scheme, q.axis, q.batch_dims, tiled_batch_rank)
    parts_and_shapes = [
        (q.data, layout.data),  # The shape of the packed bytes.
        (q.scale, layout.scale_shape(q.swizzled)),
        (q.zero_point, layout.grid),  # The shape of the unswizzled scales.
        (q.global_scale, tuple(q.shape[: q.batch_dims])),
    ]
    return all(part is None or tuple(part.shape) == shape for part, shape in parts_and_shapes)


def _with_shape_of_codes(q: Quantized) -> Quantized | None:
    """Returns `q` with the shape and axis that its codes imply, or None if the axis is gone.

    A `tree_map` has replaced `q.data`, while `q.shape` and `q.axis` still describe the old codes.
    If 4-bit values [8, 4, 32] with axis 2 now have the bytes [4, 16], they are [4, 32] with axis 1.
    """
    old_shape = q.shape or (1,)  # A scalar is held as a vector.
    added_axes = q.data.dim() - len(old_shape)
    # Axes come and go at the front, so `added_axes` shifts the rest. It may be negative.
    axes = [axis + added_axes for axis in axes_of(q.axis)]
    if min(axes) < 0:
        return None
    # The shape is that of the codes, except that they count the packed axis in bytes.
    new_packed_axis = axes[-1]
    bits = format_of(q.scheme.element).bits
    old_code_count = old_shape[packed_axis_of(q)]
    byte_count = q.data.shape[new_packed_axis]
    shape = list(q.data.shape)
    if byte_count == packed_bytes(old_code_count, bits):  # Then any padding is still padding.
        shape[new_packed_axis] = old_code_count
    else:
        shape[new_packed_axis] = byte_count * 8 // bits
    return q._with(shape=torch.Size(shape), axis=as_axis(axes), _links=None)


def _cuts_tiles(q: QuantizedBase, old_shape: Sequence[int]) -> bool:
    """Returns whether `q` differs from `old_shape` along an axis that its scale tiles cover.

    Tiles are padded, so 100 rows and 90 rows have as many bytes of scales, and the shape of the
    scales cannot show such a cut. The first `tiled_batch_rank` axes only count sets of tiles, and
    may change. It returns False for plain scales.
    """
    tiled_batch_rank = tile_batch_dims_of(q)
    if tiled_batch_rank is None:
        return False
    # Leading axes may have been added or removed, so the shapes are compared from the end.
    tiled_sizes = list(q.shape[tiled_batch_rank:])
    return tiled_sizes != list(old_shape[len(old_shape) - len(tiled_sizes) :])


def _misfit_error(q: QuantizedBase) -> ArgumentError:
    """Returns the error for leaves that make no tensor of the scheme."""
    return ArgumentError(
        f"Codes of shape {tuple(q.data.shape)} and scales of shape {tuple(q.scale.shape)} make no "
        f"{q.scheme} tensor. Index, split or reshape the QuantizedTensor itself."
    )


def _fitted_to_leaves(q: Quantized, may_be_cut: bool) -> Quantized:
    """Returns `q` with its `shape` and `axis` updated to match its codes and scales.

    A `tree_map` may have sliced those, or added or removed leading axes. It raises if they no
    longer make a tensor of the scheme.

    `may_be_cut` says that they may be slices of a larger tensor. A slice through swizzled tiles is
    then refused, and scales that also serve values outside the slice are marked as shared.
    """
    old_shape = q.shape or (1,)  # A scalar is held as a vector.
    data = q.data
    bits = format_of(q.scheme.element).bits
    if tuple(data.shape) == packed_shape(old_shape, packed_axis_of(q), bits):
        # The shape still fits. The leaves may have moved to another device, so the proxy, which is
        # the tensor that carries the gradient, follows them.
        return q._with_proxy([q], lambda proxy: proxy.to(data.device))

    # The codes give the new shape, and the scales have to have the shapes that go with it.
    fitted = _with_shape_of_codes(q)
    if fitted is None or not _parts_agree(fitted):
        raise _misfit_error(q)
    if not may_be_cut:
        return fitted
    if _cuts_tiles(fitted, old_shape):
        raise _misfit_error(q)
    return noting_shared_scales(fitted)


def _in_own_dtypes(q: Quantized) -> Quantized:
    """Returns `q` with the bytes of an exported program viewed as its scheme's dtypes again."""
    data = from_saved(q.data, format_of(q.scheme.element))
    return q._with(data=data, scale=from_saved(q.scale, format_of(q.scheme.scale)))


def _unflatten(cls: type[Quantized], leaves: Iterable[Any], context: _Context) -> Quantized:
    """Builds a tensor from leaves that a `tree_map` may have replaced with anything."""
    parts = dict(zip(tensor_names(context.spec.scheme), leaves, strict=True))
    q = cls._assemble(context.spec, links=context.links, **parts)
    if not all(isinstance(leaf, Tensor) for leaf in parts.values()):
        return q  # There are no shapes to check.
    if context.is_exported:
        q = _in_own_dtypes(q)
    return _fitted_to_leaves(q, may_be_cut=not context.is_exported)


def _to_json(context: _Context) -> dict[str, list[int]]:
    """Returns the spec as lists of integers, which torch.export saves with a program."""
    return {
        "spec": spec_to_numbers(context.spec),
        "shape": [_storable_size(n) for n in context.spec.shape],
    }


def _storable_size(size: int) -> int:
    """Returns a size to store: 0 for a symbolic one. The leaves then give the tensor its shape."""
    return size if isinstance(size, int) else 0


def _from_json(stored: dict[str, list[int]]) -> _Context:
    """Reads what `_to_json` wrote, when an exported program is loaded."""
    spec = spec_from_numbers(iter(stored["spec"]), iter(stored["shape"]))
    return _Context(spec, links=None, is_exported=True)


def register(cls: type[QuantizedBase]) -> None:
    """Registers `cls` as a pytree node, which torch.export can also save and load."""
    register_pytree_node(
        cls,
        _flatten,
        functools.partial(_unflatten, cls),
        serialized_type_name="dtype_bridge.QuantizedTensor",
        to_dumpable_context=_to_json,
        from_dumpable_context=_from_json,
        flatten_with_keys_fn=_flatten_with_keys,
    )
