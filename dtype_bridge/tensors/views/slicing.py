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
from typing import Any, NamedTuple, SupportsIndex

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


class _Cut(NamedTuple):
    """The slice `start:stop:step` of the values along the axis `dim`."""

    dim: int
    start: int
    stop: int
    step: int = 1


def normalize_dim(dim: int, rank: int) -> int:
    """Returns a user's `dim`, checked and counted from 0."""
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise IndexOutOfRangeError(f"dim={dim!r} is not an axis of a {rank}-D tensor.")
    return dim % rank


def _map_codes_and_grids(
    q: Quantized,
    dim: int,
    change_codes: Callable[[Tensor], Tensor],
    change_grid: Callable[[Tensor], Tensor],
) -> Quantized:
    """Returns `q` with `change_codes` applied to its codes, and `change_grid` to its scales.

    Both functions work along the axis `dim`, so scales and zero points that lack that axis stay as
    they are. Swizzled scales and the `shape` field are left for the caller to update.
    """
    changes = {"data": change_codes(q.data)}
    for name in SCALE_FIELDS:
        grid = getattr(q, name)
        is_tiles = name == "scale" and q.swizzled
        if grid is not None and not is_tiles and dim < grid.dim():
            changes[name] = change_grid(grid)
    return q._with(**changes)


def _with_shared_scales_marked(part: Quantized, dim: int, has_whole_blocks: bool) -> Quantized:
    """Returns the slice `part`, with a note of which scales also serve values outside it.

    The note is the field names in `_links.shared`, and `copy_` does not overwrite those fields.
    `part` was cut along `dim`. Its scales and zero points are shared unless it `has_whole_blocks`,
    and its global scale is shared unless `dim` is a batch axis.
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


def _shape_with_size(shape: Sequence[int], dim: int, size: int) -> torch.Size:
    """Returns the shape with this `size` along `dim`."""
    return torch.Size([size if axis == dim else old for axis, old in enumerate(shape)])


def _slicer(dim: int, start: int, stop: int | None, step: int = 1) -> Callable[[Tensor], Tensor]:
    """Returns a function that takes `start:stop:step` of a tensor along `dim`.

    It calls the aten operator, since a `slice` object makes torch.compile specialize on the bounds.
    """
    return lambda tensor: torch.ops.aten.slice.Tensor(tensor, dim, start, stop, step)


def _code_slicer(q: QuantizedBase, cut: _Cut, codes_per_pack: int) -> Callable[[Tensor], Tensor]:
    """Returns a function that takes the cut from `q.data`, which counts packed codes in bytes.

    Along the packed axis of 4-bit codes, the values 32:64 are the bytes 16:32.
    """
    if codes_per_pack == 1:
        return _slicer(cut.dim, cut.start, cut.stop, cut.step)
    bits = format_of(q.scheme.element).bits
    return _slicer(cut.dim, packed_bytes(cut.start, bits), packed_bytes(cut.stop, bits))


def _grid_slicer(cut: _Cut, extent: int) -> Callable[[Tensor], Tensor]:
    """Returns a function that takes, from a grid of scales, the blocks that the cut touches.

    Along the cut's axis, `extent` values share a scale. -1 is all of them. With an extent of 32,
    the values 32:70 touch the blocks 1:3.
    """
    if extent == -1:
        return _slicer(cut.dim, 0, None)
    if extent == 1:
        return _slicer(cut.dim, cut.start, cut.stop, cut.step)
    return _slicer(cut.dim, cut.start // extent, ceil_div(cut.stop, extent))


def _tiles_of_rows(tiles: Tensor, first_row: int, end_row: int, row_count: int) -> Tensor | None:
    """Returns a view of the tiles that hold the rows `first_row:end_row` of each matrix.

    `tiles` is [*batch, bytes], for matrices of `row_count` rows. The result is None unless the rows
    start at the edge of a tile, and end at one or with the matrix.
    """
    if first_row % TILE_ROWS != 0:
        return None
    if end_row % TILE_ROWS != 0 and end_row < row_count:
        return None
    # A band is the tiles that lie side by side. They are adjacent in memory.
    band_count = max(ceil_div(row_count, TILE_ROWS), 1)
    band_bytes = tiles.shape[-1] // band_count
    first_band = first_row // TILE_ROWS
    end_band = ceil_div(end_row, TILE_ROWS)
    return tiles[..., first_band * band_bytes : end_band * band_bytes]


def _view_of_tiles(q: QuantizedBase, cut: _Cut) -> Tensor | None:
    """Returns the swizzled scales of a cut as a view of the tiles, or None if no view fits.

    A view fits if the cut takes whole matrices, or consecutive rows that fill whole tiles.
    """
    layout = q._layout()
    tiles = q.scale  # [*batch, bytes]
    tile_batch_dims = tiles.dim() - 1
    kernel_dim = layout.order.index(cut.dim)  # Its place once the quantized axis is moved last.
    takes_whole_matrices = kernel_dim < tile_batch_dims
    if takes_whole_matrices:
        return _slicer(kernel_dim, cut.start, cut.stop, cut.step)(tiles)
    # For [A, B, K] tiled as A x B rows, only a slice of A with step 1 takes consecutive rows.
    is_outermost_row_axis = cut.dim != q.axis and kernel_dim == tile_batch_dims
    takes_consecutive_rows = is_outermost_row_axis and cut.step <= 1
    if not takes_consecutive_rows:
        return None
    rows_per_index = layout.rows // max(q.shape[cut.dim], 1)  # B, in that example.
    return _tiles_of_rows(
        tiles,
        first_row=cut.start * rows_per_index,
        end_row=cut.stop * rows_per_index,
        row_count=layout.rows,
    )


def _splits_blocks(cut: _Cut, extent: int) -> bool:
    """Returns whether the cut's blocks of `extent` values would start elsewhere than before.

    The result counts its blocks from its own first value. In blocks of 32, the cut 16:64 would
    therefore put values with two scales into one block, but 32:70 and 4:8 would not.
    """
    if extent <= 1:  # Each value has its own scale, or with -1 the whole axis has one.
        return False
    is_in_one_block = cut.start // extent == (cut.stop - 1) // extent
    if is_in_one_block:  # It keeps that block's scale.
        return False
    return cut.step > 1 or cut.start % extent != 0


def _splits_packs(cut: _Cut, codes_per_pack: int, size: int) -> bool:
    """Returns whether the cut takes only a part of some pack, on an axis of `size` values."""
    if codes_per_pack == 1:
        return False
    if cut.step > 1 or cut.start % codes_per_pack != 0:
        return True
    return cut.stop % codes_per_pack != 0 and cut.stop < size  # The last pack may be partly filled.


def _check_cut(q: QuantizedBase, cut: _Cut, extent: int, codes_per_pack: int) -> None:
    """Refuses a cut that would split blocks of `extent` values, or packs of codes."""
    if _splits_blocks(cut, extent):
        units = f"blocks of {extent}"
    elif _splits_packs(cut, codes_per_pack, q.shape[cut.dim]):
        units = f"packs of {codes_per_pack} codes"
    else:
        return
    bounds = f"{cut.start}:{cut.stop}:{cut.step}" if cut.step > 1 else f"{cut.start}:{cut.stop}"
    raise ArgumentError(
        f"Along axis {cut.dim}, {q.scheme} has {units}, which the cut {bounds} would split. "
        f"Cut at multiples of {math.lcm(extent, codes_per_pack)}. {WAY_OUT}"
    )


def _takes_whole_blocks(cut: _Cut, extent: int, size: int) -> bool:
    """Returns whether no value outside the cut shares a block with one inside.

    The axis has `size` values, in blocks of `extent`. An extent of -1 is the whole axis.
    """
    if extent == 1:
        return True
    if extent == -1 or cut.step > 1:
        return False
    return cut.start % extent == 0 and (cut.stop % extent == 0 or cut.stop == size)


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
        cut = _Cut(dim, start, start + 1)
    elif new_size == 0:
        cut = _Cut(dim, 0, 0)
    else:
        cut = _Cut(dim, start, stop, step)
    extent = block_extents_of(q)[dim]  # How many values share a scale. -1 is all of them.
    codes_per_pack = pack_size_along(q, dim)
    _check_cut(q, cut, extent, codes_per_pack)

    tiles = _view_of_tiles(q, cut) if q.swizzled else None
    if q.swizzled and tiles is None:
        # The tiles have no such view, so plain scales are cut, and swizzled again as a copy.
        plain_part = sliced(shapes.with_plain_scales(q), dim, cut.start, cut.stop, cut.step)
        return shapes.read_only_copy(plain_part, shapes.tile_batch_dims_of(q))

    part = _map_codes_and_grids(
        q,
        dim,
        change_codes=_code_slicer(q, cut, codes_per_pack),
        change_grid=_grid_slicer(cut, extent),
    )
    scale = tiles if tiles is not None else part.scale
    part = part._with(shape=_shape_with_size(q.shape, dim, new_size), scale=scale)
    part = part._with_proxy([q], _slicer(dim, cut.start, cut.stop, cut.step))
    return _with_shared_scales_marked(
        part, dim, has_whole_blocks=_takes_whole_blocks(cut, extent, size)
    )


def _check_axis_takes_indexes(q: QuantizedBase, dim: int, keeps_axis: bool) -> None:
    """Raises unless single entries can be picked along `dim`, rather than only slices.

    They cannot along an axis of 1-D blocks or of packed codes. `keeps_axis` is True for a tensor of
    indexes, and False for an integer, which removes the axis.
    """
    holds_blocks = bool(q.scheme.block) and axes_of(q.axis) == (dim,)
    if keeps_axis and q.scheme.block == (-1,):  # Any values of a row can keep the row's one scale.
        holds_blocks = False
    # For [experts, K] with a scale for each expert, removing K would leave no axis to quantize.
    is_only_axis_after_batch = 0 < q.batch_dims == dim == q.ndim - 1
    leaves_only_batch_axes = not keeps_axis and is_only_axis_after_batch
    if holds_blocks or leaves_only_batch_axes or pack_size_along(q, dim) > 1:
        raise ArgumentError(
            f"Axis {dim} holds the scaled blocks or the packed codes of {q.scheme}, so it takes "
            f"slices, not single indexes. {WAY_OUT}"
        )


def _relabelled_as_1d_blocks(q: Quantized, dim: int) -> Quantized:
    """Returns `q` with 2-D blocks that span `dim` relabelled as 1-D blocks along their other axis.

    For [N, K] and `dim` 0, the block (128, 128) becomes (128,) along K. Only the scheme and the
    axis change, so the caller has to provide a scale for each index along `dim`. A tensor with no
    such blocks is returned as it is.
    """
    axes = axes_of(q.axis)
    if len(q.scheme.block) < 2 or dim not in axes:
        return q
    kept = 1 if axes[0] == dim else 0  # An index into both the block and its axes.
    return q._with(scheme=with_block(q.scheme, q.scheme.block[kept]), axis=axes[kept])


def _squeezed_tiles(q: QuantizedBase, dim: int) -> Tensor:
    """Returns the swizzled scales of `q` for values that lose the axis `dim`, of size 1.

    The tiles are [*batch, bytes], and change only if `dim` is one of those batch axes.
    """
    tile_batch_dims = q.scale.dim() - 1
    kernel_dim = q._layout().order.index(dim)  # Its place once the quantized axis is moved last.
    return q.scale.squeeze(kernel_dim) if kernel_dim < tile_batch_dims else q.scale


def _axes_after_squeeze(q: QuantizedBase, dim: int) -> list[int]:
    """Returns the quantized axes of `q`, renumbered for a shape that has lost the axis `dim`.

    If `dim` was the only quantized axis, the new last axis takes its place.
    """
    other_axes = [axis for axis in axes_of(q.axis) if axis != dim]
    if not other_axes:
        new_rank = q.ndim - 1
        return [max(new_rank - 1, 0)]
    return [axis - 1 if axis > dim else axis for axis in other_axes]


def _squeezed(q: Quantized, dim: int) -> Quantized:
    """Removes the axis `dim`, of size 1. If that changes which rows share tiles, it copies."""

    def squeeze(tensor: Tensor) -> Tensor:
        return tensor.squeeze(dim)

    result = _map_codes_and_grids(q, dim, change_codes=squeeze, change_grid=squeeze)
    result = result._with(
        data=torch.atleast_1d(result.data),  # A scalar's code is held as a vector.
        scale=_squeezed_tiles(q, dim) if q.swizzled else result.scale,
        shape=torch.Size([*q.shape[:dim], *q.shape[dim + 1 :]]),
        axis=as_axis(_axes_after_squeeze(q, dim)),
    )
    if q.swizzled:
        # [E, 1, K] has tiles for each of E matrices, but [E, K] is one matrix and needs new tiles.
        tile_batch_dims = result.scale.dim() - 1
        most_tile_batch_dims = max(result.ndim - 2, result.batch_dims)
        if tile_batch_dims > most_tile_batch_dims:
            result = shapes.read_only_copy(result, shapes.tile_batch_dims_of(q))
    return result._with_proxy([q], squeeze)


def selected(q: Quantized, dim: int, index: int) -> Quantized:
    """Returns the entry at one index along `dim`, without that axis.

    It raises if `dim` holds packed codes or 1-D blocks. 2-D blocks that span it become 1-D.
    """
    size = q.shape[dim]
    if not -size <= index < size:
        raise IndexOutOfRangeError(f"Index {index} is out of range for axis {dim} of size {size}.")
    _check_axis_takes_indexes(q, dim, keeps_axis=False)
    if index < 0:
        index = index + size
    part = sliced(q, dim, index, index + 1)
    return _squeezed(_relabelled_as_1d_blocks(part, dim), dim)


def gathered(q: Quantized, dim: int, indexes: Tensor) -> Quantized:
    """Returns the entries along `dim` at these indexes, which are 1-D and not negative.

    The codes are copied. Scales that do not vary along `dim` may still be those of `q`. It raises
    if `dim` holds packed codes, or 1-D blocks of a fixed size.
    """
    _check_axis_takes_indexes(q, dim, keeps_axis=True)
    extent = block_extents_of(q)[dim]  # How many values share a scale. -1 is all of them.
    # The entries need not be neighbours, so each takes its own copy of a 2-D block's scales.
    plain = _relabelled_as_1d_blocks(shapes.with_plain_scales(q), dim)

    def select_values(values: Tensor) -> Tensor:
        return values.index_select(dim, indexes)

    def select_codes(codes: Tensor) -> Tensor:
        return map_as_bytes(codes, select_values)

    def select_scales(grid: Tensor) -> Tensor:
        """Returns the scales, or zero points, of the entries at `indexes` along `dim`.

        `grid` has one for each block of `q`, and each entry gets a copy of its block's. With blocks
        of 128 along `dim`, the indexes [5, 300, 7] take the scales of the blocks [0, 2, 0].
        """
        block_spans_axis = extent == -1
        # `plain` has another scheme only if its 2-D blocks became 1-D. Then every entry along `dim`
        # needs a scale of its own, even if all of them are equal.
        keeps_scheme = plain.scheme == q.scheme
        if block_spans_axis and keeps_scheme:  # The one scale serves any choice of entries.
            return grid
        block_size = q.shape[dim] if block_spans_axis else extent
        block_indexes = indexes if extent == 1 else indexes // block_size
        return map_as_bytes(grid, lambda scales: scales.index_select(dim, block_indexes))

    part = _map_codes_and_grids(plain, dim, change_codes=select_codes, change_grid=select_scales)
    part = part._with(shape=_shape_with_size(q.shape, dim, indexes.shape[0]), _links=None)
    part = shapes.packed_in_order(part)  # index_select may have changed the strides.
    part = shapes.with_scale_tiles(part, shapes.tile_batch_dims_of(q))  # Swizzled as `q` is.
    return part._with_proxy([q], select_values)


def _unsqueezed_tiles(q: QuantizedBase, dim: int, own_scale: bool) -> Tensor:
    """Returns the swizzled scales of `q` for values that gain an axis of size 1 at `dim`.

    The tiles are [*batch, bytes], and gain an axis only if the new one lies among those batch axes.
    With `own_scale`, an axis right after the last of them counts too. For values [E, N, K] with
    tiles [E, bytes], `dim` 0 gives [1, E, bytes], and `dim` 2 changes nothing.
    """
    tile_batch_dims = q.scale.dim() - 1
    # The tiles' axes leave out the quantized axis, so a place after it counts one less.
    kernel_dim = dim - 1 if dim > axes_of(q.axis)[0] else dim
    is_batch_axis = kernel_dim < tile_batch_dims or (own_scale and kernel_dim == tile_batch_dims)
    return q.scale.unsqueeze(kernel_dim) if is_batch_axis else q.scale


def _unsqueezed_scales(q: QuantizedBase, name: str, dim: int, own_scale: bool) -> Tensor:
    """Returns the field `name` of `q`, such as "scale", for values that gain an axis at `dim`.

    With `own_scale`, an axis right after the batch axes becomes a batch axis too.
    """
    scales: Tensor = getattr(q, name)
    if name in tensor_level_fields(q.scheme):  # It has only the batch axes.
        is_batch_axis = dim < q.batch_dims or (own_scale and dim == q.batch_dims)
        return scales.unsqueeze(dim) if is_batch_axis else scales
    if q.swizzled and name == "scale":
        return _unsqueezed_tiles(q, dim, own_scale)
    # It is a grid with one entry for each block. That of a scalar has one axis already.
    return scales.unsqueeze(dim) if q.ndim else scales


def unsqueezed(q: Quantized, dim: int, own_scale: bool = False) -> Quantized:
    """Returns a view of `q` with an axis of size 1 inserted at `dim`.

    The tensor-level scales gain that axis too if it lies among the `batch_dims`. `own_scale`
    extends this to an axis right after those, so that each part of a stack can keep its own scale.
    """
    changes: dict[str, object] = {}
    for name in SCALE_FIELDS:
        if getattr(q, name) is not None:
            changes[name] = _unsqueezed_scales(q, name, dim, own_scale)
    if q.ndim:  # The code of a scalar has one axis already.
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
    """Returns whether an item of an index can hold several indexes, or a mask."""
    return isinstance(item, Tensor | list | range) or hasattr(item, "__array__")


def _clamped_bound(given: SupportsIndex | None, default: int, size: int) -> int:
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
    start = _clamped_bound(item.start, default=0, size=size)
    stop = _clamped_bound(item.stop, default=size, size=size)
    if stop < start:
        stop = start
    return sliced(q, dim, start, stop, operator.index(item.step or 1))


def _count_unnamed_axes(q: QuantizedBase, items: Sequence[object]) -> int:
    """Returns how many axes of `q` no item of an index applies to. An ellipsis stands for these.

    For a 4-D `q`, `q[0, ..., None, 2:4]` leaves 2. It raises if the items name more axes than `q`
    has, or hold several ellipses.
    """
    # `item is None` would make torch.compile specialize on a slice's bounds, so isinstance is used.
    axis_items = [item for item in items if not isinstance(item, NoneType | EllipsisType)]
    ellipses = [item for item in items if isinstance(item, EllipsisType)]
    if len(axis_items) > q.ndim or len(ellipses) > 1:
        raise IndexOutOfRangeError(f"There are too many indexes for shape {tuple(q.shape)}.")
    return q.ndim - len(axis_items)


def _copy_at_indexes(q: Quantized, dim: int, indexes: Tensor) -> Quantized:
    """Returns a copy of the entries at `indexes`, whose shape takes the place of the axis `dim`."""
    entries = gathered(q, dim, indexes.reshape(-1))
    copy = shapes.cloned(entries)  # `gathered` may share scales with `q`.
    shape = (*q.shape[:dim], *indexes.shape, *q.shape[dim + 1 :])
    return shapes.reshaped_sharing_codes(copy, shape)


def indexed(q: Quantized, index: Any) -> Quantized:
    """Returns `q[index]`, for integers, slices, None, an ellipsis and at most one array.

    The result is a view where the scales allow one. With an array, it is always a copy.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    unnamed_axis_count = _count_unnamed_axes(q, items)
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
    return _copy_at_indexes(q, array_dim, array)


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


def _has_view(q: QuantizedBase, cut: _Cut) -> bool:
    """Returns whether the scales of a cut with step 1 can be a view of those of `q`."""
    if not q.swizzled:
        return True
    takes_whole_axis = cut.stop - cut.start == q.shape[cut.dim]
    return takes_whole_axis or _view_of_tiles(q, cut) is not None


def split(q: Quantized, sizes: int | Sequence[int], dim: int) -> tuple[Quantized, ...]:
    """Cuts `q` into parts along `dim`, as `torch.split` does.

    A part is a view, unless it cuts through swizzled tiles. Then it is a read-only copy.
    """
    dim = normalize_dim(dim, q.ndim)
    part_sizes = _part_sizes(sizes, q.shape[dim], dim)
    edges = [0, *itertools.accumulate(part_sizes)]
    unswizzled: Quantized | None = None  # Made once, and not for each part that needs it.
    parts = []
    for start, stop in itertools.pairwise(edges):
        if _has_view(q, _Cut(dim, start, stop)):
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
