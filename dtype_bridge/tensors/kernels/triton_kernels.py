"""The Triton kernels that quantize and dequantize.

A piece is a part of the tensor that has one scale: a block, or a part of a very large block. A
program works on a tile that has one piece in each row.

This file finds each piece in memory, and triton_scaling.py has the arithmetic. A codec is named as
a constexpr before it is passed on, as Triton 3.6 takes no bare object for an argument.

A pack is the fewest codes that fill whole bytes. A piece is live if it lies inside the tensor.
Magnitudes are often held as their float32 bits, which order as the values do, with NaN above
INFINITY. `extremes` holds the partial ranges that the kernel `measure` found in an earlier launch,
with `measurers` programs for each range. The rule "none" is a plain cast, "given" reads the scales,
and the other rules find them.

The tensor is `batch` matrices of `rows` by `columns` values, and a block is `block_rows` by
`block_columns`. Swizzled scales are stored in tiles of 128 x 4. A config is flat if the tensor is
one long run of equal blocks. A program takes `config.pieces` pieces, each of `config.height` by
`config.width` values, padded to `config.size`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import (
    INFINITY,
    Codec,
    as_float,
    decode,
    decode_quickly,
    largest,
    load_wide,
    magnitude,
    noise,
    round_stochastically,
    store_wide,
)
from dtype_bridge.tensors.kernels.triton_measure import largest_measured
from dtype_bridge.tensors.kernels.triton_scaling import (
    divide_by_e8m0,
    divide_many,
    float32_scale,
    global_scale_for,
    packed_codes,
    reciprocal,
    scale_code,
    scale_down,
    zero_point_code,
)


class QuantizeConfig(NamedTuple):
    """All that a kernel is specialised on. Triton's compile hooks turn it into JSON."""

    element: Codec
    scale: Codec | None  # None for float32.
    rule: str  # "none", "given", or how the scales are found.
    spare: int  # The steps of an affine range that are left unused.
    swizzled: bool
    pads_scales: bool  # Whether swizzled scales that are found end in padding, to be cleared.
    find_global: bool  # Whether the kernel computes the global scale, or only reads it.
    measured: bool  # A block is too long for one program, and `measure` has found its range.
    flat: bool  # Each piece is a block, and they lie one after another with no ragged ends.
    in_runs: bool  # See `_load_in_runs`. 8-bit codes with 8-bit scales do not need it.
    whole_vectors: bool  # Rows and pieces are multiples of 16 values long.
    convert: str  # The PTX that encodes four bytes of codes, where the GPU has it.
    reach: float  # The largest element times the largest scale, if a global scale is found.
    limit: int  # The bits of the largest decoded value.
    bits: int  # The bits that a code takes in memory.
    pack: int  # The fewest codes that fill whole bytes.
    pack_bytes: int  # The bytes that they fill.
    height: int  # The rows of a piece.
    width: int  # The columns of a piece.
    span: int  # The width, rounded up to a power of two.
    size: int  # The values in a piece, with height and width rounded up to powers of two.
    pieces: int  # The pieces that one program takes.


@triton.jit
def swizzled_index(
    band: tl.tensor, row: tl.tensor, column: tl.tensor, scales_in_row: tl.tensor
) -> tl.tensor:
    """Returns the index of a swizzled scale, given its `row` and `column` in the plain grid.

    A band is 128 rows, and is cut into tiles of 4 columns. `band` is the number of the row's band,
    counted through the whole batch. Rows 32 apart are neighbours in a tile: in column 0, the rows
    0, 32, 64, 96 and 1 have the indexes 0, 4, 8, 12 and 16.
    """
    tiles_in_band = (scales_in_row + 3) // 4
    tile = band * tiles_in_band + column // 4
    # A tile is 32 lines of 16 scales, and a line has 4 scales from each of 4 rows. The terms are
    # the tile, the line in it, the row's place in the line, and the scale's place among its 4.
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


@triton.jit
def clear_padding(scales: tl.tensor, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> None:
    """Writes zeros to the padding of swizzled scales. The programs share the work.

    Each matrix has `rows` by `columns` scales, and is padded to multiples of 128 by 4. Its padding
    cells are numbered: first all those below its last row, and then those to the right of its rows.
    """
    part_size: tl.constexpr = 512
    bands = (rows + 127) // 128
    padded_width = (columns + 3) // 4 * 4
    cells_below = (bands * 128 - rows).to(tl.int64) * padded_width
    cells_beside_a_row = tl.maximum(padded_width - columns, 1)  # It is a divisor, so never zero.
    cells_in_a_matrix = cells_below + rows.to(tl.int64) * (padded_width - columns)
    parts = tl.cdiv(batch * cells_in_a_matrix, part_size)
    # The programs take parts of the padding in turn. Each cell's number gives its place.
    for part in range(tl.program_id(0), parts, tl.num_programs(0)):
        cell_in_batch = tl.cast(part, tl.int64) * part_size + tl.arange(0, part_size)
        matrix = cell_in_batch // cells_in_a_matrix
        cell = cell_in_batch % cells_in_a_matrix
        cell_beside = cell - cells_below
        is_below = cell_beside < 0
        row = tl.where(is_below, rows + cell // padded_width, cell_beside // cells_beside_a_row)
        column = tl.where(is_below, cell % padded_width, columns + cell_beside % cells_beside_a_row)
        band = matrix * bands + row // 128
        tl.store(scales + swizzled_index(band, row, column, columns), 0, matrix < batch)


@triton.jit
def _scale_index(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Returns the index of the scale of the value at `row` and `column` of this `matrix`."""
    grid_rows = (rows - 1) // block_rows + 1
    grid_columns = (columns - 1) // block_columns + 1
    scale_row = row // block_rows
    scale_column = column // block_columns
    if config.swizzled:  # Each matrix starts a new band of 128 rows of scales.
        band = matrix.to(tl.int64) * ((grid_rows + 127) // 128) + scale_row // 128
        index = swizzled_index(band, scale_row, scale_column, grid_columns)
    else:
        index = (matrix.to(tl.int64) * grid_rows + scale_row) * grid_columns + scale_column
    return index


@triton.jit
def _locate(
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns `row, column, rows_left, scale_index` of this program's pieces, each [pieces, 1].

    `row` and `column` are a piece's corner, with rows counted through the whole batch. `rows_left`
    is the rows from there to the end of its matrix, and 0 for a piece past the tensor's end.
    A flat config views the tensor as [blocks, block size]: `row` is then the block's number,
    `column` is 0, and `rows_left` is 1 or 0.
    """
    piece = (tl.program_id(0) * config.pieces + tl.arange(0, config.pieces))[:, None]
    pieces_across = (columns - 1) // config.width + 1
    if config.flat:
        row = piece.to(tl.int64)
        column = tl.zeros_like(piece)
        rows_left = (piece < batch * rows * pieces_across).to(tl.int32)
        scale_index = piece
        if config.swizzled:  # The batch is swizzled as one tall matrix, in bands of 128 rows.
            # Nothing here is negative, and unsigned division takes fewer instructions.
            scale_row = piece.to(tl.uint32) // pieces_across.to(tl.uint32)
            band = scale_row // 128
            scale_column = piece.to(tl.uint32) - scale_row * pieces_across.to(tl.uint32)
            scale_index = swizzled_index(band, scale_row, scale_column, pieces_across)
    else:
        pieces_down = (rows - 1) // config.height + 1
        matrix = piece // pieces_across // pieces_down
        row_in_matrix = piece // pieces_across % pieces_down * config.height
        # `columns - columns` is 0. Adding it makes `column` an int64 if `columns` has that type.
        column = (piece % pieces_across + (columns - columns)) * config.width
        scale_index = _scale_index(
            matrix, row_in_matrix, column, rows, columns, block_rows, block_columns, config
        )
        row = matrix.to(tl.int64) * rows + row_in_matrix
        rows_left = tl.where(matrix < batch, rows - row_in_matrix, 0)
    return row, column, rows_left, scale_index


@triton.jit
def _offsets_and_mask(
    row: tl.tensor,
    column: tl.tensor,
    rows_left: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    group_size: tl.constexpr,
    group_stride: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the offset of each group of values in each piece, and a mask of those in the tensor.

    A group has `group_size` values and takes `group_stride` places in memory. Both are 1 for
    unquantized values, and for 6-bit codes a group is 4 codes in 3 bytes. `row` and `column` are
    each piece's corner, and `rows_left` is the rows from there to the end of its matrix.

    `row_stride` is the places in memory from one row to the next. Both results are
    [pieces, groups in a piece].
    """
    group = tl.arange(0, config.size // group_size)[None, :]
    if config.flat:
        offsets = (row * (config.width // group_size) + group) * group_stride
        mask = (rows_left > 0) & (group >= 0)  # The second test only gives the mask its shape.
    else:
        # `span` is the piece's width, rounded up to a power of two.
        groups_in_span: tl.constexpr = config.span // group_size
        row_in_piece = group // groups_in_span
        group_in_row = group % groups_in_span
        # The tensor's right edge may cut a piece short.
        live_width = tl.minimum(columns - column, config.width).to(tl.int32)
        live_groups = (live_width + group_size - 1) // group_size
        if config.whole_vectors:
            # This changes no value. It shows the compiler that the mask is the same across each 16
            # values, so it can use vectors. `tl.multiple_of` crashes if a program has one piece.
            groups_in_vector: tl.constexpr = 16 // group_size
            live_groups = live_groups // groups_in_vector * groups_in_vector
        mask = (row_in_piece < tl.minimum(rows_left, config.height)) & (group_in_row < live_groups)
        offsets = (row + row_in_piece) * row_stride + (
            column // group_size + group_in_row
        ) * group_stride
    return offsets, mask


@triton.jit
def _load_in_runs(
    values: tl.tensor, program: tl.tensor, piece_count: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns this program's [pieces, size] values of a flat tensor, 16 or 32 to a thread.

    A thread that holds more of a block shares the search for its scale with fewer others. Triton
    would give a thread one vector of 8 values, but it keeps what `tl.join` joins in one thread.

    `piece_count` is the pieces in the whole tensor. The values of any past those are undefined.
    """
    run_length: tl.constexpr = 32 if config.size >= 32 else 16
    tile_size: tl.constexpr = config.pieces * config.size
    run_start = tl.arange(0, tile_size // run_length)[:, None] * run_length
    tile_start = values + program.to(tl.int64) * tile_size
    # These cover the first 8 values of each run. Its other vectors follow in steps of 8.
    pointers = tile_start + (run_start + tl.arange(0, 8)[None, :])
    mask = run_start // config.size < piece_count - program * config.pieces
    # `load_wide` gives float32, and with None it leaves the masked values undefined. Each join adds
    # a last axis. The permutation puts the vectors back in the order of memory.
    if run_length == 32:
        # The joins give [runs, 8, 2, 2], whose entry [run, i, j, k] is the value 16 j + 8 k + i.
        even = tl.join(load_wide(pointers, mask, None), load_wide(pointers + 16, mask, None))
        odd = tl.join(load_wide(pointers + 8, mask, None), load_wide(pointers + 24, mask, None))
        x = tl.permute(tl.join(even, odd), (0, 2, 3, 1))
    else:
        both = tl.join(load_wide(pointers, mask, None), load_wide(pointers + 8, mask, None))
        x = tl.permute(both, (0, 2, 1))
    return tl.reshape(x, (config.pieces, config.size))


@triton.jit
def _load_scales(
    scales: tl.tensor,
    zero_points: tl.tensor,
    scale_index: tl.tensor,
    is_live: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the values of each piece's scale and zero point.

    Only the pieces where `is_live` is set read memory. If `zero_points` is None, each is 0.
    """
    element_codec: tl.constexpr = config.element
    scale_codec: tl.constexpr = config.scale
    if config.scale is None:  # The scales are float32 values, and not codes.
        scale = tl.load(scales + scale_index, is_live, other=1.0)
    else:
        code = tl.load(scales + scale_index, is_live, other=1).to(tl.int32)
        scale = decode(code, scale_codec)
    zero_point = tl.zeros_like(scale)
    if zero_points is not None:
        zero_code = tl.load(zero_points + scale_index, is_live, other=0).to(tl.int32)
        zero_point = decode(zero_code, element_codec)
    return scale, zero_point


@triton.jit
def _global_scale_or_one(
    global_scale: tl.tensor, extremes: tl.tensor, measurers: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns the value that `global_scale` points to, or 1 if it is None.

    With `config.find_global`, the value is instead computed from the tensor's largest magnitude,
    which the kernel `measure` left in `extremes`, and program 0 stores it to `global_scale`.
    """
    global_value = tl.full((), 1.0, tl.float32)
    if config.find_global:
        # `measure` found one range, that of the whole tensor, and wrote each program's largest
        # magnitude to the odd entries of `extremes`. 0 is that range's number, and True its mask.
        amax_bits = tl.max(largest_measured(extremes + 1, 0, True, measurers))
        global_value = global_scale_for(amax_bits, config)
        tl.store(global_scale, global_value, tl.program_id(0) == 0)
    elif global_scale is not None:
        global_value = tl.load(global_scale)
    return global_value


@triton.jit
def _block_range(
    x: tl.tensor,
    extremes: tl.tensor,
    measurers: tl.tensor,
    block: tl.tensor,
    is_live: tl.tensor,
    affine: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the bits of how far each piece's block reaches below zero, and above it.

    Unless `affine`, the first is 0 and the second is the largest magnitude. Usually a row of `x`
    [pieces, size] is a whole block. A larger block was measured beforehand, and its range is looked
    up in `extremes` by `block`, each piece's block number.
    """
    below = tl.zeros(block.shape, tl.int32)
    if config.measured:  # `extremes` holds pairs: the reach below zero, and then above it.
        above = largest_measured(extremes + 1, block, is_live, measurers)
        if affine:
            below = largest_measured(extremes, block, is_live, measurers)
    elif affine:
        below = largest(tl.where(x < 0, x, 0.0))
        above = largest(tl.where(x < 0, 0.0, x))
    else:
        above = largest(x)
    return below, above


@triton.jit
def _divide_by_scales(
    x: tl.tensor,
    scale: tl.tensor,
    global_value: tl.tensor,
    has_global_scale: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Returns x divided by each piece's `scale`, and by `global_value` if `has_global_scale`."""
    if config.scale is None:  # The scales are float32, which have no global scale.
        # Under a scale that was given, and not found from x, the quotient may overflow.
        x = divide_many(x, scale, config.rule == "given")
    elif has_global_scale:
        x = scale_down(x, scale, global_value)
    else:
        x *= reciprocal(scale)
    return x


@triton.jit
def _scale_to_range(
    x: tl.tensor,
    below: tl.tensor,
    above: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    scale_index: tl.tensor,
    stores_scale: tl.tensor,
    global_value: tl.tensor,
    has_global_scale: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Finds each piece's scale and zero point. Returns x / scale, and both as float32 values.

    `below` and `above` are the float32 bits of how far each block reaches below and above zero.
    `global_value` is the global scale, or 1. The pieces where `stores_scale` is set also write
    their scale to `scales`, and their zero point to any `zero_points`.
    """
    element_codec: tl.constexpr = config.element
    scale_codec: tl.constexpr = config.scale
    zero_point = tl.zeros(scale_index.shape, tl.float32)
    if config.scale is None:  # The scales are float32, and only those can have zero points.
        scale = float32_scale(below, above, zero_points is not None, config)
        tl.store(scales + scale_index, scale, stores_scale)
        if zero_points is not None:
            zero_code = zero_point_code(below, scale, config)
            tl.store(zero_points + scale_index, zero_code.to(tl.uint8), stores_scale)
            zero_point = decode(zero_code, element_codec)
        x = _divide_by_scales(x, scale, global_value, has_global_scale, config)
    else:
        # An 8-bit scale is stored as its code, which follows from the largest magnitude.
        code = scale_code(x, tl.maximum(below, above), global_value, config)
        tl.store(scales + scale_index, code.to(tl.uint8), stores_scale)
        scale = decode(code, scale_codec)
        if config.scale.has_zero:  # It is not E8M0.
            x = _divide_by_scales(x, scale, global_value, has_global_scale, config)
        else:
            x = divide_by_e8m0(x, code, scale_codec)
    return x, scale, zero_point


@triton.jit(do_not_specialize=["measurers", "batch", "rows"])
def quantize(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scale: tl.tensor,
    seed: tl.tensor,
    extremes: tl.tensor,
    measurers: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_bytes: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes the codes of `values` to `data`, and any scales that are not given.

    `data` has `row_bytes` bytes in a row. `scales`, `zero_points` and `global_scale` are None where
    the scheme has none. With a `seed`, the rounding is stochastic. `extremes` is what `measure`
    found, if the job needs that, with `measurers` programs for each range.

    The steps are: load the values, divide them by their scales, round them, and store the codes.
    """
    element_codec: tl.constexpr = config.element
    has_global_scale: tl.constexpr = global_scale is not None
    # Find this program's pieces, and load them as float32 [pieces, size].
    row, column, rows_left, scale_index = _locate(
        batch, rows, columns, block_rows, block_columns, config
    )
    # These offsets are of single values: groups with a size and a stride of 1, in rows `columns`
    # apart. Those of the packs of codes come further down.
    offsets, mask = _offsets_and_mask(row, column, rows_left, columns, columns, 1, 1, config)
    if config.in_runs:
        piece_count = batch * rows * (columns // config.width)
        x = _load_in_runs(values, tl.program_id(0), piece_count, config)
    else:
        x = load_wide(values + offsets, mask)

    # Divide by the scales, which are either read, or found and stored.
    if config.rule == "none":
        zero_point = tl.zeros(scale_index.shape, tl.float32)
    else:
        global_value = _global_scale_or_one(global_scale, extremes, measurers, config)
        is_live = rows_left > 0
        if config.rule == "given":
            scale, zero_point = _load_scales(scales, zero_points, scale_index, is_live, config)
            x = _divide_by_scales(x, scale, global_value, has_global_scale, config)
        else:
            stores_scale = is_live
            if config.measured:  # Of a block's many pieces, the first stores the scale.
                stores_scale &= (row % block_rows == 0) & (column == 0)
            below, above = _block_range(
                x, extremes, measurers, scale_index, is_live, zero_points is not None, config
            )
            x, scale, zero_point = _scale_to_range(
                x,
                below,
                above,
                scales,
                zero_points,
                scale_index,
                stores_scale,
                global_value,
                has_global_scale,
                config,
            )
    if seed is not None:
        x = round_stochastically(x, noise(tl.load(seed), offsets), element_codec)

    # Codes under a NaN scale are zeros. For packs of several bytes, the values are cleared here.
    # Packs of one byte are cleared by a store of their own, below.
    if config.rule != "none":
        has_nan_scale = magnitude(scale * global_value) > INFINITY
        if config.pack_bytes > 1:
            x = tl.where(has_nan_scale, 0.0, x)
            zero_point = tl.where(has_nan_scale, 0.0, zero_point)
    # Encode the values, with each pack of codes in one word, and store the words byte by byte.
    packs = packed_codes(x, zero_point, mask, config)
    pack_offsets, pack_mask = _offsets_and_mask(
        row, column, rows_left, columns, row_bytes, config.pack, config.pack_bytes, config
    )
    if config.rule != "none" and config.pack_bytes == 1:
        # Here a second store costs less than a choice for each value.
        tl.store(data + pack_offsets, 0, pack_mask & has_nan_scale)
        pack_mask &= ~has_nan_scale
    for byte in tl.static_range(tl.constexpr(config.pack_bytes)):
        tl.store(data + pack_offsets + byte, (packs >> (8 * byte)).to(tl.uint8), pack_mask)
    if config.pads_scales:  # Swizzled scales are padded to whole tiles, with zeros.
        scales_in_row = (columns - 1) // block_columns + 1
        clear_padding(scales, batch, rows, scales_in_row)


@triton.jit
def _load_codes(
    data: tl.tensor, offsets: tl.tensor, mask: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns int32 codes [pieces, size], given where each pack of them starts."""
    # Each pack is read into one word, in which the first code takes the lowest bits.
    packs = tl.zeros(offsets.shape, tl.int64 if config.pack_bytes > 3 else tl.int32)
    for byte in tl.static_range(tl.constexpr(config.pack_bytes)):
        packs |= tl.load(data + offsets + byte, mask, other=0).to(packs.dtype) << (8 * byte)
    shifts = tl.arange(0, config.pack) * config.bits
    shifted_packs = packs[:, :, None] >> shifts[None, None, :]
    codes = shifted_packs & ((1 << config.element.bits) - 1)
    return tl.reshape(codes, (config.pieces, config.size)).to(tl.int32)


@triton.jit
def _kept_finite(
    product: tl.tensor, element: tl.tensor, scale: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Clamps a product to the output's range, wherever its element and its scale are finite."""
    # `config.limit` is the float32 bits of the output's largest value. Infinity clamps nothing.
    limit = as_float(tl.where(magnitude(scale) < INFINITY, config.limit, INFINITY))
    result = tl.clamp(product, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
    if config.element.infinity_code >= 0:  # The element's format has an infinity.
        result = tl.where(magnitude(element) < INFINITY, result, product)
    return result


@triton.jit(do_not_specialize=["measurers", "batch", "rows"])
def dequantize(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scale: tl.tensor,
    seed: tl.tensor,
    extremes: tl.tensor,
    measurers: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_bytes: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    config: tl.constexpr,
) -> None:
    """Writes to `values` what the codes in `data` stand for under their scales.

    `data` has `row_bytes` bytes in a row. The arguments are those of `quantize`, so that both are
    launched alike, but `seed`, `extremes` and `measurers` are unused.
    """
    element_codec: tl.constexpr = config.element
    row, column, rows_left, scale_index = _locate(
        batch, rows, columns, block_rows, block_columns, config
    )
    pack_offsets, pack_mask = _offsets_and_mask(
        row, column, rows_left, columns, row_bytes, config.pack, config.pack_bytes, config
    )
    codes = _load_codes(data, pack_offsets, pack_mask, config)
    if config.rule == "none":
        x = decode(codes, element_codec)
    else:
        element_values = decode_quickly(codes, element_codec)
        scale, zero_point = _load_scales(scales, zero_points, scale_index, rows_left > 0, config)
        product = (element_values - zero_point) * scale
        if global_scale is not None:
            product *= tl.load(global_scale)
        # A product of finite factors saturates at the output's largest value.
        x = _kept_finite(product, element_values, scale, config)
    # The values are stored one by one, so their groups have a size and a stride of 1.
    offsets, mask = _offsets_and_mask(row, column, rows_left, columns, columns, 1, 1, config)
    store_wide(values + offsets, x, mask)
