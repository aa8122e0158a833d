"""cat and stack: QuantizedTensors joined with no rounding."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dtype_bridge._compat.torch import assert_without_waiting
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import TENSORS, Quantized, QuantizedBase
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.storage import as_bytes
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.slicing import normalize_dim, unsqueezed


def require_equal(first: Tensor, others: Sequence[Tensor], message: str) -> None:
    """Raises unless the values are equal. That syncs, so `first` is not compared with itself."""
    for other in others:
        if other is first or first.is_meta:
            continue
        ours, theirs = as_bytes(first), as_bytes(other)
        both_nan = (ours != ours) & (theirs != theirs)
        same = ((ours == theirs) | both_nan).all()
        if torch.compiler.is_compiling():
            assert_without_waiting(same, message)
        elif not same:
            raise ArgumentError(message)


def _alike(tensors: Iterable[Quantized], verb: str) -> list[Quantized]:
    """Returns the tensors as a list, after checking that they can be joined."""
    parts = list(tensors) if isinstance(tensors, Iterable) else []
    if not parts or not all(isinstance(q, QuantizedBase) for q in parts):
        raise ArgumentError(f"{verb} takes a list of one or more QuantizedTensors.")
    first = parts[0]
    axis_matters = bool(first.scheme.block) or shapes.pack_along(first, axes_of(first.axis)[-1]) > 1
    expected = first.scheme, first.ndim, first.device, first.batch_dims
    for q in parts:
        actual = q.scheme, q.ndim, q.device, q.batch_dims
        if actual != expected or (axis_matters and q.axis != first.axis):
            raise ArgumentError(
                f"{verb} needs one scheme, rank, axis, batch_dims and device, but got {first} and "
                f"{q}. Convert one with quantize(q, scheme) or q.to(device)."
            )
    return parts


def cat(tensors: Iterable[Quantized], dim: int = 0) -> Quantized:
    """As `torch.cat`. Scales that would span the parts have to be equal."""
    parts = _alike(tensors, "cat")
    first, dim = parts[0], normalize_dim(dim, parts[0].ndim)
    extent, pack = shapes.extents_of(first)[dim], shapes.pack_along(first, dim)
    for q in parts:
        if any(q.shape[n] != first.shape[n] for n in range(first.ndim) if n != dim):
            raise ArgumentError(
                f"The shapes {tuple(first.shape)} and {tuple(q.shape)} differ outside axis {dim}."
            )
    # An empty part has no say in the scales, and need not follow a whole block.
    nonempty = [shapes.retiled(q, None) for q in parts if q.shape[dim]]
    if not nonempty:
        nonempty = [shapes.retiled(first, None)]
    for q in nonempty[:-1]:
        if q.shape[dim] % max(extent, 1) or q.shape[dim] % pack:
            raise ArgumentError(
                f"Along axis {dim}, each part of {first.scheme} but the last needs a multiple of "
                f"{max(extent, pack)} values, and one has {q.shape[dim]}. {shapes.WAY_OUT}"
            )
    joined = {}
    for name in TENSORS:
        own, *others = [getattr(q, name) for q in nonempty]
        if own is None:
            continue
        varies_along_dim = dim < own.dim() and (extent != -1 or name == "global_scale")
        if name == "data" or varies_along_dim:
            joined[name] = torch.cat([as_bytes(t) for t in (own, *others)], dim).view(own.dtype)
        else:
            message = (
                f"The parts have unequal values of {name}, and {first.scheme} has one along axis "
                f"{dim}. Quantize them with the same {name}=, "
                "or use stack(), which keeps each one's."
            )
            require_equal(own, others, message)
            joined[name] = shapes.on_bytes(own, torch.clone)
    dtype = first.dtype
    for q in parts:
        dtype = torch.promote_types(dtype, q.dtype)
    shape = list(first.shape)
    shape[dim] = sum(q.shape[dim] for q in parts)
    result = nonempty[0]._with(shape=torch.Size(shape), dtype=dtype, _links=None, **joined)
    result = shapes.retiled(shapes.packed_in_order(result), shapes.tiling_of(first))
    return result._with_proxy(parts, lambda *proxies: torch.cat(proxies, dim))


def stack(tensors: Iterable[Quantized], dim: int = 0) -> Quantized:
    """As `torch.stack`. Along a leading axis, each tensor keeps its own tensor-level scale."""
    parts = _alike(tensors, "stack")
    first, dim = parts[0], normalize_dim(dim, parts[0].ndim + 1)
    if not first.ndim or any(q.shape != first.shape for q in parts):
        given = list(dict.fromkeys(tuple(q.shape) for q in parts))
        raise ArgumentError(f"stack needs tensors of one shape with an axis or more, not {given}.")
    unswizzled = [shapes.retiled(q, None) for q in parts]
    result = cat([unsqueezed(q, dim, own_scale=dim <= first.batch_dims) for q in unswizzled], dim)
    tiling = shapes.tiling_of(first)
    return shapes.retiled(result, None if tiling is None else tiling + 1)
