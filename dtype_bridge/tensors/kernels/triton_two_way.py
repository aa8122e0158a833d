"""The Triton kernels that quantize a matrix along its rows and its columns in one pass.

A program takes a square tile, and treats its transpose just as it treats the tile itself. It loads
that again, from the cache, which takes fewer instructions than moving values between threads.

Each row of a tile is cut into pieces, and one thread holds each piece. A tile has
`config.codes.pieces` of them, each of `config.codes.width` adjacent values under one scale. Largest
magnitudes are held as their float32 bits, which order as the values do.

`values` is a matrix of `rows` by `columns`, and `config.tile` is the side of a tile. The names
`row_stride` and `column_stride` are its steps in memory to the next row and to the next column.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import (
    INFINITY,
    decode,
    largest,
    load_wide,
    magnitude,
    noise,
    round_stochastically,
)
from dtype_bridge.tensors.kernels.triton_kernels import QuantizeConfig, swizzled_index
from dtype_bridge.tensors.kernels.triton_scaling import (
    divide_by_e8m0,
    divide_many,
    float32_scale,
    global_scale_for,
    packed_codes,
    scale_code,
    scale_down,
)


class TileConfig(NamedTuple):
    """All that the kernels are specialised on."""

    codes: QuantizeConfig  # A piece is a part of a tile's row that has one stored scale.
    tile: int  # The side of a square tile.
    block_height: int  # Of the values in a tile that share a scale.
    block_width: int
    stored_height: int  # Of the values that share a stored scale, which may reach past the tile.
    stored_width: int
    measured: str  # What `measure` finds the largest magnitude of: "row", "tensor" or "".
    stores_float32: bool  # Whether the scales are written as float32, even if they are E8M0.
    hadamard_stages: int  # The base-2 logarithm of the transform's size, or 0 for none.
    sign_bits: int  # Bit i is set if value i of each 16 is negated before the transform.


@triton.jit
def _tile_corner(columns: tl.tensor, tile: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the first row and column of this program's tile, whose side is `tile`.

    Programs take the tiles row by row. The matrix's width is first rounded up to a multiple of 128,
    so that the tiles reach the padding of swizzled scales too.
    """
    tiles_across = (columns + 127) // 128 * (128 // tile)
    top = tl.program_id(0) // tiles_across * tile
    left = tl.program_id(0) % tiles_across * tile
    return top, left


@triton.jit
def _load_joined(
    pointers: tl.tensor,
    index: tl.tensor,
    end: tl.tensor,
    stride: tl.tensor,
    first: tl.constexpr,
    step: tl.constexpr,
    count: tl.constexpr,
) -> tl.tensor:
    """Loads `count` values for each pointer: those `first`, `first + step`, ... strides after it.

    `count` is a power of two, and the result has log2(count) new last axes of size 2, in the order
    of the values. `index` is each pointer's position along the axis of `stride`, and positions from
    `end` on give zeros. This recursion is used because Triton keeps what `tl.join` joins in one
    thread, which can then find a piece's scale without the other threads.

    For example, `first=0, step=1, count=4` joins the values (0, 2) with (1, 3), as
    [[0, 1], [2, 3]].
    """
    if count == 1:
        x = load_wide(pointers + first * stride, index + first < end)
    else:
        even = _load_joined(pointers, index, end, stride, first, 2 * step, count // 2)
        odd = _load_joined(pointers, index, end, stride, first + step, 2 * step, count // 2)
        x = tl.join(even, odd)
    return x


@triton.jit
def _load_rows(
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Returns this program's tile as float32, with zeros where it reaches past the matrix."""
    width: tl.constexpr = config.codes.width
    pieces_in_row: tl.constexpr = config.tile // width
    top, left = _tile_corner(columns, config.tile)
    piece = tl.arange(0, config.codes.pieces)[:, None]
    row = top + piece // pieces_in_row
    column = left + piece % pieces_in_row * width + tl.arange(0, 8)[None, :]
    pointers = values + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    # `end` is the first column that is not loaded.
    end = (row < rows).to(tl.int32) * columns  # A row past the last one has no values.
    # `pointers` covers the first 8 values of each piece. From each pointer, this loads width / 8
    # values at the offsets 0, 8, 16, ..., and the permutation puts them back in order.
    x = _load_joined(pointers, column, end, tl.cast(column_stride, tl.int64), 0, 8, width // 8)
    x = tl.permute(tl.reshape(x, (config.codes.pieces, 8, width // 8)), (0, 2, 1))
    return tl.reshape(x, (config.tile, config.tile))


@triton.jit
def _hadamard(x: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Applies a Hadamard transform to each group of 2**hadamard_stages values in a tile's rows.

    The values are first negated as `sign_bits` says, and scaled so that the norm is kept.
    """
    size: tl.constexpr = 1 << config.hadamard_stages
    group_count: tl.constexpr = config.tile * config.tile // size
    is_negated = (config.sign_bits >> (tl.arange(0, size) % 16)) & 1
    factors = tl.where(is_negated == 1, -(size**-0.5), size**-0.5)
    x = tl.reshape(x, (group_count, size)) * factors[None, :]
    # Each stage puts the sums of neighbours in a group's first half, and their differences after.
    for _ in tl.static_range(tl.constexpr(config.hadamard_stages)):
        even, odd = tl.split(tl.reshape(x, (group_count, size // 2, 2)))
        halves = tl.permute(tl.join(even + odd, even - odd), (0, 2, 1))
        x = tl.reshape(halves, (group_count, size))
    return tl.reshape(x, (config.tile, config.tile))


@triton.jit
def _load_columns(
    values: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Returns the transpose of this program's tile, after any Hadamard transform of its rows."""
    width: tl.constexpr = config.codes.width
    top, left = _tile_corner(columns, config.tile)
    # A piece runs down a column here, so the pointers are [tile columns, pieces in a column].
    row = top + tl.arange(0, config.tile // width)[None, :] * width
    column = left + tl.arange(0, config.tile)[:, None]
    pointers = values + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    # `end` is the first row that is not loaded. Zeros stand in from there on.
    end = (column < columns).to(tl.int32) * rows  # A column past the last one has no values.
    # Each pointer starts a piece, whose `width` values lie 0, 1, 2, ... rows below it.
    x = _load_joined(pointers, row, end, tl.cast(row_stride, tl.int64), 0, 1, width)
    x = tl.reshape(x, (config.tile, config.tile))
    if config.hadamard_stages > 0:
        x = _hadamard(x, config)
    return x


@triton.jit
def _measure_rows(
    x: tl.tensor, maxima: tl.tensor, top: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> None:
    """Updates the maximum of each row, or of the tensor, with the largest that this tile has.

    `maxima` holds the bits of magnitudes, and `top` is the tile's first row.
    """
    if config.codes.find_global:  # A global scale is that of the finite values.
        x = tl.where(tl.abs(x) < float("inf"), x, 0.0)
    if config.measured == "row":
        row = top + tl.arange(0, config.tile)[:, None]
        tl.atomic_max(maxima + row, largest(x), row < rows, sem="relaxed")
    else:
        tl.atomic_max(maxima, tl.max(largest(x)), sem="relaxed")


@triton.jit
def measure(
    values: tl.tensor,
    row_maxima: tl.tensor,
    column_maxima: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes the bits of the largest magnitude of each row, or of the tensor, to `row_maxima`.

    `column_maxima`, unless it is None, gets the same for the transpose. Both start as zeros.
    """
    top, left = _tile_corner(columns, config.tile)
    x = _load_rows(values, rows, columns, row_stride, column_stride, config)
    _measure_rows(x, row_maxima, top, rows, config)
    if column_maxima is not None:
        x = _load_columns(values, rows, columns, row_stride, column_stride, config)
        _measure_rows(x, column_maxima, left, columns, config)


@triton.jit
def _block_maxima(pieces: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Returns, for each piece, the bits of the largest magnitude in its block, as [pieces, 1].

    `pieces` is the tile as [pieces, values in a piece], row by row. A block is `block_height` rows
    of the tile, and one or more pieces wide.
    """
    blocks_down: tl.constexpr = config.tile // config.block_height
    blocks_across: tl.constexpr = config.tile // config.block_width
    pieces_across_block: tl.constexpr = config.block_width // config.codes.width
    piece_maxima = tl.reshape(
        largest(pieces), (blocks_down, config.block_height, blocks_across, pieces_across_block)
    )
    block_maxima = tl.max(tl.max(piece_maxima, 3, keep_dims=True), 1, keep_dims=True)
    # This maximum only broadcasts each block's result to its pieces.
    return tl.reshape(tl.maximum(piece_maxima, block_maxima), (config.codes.pieces, 1))


@triton.jit
def _store_scales(
    scales: tl.tensor,
    stored: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    down_stride: tl.tensor,
    across_stride: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Stores the scales of the pieces that start at `row` and `column`.

    `stored` is what to write for each piece, and `scales` is where. The matrix has `rows` by
    `columns` values. Only a plain grid of scales uses `down_stride` and `across_stride`, its steps
    to the next row and the next column.
    """
    is_inside = (row < rows) & (column < columns)
    # One stored scale covers `stored_height` by `stored_width` values.
    scale_row = row // config.stored_height
    scale_column = column // config.stored_width
    if config.codes.swizzled:  # The scales lie in tiles of 128 x 4, whose padding gets zeros.
        scales_in_row = (columns - 1) // config.stored_width + 1
        band = (scale_row // 128).to(tl.int64)
        index = swizzled_index(band, scale_row, scale_column, scales_in_row)
        padded_width = (scales_in_row + 3) // 4 * 4
        tl.store(scales + index, tl.where(is_inside, stored, 0), scale_column < padded_width)
    else:  # Of the pieces that share a stored scale, only the top left one writes it.
        starts_block = (row % config.stored_height == 0) & (column % config.stored_width == 0)
        index = scale_row.to(tl.int64) * down_stride + scale_column.to(tl.int64) * across_stride
        tl.store(scales + index, stored, is_inside & starts_block)


@triton.jit
def _find_and_apply_scales(
    x: tl.tensor, amax_bits: tl.tensor, global_value: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the pieces divided by their scales, the scales' values, and the scales to store.

    Those to store are float32 values or uint8 codes. `amax_bits` are the bits of each block's
    largest magnitude, and `global_value` is the global scale, or 1.
    """
    codes_config: tl.constexpr = config.codes
    scale_codec: tl.constexpr = config.codes.scale
    if config.codes.scale is None:  # The scheme's scales are float32.
        # False means no zero point, so the magnitude can stand for both ends of the range.
        scale = float32_scale(amax_bits, amax_bits, False, codes_config)
        stored = scale
        x = divide_many(x, scale, False)  # The scale comes from x, so nothing can overflow.
    else:
        code = scale_code(x, amax_bits, global_value, codes_config)
        scale = decode(code, scale_codec)
        # E8M0 scales may be stored as float32, for tensor cores that take only that.
        stored = scale if config.stores_float32 else code.to(tl.uint8)
        if config.codes.scale.has_zero:  # It is not E8M0.
            x = scale_down(x, scale, global_value)
        else:
            x = divide_by_e8m0(x, code, scale_codec)
    return x, scale, stored


@triton.jit
def _store_codes(
    data: tl.tensor,
    packs: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Stores the codes of the tile at row `top` and column `left` of a matrix `rows` by `columns`.

    Each entry of `packs` is one byte: an 8-bit code, or two 4-bit ones. `data` points to the codes
    of the whole matrix, in which each row is padded to whole bytes.
    """
    codes_per_byte: tl.constexpr = config.codes.pack
    row_bytes = (columns + codes_per_byte - 1) // codes_per_byte
    row = top + tl.arange(0, config.tile)[:, None]
    byte = left // codes_per_byte + tl.arange(0, config.tile // codes_per_byte)[None, :]
    pointers = data + row.to(tl.int64) * row_bytes + byte
    tile_bytes = tl.reshape(packs.to(tl.uint8), (config.tile, config.tile // codes_per_byte))
    tl.store(pointers, tile_bytes, (row < rows) & (byte < row_bytes))


@triton.jit
def _quantize_rows(
    x: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    maxima: tl.tensor,
    seed: tl.tensor,
    down_stride: tl.tensor,
    across_stride: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes a tile's codes to `data` and its scales to `scales`, with blocks along its rows.

    The tile `x` starts at row `top` and column `left` of a matrix of `rows` by `columns`. `maxima`
    is the largest magnitude of each row or of the tensor, if `measure` ran. The strides are those
    of `scales`. With a `seed`, the rounding is stochastic. Program 0 also stores any global scale.
    """
    codes_config: tl.constexpr = config.codes
    element_codec: tl.constexpr = config.codes.element
    pieces_in_row: tl.constexpr = config.tile // config.codes.width
    # x gets one piece in each row. `row` and `column` are where each starts in the matrix.
    x = tl.reshape(x, (config.codes.pieces, config.codes.width))
    piece = tl.arange(0, config.codes.pieces)[:, None]
    row = top + piece // pieces_in_row
    column = left + piece % pieces_in_row * config.codes.width

    global_value = tl.full((), 1.0, tl.float32)
    if config.codes.find_global:
        global_value = global_scale_for(tl.load(maxima), codes_config)
        tl.store(global_scale, global_value, tl.program_id(0) == 0)
    # A block that is a whole row or the whole tensor was measured by the first pass. Any other lies
    # in this tile. With a global scale, the first pass served only to find that.
    if config.measured == "row":
        amax_bits = tl.load(maxima + row, row < rows, other=0)
    elif config.measured == "tensor" and not config.codes.find_global:
        amax_bits = tl.load(maxima) + tl.zeros_like(row)  # The same value for every piece.
    else:
        amax_bits = _block_maxima(x, config)
    x, scale, scales_to_store = _find_and_apply_scales(x, amax_bits, global_value, config)
    _store_scales(
        scales, scales_to_store, row, column, rows, columns, down_stride, across_stride, config
    )

    if seed is not None:
        index = row.to(tl.int64) * columns + column + tl.arange(0, config.codes.width)[None, :]
        x = round_stochastically(x, noise(tl.load(seed), index), element_codec)
    # The zero points are 0. The mask is None, as the tile is already zero outside the matrix.
    packs = packed_codes(x, tl.zeros_like(scale), None, codes_config)
    packs = tl.where(magnitude(scale) > INFINITY, 0, packs)  # Codes under a NaN scale are zeros.
    _store_codes(data, packs, top, left, rows, columns, config)


@triton.jit
def quantize(
    values: tl.tensor,
    row_data: tl.tensor,
    row_scales: tl.tensor,
    row_global_scale: tl.tensor,
    row_maxima: tl.tensor,
    row_seed: tl.tensor,
    row_scale_down_stride: tl.tensor,
    row_scale_across_stride: tl.tensor,
    column_data: tl.tensor,
    column_scales: tl.tensor,
    column_global_scale: tl.tensor,
    column_maxima: tl.tensor,
    column_seed: tl.tensor,
    column_scale_down_stride: tl.tensor,
    column_scale_across_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Quantizes a tile along its rows, and along its columns if there is `column_data`.

    `row_data` to `row_scale_across_stride` serve the matrix, and the seven `column_` arguments
    after them its transpose. Each set has the outputs, the maxima that `measure` found, a seed for
    stochastic rounding, and the strides of its scales. The transpose gets any Hadamard transform
    before it is quantized.
    """
    top, left = _tile_corner(columns, config.tile)
    x = _load_rows(values, rows, columns, row_stride, column_stride, config)
    _quantize_rows(
        x,
        top,
        left,
        rows,
        columns,
        row_data,
        row_scales,
        row_global_scale,
        row_maxima,
        row_seed,
        row_scale_down_stride,
        row_scale_across_stride,
        config,
    )
    if column_data is not None:
        hadamard_size: tl.constexpr = 1 << config.hadamard_stages
        transpose = _load_columns(values, rows, columns, row_stride, column_stride, config)
        # The transform fills up its last group, so the result has a whole number of groups.
        padded_rows = (rows + hadamard_size - 1) // hadamard_size * hadamard_size
        # In the transpose, top and left change places, and so do the rows and the columns.
        _quantize_rows(
            transpose,
            left,
            top,
            columns,
            padded_rows,
            column_data,
            column_scales,
            column_global_scale,
            column_maxima,
            column_seed,
            column_scale_down_stride,
            column_scale_across_stride,
            config,
        )
