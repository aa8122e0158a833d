"""A QuantizedTensor's values in another shape or another order in memory. Nothing is rounded.

A result shares all of its source's memory or none. If it shared the codes alone, a write to either
tensor would leave the other with new codes under old scales.

Plain scales are a grid with one entry for each block. Swizzled scales are the bytes of 128 x 4
tiles, with one set of tiles for each matrix. The first `batch_dims` axes hold tensors that each
have a tensor-level scale of their own. A layout is how the kernels see a tensor: with the quantized
axes last. A proxy is the tensor that carries the gradient, and `_with_proxy` repeats an operation
on it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, overload

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.base import SCALE_FIELDS, Quantized, QuantizedBase
from dtype_bridge.tensors.gradients import own_proxy
from dtype_bridge.tensors.kernels.backends import is_eager
from dtype_bridge.tensors.layout import Layout, as_axis, axes_of, block_extents, layout_of
from dtype_bridge.tensors.schemes import with_block
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, pack_size
from dtype_bridge.tensors.swizzle import TILE_ROWS, swizzle_scales, unswizzle_scales

WAY_OUT = "Or dequantize it, and quantize the result."


@overload
def map_as_bytes(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor: ...
@overload
def map_as_bytes(tensor: None, function: Callable[[Tensor], Tensor]) -> None: ...
def map_as_bytes(tensor: Tensor | None, function: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Applies a function to codes as uint8, since torch has few operators for their own dtypes."""
    if tensor is None:
        return None
    return function(as_bytes(tensor)).view(tensor.dtype)


def block_extents_of(q: QuantizedBase) -> list[int]:
    """Returns how many values share a scale along each axis. -1 is all of them."""
    return block_extents(q.shape, q.scheme, q.axis, q.batch_dims)


def packed_axis_of(q: QuantizedBase) -> int:
    """Returns the last quantized axis, along which codes of fewer than 8 bits are packed."""
    return axes_of(q.axis)[-1]


def pack_size_along(q: QuantizedBase, axis: int) -> int:
    """Returns the fewest codes along this axis that fill whole bytes.

    Along the packed axis, that is 2 for 4-bit codes and 4 for 6-bit ones. Along any other it is 1.
    """
    if axis != packed_axis_of(q):
        return 1
    return pack_size(format_of(q.scheme.element).bits)


def is_packed(q: QuantizedBase) -> bool:
    """Returns whether codes share bytes."""
    return format_of(q.scheme.element).bits < 8


def depends_on_axis(q: QuantizedBase) -> bool:
    """Returns whether `axis` matters. It does not for 8-bit codes under one scale."""
    return bool(q.scheme.block) or is_packed(q)


def tile_batch_dims_of(q: QuantizedBase) -> int | None:
    """Returns the rank of the batch in swizzled scales [*batch, bytes], or None for plain ones.

    For values [E, N, K], it is 1 if each of the E matrices has its own tiles, and 0 if all E x N
    rows are tiled as one matrix.
    """
    return q.scale.dim() - 1 if q.swizzled else None


def _both_fill_whole_tiles(first: Layout, second: Layout) -> bool:
    """Returns whether the matrices of both layouts have a multiple of 128 rows.

    Then neither pads its tiles with rows, so both hold the swizzled scales of the same rows in the
    same order, however those rows are grouped into matrices.
    """
    return first.rows % TILE_ROWS == 0 and second.rows % TILE_ROWS == 0


def _grid_from_tiles(tiles: Tensor, layout: Layout) -> Tensor:
    """Returns swizzled scales as a plain grid, with its axes in the order of the values."""
    matrices = unswizzle_scales(tiles, layout.tiled_grid)  # [*batch, rows, blocks]
    quantized_axis_last = matrices.view(layout.arranged(layout.grid))
    return layout.from_kernel(quantized_axis_last)


def _tiles_from_grid(grid: Tensor, layout: Layout) -> Tensor:
    """Returns a plain grid of scales swizzled, with a set of tiles for each matrix of `layout`."""
    quantized_axis_last = map_as_bytes(grid, layout.to_kernel)
    matrices = quantized_axis_last.view(layout.tiled_grid)  # [*batch, rows, blocks]
    return swizzle_scales(matrices)


def with_plain_scales(q: Quantized) -> Quantized:
    """Returns `q` with its scales unswizzled. Like `with_scale_tiles`, it shares the codes."""
    return with_scale_tiles(q, tile_batch_dims=None)


def with_scale_tiles(q: Quantized, tile_batch_dims: int | None) -> Quantized:
    """Returns `q` with swizzled scales, or with plain ones if `tile_batch_dims` is None.

    `tile_batch_dims` is how many leading axes count matrices with tiles of their own. For values
    [E, N, K], 1 tiles each of the E separately, and 0 tiles all E x N rows together. It is clamped
    to what the shape allows.

    The result shares the codes of `q` but may not share its scales, so it must not reach a user
    without a copy.
    """
    if tile_batch_dims is not None:
        # A matrix keeps two axes, and no tile spans two tensors of a batch.
        tile_batch_dims = max(min(tile_batch_dims, q.ndim - 2), q.batch_dims)
    if tile_batch_dims_of(q) == tile_batch_dims:
        return q
    old_layout = q._layout()
    new_layout = layout_of(q.shape, q.scheme, q.axis, q.batch_dims, tile_batch_dims)
    wants_tiles = tile_batch_dims is not None
    if q.swizzled and wants_tiles and _both_fill_whole_tiles(old_layout, new_layout):
        # Neither layout pads its rows, so the bytes stay in order and only their shape changes.
        tiles_shape = new_layout.scale_shape(swizzled=True)
        return q._with(scale=map_as_bytes(q.scale, lambda tiles: tiles.reshape(tiles_shape)))
    grid = _grid_from_tiles(q.scale, old_layout) if q.swizzled else q.scale
    scale = _tiles_from_grid(grid, new_layout) if wants_tiles else grid
    return q._with(scale=scale, swizzled=wants_tiles)


def _copy_of_codes(q: QuantizedBase) -> Tensor:
    """Returns a copy of the codes, in which packed ones are adjacent along their axis."""
    if not is_packed(q):
        return map_as_bytes(q.data, torch.clone)
    axis = packed_axis_of(q)
    packed_last = as_bytes(q.data).movedim(axis, -1)
    copy = packed_last.clone(memory_format=torch.contiguous_format)
    return copy.movedim(-1, axis).view(q.data.dtype)


def packed_in_order(q: Quantized) -> Quantized:
    """Makes packed codes adjacent along their axis again, after an operator has reordered them."""
    if is_packed(q) and q.data.stride(packed_axis_of(q)) != 1:
        return q._with(data=_copy_of_codes(q))
    return q


def cloned(q: Quantized) -> Quantized:
    """Returns a copy that shares no memory. Its gradient still reaches the source of `q`."""
    copy = q._with(
        data=_copy_of_codes(q),
        scale=map_as_bytes(q.scale, torch.clone),
        global_scale=map_as_bytes(q.global_scale, torch.clone),
        zero_point=map_as_bytes(q.zero_point, torch.clone),
        _links=None,
    )
    return copy._with_proxy([q], own_proxy)


def read_only_copy(q: Quantized, tile_batch_dims: int | None) -> Quantized:
    """Returns a swizzled copy of `q`, to stand in for a view that swizzled scales cannot give.

    The copy refuses writes, which would silently miss the original. `tile_batch_dims` is how many
    leading axes count matrices with tiles of their own.
    """
    return cloned(with_scale_tiles(q, tile_batch_dims))._linked(is_copy=True)


def sharing_all_or_nothing(source: Quantized, result: Quantized) -> Quantized:
    """Returns `result` if it shares both codes and scales with `source`, or else a copy of it.

    If only the codes were shared, a write to either tensor would leave the other with new codes
    under old scales.
    """
    if result is source:
        return result
    # A traced tensor has no memory to compare, so it is always copied.
    if not torch.compiler.is_compiling():
        shares_codes = source.data.untyped_storage() is result.data.untyped_storage()
        shares_scales = source.scale.untyped_storage() is result.scale.untyped_storage()
        if shares_codes and shares_scales:
            return result
    return cloned(result)


def _fraction_of_storage(tensor: Tensor) -> float:
    """Returns the share of its storage that a tensor covers, which is below 1 for a slice."""
    return tensor.nbytes / max(tensor.untyped_storage().nbytes(), 1)


def noting_shared_scales(q: Quantized) -> Quantized:
    """Returns `q` with the scales marked that it shares with a larger tensor that it was cut from.

    The cut was made by another library, so it is inferred from the storages. If the codes cover
    half of theirs and a scale covers all of its own, that scale also serves the other half.

    `copy_` does not overwrite a marked scale. A traced tensor has no storage to judge by, and is
    returned as it is.
    """
    if not is_eager(q.data):
        return q
    fraction_of_codes = _fraction_of_storage(q.data)
    if fraction_of_codes >= 1:
        return q
    shared = []
    for name in SCALE_FIELDS:
        tensor = getattr(q, name)
        if tensor is not None and _fraction_of_storage(tensor) > fraction_of_codes:
            shared.append(name)
    return q._linked(shared=tuple(shared)) if shared else q


def contiguous(q: Quantized) -> Quantized:
    """Returns `q` if it has no gaps in memory, or else a copy that has none.

    Packed codes and their grids of scales count as contiguous with the quantized axes last.
    """
    layout = q._layout()

    def in_wanted_order(tensor: Tensor) -> Tensor:
        """Returns a view of codes or scales with the axes in the order that should be contiguous.

        If the codes are packed, that has the quantized axes last. Otherwise it is their own order,
        as it always is for tiles and tensor-level scales, which lack the axes of the values.
        """
        is_tiles = q.swizzled and tensor is q.scale
        has_every_axis = q.ndim > 0 and tensor.dim() == q.ndim and not is_tiles
        return tensor.permute(layout.order) if is_packed(q) and has_every_axis else tensor

    def without_gaps(tensor: Tensor) -> Tensor:
        """Returns codes or scales of the same shape, whose memory is dense in the wanted order."""
        ordered = in_wanted_order(tensor)
        dense = map_as_bytes(ordered, Tensor.contiguous)
        was_permuted = ordered is not tensor
        return layout.from_kernel(dense) if was_permuted else dense  # It undoes the permutation.

    tensors = [tensor for tensor in (q.data, q.scale, q.zero_point) if tensor is not None]
    if all([in_wanted_order(tensor).is_contiguous() for tensor in tensors]):
        return q
    # `without_gaps` does not copy a field that has none, so the result is cloned as a whole.
    return cloned(q._map(without_gaps))


def permuted(q: Quantized, order: list[int]) -> Quantized:
    """Returns `q` with its axes in this order, as a view unless its tiles would hold other rows.

    Swizzled scales list the rows in the order of the unquantized axes. If that order changes, the
    result is a copy that refuses writes. Moving one of the first `batch_dims` axes raises.
    """
    if order[: q.batch_dims] != list(range(q.batch_dims)):
        raise ArgumentError(
            f"Axes with a tensor-level scale for each index stay in front. {WAY_OUT}"
        )
    row_axes = [axis for axis in order if axis not in axes_of(q.axis)]
    if q.swizzled and row_axes != sorted(row_axes):
        plain_result = permuted(with_plain_scales(q), order)
        return read_only_copy(plain_result, tile_batch_dims_of(q))
    # Only plain grids have the axes of the values. Tiles and tensor-level scales stay as they are.
    scale = q.scale
    zero_point = q.zero_point
    if q.scheme.block and not q.swizzled:
        scale = scale.permute(order)
    if q.scheme.block and zero_point is not None:
        zero_point = zero_point.permute(order)
    result = q._with(
        data=q.data.permute(order),
        scale=scale,
        zero_point=zero_point,
        shape=torch.Size([q.shape[axis] for axis in order]),
        axis=as_axis([order.index(axis) for axis in axes_of(q.axis)]),
    )
    return result._with_proxy([q], lambda proxy: proxy.permute(order))


def with_row_blocks(q: Quantized) -> Quantized:
    """Relabels a vector in 2-D blocks, such as (128, 128), as having 1-D blocks, such as (128,).

    Callers do this before they add axes, which the blocks would otherwise span. Any other tensor is
    returned as it is.
    """
    is_lone_row = len(q.scheme.block) > len(axes_of(q.axis))
    if not is_lone_row:
        return q
    return q._with(scheme=with_block(q.scheme, q.scheme.block[1]))


def _repeated_scales(
    grid: Tensor, shape: Sequence[int], old_extents: Sequence[int], new_extents: Sequence[int]
) -> Tensor:
    """Returns a grid of scales with each entry repeated for the new blocks within its old one.

    `shape` is that of the values. An extent is how many of them share a scale along an axis, and
    -1 is all of them.
    """
    for dim, (old_extent, new_extent) in enumerate(zip(old_extents, new_extents, strict=True)):
        if old_extent == new_extent:
            continue
        block_count = ceil_div(shape[dim], new_extent)
        repeats = block_count if old_extent == -1 else old_extent // new_extent
        # The last old block may be partly filled, so its surplus repeats are cut off.
        grid = grid.repeat_interleave(repeats, dim).narrow(dim, 0, block_count)
    return grid


def with_row_scales(q: Quantized, width: int | None = None) -> Quantized:
    """Returns the same values in 1-D blocks along the last quantized axis, by repeating the scales.

    `width` is the size of the new blocks. It must divide the old size along that axis, and is that
    by default. From (128, 128) to a `width` of 32, each scale is repeated 128 x 4 times. If the
    blocks change, the result has plain scales, and shares the codes of `q`.
    """
    keeps_width = width is None or q.scheme.block == (width,)
    if len(q.scheme.block) != 2 and keeps_width:  # It has no 2-D blocks, so nothing changes.
        return q
    q = with_plain_scales(q)
    axis = packed_axis_of(q)
    old_extents = block_extents_of(q)
    new_width = width or old_extents[axis]
    # `finer` has the new scheme, but still the old scales.
    finer = q._with(scheme=with_block(q.scheme, new_width), axis=axis)
    new_extents = block_extents_of(finer)

    def repeated(grid: Tensor) -> Tensor:
        return _repeated_scales(grid, q.shape, old_extents, new_extents)

    return finer._with(
        scale=map_as_bytes(q.scale, repeated), zero_point=map_as_bytes(q.zero_point, repeated)
    )


def as_size(number: SupportsIndex) -> int:
    """Returns any integer as an int. A symbolic one stays so, where `operator.index` fixes it."""
    if isinstance(number, int | torch.SymInt):
        return number  # type: ignore[return-value]
    return operator.index(number)


def _with_unknown_filled_in(shape: list[int], value_count: int) -> list[int]:
    """Returns the shape with its one -1 replaced by the size that gives `value_count` values.

    A shape with no -1, with several, or with another size of 0 is returned as it is.
    """
    known_sizes = [size for size in shape if size != -1]
    known_count = math.prod(known_sizes)
    has_one_unknown = len(known_sizes) == len(shape) - 1
    if not has_one_unknown or known_count <= 0:
        return shape
    missing_size = value_count // known_count
    return [missing_size if size == -1 else size for size in shape]


def _resolved_shape(given: int | Sequence[object], old: Sequence[int]) -> list[int]:
    """Returns a user's shape as integers, with its -1 filled in.

    It raises unless that shape holds as many values as the shape `old`.
    """
    sizes: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    if all(isinstance(size, int | torch.SymInt) or hasattr(size, "__index__") for size in sizes):
        value_count = math.prod(old)
        shape = _with_unknown_filled_in([as_size(size) for size in sizes], value_count)
        if all(size >= 0 for size in shape) and math.prod(shape) == value_count:
            return shape
    raise ArgumentError(f"A tensor of shape {tuple(old)} cannot be reshaped to {tuple(sizes)}.")


def _contiguous_stride(shape: Sequence[int], axis: int) -> int:
    """Returns the stride that this axis has in a contiguous tensor."""
    return math.prod(shape[axis + 1 :])


def _matching_axis(
    old: Sequence[int], new: Sequence[int], axis: int, unit: int | None
) -> int | None:
    """Returns the axis of the shape `new` with the stride that `axis` has in `old`, or None.

    Strides are those of a contiguous tensor. The size has to be the same too, unless both sizes are
    multiples of `unit`. From [4, 64] to [8, 32], axis 1 matches axis 1 with a `unit` of 32, and
    matches none with 64 or None.
    """
    # There may be several, since an axis of size 1 has the stride of the axis before it.
    same_stride_axes = [
        new_axis
        for new_axis in range(len(new))
        if _contiguous_stride(new, new_axis) == _contiguous_stride(old, axis)
    ]
    same_size_axes = [new_axis for new_axis in same_stride_axes if new[new_axis] == old[axis]]
    if same_size_axes:
        return same_size_axes[-1]
    if unit is None:
        return None
    whole_unit_axes = [
        new_axis
        for new_axis in same_stride_axes
        if new[new_axis] % unit == 0 and old[axis] % unit == 0
    ]
    return whole_unit_axes[0] if whole_unit_axes else None


def _axes_between_strides(shape: Sequence[int], inner_stride: int, outer_stride: int) -> list[int]:
    """Returns the axes that step by `inner_stride` or more, and end within `outer_stride`.

    Strides are those of a contiguous tensor. Axes of size 1 are left out. The shape [4, 8, 3, 3]
    has the strides (72, 9, 3, 1), so the axes between 1 and 72 are [1, 2, 3].
    """
    axes = []
    for axis, size in enumerate(shape):
        stride = _contiguous_stride(shape, axis)
        if stride >= inner_stride and stride * size <= outer_stride and size > 1:
            axes.append(axis)
    return axes


def _axes_of_row(q: QuantizedBase, old: Sequence[int], new: Sequence[int]) -> list[int] | None:
    """Returns the axes of the shape `new` that together hold one row of the shape `old`, or None.

    A row is the values under one scale, along quantized axes that have to be adjacent. From [N, 72]
    to [N, 8, 3, 3], the result is [1, 2, 3].
    """
    axes = axes_of(q.axis)
    first = axes[0]
    last = axes[-1]
    are_adjacent = list(axes) == list(range(first, last + 1))
    if not are_adjacent:
        return None
    # In a contiguous tensor, these are the steps to a row's next value and past its end.
    inner_stride = _contiguous_stride(old, last)
    outer_stride = _contiguous_stride(old, first) * old[first]
    row_axes = _axes_between_strides(new, inner_stride, outer_stride)
    if not row_axes:
        return None
    row_size = math.prod([new[axis] for axis in row_axes])
    covers_row_exactly = row_size * inner_stride == outer_stride
    if not covers_row_exactly:
        return None
    # Packed codes still need a new axis to run along, whose size leaves every byte whole.
    packed_axis = _matching_axis(old, new, last, unit=pack_size_along(q, last))
    return None if packed_axis is None else row_axes


def _resizing_unit(q: QuantizedBase, axis: int, extent: int) -> int | None:
    """Returns the fewest values along a quantized axis that hold whole blocks and whole bytes.

    A reshape may change the axis's size by multiples of that. `extent` values share a scale along
    the axis. If a block spans it, the size must not change, and the result is None.
    """
    if not q.scheme.block:
        return pack_size_along(q, axis)
    if extent == -1:
        return None
    return math.lcm(extent, pack_size_along(q, axis))


def _new_quantized_axes(
    q: QuantizedBase, old: Sequence[int], new: Sequence[int]
) -> list[int] | None:
    """Returns the axes of the shape `new` that the blocks and the packing run along.

    It returns None if reshaping from `old` would split a block or a byte.
    """
    if not depends_on_axis(q):  # 8-bit codes under one scale can take any axis.
        return [len(new) - 1]
    extents = block_extents_of(q)
    new_axes = []
    for axis in axes_of(q.axis):
        match = _matching_axis(old, new, axis, unit=_resizing_unit(q, axis, extents[axis]))
        if match is None:
            # A scale for each row can also cover several new axes.
            return _axes_of_row(q, old, new) if q.scheme.block == (-1,) else None
        new_axes.append(match)
    # Two quantized axes must not merge into one.
    return new_axes if len(set(new_axes)) == len(new_axes) else None


def _new_batch_dims(tensor_count: int, leading_sizes: Sequence[int]) -> int | None:
    """Returns the fewest leading axes whose sizes multiply to `tensor_count`, or None if none do.

    For the sizes (2, 3, 5), 6 tensors take 2 axes, 1 tensor takes 0, and 4 tensors give None.
    """
    for rank in range(len(leading_sizes) + 1):
        if math.prod(leading_sizes[:rank]) == tensor_count:
            return rank
    return None


def _keeps_tiles(q: QuantizedBase, new: Layout, new_axes: list[int]) -> bool:
    """Returns whether a reshape of `q` can keep its swizzled scales, byte for byte.

    `new` and `new_axes` are the layout and the quantized axes after the reshape.
    """
    old = q._layout()
    pads_rows_alike = old.rows == new.rows or _both_fill_whole_tiles(old, new)
    old_rank = len(old.order)
    new_rank = len(new.order)
    quantized_axis_stays_last = q.axis == old_rank - 1 and new_axes == [new_rank - 1]
    return quantized_axis_stays_last and pads_rows_alike and old.columns == new.columns


def _axes_after_reshape(q: QuantizedBase, shape: Sequence[int]) -> tuple[list[int], int]:
    """Returns the quantized axes and the `batch_dims` that `q` has once reshaped to `shape`.

    It raises if that would split blocks or bytes, or join values with different scales.
    """
    old_shape = q.shape or (1,)  # A scalar is held as a vector.
    new_shape = tuple(shape) or (1,)
    is_empty = 0 in old_shape
    new_axes = _new_quantized_axes(q, old_shape, new_shape)
    if new_axes is None and is_empty:  # With no values, the last axes serve as well as any.
        axis_count = len(axes_of(q.axis))
        every_axis = list(range(len(new_shape)))
        new_axes = every_axis[-axis_count:]
    if new_axes is not None:
        # Each tensor of the batch has its own scale, so some new leading axes, before the quantized
        # ones, have to count exactly these tensors.
        tensor_count = math.prod(old_shape[: q.batch_dims])
        batch_dims = _new_batch_dims(tensor_count, leading_sizes=new_shape[: min(new_axes)])
        if batch_dims is not None:
            return new_axes, batch_dims
    raise ArgumentError(
        f"Reshaping {q.scheme} from {tuple(q.shape)} to {tuple(shape)} would split its blocks "
        f"or bytes along axis {q.axis}, or join values with different scales. Keep that axis, "
        f"or cut it at whole blocks. {WAY_OUT}"
    )


def _tile_batch_dims_after_reshape(q: QuantizedBase, rank: int, batch_dims: int) -> int | None:
    """Returns how many leading axes count matrices with tiles of their own, after a reshape.

    `rank` and `batch_dims` are those of the new shape. The result is None for plain scales.
    """
    tile_batch_dims = tile_batch_dims_of(q)
    if tile_batch_dims is None:
        return None
    if tile_batch_dims == 0:  # All rows were tiled together, and stay so within each tensor.
        return batch_dims
    return max(rank - 2, batch_dims)  # Each matrix had its own tiles, and each will.


def _reshaped_field(tensor: Tensor | None, sizes: Sequence[int], is_empty: bool) -> Tensor | None:
    """Returns codes or scales in the shape `sizes`, or None for a field that the tensor lacks.

    A tensor that `is_empty` may have another number of scales in its new shape, so it gets ones.
    """
    if tensor is None:
        return None
    if is_empty:
        return as_bytes(tensor).new_ones(sizes).view(tensor.dtype)
    return as_bytes(tensor).reshape(sizes).view(tensor.dtype)


def reshaped_sharing_codes(q: Quantized, shape: Sequence[int]) -> Quantized:
    """Returns `q` in another shape, for internal use: it may share the codes but not the scales.

    It raises if the new shape would split blocks or bytes, or join values with different scales.
    """
    if tuple(shape) == tuple(q.shape):
        return q
    source = with_row_blocks(q)  # A vector's 2-D blocks become 1-D, so that they span no new axis.
    new_axes, batch_dims = _axes_after_reshape(source, shape)
    new_shape = tuple(shape) or (1,)  # A scalar is held as a vector.
    tile_batch_dims = _tile_batch_dims_after_reshape(source, len(new_shape), batch_dims)
    layout = layout_of(new_shape, source.scheme, as_axis(new_axes), batch_dims, tile_batch_dims)

    # Tiles that do not fit the new layout are reshaped as a plain grid, and swizzled again below.
    needs_new_tiles = source.swizzled and not _keeps_tiles(source, layout, new_axes)
    old = with_plain_scales(source) if needs_new_tiles else source
    is_empty = 0 in (source.shape or (1,))
    result = old._with(
        data=_reshaped_field(old.data, layout.data, is_empty),
        scale=_reshaped_field(old.scale, layout.scale_shape(old.swizzled), is_empty),
        zero_point=_reshaped_field(old.zero_point, layout.grid, is_empty),
        global_scale=_reshaped_field(old.global_scale, new_shape[:batch_dims], is_empty),
        shape=torch.Size(shape),
        axis=as_axis(new_axes),
    )
    result = packed_in_order(result)
    result = with_scale_tiles(result, tile_batch_dims)
    return result._with_proxy([source], lambda proxy: proxy.reshape(shape))


def reshaped(q: Quantized, sizes: int | Sequence[object]) -> Quantized:
    """Returns `q` in a user's shape, as a view if it can be one and else as a copy."""
    maybe_shared = reshaped_sharing_codes(q, _resolved_shape(sizes, q.shape))
    result = sharing_all_or_nothing(q, maybe_shared)
    was_copied = result is not maybe_shared
    # With plain scales this might have been a view. The copy refuses writes, since they would
    # silently miss `q`.
    return result._linked(is_copy=True) if was_copied and q.swizzled else result
