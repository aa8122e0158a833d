"""One step along K of the product's kernel, by each method. Each adds a tile to the sums.

The weight is the left operand of the dot, which is the one that tensor cores take from registers.
So `column`, a row of the weight, is [tile_columns, 1], and the sums are [tile_columns, tile_rows].
Before Triton 3.8, `tl.zeros` takes no size from a config, so `tl.full` stands in its place.
"""

import triton
import triton.language as tl

from dtype_bridge.graphs.routes.triton import ptx
from dtype_bridge.tensors.kernels.triton_codec import decode, decode_quickly


@triton.jit
def _cells(grid: tl.tensor, row: tl.tensor, block: tl.tensor, matrix: tl.constexpr) -> tl.tensor:
    """Points to the scales or zero points of these rows of a matrix, and these blocks."""
    if matrix.swizzled:
        tile = row // 128 * ((matrix.grid_columns + 3) // 4) + block // 4
        cell = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    else:
        cell = row // matrix.block_rows * matrix.grid_columns + block
    return grid + cell


@triton.jit
def _load_cells(
    grid: tl.tensor, row: tl.tensor, block: tl.tensor, matrix: tl.constexpr
) -> tl.tensor:
    """Past the last block, that block is read again."""
    return tl.load(_cells(grid, row, tl.minimum(block, matrix.grid_columns - 1), matrix))


@triton.jit
def scale_values(
    scales: tl.tensor, row: tl.tensor, block: tl.tensor, matrix: tl.constexpr
) -> tl.tensor:
    codec: tl.constexpr = matrix.scale
    values = _load_cells(scales, row, block, matrix)
    if matrix.scale is not None:
        values = decode(values.to(tl.int32), codec)
    return values


@triton.jit
def _from_pairs(pairs: tl.tensor, dtype: tl.constexpr, element: tl.constexpr) -> tl.tensor:
    """Each half of a word has a code in its low bits. Both are decoded at once, in 16 bits."""
    both: tl.constexpr = 0x10001
    exponent_bits: tl.constexpr = 8 if dtype == tl.bfloat16 else 5
    if element.is_float:
        # The fields move to where the wide type has them, and one product mends the bias.
        mantissa_shift: tl.constexpr = 15 - exponent_bits - (23 - element.shift)
        sizes = pairs & (element.magnitudes * both)
        words = (pairs & (element.sign * both)) * (1 << (16 - element.bits)) + (
            sizes << mantissa_shift
        )
        if element.has_nan:
            words |= (((sizes + both) >> (element.bits - 1)) & both) * 0x7FFF
    else:  # The code becomes the low bits of 128 or of 1024.
        words = pairs ^ ((element.sign + (0x4300 if dtype == tl.bfloat16 else 0x6400)) * both)
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)
    if element.is_float:
        gain: tl.constexpr = element.half_gain * (2.0**112 if dtype == tl.bfloat16 else 1.0)
        values = halves * tl.full((), gain, dtype)
    else:
        values = halves - tl.full((), element.sign + (1 << (15 - exponent_bits)), dtype)
    return values


@triton.jit
def _by_the_gpu(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(dtype)


@triton.jit
def _unscaled_tile(
    w: tl.tensor, start: tl.tensor, dtype: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Takes any format, a byte at a time. `w` points to each of the tile's rows."""
    matrix: tl.constexpr = config.w
    element: tl.constexpr = matrix.element
    packs = start // matrix.pack + tl.arange(0, config.tile_depth // matrix.pack)
    first_bytes = packs[None, :] * matrix.pack_bytes
    words = tl.full((config.tile_columns, config.tile_depth // matrix.pack), 0, tl.uint32)
    for byte in tl.static_range(tl.constexpr(matrix.pack_bytes)):
        if config.depth % config.tile_depth:
            loaded = tl.load(w + first_bytes + byte, first_bytes < matrix.row_bytes, other=0)
        else:
            loaded = tl.load(w + first_bytes + byte)
        words |= loaded.to(tl.uint32) << (8 * byte)
    if config.decoder == "gpu":
        values = _by_the_gpu(loaded, dtype)
    elif config.decoder == "pairs" and matrix.pack == 2:
        values = _from_pairs(words * 0x1001 & 0xF000F, dtype, element)
    elif config.decoder == "pairs":
        even, odd = tl.split(tl.reshape(words, (config.tile_columns, config.tile_depth // 2, 2)))
        values = _from_pairs(even | odd << 16, dtype, element)
    else:
        if matrix.pack == 2:
            words = tl.join(words, words >> element.bits)
        elif matrix.pack == 4:
            odd, two_codes = words >> element.bits, 2 * element.bits
            words = tl.join(tl.join(words, words >> two_codes), tl.join(odd, odd >> two_codes))
        values = decode_quickly(words.to(tl.int32), element)
    return tl.reshape(values, (config.tile_columns, config.tile_depth))


@triton.jit
def _add_scaled_afterwards(
    total: tl.tensor,
    values: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    matrix: tl.constexpr,
) -> tl.tensor:
    """The codes are exact in 16 bits, so a scale for the whole tile waits for the sum."""
    if matrix.grid_columns > 1:
        scale = scale_values(scales, column, start // matrix.block_depth, matrix)
        total += tl.dot(values, x, input_precision="ieee") * scale
    else:
        total = tl.dot(values, x, total, input_precision="ieee")
    return total


@triton.jit
def general(
    total: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scale: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    matrix: tl.constexpr = config.w
    element: tl.constexpr = matrix.element
    values = _unscaled_tile(w, start, x.dtype, config)
    if matrix.block_depth < config.tile_depth and matrix.grid_columns > 1:
        count: tl.constexpr = config.tile_depth // matrix.block_depth
        blocks = start // matrix.block_depth + tl.arange(0, count)[None, :]
        values = tl.reshape(values, (config.tile_columns, count, matrix.block_depth))
        if zero_points is not None:
            zeros = _load_cells(zero_points, column, blocks, matrix)
            values -= decode(zeros.to(tl.int32), element)[:, :, None]
        factors = scale_values(scales, column, blocks, matrix)
        if config.overflows_half:
            factors *= tl.load(global_scale)
        elif config.scales_in_half:
            factors = factors.to(values.dtype)
        values = tl.reshape(values * factors[:, :, None], (config.tile_columns, config.tile_depth))
        total = tl.dot(values.to(x.dtype), x, total, input_precision="ieee")
    else:
        if zero_points is not None:
            zeros = _load_cells(zero_points, column, start // matrix.block_depth, matrix)
            values -= decode(zeros.to(tl.int32), element)
        total = _add_scaled_afterwards(total, values.to(x.dtype), x, scales, column, start, matrix)
    return total


@triton.jit
def _load_codes(w: tl.tensor, start: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Takes a tile that lies wholly within the rows."""
    matrix: tl.constexpr = config.w
    first = tl.multiple_of(start // matrix.pack, 16)
    return tl.load(w + first + tl.arange(0, config.tile_depth // matrix.pack)[None, :])


@triton.jit
def _load_block_scales(
    scales: tl.tensor, row: tl.tensor, step: tl.tensor, matrix: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """With no clamp on the blocks, the compiler sees a tile and copies it asynchronously."""
    count: tl.constexpr = config.tile_depth // matrix.block_depth
    return tl.load(_cells(scales, row, step * count + tl.arange(0, count)[None, :], matrix))


@triton.jit
def packed(
    total: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    step: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    matrix: tl.constexpr = config.w
    start = step * config.tile_depth
    codes = _load_codes(w, start, config)
    if matrix.format == "e2m1":
        block_scales = _load_block_scales(scales, column, step, matrix, config)
        is_e8m0: tl.constexpr = matrix.block_depth == 32
        values = ptx.scaled_fp4_values(codes, block_scales, is_e8m0, config.decoder == "gpu")
        total = tl.dot(values, x, total)
    else:
        if matrix.pack == 2:
            values = ptx.int4_values(codes)
        elif config.decoder == "gpu":
            values = _by_the_gpu(codes, tl.bfloat16)
        else:
            values = ptx.e4m3_values(codes)
        total = _add_scaled_afterwards(total, values, x, scales, column, start, matrix)
    return total


@triton.jit
def typed(codes: tl.tensor, matrix: tl.constexpr) -> tl.tensor:
    """Points to FP8 as such. Loaded as bytes, it would be shuffled on its way to tensor cores."""
    if matrix.format == "e4m3":
        codes = codes.to(tl.pointer_type(tl.float8e4nv))
    elif matrix.format == "e5m2":
        codes = codes.to(tl.pointer_type(tl.float8e5))
    elif not matrix.element.is_float:
        codes = codes.to(tl.pointer_type(tl.int8))
    return codes


@triton.jit
def fp8_blocks(
    total: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    row: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    step: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """A tile is one block deep. Its FP8 sums are scaled, and added up in float32."""
    x_matrix: tl.constexpr = config.x
    w_matrix: tl.constexpr = config.w
    codes = _load_codes(w, step * config.tile_depth, config)
    if config.rows_first:
        sums = tl.dot(tl.trans(x), tl.trans(codes))
        row, column = tl.trans(row), tl.trans(column)
    else:
        sums = tl.dot(codes, x)
    x_scale = scale_values(x_scales, row, step, x_matrix)
    if w_matrix.block_rows % config.tile_columns == 0:  # The whole tile has one scale.
        first_column = tl.program_id(1) * config.tile_columns
        total += sums * (x_scale * scale_values(scales, first_column, step, w_matrix))
    else:
        total += sums * x_scale * scale_values(scales, column, step, w_matrix)
    return total


@triton.jit
def whole_rows(
    total: tl.tensor, x: tl.tensor, w: tl.tensor, step: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Both operands have a scale for each row at most, which waits for the sum."""
    codes = _load_codes(w, step * config.tile_depth, config)
    return total + tl.dot(codes, x, out_dtype=total.dtype)


@triton.jit
def _for_dot_scaled(scales: tl.tensor, matrix: tl.constexpr) -> tl.tensor:
    if matrix.block_depth == 16:
        scales = scales.to(tl.float8e4nv, bitcast=True)
    return scales


@triton.jit
def dot_scaled(
    total: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    row: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    step: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    x_matrix: tl.constexpr = config.x
    w_matrix: tl.constexpr = config.w
    x_format: tl.constexpr = x_matrix.format
    w_format: tl.constexpr = w_matrix.format
    codes = _load_codes(w, step * config.tile_depth, config)
    rows = tl.reshape(row, (config.tile_rows, 1))
    x_scale = _for_dot_scaled(_load_block_scales(x_scales, rows, step, x_matrix, config), x_matrix)
    w_scale = _for_dot_scaled(_load_block_scales(scales, column, step, w_matrix, config), w_matrix)
    return tl.dot_scaled(codes, w_scale, w_format, x, x_scale, x_format, total)
