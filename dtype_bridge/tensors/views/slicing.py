"""Parts of a QuantizedTensor. Codes and scales are cut together, and nothing is rounded.

Plain scales are a grid with one entry for each block. Swizzled scales are the bytes of 128 x 4
tiles, with one set of tiles for each matrix. The first `batch_dims` axes hold tensors that each
have a tensor-level scale of their own. A pack is the fewest codes that fill whole bytes. A proxy is
the tensor that carries the gradient, and `_with_proxy` repeats an operation on it.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import SCALE_FIELDS, Quantized, QuantizedBase, tensor_level_fields
from dtype_bridge.tensors.layout import as_axis, axes_of
from dtype_bridge.tensors.schemes import with_block
from dtype_bridge.tensors.storage import ceil_div, format_of, packed_bytes
from dtype_bridge.tensors.swizzle import TILE_ROWS
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.shapes import (
    WAY_OUT,
    block_extents_of,
    map_as_bytes,
    pack_size_along,
)


class IndexOutOfRangeError(ArgumentError, IndexError):
    """As an IndexError, it also ends a loop over the first axis."""


def normalize_dim(dim: int, rank: int) -> int:
    """Returns a user's `dim`, checked and counted from 0."""
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise IndexOutOfRangeError(f"dim={dim!r} is not an axis of a {rank}-D tensor.")
    return dim % rank


def _map_along(
    q: Quantized,
    dim: int,
    change_codes: Callable[[Tensor], Tensor],
    change_grid: Callable[[Tensor], Tensor],
) -> Quantized:
    """Applies one function to the codes, and the other to each grid of scales with this axis.

    Swizzled scales and the `shape` field are left for the caller to update.
    """
    changes = {"data": change_codes(q.data)}
    for name in SCALE_FIELDS:
        grid = getattr(q, name)
        is_tiles = name == "scale" and q.swizzled
        if grid is not None and not is_tiles and dim < grid.dim():
            changes[name] = change_grid(grid)
    return q._with(**changes)


def _marking_shared(part: Quantized, dim: int, has_whole_blocks: bool) -> Quantized:
    """Returns a slice with the scales marked that also serve values outside it.

    `copy_` does not overwrite those. `part` was cut along `dim`. Its block scales are shared unless
    it `has_whole_blocks`, and its global scale unless `dim` is a batch axis.
    """
    now_shared = [] if has_whole_blocks else ["scale", "zero_point"]
    if dim >= part.batch_dims:
        now_shared.append("global_scale")
    already_shared = part._links.shared if part._links else ()
    added = [
        name
        for name in now_shared
        if getattr(part, name) is not None and name not in already_shared
    ]
    return part._linked(shared=(*already_shared, *added)) if added else part


def _resized(shape: Sequence[int], dim: int, size: int) -> torch.Size:
    return torch.Size([size if axis == dim else old for axis, old in enumerate(shape)])


def _slicer(dim: int, start: int, stop: int | None, step: int = 1) -> Callable[[Tensor], Tensor]:
    """Returns a function that takes `start:stop:step` of a tensor along `dim`.

    It calls the aten operator, since a `slice` object makes torch.compile specialize on the bounds.
    """
    return lambda tensor: torch.ops.aten.slice.Tensor(tensor, dim, start, stop, step)


def _sliced_tiles(q: QuantizedBase, dim: int, start: int, stop: int, step: int) -> Tensor | None:
    """Returns the swizzled scales of a slice as a view of the tiles, or None if no view fits.

    The slice is `start:stop:step` of the values along `dim`. A view fits if that takes whole
    matrices, or consecutive rows whose ends fall between tiles or at the matrix's end.
    """
    layout = q._layout()
    tiles = q.scale
    kernel_dim = layout.order.index(dim)  # Its place once the quantized axis is moved last.
    tiled_batch_rank = tiles.dim() - 1  # The tiles are [*batch, bytes].
    if kernel_dim < tiled_batch_rank:  # It takes whole matrices.
        return _slicer(kernel_dim, start, stop, step)(tiles)
    # Within a matrix, only consecutive rows can be a view. For [A, B, K] tiled as A x B rows,
    # that is a slice of A with step 1.
    is_outermost_row_axis = dim != q.axis and kernel_dim == tiled_batch_rank
    if not is_outermost_row_axis or step > 1:
        return None
    # In that example, each index of A stands for B rows.
    rows_per_index = layout.rows // max(q.shape[dim], 1)
    first_row = start * rows_per_index
    end_row = stop * rows_per_index
    # A view has to start at the edge of a tile, and to end at one or with the last row.
    if first_row % TILE_ROWS or (end_row % TILE_ROWS and end_row < layout.rows):
        return None
    # A band is the tiles that lie side by side. They are adjacent in memory.
    band_bytes = tiles.shape[-1] // max(ceil_div(layout.rows, TILE_ROWS), 1)
    first_band = first_row // TILE_ROWS
    end_band = ceil_div(end_row, TILE_ROWS)
    return tiles[..., first_band * band_bytes : end_band * band_bytes]


def _check_cut(
    q: QuantizedBase, dim: int, extent: int, pack: int, start: int, stop: int, step: int
) -> None:
    """Refuses a slice whose blocks would start elsewhere than they do in `q`, or a split byte.

    Along `dim`, `extent` values share a scale (-1 is all of them), and `pack` codes fill whole
    bytes.
    """
    splits_blocks = False
    if extent > 1:
        # A slice within one block keeps its scale. Any other has to start where a block does.
        is_in_one_block = start // extent == (stop - 1) // extent
        splits_blocks = not is_in_one_block and (step > 1 or start % extent != 0)
    splits_bytes = False
    if pack > 1:
        # Both ends have to fall between packs, but `stop` may also be the end of the axis.
        splits_bytes = step > 1 or start % pack != 0 or (stop % pack != 0 and stop < q.shape[dim])
    if splits_blocks or splits_bytes:
        units = f"blocks of {extent}" if splits_blocks else f"packs of {pack} codes"
        cut = f"{start}:{stop}:{step}" if step > 1 else f"{start}:{stop}"
        raise ArgumentError(
            f"Along axis {dim}, {q.scheme} has {units}, which the cut {cut} would split. "
            f"Cut at multiples of {math.lcm(extent, pack)}. {WAY_OUT}"
        )


def _takes_whole_blocks(size: int, extent: int, start: int, stop: int, step: int) -> bool:
    """Returns whether no value outside the slice shares a block with one inside.

    The axis has `size` values, in blocks of `extent`. An extent of -1 is the whole axis.
    """
    if extent == 1:
        return True
    if extent == -1 or step > 1:
        return False
    return start % extent == 0 and (stop % extent == 0 or stop == size)


def sliced(q: Quantized, dim: int, start: int, stop: int, step: int = 1) -> Quantized:
    """Returns `start:stop:step` along `dim`, where `0 <= start <= stop <= q.shape[dim]`.

    It is a view, unless swizzled scales have none: then it is a copy that refuses writes. A cut
    that would split blocks or bytes raises.
    """
    size = q.shape[dim]
    new_size = ceil_div(stop - start, step)
    if new_size == size:
        return q
    # A slice of one value, such as 4:9:8, becomes 4:5, and an empty one 0:0. Otherwise the check
    # below could refuse a step or a start that makes no difference.
    if new_size == 1:
        stop = start + 1
        step = 1
    elif new_size == 0:
        start = stop = 0
        step = 1
    extent = block_extents_of(q)[dim]  # How many values share a scale. -1 is all of them.
    codes_per_pack = pack_size_along(q, dim)  # How many codes fill whole bytes.
    _check_cut(q, dim, extent, codes_per_pack, start, stop, step)

    # Swizzled scales are cut as a view if they can be. If not, the slice is taken with plain
    # scales, and swizzled again as a copy.
    tiles = _sliced_tiles(q, dim, start, stop, step) if q.swizzled else None
    if q.swizzled and tiles is None:
        plain_part = sliced(shapes.with_plain_scales(q), dim, start, stop, step)
        return shapes.read_only_copy(plain_part, shapes.tile_batch_dims_of(q))

    # Values, codes and scales take the same slice, unless packing or blocks change its units.
    slice_values = slice_codes = slice_grid = _slicer(dim, start, stop, step)
    if codes_per_pack > 1:
        bits = format_of(q.scheme.element).bits
        slice_codes = _slicer(dim, packed_bytes(start, bits), packed_bytes(stop, bits))
    if extent == -1:
        slice_grid = _slicer(dim, 0, None)
    elif extent > 1:
        slice_grid = _slicer(dim, start // extent, ceil_div(stop, extent))
    part = _map_along(q, dim, slice_codes, slice_grid)
    scale = part.scale if tiles is None else tiles
    part = part._with(shape=_resized(q.shape, dim, new_size), scale=scale)
    part = part._with_proxy([q], slice_values)
    # Scales that also serve values outside the slice are marked, so that `copy_` keeps them.
    has_whole_blocks = _takes_whole_blocks(size, extent, start, stop, step)
    return _marking_shared(part, dim, has_whole_blocks)


def _check_single_indexes(q: QuantizedBase, dim: int, keeps_axis: bool) -> None:
    """Refuses single indexes along an axis of blocks or packed codes.

    `keeps_axis` says that the result has the axis too, as with a tensor of indexes. Without
    it, the last axis of a tensor such as [experts, K] with a scale for each expert is refused too,
    since only batch axes would be left.
    """
    holds_blocks = bool(q.scheme.block) and axes_of(q.axis) == (dim,)
    if keeps_axis and q.scheme.block == (-1,):  # Any values of a row can keep its scale.
        holds_blocks = False
    is_only_axis_after_batch = 0 < q.batch_dims == dim == q.ndim - 1
    leaves_only_batch_axes = not keeps_axis and is_only_axis_after_batch
    if holds_blocks or leaves_only_batch_axes or pack_size_along(q, dim) > 1:
        raise ArgumentError(
            f"Axis {dim} holds the scaled blocks or the packed codes of {q.scheme}, so it takes "
            f"slices, not single indexes. {WAY_OUT}"
        )


def _without_blocks_along(q: Quantized, dim: int) -> Quantized:
    """Relabels 2-D blocks that span `dim` as 1-D blocks along their other axis."""
    axes = axes_of(q.axis)
    if len(q.scheme.block) < 2 or dim not in axes:
        return q
    kept = 1 if axes[0] == dim else 0  # An index into both the block and its axes.
    return q._with(scheme=with_block(q.scheme, q.scheme.block[kept]), axis=axes[kept])


def _squeezed(q: Quantized, dim: int) -> Quantized:
    """Removes the axis `dim`, of size 1. If that changes which rows share tiles, it copies."""

    def squeeze(tensor: Tensor) -> Tensor:
        return tensor.squeeze(dim)

    # This squeezes the codes and the plain grids of scales. Swizzled scales follow below.
    result = _map_along(q, dim, squeeze, squeeze)
    scale = result.scale
    # Swizzled scales are [*batch, bytes]. This is the rank of that batch, or None if plain.
    tile_batch_dims = shapes.tile_batch_dims_of(q)
    if tile_batch_dims is not None:
        kernel_dim = q._layout().order.index(dim)  # Its place with the quantized axis moved last.
        if kernel_dim < tile_batch_dims:  # It is one of the tiles' batch axes.
            scale = scale.squeeze(kernel_dim)
    shape = torch.Size([*q.shape[:dim], *q.shape[dim + 1 :]])
    axes = [axis - 1 if axis > dim else axis for axis in axes_of(q.axis) if axis != dim]
    # If the quantized axis itself is removed, the last one takes its place.
    last_axis = max(len(shape) - 1, 0)
    result = result._with(
        data=torch.atleast_1d(result.data),  # A scalar's code is held as a vector.
        scale=scale,
        shape=shape,
        axis=as_axis(axes or [last_axis]),
    )
    if tile_batch_dims is not None:
        most_tile_batch_dims = max(result.ndim - 2, result.batch_dims)
        new_tile_batch_dims = scale.dim() - 1
        # [E, 1, K] has tiles for each of E matrices, but [E, K] is one matrix and needs new tiles.
        if new_tile_batch_dims > most_tile_batch_dims:
            result = shapes.read_only_copy(result, tile_batch_dims)
    return result._with_proxy([q], squeeze)


def selected(q: Quantized, dim: int, index: int) -> Quantized:
    """Returns the entry at one index along `dim`, without that axis.

    It raises if `dim` holds packed codes or 1-D blocks. 2-D blocks that span it become 1-D.
    """
    size = q.shape[dim]
    if not -size <= index < size:
        raise IndexOutOfRangeError(f"Index {index} is out of range for axis {dim} of size {size}.")
    _check_single_indexes(q, dim, keeps_axis=False)
    if index < 0:
        index = index + size
    part = sliced(q, dim, index, index + 1)
    return _squeezed(_without_blocks_along(part, dim), dim)


def gathered(q: Quantized, dim: int, indexes: Tensor) -> Quantized:
    """Returns the entries along `dim` at these indexes, which are 1-D and not negative.

    The codes are copied. Scales that do not vary along `dim` may still be those of `q`. It raises
    if `dim` holds packed codes, or 1-D blocks of a fixed size.
    """
    _check_single_indexes(q, dim, keeps_axis=True)
    extent = block_extents_of(q)[dim]  # How many values share a scale. -1 is all of them.
    # The entries need not be neighbours, so each takes its own copy of a 2-D block's scales.
    plain = _without_blocks_along(shapes.with_plain_scales(q), dim)

    def select_values(values: Tensor) -> Tensor:
        return values.index_select(dim, indexes)

    def select_scales(grid: Tensor) -> Tensor:
        # One scale still covers the whole axis, unless 2-D blocks were relabelled as 1-D above.
        if extent == -1 and plain.scheme == q.scheme:
            return grid
        block_size = q.shape[dim] if extent == -1 else extent
        block_indexes = indexes if extent == 1 else indexes // block_size
        return map_as_bytes(grid, lambda scales: scales.index_select(dim, block_indexes))

    # The first function selects from the codes, and the second from each grid with this axis.
    part = _map_along(plain, dim, lambda codes: map_as_bytes(codes, select_values), select_scales)
    part = part._with(shape=_resized(q.shape, dim, indexes.shape[0]), _links=None)
    part = shapes.packed_in_order(part)  # index_select may have changed the strides.
    part = shapes.with_scale_tiles(part, shapes.tile_batch_dims_of(q))  # Swizzled as `q` is.
    return part._with_proxy([q], select_values)


def _unsqueezed_tiles(q: QuantizedBase, dim: int, own_scale: bool) -> Tensor:
    """Returns the swizzled scales of `q` for values that gain an axis of size 1 at `dim`.

    They gain an axis only if the new one joins their batch axes. `own_scale` makes it join them if
    it comes right after the last. A new axis among the rows changes nothing.
    """
    tiled_batch_rank = q.scale.dim() - 1  # The tiles are [*batch, bytes].
    # The tiles' axes leave out the quantized axis, so a place after it counts one less.
    kernel_dim = dim - 1 if dim > axes_of(q.axis)[0] else dim
    is_batch_axis = kernel_dim < tiled_batch_rank or (own_scale and kernel_dim == tiled_batch_rank)
    return q.scale.unsqueeze(kernel_dim) if is_batch_axis else q.scale


def unsqueezed(q: Quantized, dim: int, own_scale: bool = False) -> Quantized:
    """Returns a view of `q` with an axis of size 1 inserted at `dim`.

    The tensor-level scales gain that axis too if it lies among the `batch_dims`. `own_scale`
    extends this to an axis right after those, so that each part of a stack can keep its own scale.
    """
    is_batch_axis = dim < q.batch_dims or (own_scale and dim == q.batch_dims)
    changes: dict[str, object] = {}
    for name in SCALE_FIELDS:
        scales = getattr(q, name)
        if scales is None:
            continue
        # A tensor-level scale has only the batch axes.
        if name in tensor_level_fields(q.scheme):
            if is_batch_axis:
                changes[name] = scales.unsqueeze(dim)
        elif q.swizzled and name == "scale":
            changes[name] = _unsqueezed_tiles(q, dim, own_scale)
        elif q.ndim:  # A grid with one entry for each block.
            changes[name] = scales.unsqueeze(dim)
    if q.ndim:  # The codes and block scales of a scalar have one axis already.
        changes["data"] = q.data.unsqueeze(dim)
        changes["axis"] = as_axis([axis + 1 if axis >= dim else axis for axis in axes_of(q.axis)])
    shape = torch.Size([*q.shape[:dim], 1, *q.shape[dim:]])
    # A vector in 2-D blocks is relabelled with 1-D ones, so that no block spans the new axis.
    result = shapes.with_row_blocks(q)._with(shape=shape, **changes)
    return result._with_proxy([q], lambda proxy: proxy.unsqueeze(dim))


def _as_indexes(q: QuantizedBase, dim: int, given: object) -> Tensor:
    """Returns a user's indexes or mask for one axis as int64 indexes that are not negative.

    Indexes out of range are refused only on the CPU and outside torch.compile.
    """
    indexes = torch.as_tensor(given, device=q.device)
    size = q.shape[dim]
    if indexes.dtype == torch.bool and indexes.shape == (size,):
        return indexes.nonzero()[:, 0]
    if indexes.numel() and indexes.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"Indexes are int32, int64, or a mask of one axis, not {given!r:.80}.")
    can_read_values = indexes.is_cpu and not torch.compiler.is_compiling()
    if can_read_values and ((indexes < -size) | (indexes >= size)).any():
        raise IndexOutOfRangeError(f"An index is out of range for axis {dim} of size {size}.")
    return torch.where(indexes < 0, indexes + size, indexes).long()


def _is_integer(item: object) -> bool:
    """Returns whether an item of an index is one integer that the CPU can read."""
    if isinstance(item, Tensor):
        return item.dim() == 0 and item.is_cpu and item.dtype in (torch.int32, torch.int64)
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        return False
    return not getattr(item, "ndim", 0)  # numpy's arrays have `__index__` too.


def _is_array(item: object) -> bool:
    return isinstance(item, Tensor | list | range) or hasattr(item, "__array__")


def _bound(given: SupportsIndex | None, default: int, size: int) -> int:
    """Returns a slice's start or stop, counted from 0 and clamped to an axis of this `size`.

    `slice.indices` does the same, but makes torch.compile specialize on the size.
    """
    if given is None:
        return default
    bound = shapes.as_size(given)
    if bound < 0:
        bound = bound + size
    if bound < 0:
        return 0
    return size if bound > size else bound


def _with_slice(q: Quantized, dim: int, item: slice) -> Quantized:
    """Applies a user's slice along one axis."""
    if item.step is not None and item.step < 1:
        raise ArgumentError(f"A slice's step must be positive, not {item.step}.")
    size = q.shape[dim]
    start = _bound(item.start, default=0, size=size)
    stop = _bound(item.stop, default=size, size=size)
    if stop < start:
        stop = start
    return sliced(q, dim, start, stop, operator.index(item.step or 1))


def indexed(q: Quantized, index: Any) -> Quantized:
    """Returns `q[index]`, for integers, slices, None, an ellipsis and at most one array.

    The result is a view where the scales allow one. With an array, it is always a copy.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    # `item is None` would make torch.compile specialize on a slice's bounds, so isinstance is used.
    named_axis_count = len(
        [item for item in items if not isinstance(item, NoneType | EllipsisType)]
    )
    ellipsis_count = len([item for item in items if isinstance(item, EllipsisType)])
    if named_axis_count > q.ndim or ellipsis_count > 1:
        raise IndexOutOfRangeError(f"There are too many indexes for shape {tuple(q.shape)}.")
    unnamed_axis_count = q.ndim - named_axis_count
    dim = 0  # The axis that the next item applies to.
    array_dim = 0
    array: Tensor | None = None  # It is applied last, so that only what is left gets copied.
    for item in items:
        if isinstance(item, EllipsisType):
            dim += unnamed_axis_count
        elif isinstance(item, NoneType):
            q = unsqueezed(q, dim)
            dim += 1
        elif isinstance(item, slice):
            q = _with_slice(q, dim, item)
            dim += 1
        elif _is_integer(item):
            q = selected(q, dim, operator.index(item))  # The axis goes, so `dim` stays.
        elif array is None and _is_array(item):
            array = _as_indexes(q, dim, item)
            array_dim = dim
            dim += 1
        else:
            raise ArgumentError(
                f"An index is made of integers, slices, None, ... and one tensor, not {item!r:.80}."
            )
    if array is None:
        return q
    # The entries are gathered along one axis, which then takes the shape of the array. They are
    # cloned because `gathered` may share scales with `q`.
    part = shapes.cloned(gathered(q, array_dim, array.reshape(-1)))
    return shapes.reshaped_sharing_codes(
        part, (*q.shape[:array_dim], *array.shape, *q.shape[array_dim + 1 :])
    )


def gives_view(index: object) -> bool:
    """Returns whether an index holds no array, so that a tensor would answer it with a view."""
    items = index if isinstance(index, tuple) else [index]
    return all([isinstance(x, NoneType | EllipsisType | slice) or _is_integer(x) for x in items])


def _part_sizes(sizes: int | Sequence[int], size: int, dim: int) -> Sequence[int]:
    """Returns the sizes of the parts into which an axis of `size` values is split.

    `sizes` lists them, or is one size: 4 splits 10 into [4, 4, 2]. It raises if they do not add up.
    `dim` names the axis in the error.
    """
    if isinstance(sizes, int) and sizes > 0:
        whole_parts, rest = divmod(size, sizes)
        sizes = [sizes] * whole_parts
        if rest or size == 0:
            sizes.append(rest)
    if not isinstance(sizes, Sequence) or sum(sizes) != size or any(n < 0 for n in sizes):
        raise ArgumentError(f"The sizes {sizes!r} do not add up to the {size} of axis {dim}.")
    return sizes


def split(q: Quantized, sizes: int | Sequence[int], dim: int) -> tuple[Quantized, ...]:
    """Cuts `q` into parts along `dim`, as `torch.split` does.

    A part is a view, unless it cuts through swizzled tiles. Then it is a read-only copy.
    """
    dim = normalize_dim(dim, q.ndim)
    size = q.shape[dim]
    edges = [0, *itertools.accumulate(_part_sizes(sizes, size, dim))]
    unswizzled: Quantized | None = None  # Made once, and not for each part that needs it.
    parts = []
    for start, stop in itertools.pairwise(edges):
        is_part_of_swizzled = q.swizzled and stop - start != size
        has_view = not is_part_of_swizzled or _sliced_tiles(q, dim, start, stop, step=1) is not None
        if has_view:
            parts.append(sliced(q, dim, start, stop))
            continue
        if unswizzled is None:
            unswizzled = shapes.with_plain_scales(q)
        plain_part = sliced(unswizzled, dim, start, stop)
        # The copy is swizzled as `q` is, and refuses writes, which would not reach `q`.
        parts.append(shapes.read_only_copy(plain_part, shapes.tile_batch_dims_of(q)))
    return tuple(parts)


def chunk(q: Quantized, chunks: int, dim: int) -> tuple[Quantized, ...]:
    """Cuts `q` into at most `chunks` parts along `dim`, as `torch.chunk` does."""
    if not isinstance(chunks, int) or chunks < 1:
        raise ArgumentError(f"chunks is a whole number from 1 up, not {chunks!r}.")
    size = q.shape[normalize_dim(dim, q.ndim)]
    if size == 0:
        return split(q, [0] * chunks, dim)
    return split(q, ceil_div(size, chunks), dim)
