"""Parts of a QuantizedTensor. Codes and scales are cut together, and nothing is rounded."""

import itertools
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import Quantized, QuantizedBase
from dtype_bridge.tensors.layout import as_axis, axes_of
from dtype_bridge.tensors.schemes import with_block
from dtype_bridge.tensors.storage import ceil_div, format_of, packed_bytes
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.shapes import WAY_OUT, extents_of, on_bytes, pack_along


class IndexOutOfRangeError(ArgumentError, IndexError):
    """As an IndexError, it also ends a loop over the first axis."""


def normalize_dim(dim: int, rank: int) -> int:
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise IndexOutOfRangeError(f"dim={dim!r} is not an axis of a {rank}-D tensor.")
    return dim % rank


def _cut(
    q: Quantized, dim: int, of_data: Callable[..., Tensor], of_grid: Callable[..., Tensor]
) -> Quantized:
    """Applies one function to the codes, and the other to each grid of scales with this axis."""
    gridded = {name: getattr(q, name) for name in ("scale", "zero_point", "global_scale")}
    changes = {name: of_grid(t) for name, t in gridded.items() if t is not None and dim < t.dim()}
    return q._with(data=of_data(q.data), **changes)


def _sharing(q: Quantized, dim: int, whole_blocks: bool) -> Quantized:
    """Notes the scales that a part shares with the rest, so that `copy_` leaves them alone."""
    names = [] if whole_blocks else ["scale", "zero_point"]
    if dim >= q.batch_dims:
        names.append("global_scale")
    before = q._links.shared if q._links else ()
    shared = [name for name in names if getattr(q, name) is not None and name not in before]
    return q._linked(shared=(*before, *shared)) if shared else q


def _resized(shape: Sequence[int], dim: int, size: int) -> torch.Size:
    return torch.Size([size if n == dim else old for n, old in enumerate(shape)])


def _slicer(dim: int, start: int, stop: int | None, step: int = 1) -> Callable[[Tensor], Tensor]:
    """torch.compile would fix the bounds of a slice object."""
    return lambda t: torch.ops.aten.slice.Tensor(t, dim, start, stop, step)


def _sliced_tiles(q: QuantizedBase, dim: int, start: int, stop: int, step: int) -> Tensor | None:
    """The swizzled scales of a slice, if they are a slice of the tiles."""
    layout, tiles = q._layout(), q.scale
    place, apart = layout.order.index(dim), tiles.dim() - 1
    if place < apart:
        return _slicer(place, start, stop, step)(tiles)
    rows = layout.matrix[1]
    inner = rows // max(q.shape[dim], 1)
    first, last = start * inner, stop * inner
    if dim == q.axis or place > apart or step > 1 or first % 128 or (last % 128 and last < rows):
        return None
    band = tiles.shape[-1] // max(ceil_div(rows, 128), 1)
    return tiles[..., first // 128 * band : ceil_div(last, 128) * band]


def _swizzled_copy(q: Quantized, plain_part: Quantized) -> Quantized:
    return shapes.cloned(shapes.retiled(plain_part, shapes.tiling_of(q)))._linked(is_copy=True)


def sliced(q: Quantized, dim: int, start: int, stop: int, step: int = 1) -> Quantized:
    """The bounds lie within the axis, and `start <= stop`."""
    size, extent, pack = q.shape[dim], extents_of(q)[dim], pack_along(q, dim)
    count = ceil_div(stop - start, step)
    if count == size:
        return q
    start, stop, step = (start, start + count, 1) if count == 1 else (start, stop, step)
    start, stop, step = (0, 0, 1) if count == 0 else (start, stop, step)
    in_one_block = extent > 1 and count and start // extent == (stop - 1) // extent
    splits_block = extent > 1 and (step > 1 or start % extent) and not in_one_block
    if splits_block or (pack > 1 and (step > 1 or start % pack or (stop % pack and stop < size))):
        what = f"blocks of {extent}" if splits_block else f"packs of {pack} codes"
        shown = f"{start}:{stop}:{step}" if step > 1 else f"{start}:{stop}"
        raise ArgumentError(
            f"Along axis {dim}, {q.scheme} has {what}, which the cut {shown} would split. "
            f"Cut at multiples of {max(extent, pack)}. {WAY_OUT}"
        )
    of_data = of_grid = cut = _slicer(dim, start, stop, step)
    if pack > 1:
        bits = format_of(q.scheme.element).bits
        of_data = _slicer(dim, packed_bytes(start, bits), packed_bytes(stop, bits))
    if extent != 1:
        cells = (0, None) if extent == -1 else (start // extent, ceil_div(stop, extent))
        of_grid = _slicer(dim, *cells)
    tiles = _sliced_tiles(q, dim, start, stop, step) if q.swizzled else None
    if q.swizzled and tiles is None:
        return _swizzled_copy(q, sliced(shapes.retiled(q, None), dim, start, stop, step))
    part = _cut(q, dim, of_data, of_grid)
    part = part._with(
        shape=_resized(q.shape, dim, count), scale=part.scale if tiles is None else tiles
    )
    part = part._with_proxy([q], cut)
    ends_with_blocks = extent > 0 and start % extent == 0 and (stop % extent == 0 or stop == size)
    whole_blocks = ends_with_blocks and (step == 1 or extent == 1)
    return _sharing(part, dim, whole_blocks)


def _by_row(q: Quantized, dim: int, whole_rows: bool = False) -> Quantized:
    """Before single indexes are taken: 2-D blocks become 1-D along the other axis, if need be."""
    axes, old = axes_of(q.axis), q.scheme
    is_last_left = not whole_rows and 0 < q.batch_dims == dim == q.ndim - 1
    if (
        is_last_left
        or pack_along(q, dim) > 1
        or (old.block and axes == (dim,) and not (whole_rows and old.block == (-1,)))
    ):
        raise ArgumentError(
            f"Axis {dim} holds the scaled blocks or the packed codes of {old}, so it takes slices, "
            f"not single indexes. {WAY_OUT}"
        )
    if len(old.block) < 2 or dim not in axes:
        return q
    kept = 1 - axes.index(dim)
    return q._with(scheme=with_block(old, old.block[kept]), axis=axes[kept])


def selected(q: Quantized, dim: int, index: int) -> Quantized:
    size = q.shape[dim]
    if not -size <= index < size:
        raise IndexOutOfRangeError(f"Index {index} is out of range for axis {dim} of size {size}.")
    _by_row(q, dim)
    index = index + size if index < 0 else index
    part = _by_row(sliced(q, dim, index, index + 1), dim)
    apart, plain = shapes.tiling_of(part), part
    keeps_tiles = apart is not None and part._layout().order.index(dim) < apart
    if apart is not None:
        tiles = part.scale.squeeze(part._layout().order.index(dim)) if keeps_tiles else part.scale
        plain = part._with(scale=None)
    result = _cut(plain, dim, lambda t: t.squeeze(dim), lambda t: t.squeeze(dim))
    axes = [axis - (axis > dim) for axis in axes_of(part.axis) if axis != dim]
    result = result._with(
        data=torch.atleast_1d(result.data),
        scale=result.scale if apart is None else tiles,
        shape=torch.Size([size for n, size in enumerate(q.shape) if n != dim]),
        axis=as_axis(axes or [max(q.ndim - 2, 0)]),
    )
    if apart is not None and result.scale.dim() - 1 > max(result.ndim - 2, result.batch_dims):
        result = shapes.cloned(shapes.retiled(result, apart))._linked(is_copy=True)
    return result._with_proxy([part], lambda proxy: proxy.squeeze(dim))


def gathered(q: Quantized, dim: int, indexes: Tensor) -> Quantized:
    """A copy of the entries at these indexes, which are 1-D and not negative."""
    extent, plain = extents_of(q)[dim], _by_row(shapes.retiled(q, None), dim, whole_rows=True)

    def of_grid(grid: Tensor) -> Tensor:
        if extent == -1 and plain.scheme == q.scheme:
            return grid
        cells = indexes if extent == 1 else indexes // (q.shape[dim] if extent == -1 else extent)
        return on_bytes(grid, lambda t: t.index_select(dim, cells))

    part = _cut(
        plain, dim, lambda data: on_bytes(data, lambda t: t.index_select(dim, indexes)), of_grid
    )
    part = part._with(shape=_resized(q.shape, dim, indexes.shape[0]), _links=None)
    part = shapes.retiled(shapes.packed_in_order(part), shapes.tiling_of(q))
    return part._with_proxy([q], lambda proxy: proxy.index_select(dim, indexes))


def unsqueezed(q: Quantized, dim: int, own_scale: bool = False) -> Quantized:
    """With `own_scale`, the new axis is one more along which the tensor-level scale varies."""
    levels = {"global_scale"} if q.scheme.block else {"scale", "zero_point"}
    changes: dict[str, Any] = {}
    for name in ("scale", "zero_point", "global_scale"):
        tensor = getattr(q, name)
        if tensor is None or (name in levels and dim >= q.batch_dims + own_scale):
            continue
        if name == "scale" and q.swizzled:
            place = dim - (dim > axes_of(q.axis)[0])
            apart = place < tensor.dim() - 1 or (own_scale and place < tensor.dim())
            changes[name] = tensor.unsqueeze(place) if apart else tensor
        elif q.ndim or name in levels:
            changes[name] = tensor.unsqueeze(dim)
    shape = torch.Size([*q.shape[:dim], 1, *q.shape[dim:]])
    if q.ndim:
        axes = [axis + (axis >= dim) for axis in axes_of(q.axis)]
        changes |= {"data": q.data.unsqueeze(dim), "axis": as_axis(axes)}
    result = shapes.with_row_blocks(q)._with(shape=shape, **changes)
    return result._with_proxy([q], lambda proxy: proxy.unsqueeze(dim))


def _as_indexes(q: QuantizedBase, dim: int, given: Any) -> Tensor:
    indexes, size = torch.as_tensor(given, device=q.device), q.shape[dim]
    if indexes.dtype == torch.bool and indexes.shape == (size,):
        return indexes.nonzero()[:, 0]
    if indexes.numel() and indexes.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"Indexes are int32, int64, or a mask of one axis, not {given!r:.80}.")
    checked = indexes.is_cpu and not torch.compiler.is_compiling()
    if checked and ((indexes < -size) | (indexes >= size)).any():
        raise IndexOutOfRangeError(f"An index is out of range for axis {dim} of size {size}.")
    return torch.where(indexes < 0, indexes + size, indexes).long()


def _is_integer(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item.dim() == 0 and item.is_cpu and item.dtype in (torch.int32, torch.int64)
    return (
        not isinstance(item, bool) and hasattr(item, "__index__") and not getattr(item, "ndim", 0)
    )


def _bound(given: Any, default: int, size: int) -> int:
    """As `slice.indices`, which would make torch.compile fix the size."""
    if given is None:
        return default
    given = given if isinstance(given, int | torch.SymInt) else operator.index(given)
    bound: int = given + size if given < 0 else given
    return 0 if bound < 0 else size if bound > size else bound


def indexed(q: Quantized, index: Any) -> Quantized:
    items = list(index) if isinstance(index, tuple) else [index]
    # Not `is`, with which torch.compile would fix the bounds of a slice.
    taken = len([item for item in items if not isinstance(item, NoneType | EllipsisType)])
    if taken > q.ndim or len([item for item in items if isinstance(item, EllipsisType)]) > 1:
        raise IndexOutOfRangeError(f"There are too many indexes for shape {tuple(q.shape)}.")
    dim, skipped, listed = 0, q.ndim - taken, None
    for item in items:
        if isinstance(item, EllipsisType):
            dim += skipped
        elif isinstance(item, NoneType):
            q, dim = unsqueezed(q, dim), dim + 1
        elif isinstance(item, slice):
            if item.step is not None and item.step < 1:
                raise ArgumentError(f"A slice's step must be positive, not {item.step}.")
            size, step = q.shape[dim], operator.index(item.step or 1)
            start, stop = _bound(item.start, 0, size), _bound(item.stop, size, size)
            q, dim = sliced(q, dim, start, start if stop < start else stop, step), dim + 1
        elif _is_integer(item):
            q = selected(q, dim, operator.index(item))
        elif listed is None and (
            isinstance(item, Tensor | list | range) or hasattr(item, "__array__")
        ):
            listed, dim = (dim, _as_indexes(q, dim, item)), dim + 1
        else:
            raise ArgumentError(
                f"An index is made of integers, slices, None, ... and one tensor, not {item!r:.80}."
            )
    if listed is None:
        return q
    dim, indexes = listed
    part = shapes.cloned(gathered(q, dim, indexes.reshape(-1)))
    return shapes.regrouped(part, (*q.shape[:dim], *indexes.shape, *q.shape[dim + 1 :]))


def gives_view(index: Any) -> bool:
    items = index if isinstance(index, tuple) else [index]
    return all([isinstance(x, NoneType | EllipsisType | slice) or _is_integer(x) for x in items])


def split(q: Quantized, sizes: int | Sequence[int], dim: int) -> tuple[Quantized, ...]:
    dim = normalize_dim(dim, q.ndim)
    size = q.shape[dim]
    if isinstance(sizes, int) and sizes > 0:
        whole_parts, rest = divmod(size, sizes)
        sizes = [sizes] * whole_parts
        if rest or size == 0:
            sizes.append(rest)
    if not isinstance(sizes, Sequence) or sum(sizes) != size or any(n < 0 for n in sizes):
        raise ArgumentError(f"The sizes {sizes!r} do not add up to the {size} of axis {dim}.")
    edges = [0, *itertools.accumulate(sizes)]
    plain, parts = None, []
    for start, stop in itertools.pairwise(edges):
        if (
            not q.swizzled
            or stop - start == size
            or _sliced_tiles(q, dim, start, stop, 1) is not None
        ):
            parts.append(sliced(q, dim, start, stop))
            continue
        if plain is None:  # All the scales are unswizzled once, and not once for each part.
            plain = shapes.retiled(q, None)
        parts.append(_swizzled_copy(q, sliced(plain, dim, start, stop)))
    return tuple(parts)


def chunk(q: Quantized, chunks: int, dim: int) -> tuple[Quantized, ...]:
    if not isinstance(chunks, int) or chunks < 1:
        raise ArgumentError(f"chunks is a whole number from 1 up, not {chunks!r}.")
    size = q.shape[normalize_dim(dim, q.ndim)]
    return split(q, ceil_div(size, chunks) if size else [0] * chunks, dim)
