"""cat and stack: QuantizedTensors joined with no rounding.

Plain scales are a grid with one entry for each block, and swizzled ones are stored in 128 x 4
tiles. The first `batch_dims` axes hold tensors that each have a tensor-level scale of their own.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dtype_bridge._compat.torch import assert_without_waiting
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import Quantized, QuantizedBase, tensor_names
from dtype_bridge.tensors.storage import as_bytes
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.slicing import normalize_dim, unsqueezed


def require_equal(first: Tensor, others: Sequence[Tensor], message: str) -> None:
    """Raises an error with `message` unless each of `others` has the values of `first`.

    NaN counts as equal to NaN. Comparing forces a device sync, so an entry that is `first` itself
    is skipped. Under torch.compile, the check is an assertion in the graph.
    """
    for other in others:
        if other is first:
            continue
        if first.is_meta:  # It has no values to compare.
            continue
        ours = as_bytes(first)
        theirs = as_bytes(other)
        both_nan = (ours != ours) & (theirs != theirs)
        same = ((ours == theirs) | both_nan).all()
        if torch.compiler.is_compiling():
            assert_without_waiting(same, message)
        elif not same:
            raise ArgumentError(message)


def _checked_parts(tensors: Iterable[Quantized], verb: str) -> list[Quantized]:
    """Returns the tensors as a list, after checking that they can be joined.

    `verb` is the name of the caller, for errors.
    """
    parts = list(tensors) if isinstance(tensors, Iterable) else []
    if not parts or not all(isinstance(q, QuantizedBase) for q in parts):
        raise ArgumentError(f"{verb} takes a list of one or more QuantizedTensors.")
    first = parts[0]
    axis_matters = shapes.depends_on_axis(first)
    expected = first.scheme, first.ndim, first.device, first.batch_dims
    for q in parts:
        actual = q.scheme, q.ndim, q.device, q.batch_dims
        if actual != expected or (axis_matters and q.axis != first.axis):
            raise ArgumentError(
                f"{verb} needs one scheme, rank, axis, batch_dims and device, but got {first} and "
                f"{q}. Convert one with quantize(q, scheme) or q.to(device)."
            )
    return parts


def _joined_shape(parts: Sequence[QuantizedBase], dim: int) -> torch.Size:
    """Returns the shape of the parts joined along `dim`. It raises if they differ elsewhere."""
    first = parts[0]
    other_axes = [axis for axis in range(first.ndim) if axis != dim]
    for q in parts:
        if any(q.shape[axis] != first.shape[axis] for axis in other_axes):
            raise ArgumentError(
                f"The shapes {tuple(first.shape)} and {tuple(q.shape)} differ outside axis {dim}."
            )
    shape = list(first.shape)
    shape[dim] = sum(q.shape[dim] for q in parts)
    return torch.Size(shape)


def _check_seams(parts: Sequence[QuantizedBase], dim: int) -> None:
    """Refuses parts that, joined along `dim`, would meet inside a block or a byte.

    In blocks of 32 along `dim`, each part but the last needs a multiple of 32 values.
    """
    first = parts[0]
    # An extent of -1, where one scale spans the axis, counts as 1 here.
    multiple = math.lcm(shapes.block_extents_of(first)[dim], shapes.pack_size_along(first, dim))
    for q in parts[:-1]:
        if q.shape[dim] % multiple:
            raise ArgumentError(
                f"Along axis {dim}, each part of {first.scheme} but the last needs a multiple of "
                f"{multiple} values, and one has {q.shape[dim]}. {shapes.WAY_OUT}"
            )


def _joined_field(parts: Sequence[QuantizedBase], name: str, dim: int) -> Tensor:
    """Returns the parts' codes or scales joined along `dim`, or the one scale that spans it.

    `name` is the field. A scale that spans `dim` has to be equal in all parts, or this raises.
    """
    first = parts[0]
    tensors: list[Tensor] = [getattr(q, name) for q in parts]
    blocks_span_dim = shapes.block_extents_of(first)[dim] == -1
    field_has_dim = dim < tensors[0].dim()  # A tensor-level scale has only the batch axes.
    varies_along_dim = field_has_dim and not blocks_span_dim
    if name == "data" or varies_along_dim:  # "data" is the codes.
        return torch.cat([as_bytes(tensor) for tensor in tensors], dim).view(tensors[0].dtype)
    # torch 2.11 cannot compile a message that has the scheme in it.
    message = (
        f"The parts have unequal values of {name}, and their scheme has one along axis {dim}. "
        f"Quantize them with the same {name}=, or use stack(), which keeps each one's."
    )
    require_equal(tensors[0], tensors[1:], message)
    return shapes.map_as_bytes(tensors[0], torch.clone)


def cat(tensors: Iterable[Quantized], dim: int = 0) -> Quantized:
    """Joins tensors as `torch.cat` does. Scales that would span the parts have to be equal."""
    parts = _checked_parts(tensors, "cat")
    first = parts[0]
    dim = normalize_dim(dim, first.ndim)
    shape = _joined_shape(parts, dim)
    dtype = first.dtype
    for q in parts:
        dtype = torch.promote_types(dtype, q.dtype)
    # An empty part has no say in the scales, and need not follow a whole block.
    nonempty_parts = [q for q in parts if q.shape[dim]] or [first]
    plain_parts = [shapes.with_plain_scales(q) for q in nonempty_parts]
    _check_seams(plain_parts, dim)

    # The codes and each kind of scale are joined separately.
    fields = {name: _joined_field(plain_parts, name, dim) for name in tensor_names(first.scheme)}
    result = plain_parts[0]._with(shape=shape, dtype=dtype, _links=None, **fields)
    result = shapes.packed_in_order(result)  # torch.cat may have changed the strides.
    result = shapes.with_scale_tiles(result, shapes.tile_batch_dims_of(first))  # As in `first`.
    # A proxy is the tensor that carries a part's gradient, so the proxies are joined too.
    return result._with_proxy(parts, lambda *proxies: torch.cat(proxies, dim))


def stack(tensors: Iterable[Quantized], dim: int = 0) -> Quantized:
    """Joins tensors as `torch.stack` does. On a leading axis, each keeps its tensor-level scale."""
    parts = _checked_parts(tensors, "stack")
    first = parts[0]
    dim = normalize_dim(dim, first.ndim + 1)
    if not first.ndim or any(q.shape != first.shape for q in parts):
        distinct_shapes = list(dict.fromkeys(tuple(q.shape) for q in parts))
        raise ArgumentError(
            f"stack needs tensors of one shape with an axis or more, not {distinct_shapes}."
        )
    keeps_own_scales = dim <= first.batch_dims  # The tensor-level scales gain the new axis too.
    plain_parts = [shapes.with_plain_scales(q) for q in parts]
    result = cat([unsqueezed(q, dim, own_scale=keeps_own_scales) for q in plain_parts], dim)
    # How many leading axes of a part count matrices that are swizzled one by one.
    tile_batch_dims = shapes.tile_batch_dims_of(first)
    if tile_batch_dims is None:  # The parts are not swizzled.
        return result
    # The result has one more of those axes.
    return shapes.with_scale_tiles(result, tile_batch_dims + 1)
