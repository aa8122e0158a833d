"""A QuantizedTensor as a pytree, whose leaves are its codes and scales."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.layout import as_axis, axes_of, layout_of
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import format_of, packed_bytes

if TYPE_CHECKING:
    from dtype_bridge.tensors.quantized import QuantizedTensor


class _Aside:
    """Travels in a tree's structure, but two structures are equal whatever it holds."""

    def __init__(self, links: Any) -> None:
        self.links = links

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Aside)

    def __hash__(self) -> int:
        return 0


def _names(scheme: Scheme) -> list[str]:
    return (
        ["data", "scale"]
        + ["global_scale"] * scheme.global_scale
        + ["zero_point"] * scheme.zero_point
    )


def _flatten(q: "QuantizedTensor") -> tuple[list[Any], tuple[Any, ...]]:
    facts = q.scheme, q.shape, q.axis, q.dtype, q.swizzled, _Aside(q._links)
    return [getattr(q, name) for name in _names(q.scheme)], facts


def _flatten_with_keys(q: "QuantizedTensor") -> tuple[list[Any], tuple[Any, ...]]:
    leaves, facts = _flatten(q)
    return list(zip(map(_pytree.GetAttrKey, _names(q.scheme)), leaves, strict=True)), facts


def _refitted(q: "QuantizedTensor") -> "QuantizedTensor":
    """With the shape of its leaves, which may have been cut, or gained or lost leading axes."""
    old, data, bits = q.shape or (1,), q.data, format_of(q.scheme.element).bits
    added, packed = data.dim() - len(old), axes_of(q.axis)[-1]
    width = packed_bytes(old[packed], bits)
    if added == 0 and list(data.shape) == [
        width if n == packed else size for n, size in enumerate(old)
    ]:
        return q._with_proxy([q], lambda proxy: proxy.to(data.device))
    axes, shape = [axis + added for axis in axes_of(q.axis)], list(data.shape)
    if min(axes) >= 0:
        cut = shape[axes[-1]]
        shape[axes[-1]] = old[packed] if cut == width else cut * 8 // bits
        q = q._with(shape=torch.Size(shape), axis=as_axis(axes), _links=None)
        apart = q.scale.dim() - 1 if q.swizzled else None
        if q.batch_dims <= min(axes) and (apart or 0) < len(shape):
            layout = layout_of(shape, q.scheme, q.axis, q.batch_dims, apart)
            wanted = [
                (data, layout.data),
                (q.scale, layout.scale_shape(q.swizzled)),
                (q.zero_point, layout.grid),
                (q.global_scale, tuple(shape[: q.batch_dims])),
            ]
            # Tiles are padded, so their size does not show that they were cut with the codes.
            recut = q.swizzled and shape[apart:] != list(old[len(old) - len(shape[apart:]) :])
            if not recut and all(t is None or tuple(t.shape) == size for t, size in wanted):
                return q
    raise ArgumentError(
        f"Codes of shape {tuple(data.shape)} and scales of shape {tuple(q.scale.shape)} make no "
        f"{q.scheme} tensor. Index, split or reshape the QuantizedTensor itself."
    )


def register(cls: type, assembled: Callable[..., "QuantizedTensor"]) -> None:
    def unflatten(leaves: Any, facts: Any) -> "QuantizedTensor":
        found = dict(zip(_names(facts[0]), leaves, strict=True))
        tensors = [found.get(name) for name in ("data", "scale", "global_scale", "zero_point")]
        q = assembled(*tensors, *facts[:-1], facts[-1].links)
        return _refitted(q) if all(isinstance(leaf, Tensor) for leaf in found.values()) else q

    _pytree.register_pytree_node(
        cls,
        _flatten,
        unflatten,
        serialized_type_name="dtype_bridge.QuantizedTensor",
        flatten_with_keys_fn=_flatten_with_keys,
    )
