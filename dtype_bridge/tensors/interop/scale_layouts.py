"""The table of layouts in which other libraries' kernels read and write block scales.

A grid is the scales in plain order, [..., rows, blocks], with one for each block. A flat layout,
such as "128x4", stores tiles of that grid, so the tensor's axes do not show in its shape. Swizzled
scales are those in 128 x 4 tiles, and "atoms" is CUTLASS's 6-D view of the same memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.base import QuantizedBase
from dtype_bridge.tensors.casts import decode, encode
from dtype_bridge.tensors.layout import Axis, axes_of, block_extents, layout_of, tile_batch_dims_for
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, holder
from dtype_bridge.tensors.swizzle import (
    as_atoms,
    in_tile_order,
    padded_grid,
    swizzle_scales,
    swizzled_shape,
    unswizzle_scales,
)
from dtype_bridge.tensors.views import shapes
from dtype_bridge.tensors.views.joining import require_equal

Shape = tuple[int, ...]  # Of a grid of scales: [..., rows, blocks].


class ScaleLayout(NamedTuple):
    """How a library arranges a grid of scales."""

    shape: Callable[[Shape], Shape]  # Of what `write` gives for a grid.
    write: Callable[[Tensor], Tensor]  # From a grid of bytes, or of float32.
    read: Callable[[Tensor, Shape], Tensor]  # Back to the grid that has this shape.
    holds: str  # "8-bit" or "any" for the scheme's own scales, or the one format that it holds.
    is_flat: bool = False  # If not, it keeps the tensor's own order of axes.
    repeats_for_rows: bool = True  # Whether a square block's scale comes once for each of its rows.


def _rounded_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def _padded_to(grid: Tensor, rows: int, blocks: int) -> Tensor:
    """Returns the grid with zeros below it and to its right, up to this many rows and blocks."""
    return functional.pad(grid, (0, blocks - grid.shape[-1], 0, rows - grid.shape[-2]))


def _atoms_shape(grid: Shape) -> Shape:
    """Returns the shape in which CUTLASS views swizzled scales.

    Its axes are a tile's 128 rows as 32 x 4, the tiles down, a tile's 4 blocks, the tiles across,
    and the batch.
    """
    *batch, rows, blocks = grid
    return 32, 4, ceil_div(rows, 128), 4, ceil_div(blocks, 4), math.prod(batch)


def _write_atoms(grid: Tensor) -> Tensor:
    """Returns the grid swizzled, in the view that `_atoms_shape` describes."""
    return as_atoms(swizzle_scales(grid), grid.shape)


def _small_tiles_shape(grid: Shape) -> Shape:
    """Returns [*batch, scales], where each matrix is padded to whole tiles of 8 x 4."""
    *batch, rows, blocks = grid
    return *batch, _rounded_up(rows, 8) * _rounded_up(blocks, 4)


def _write_small_tiles(grid: Tensor) -> Tensor:
    """Returns each matrix as tiles of 8 rows and 4 blocks, one after another."""
    *batch, rows, blocks = grid.shape
    tiles_down = ceil_div(rows, 8)
    tiles_across = ceil_div(blocks, 4)
    padded = _padded_to(grid, 8 * tiles_down, 4 * tiles_across)
    tiles = padded.reshape(*batch, tiles_down, 8, tiles_across, 4)
    return tiles.transpose(-3, -2).reshape(_small_tiles_shape(tuple(grid.shape)))


def _read_small_tiles(tiles: Tensor, grid: Shape) -> Tensor:
    """Undoes `_write_small_tiles`."""
    *batch, rows, blocks = grid
    tiles_down = ceil_div(rows, 8)
    tiles_across = ceil_div(blocks, 4)
    padded = tiles.reshape(*batch, tiles_down, tiles_across, 8, 4).transpose(-3, -2)
    return padded.reshape(*batch, 8 * tiles_down, 4 * tiles_across)[..., :rows, :blocks]


def _padded_shape(grid: Shape) -> Shape:
    """Returns the shape of a grid whose matrices are padded to whole tiles of 128 x 4."""
    *batch, rows, blocks = grid
    return *batch, *padded_grid(rows, blocks)


def _write_padded(grid: Tensor) -> Tensor:
    """Returns the grid padded with zeros to `_padded_shape`, but not swizzled."""
    *_, rows, blocks = grid.shape
    padded_rows, padded_blocks = padded_grid(rows, blocks)
    return _padded_to(grid, padded_rows, padded_blocks)


def _read_corner(padded: Tensor, grid: Shape) -> Tensor:
    """Returns the top left corner of each matrix, which is the grid without any padding."""
    *_, rows, blocks = grid
    return padded[..., :rows, :blocks]


def _write_mn_major(grid: Tensor) -> Tensor:
    """Returns a copy of a grid of 4-byte words that is column-major in memory.

    Each column starts at a multiple of 16 bytes, as TMA needs.
    """
    *batch, rows, columns = grid.shape
    memory = grid.new_zeros(*batch, columns, _rounded_up(rows, 4))
    return memory[..., :rows].mT.copy_(grid)


def _packed_shape(grid: Shape) -> Shape:
    """Returns the shape of a grid once each four codes of a row are one int32."""
    return *grid[:-1], ceil_div(grid[-1], 4)


def _write_packed(grid: Tensor) -> Tensor:
    """Returns a grid of 8-bit codes as int32 words that each hold four neighbours in a row.

    The words are column-major in memory. The codes [rows, 6] are padded to give [rows, 2].
    """
    *_, rows, blocks = grid.shape
    padded = _padded_to(grid, rows, _rounded_up(blocks, 4))
    words = padded.reshape(-1).view(torch.int32)
    return _write_mn_major(words.view(_packed_shape(tuple(grid.shape))))


def _read_packed(words: Tensor, grid: Shape) -> Tensor:
    """Undoes `_write_packed`."""
    *leading, blocks = grid
    row_major_words = words.clone(memory_format=torch.contiguous_format)
    codes = row_major_words.view(-1).view(torch.uint8)
    padded = codes.view(*leading, 4 * words.shape[-1])
    return padded[..., :blocks]


_E8M0 = "float8_e8m0fnu"
LAYOUTS = {
    "128x4": ScaleLayout(
        swizzled_shape, swizzle_scales, unswizzle_scales, holds="8-bit", is_flat=True
    ),
    "atoms": ScaleLayout(_atoms_shape, _write_atoms, unswizzle_scales, holds="8-bit", is_flat=True),
    "8x4": ScaleLayout(
        _small_tiles_shape, _write_small_tiles, _read_small_tiles, holds="8-bit", is_flat=True
    ),
    "padded": ScaleLayout(_padded_shape, _write_padded, _read_corner, holds="any"),
    "mn_major": ScaleLayout(
        tuple, _write_mn_major, _read_corner, holds="float32", repeats_for_rows=False
    ),
    "mn_major_packed": ScaleLayout(_packed_shape, _write_packed, _read_packed, holds=_E8M0),
}
_SWIZZLED_LAYOUTS = "128x4", "atoms"  # A QuantizedTensor holds these as they are.
# The torch dtype of a layout that always holds one format. E8M0 codes go four to an int32.
_FIXED_DTYPES = {"float32": torch.float32, _E8M0: torch.int32}


def layout_name(given: object) -> str:
    """Returns the key in LAYOUTS of a name, which may differ in case, hyphens and spaces."""
    name = str(given).strip().lower().replace("-", "_").replace(" ", "")
    if name not in LAYOUTS:
        raise ArgumentError(f"Unknown scale layout {given!r}. {suggest(name, list(LAYOUTS))}")
    return name


def _check_has_blocks(scheme: Scheme, axis: Axis) -> None:
    """Raises ArgumentError unless the scales form a grid of rows and blocks, as layouts need.

    One scale for the whole tensor does not. Nor does one for each row of several axes, as when a
    convolution's weight has a `_row` scheme along the axes (1, 2, 3).
    """
    if not scheme.block or len(axes_of(axis)) > len(scheme.block):
        raise ArgumentError(
            f"A scale layout is for blocks along one axis or two, and {scheme} along {axis} has "
            "others. Use its scale as it is."
        )


def _can_hold(layout: ScaleLayout, scale: Format) -> bool:
    """Returns whether a layout can hold every scale of this format exactly.

    `layout.holds` is "8-bit", "any", or the name of the one format that the layout stores.
    """
    if layout.holds == "8-bit":
        return scale.bits == 8
    # float32 holds the values of every format of scales.
    return layout.holds in ("any", "float32", scale.name)


def _scale_type_error(name: str, scheme: Scheme) -> ArgumentError:
    """Returns the error for a layout that cannot hold a scheme's scales."""
    scale = format_of(scheme.scale)
    fitting = [other for other, layout in LAYOUTS.items() if _can_hold(layout, scale)]
    return ArgumentError(
        f"The layout {name!r} holds {LAYOUTS[name].holds} scales, and {scheme} has {scale.name} "
        f"ones. These fit: {', '.join(fitting)}."
    )


def atoms_of(q: QuantizedBase) -> Tensor:
    """Returns CUTLASS's view of a tensor's swizzled scales, on the same memory."""
    return as_atoms(q.scale, q._layout().tiled_grid)


def _swizzled_if_plain(q: QuantizedBase) -> QuantizedBase:
    """Returns `q` with its own tiles, or else with those that `quantize(swizzle=True)` gives."""
    if q.swizzled:
        return q
    tile_batch_dims = tile_batch_dims_for(swizzle=True, shape=q.shape, scheme=q.scheme, axis=q.axis)
    return shapes.with_scale_tiles(q, tile_batch_dims)


def _written_from_grid(q: QuantizedBase, layout: ScaleLayout) -> Tensor:
    """Returns the scales of `q` in `layout`, by unswizzling them and having it arrange them."""
    scale_format = format_of(q.scheme.scale)
    block_axis = axes_of(q.axis)[-1]
    unswizzled = as_bytes(shapes.with_plain_scales(q).scale)
    grid = torch.atleast_2d(unswizzled.movedim(block_axis, -1))  # [..., rows, blocks]
    if layout.holds == "float32" and scale_format.bits == 8:
        grid = decode(grid, scale_format.name)
    written = layout.write(grid)
    keeps_scale_dtype = layout.holds not in _FIXED_DTYPES  # The others write float32 or int32.
    if keeps_scale_dtype:
        written = written.view(q.scale.dtype)
    if layout.is_flat or q.ndim < 2:
        return written
    return written.movedim(-1, block_axis)  # The blocks go back to their own axis.


def scales_as(q: QuantizedBase, layout_given: object) -> Tensor:
    """Returns a tensor's scales in the layout of this name.

    Raises ArgumentError for an unknown name, or for scales that the layout cannot hold.
    """
    name = layout_name(layout_given)
    layout = LAYOUTS[name]
    scale_format = format_of(q.scheme.scale)
    _check_has_blocks(q.scheme, q.axis)
    if not _can_hold(layout, scale_format):
        raise _scale_type_error(name, q.scheme)
    if layout.repeats_for_rows:  # A square block's scale is repeated for each of its rows.
        q = shapes.with_row_scales(q)
    if name == "128x4":
        return _swizzled_if_plain(q).scale
    if name == "atoms":
        return atoms_of(_swizzled_if_plain(q))
    return _written_from_grid(q, layout)


class ScaledValues(NamedTuple):
    """The shape, scheme and quantized axes of the tensor that some scales are for."""

    shape: Sequence[int]
    scheme: Scheme
    axis: Axis

    @property
    def last_axis(self) -> int:
        return axes_of(self.axis)[-1]

    def grid(self, layout: ScaleLayout) -> Shape:
        """Returns the shape [..., rows, blocks] of the plain scales that `layout` arranges.

        Values [256, 512] in 128 x 128 blocks give (2, 4), or (256, 4) if the layout repeats a
        block's scale for each of its rows.
        """
        sizes = list(layout_of(self.shape, self.scheme, self.axis).grid)  # Blocks along each axis.
        if layout.repeats_for_rows:
            # Only a square block has an axis before its last.
            for axis in axes_of(self.axis)[:-1]:
                sizes[axis] = self.shape[axis]
        blocks = sizes.pop(self.last_axis)
        return *(sizes or [1]), blocks  # A vector is one row.

    def laid_out_shape(self, layout: ScaleLayout) -> Shape:
        """Returns the shape that these values' scales have in a layout."""
        *others, last = layout.shape(self.grid(layout))
        if layout.is_flat or len(self.shape) < 2:
            return *others, last
        # The layout's last axis goes back to the place that the blocks have in the tensor.
        return *others[: self.last_axis], last, *others[self.last_axis :]


def _as_one_matrix(grid: Shape) -> Shape:
    """Returns the grid with all its leading axes as rows, which flat layouts may hold as well."""
    return math.prod(grid[:-1]), grid[-1]


def _has_dtype_of_layout(layout: ScaleLayout, scale: Tensor, scale_format: Format) -> bool:
    """Returns whether a user's `scale` has a dtype in which `layout` stores this format.

    Where the layout has no dtype of its own, any dtype of the format's width will do.
    """
    if layout.holds in _FIXED_DTYPES:
        return scale.dtype == _FIXED_DTYPES[layout.holds]
    return _can_hold(layout, scale_format) and 8 * scale.itemsize == scale_format.bits


def _fits(name: str, scale: Tensor, values: ScaledValues) -> bool:
    """Returns whether given scales have the dtype and the shape of the layout of this name."""
    layout = LAYOUTS[name]
    if not _has_dtype_of_layout(layout, scale, format_of(values.scheme.scale)):
        return False
    if not layout.is_flat:
        return tuple(scale.shape) == values.laid_out_shape(layout)
    grid = values.grid(layout)
    # Each matrix of a batch may be laid out alone, or all their rows as one matrix.
    possible_shapes = [layout.shape(grid), layout.shape(_as_one_matrix(grid))]
    if name == "atoms":
        return tuple(scale.shape) in possible_shapes
    # For the other flat layouts, only the number of scales has to match. The exception is a tensor
    # in the shape of "atoms", which has as many scales but holds them in another order.
    possible_sizes = [math.prod(shape) for shape in possible_shapes]
    return scale.numel() in possible_sizes and not _fits("atoms", scale, values)


def layout_hint(scale: object, values: ScaledValues) -> str:
    """Returns the end of an error message, such as " They would fit scale_layout='8x4'."

    It is "" if the scales fit no layout.
    """
    if not isinstance(scale, Tensor) or not values.scheme.block:
        return ""
    fitting = [f"scale_layout={name!r}" for name in LAYOUTS if _fits(name, scale, values)]
    return f" They would fit {' or '.join(fitting)}." if fitting else ""


def _converted_scales(grid: Tensor, held: str, wanted: Format) -> Tensor:
    """Converts scales from the format named `held` to `wanted`: float32 values, or 8-bit codes.

    Raises ArgumentError if that would change any of them.
    """
    values = grid if held == "float32" else decode(grid, held)
    if wanted.bits > 8:
        return values
    codes = encode(values, wanted.name)
    message = f"These scales are not all {wanted.name} values, which the scheme holds."
    require_equal(values.nan_to_num(), [decode(codes, wanted.name).nan_to_num()], message)
    return codes


def _once_for_each_block(grid: Tensor, values: ScaledValues) -> Tensor:
    """Keeps one row of scales for each square block, from a grid that has one for every row.

    Under 128 x 128 blocks, a grid [256, 4] becomes [2, 4]. Raises ArgumentError if the rows of a
    block differ. If the blocks are not squares, the grid comes back as it is.
    """
    # A square block has two axes, and the first is that of its rows. Any other skips the loop.
    for axis in axes_of(values.axis)[:-1]:
        height = block_extents(values.shape, values.scheme, values.axis)[axis]
        if height == -1:  # The block spans the whole axis.
            height = max(grid.shape[axis], 1)
        rows = torch.arange(grid.shape[axis], device=grid.device)
        first_row_of_block = rows // height * height
        message = f"The rows of one block of {values.scheme} have different scales."
        require_equal(grid, [grid.index_select(axis, first_row_of_block)], message)
        grid = grid.index_select(axis, rows[::height])
    return grid


def _scale_mismatch_error(name: str, scale: Tensor, values: ScaledValues) -> ArgumentError:
    """Returns the error for scales that lack a layout's dtype or shape. It says what they fit."""
    layout = LAYOUTS[name]
    if scale.shape == layout_of(values.shape, values.scheme, values.axis).grid:
        hint = " They are a plain grid: leave scale_layout out."
    else:
        hint = layout_hint(scale, values)
    # The layout expects its own dtype if it has one, or else torch's for the scheme's scales.
    dtype = _FIXED_DTYPES.get(layout.holds, holder(format_of(values.scheme.scale)))
    return ArgumentError(
        f"For {values.scheme} values of shape {tuple(values.shape)}, scales in the layout "
        f"{name!r} are {dtype}{list(values.laid_out_shape(layout))}, not "
        f"{scale.dtype}{list(scale.shape)}.{hint}"
    )


def _read_grid(layout: ScaleLayout, scale: Tensor, values: ScaledValues) -> Tensor:
    """Returns the grid that scales in a layout hold, with the blocks last.

    8-bit scales come back as uint8. `values` describes the tensor that they are for.
    """
    grid_shape = values.grid(layout)
    given = as_bytes(scale.detach())
    if layout.is_flat:
        # The size tells whether each matrix was laid out alone, or all their rows as one matrix.
        is_by_matrix = given.numel() == math.prod(layout.shape(grid_shape))
        written_shape = grid_shape if is_by_matrix else _as_one_matrix(grid_shape)
        return layout.read(given, written_shape).reshape(grid_shape)
    if len(values.shape) > 1:  # The other layouts keep the tensor's own order of axes.
        given = given.movedim(values.last_axis, -1)
    return layout.read(given, grid_shape)


def _plain_scales(layout: ScaleLayout, scale: Tensor, values: ScaledValues) -> Tensor:
    """Returns scales that are in a layout as the plain grid that a QuantizedTensor holds."""
    scale_format = format_of(values.scheme.scale)
    grid = _read_grid(layout, scale, values)
    holds_another_format = layout.holds in _FIXED_DTYPES and layout.holds != scale_format.name
    if holds_another_format:  # Such as float32 values, for a scheme with E8M0 scales.
        grid = _converted_scales(grid, layout.holds, scale_format)
    # The blocks go back to their own axis. A vector's grid was read as one row.
    grid = grid.movedim(-1, values.last_axis) if len(values.shape) > 1 else grid[0]
    if layout.repeats_for_rows:
        grid = _once_for_each_block(grid, values)
    if scale.itemsize == 1:
        # The grid was read as uint8. With its dtype back, QuantizedTensor can refuse a wrong one.
        grid = grid.view(scale.dtype)
    return grid


def held_scales(scale: Tensor, layout_given: object, values: ScaledValues) -> tuple[Tensor, bool]:
    """Converts a user's scales to a plain grid or 128 x 4 tiles, and says whether they are tiles.

    Those are the two forms that a QuantizedTensor holds. `scale` is in the layout that
    `layout_given` names, and is for the tensor that `values` describes. Raises ArgumentError if it
    does not fit that layout.
    """
    name = layout_name(layout_given)
    layout = LAYOUTS[name]
    scale_format = format_of(values.scheme.scale)
    _check_has_blocks(values.scheme, values.axis)
    if layout.holds == "8-bit" and scale_format.bits > 8:
        raise _scale_type_error(name, values.scheme)
    if not _fits(name, scale, values):
        raise _scale_mismatch_error(name, scale, values)
    # A QuantizedTensor keeps 128 x 4 tiles as they are, unless its blocks are squares. Tiles repeat
    # a square's scale for each row, so they are unswizzled below and the repeats are dropped.
    is_held_as_given = name in _SWIZZLED_LAYOUTS and len(values.scheme.block) == 1
    if is_held_as_given:
        return in_tile_order(scale), True  # A view of atoms is permuted back to memory order.
    return _plain_scales(layout, scale, values), False
