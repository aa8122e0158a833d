"""A QuantizedTensor as a pytree, whose leaves are its codes and scales."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import GetAttrKey, is_exporting, register_pytree_node
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import Links, Quantized, QuantizedBase, tensor_names
from dtype_bridge.tensors.layout import as_axis, axes_of, layout_of
from dtype_bridge.tensors.spec import QuantizedSpec, spec_from_numbers, spec_to_numbers
from dtype_bridge.tensors.storage import as_saved, format_of, from_saved, packed_bytes
from dtype_bridge.tensors.views.shapes import noting_shared_scales


@dataclass(frozen=True)
class _Context:
    spec: QuantizedSpec
    links: Links | None = field(compare=False)  # Two structures are equal whatever these are.
    # The leaves of an exported program are bytes, since torch cannot save FP4 or E8M0.
    is_exported: bool = field(default=False, compare=False)


def _flatten(q: QuantizedBase) -> tuple[list[Any], _Context]:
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
    apart = q.scale.dim() - 1 if q.swizzled else None
    if q.batch_dims > min(axes_of(q.axis)) or (apart or 0) >= q.ndim:
        return False
    layout = layout_of(q.shape, q.scheme, q.axis, q.batch_dims, apart)
    wanted = [
        (q.data, layout.data),
        (q.scale, layout.scale_shape(q.swizzled)),
        (q.zero_point, layout.grid),
        (q.global_scale, tuple(q.shape[: q.batch_dims])),
    ]
    return all(part is None or tuple(part.shape) == shape for part, shape in wanted)


def _refitted(q: Quantized, may_be_cut: bool) -> Quantized:
    """Gives `q` the shape of its leaves, which may be cut, or have gained or lost leading axes."""
    old_shape, data, bits = q.shape or (1,), q.data, format_of(q.scheme.element).bits
    packed_axis = axes_of(q.axis)[-1]
    old_data_shape = list(old_shape)
    old_data_shape[packed_axis] = old_bytes = packed_bytes(old_shape[packed_axis], bits)
    if list(data.shape) == old_data_shape:
        return q._with_proxy([q], lambda proxy: proxy.to(data.device))

    axes = [axis + data.dim() - len(old_shape) for axis in axes_of(q.axis)]
    if min(axes) >= 0:
        shape, new_bytes = list(data.shape), data.shape[axes[-1]]
        shape[axes[-1]] = (
            old_shape[packed_axis] if new_bytes == old_bytes else new_bytes * 8 // bits
        )
        q = q._with(shape=torch.Size(shape), axis=as_axis(axes), _links=None)
        # Tiles are padded, so their size does not show that they were cut with the codes.
        tiled = shape[q.scale.dim() - 1 :] if q.swizzled else []
        are_tiles_whole = not may_be_cut or tiled == list(old_shape[len(old_shape) - len(tiled) :])
        if are_tiles_whole and _parts_agree(q):
            return noting_shared_scales(q) if may_be_cut else q
    raise ArgumentError(
        f"Codes of shape {tuple(data.shape)} and scales of shape {tuple(q.scale.shape)} make no "
        f"{q.scheme} tensor. Index, split or reshape the QuantizedTensor itself."
    )


def _in_own_dtypes(q: Quantized) -> Quantized:
    data = from_saved(q.data, format_of(q.scheme.element))
    return q._with(data=data, scale=from_saved(q.scale, format_of(q.scheme.scale)))


def _unflatten(cls: type[Quantized], leaves: Iterable[Any], context: _Context) -> Quantized:
    parts = dict(zip(tensor_names(context.spec.scheme), leaves, strict=True))
    q = cls._assemble(context.spec, links=context.links, **parts)
    if not all(isinstance(leaf, Tensor) for leaf in parts.values()):
        return q
    if context.is_exported:
        q = _in_own_dtypes(q)
    return _refitted(q, may_be_cut=not context.is_exported)


def _to_json(context: _Context) -> dict[str, list[int]]:
    """Returns the context as a saved exported program holds it."""
    return {
        "spec": spec_to_numbers(context.spec),
        "shape": [_size_hint(n) for n in context.spec.shape],
    }


def _size_hint(size: int) -> int:
    """A symbolic size is stored as 0. The leaves then give the tensor its shape."""
    return size if isinstance(size, int) else 0


def _from_json(stored: dict[str, list[int]]) -> _Context:
    return _Context(
        spec_from_numbers(iter(stored["spec"]), iter(stored["shape"])), links=None, is_exported=True
    )


def register(cls: type[QuantizedBase]) -> None:
    register_pytree_node(
        cls,
        _flatten,
        functools.partial(_unflatten, cls),
        serialized_type_name="dtype_bridge.QuantizedTensor",
        to_dumpable_context=_to_json,
        from_dumpable_context=_from_json,
        flatten_with_keys_fn=_flatten_with_keys,
    )
