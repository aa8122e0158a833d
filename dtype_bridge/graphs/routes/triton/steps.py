"""One step along K of the product's kernel, by each method. Each adds a tile to the sums.

The weight is the left operand of the dot, which is the one that tensor cores take from registers.
So `column`, a row of the weight, is [tile_columns, 1], and the sums are [tile_columns, tile_rows].
In every method, `total` is those sums so far, `x` is a loaded tile of the input, `w` points to the
tile's rows of the weight, and `scales` to the weight's scales. `step` counts the tiles along K, and
`start` is the step's first index along K. A `matrix` is an operand's MatrixConfig: its `pack` is
how many codes fill whole bytes, and its `grid_columns` is how many blocks, or scales, a row has.
Before Triton 3.8, `tl.zeros` takes no size from a config, so `tl.full` stands in its place.
"""

import triton
import triton.language as tl

from dtype_bridge.graphs.routes.triton import ptx
from dtype_bridge.tensors.kernels.triton_codec import decode, decode_quickly

_BOTH_HALVES = tl.constexpr(0x10001)  # Times this, a 16-bit number is in both halves of a word.


@triton.jit
def _grid_pointers(
    grid: tl.tensor, row: tl.tensor, block: tl.tensor, matrix: tl.constexpr
) -> tl.tensor:
    """Points to the scales or zero points of these rows of a matrix, and these blocks.

    `grid` points to the first of them all.
    """
    if matrix.swizzled:
        # Tiles of 128 rows by 4 blocks, 512 scales each, are stored in row-major order.
        tile = row // 128 * ((matrix.grid_columns + 3) // 4) + block // 4
        # A tile is an array [32, 4, 4], indexed by [row % 32, row % 128 // 32, block % 4].
        cell = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    else:
        cell = row // matrix.block_rows * matrix.grid_columns + block
    return grid + cell


@triton.jit
def _load_from_grid(
    grid: tl.tensor, row: tl.tensor, block: tl.tensor, matrix: tl.constexpr
) -> tl.tensor:
    """Loads the scales or zero points of these rows and blocks from `grid`, undecoded.

    The last tile along K may reach past a row's last block. That block is then read in its place,
    so that the load needs no mask.
    """
    return tl.load(_grid_pointers(grid, row, tl.minimum(block, matrix.grid_columns - 1), matrix))


@triton.jit
def scale_values(
    scales: tl.tensor, row: tl.tensor, block: tl.tensor, matrix: tl.constexpr
) -> tl.tensor:
    """Returns the scales of these rows and blocks in float32."""
    codec: tl.constexpr = matrix.scale
    values = _load_from_grid(scales, row, block, matrix)
    if matrix.scale is not None:  # None is float32 already.
        values = decode(values.to(tl.int32), codec)
    return values


@triton.jit
def _halves_of(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns the two 16-bit floats of each word along a new last axis, the low one first."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _floats_from_pairs(pairs: tl.tensor, dtype: tl.constexpr, element: tl.constexpr) -> tl.tensor:
    """Returns the two float codes of each word as values of `dtype`, along a new last axis.

    Each 16-bit half of a word in `pairs` has one code in its low bits. `dtype` is bfloat16 or
    float16, and `element` is the Codec of the codes.

    It shifts each code's sign, exponent and mantissa to where `dtype` has them. The two exponent
    biases differ, so it then multiplies by a power of two.
    """
    mantissa_bits: tl.constexpr = 7 if dtype == tl.bfloat16 else 10
    # float32 has 23 mantissa bits, and the code has `element.shift` fewer.
    code_mantissa_bits: tl.constexpr = 23 - element.shift
    # `element.magnitudes` and `element.sign` are masks. The sign moves up to bit 15.
    magnitudes = pairs & (element.magnitudes * _BOTH_HALVES)
    signs = (pairs & (element.sign * _BOTH_HALVES)) * (1 << (16 - element.bits))
    words = signs + (magnitudes << (mantissa_bits - code_mantissa_bits))
    if element.has_nan:  # NaN is all ones, so it alone carries into the sign bit when 1 is added.
        is_nan = ((magnitudes + _BOTH_HALVES) >> (element.bits - 1)) & _BOTH_HALVES
        words |= is_nan * 0x7FFF  # That is a NaN in both 16-bit types.
    # `half_gain` is that power of two for float16. bfloat16's exponent bias is 112 higher.
    gain: tl.constexpr = element.half_gain * (2.0**112 if dtype == tl.bfloat16 else 1.0)
    return _halves_of(words, dtype) * tl.full((), gain, dtype)


@triton.jit
def _integers_from_pairs(pairs: tl.tensor, dtype: tl.constexpr, element: tl.constexpr) -> tl.tensor:
    """Returns the two integer codes of each word as values of `dtype`, along a new last axis.

    `base` is the float whose last mantissa bit is worth 1. Putting an integer n in its low bits
    gives the float base + n, so subtracting `base` leaves n.
    """
    base: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
    bits_of_base: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    # Flipping the sign bit makes every code unsigned: for int4, it turns -8..7 into 0..15.
    words = pairs ^ ((element.sign + bits_of_base) * _BOTH_HALVES)
    return _halves_of(words, dtype) - tl.full((), element.sign + base, dtype)


@triton.jit
def _from_pairs(pairs: tl.tensor, dtype: tl.constexpr, element: tl.constexpr) -> tl.tensor:
    """Decodes two codes at once, in 16 bits. Each half of a word has one in its low bits."""
    if element.is_float:
        values = _floats_from_pairs(pairs, dtype, element)
    else:
        values = _integers_from_pairs(pairs, dtype, element)
    return values


@triton.jit
def _e4m3_by_instruction(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Decodes E4M3 with the GPU's own conversion, which gives float16."""
    return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(dtype)


@triton.jit
def _load_byte_of_packs(
    w: tl.tensor, pack_starts: tl.tensor, byte: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Returns one byte of each pack, with zeros for the packs past the end of the row."""
    matrix: tl.constexpr = config.w
    if config.depth % config.tile_depth:  # The last tile reaches past the row's end.
        loaded = tl.load(w + pack_starts + byte, pack_starts < matrix.row_bytes, other=0)
    else:
        loaded = tl.load(w + pack_starts + byte)
    return loaded


@triton.jit
def _load_packs(w: tl.tensor, pack_starts: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Loads a tile as [tile_columns, packs], with the bytes of each pack in one word, lowest first.

    A pack is the fewest codes that fill whole bytes, such as four 6-bit codes in three bytes.
    `pack_starts` has the offset of each pack's first byte in a row.
    """
    matrix: tl.constexpr = config.w
    words = tl.full((config.tile_columns, config.tile_depth // matrix.pack), 0, tl.uint32)
    for byte in tl.static_range(tl.constexpr(matrix.pack_bytes)):
        loaded = _load_byte_of_packs(w, pack_starts, byte, config)
        words |= loaded.to(tl.uint32) << (8 * byte)
    return words


@triton.jit
def _as_pairs(packs: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Returns packs of 4-bit or 8-bit codes as words that have one code in each 16-bit half."""
    matrix: tl.constexpr = config.w
    if matrix.pack == 2:
        # Each nibble goes to a half of its own: 0xAB times 0x1001 is 0xAB0AB, masked to 0xA000B.
        pairs = packs * 0x1001 & 0xF000F
    else:  # Each code is a byte, so two neighbours make a pair.
        even, odd = tl.split(tl.reshape(packs, (config.tile_columns, config.tile_depth // 2, 2)))
        pairs = even | odd << 16
    return pairs


@triton.jit
def _as_single_codes(packs: tl.tensor, matrix: tl.constexpr) -> tl.tensor:
    """Returns a word for each code of the packs, in order, with that code in its low bits.

    The later codes of a pack stay above it: the 4-bit pack 0xAB gives 0xAB and 0xA.
    """
    element: tl.constexpr = matrix.element
    if matrix.pack == 2:
        codes = tl.join(packs, packs >> element.bits)
    elif matrix.pack == 4:
        odd = packs >> element.bits
        two_codes = 2 * element.bits
        # The outer join is the last axis, so the order is 0, 1, 2, 3.
        codes = tl.join(tl.join(packs, packs >> two_codes), tl.join(odd, odd >> two_codes))
    else:
        codes = packs
    return codes


@triton.jit
def _unscaled_tile(
    w: tl.tensor, start: tl.tensor, dtype: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Returns the values of the codes from `start` on, as [tile_columns, tile_depth].

    It takes any format, a byte at a time. `w` points to each of the tile's rows. `config.decoder`
    is "gpu" for the GPU's own instruction or "pairs" for bit work on two codes at once, which both
    give `dtype`. Otherwise it is "", and the values are float32.
    """
    matrix: tl.constexpr = config.w
    element: tl.constexpr = matrix.element
    pack_numbers = start // matrix.pack + tl.arange(0, config.tile_depth // matrix.pack)
    pack_starts = pack_numbers[None, :] * matrix.pack_bytes
    if config.decoder == "gpu":  # That is E4M3, so a pack's only byte is its code.
        codes = _load_byte_of_packs(w, pack_starts, 0, config)
        values = _e4m3_by_instruction(codes, dtype)
    elif config.decoder == "pairs":
        pairs = _as_pairs(_load_packs(w, pack_starts, config), config)
        values = _from_pairs(pairs, dtype, element)
    else:
        codes = _as_single_codes(_load_packs(w, pack_starts, config), matrix)
        values = decode_quickly(codes.to(tl.int32), element)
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
    """Adds the product of a tile that lies within one block along K.

    The codes are exact in 16 bits, so the block's scale waits for the sum. If it is the row's only
    one, the kernel applies it after the last step.
    """
    if matrix.grid_columns > 1:  # A row has several blocks.
        scale = scale_values(scales, column, start // matrix.block_depth, matrix)
        total += tl.dot(values, x, input_precision="ieee") * scale
    else:
        total = tl.dot(values, x, total, input_precision="ieee")
    return total


@triton.jit
def _zero_point_values(
    zero_points: tl.tensor, row: tl.tensor, block: tl.tensor, matrix: tl.constexpr
) -> tl.tensor:
    """Returns the zero points of these rows and blocks in float32."""
    element: tl.constexpr = matrix.element
    codes = _load_from_grid(zero_points, row, block, matrix)
    return decode(codes.to(tl.int32), element)


@triton.jit
def _scaled_by_blocks(
    values: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    global_scale: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Returns a tile that holds several blocks along K, with their zero points and scales on it."""
    matrix: tl.constexpr = config.w
    blocks_in_tile: tl.constexpr = config.tile_depth // matrix.block_depth
    blocks = start // matrix.block_depth + tl.arange(0, blocks_in_tile)[None, :]
    by_block = tl.reshape(values, (config.tile_columns, blocks_in_tile, matrix.block_depth))
    if zero_points is not None:
        by_block -= _zero_point_values(zero_points, column, blocks, matrix)[:, :, None]
    factors = scale_values(scales, column, blocks, matrix)
    if config.overflows_half:  # The global scale comes first, and not after the sum.
        factors *= tl.load(global_scale)
    elif config.scales_in_half:  # A code times its scale is exact in 16 bits.
        factors = factors.to(by_block.dtype)
    return tl.reshape(by_block * factors[:, :, None], (config.tile_columns, config.tile_depth))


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
    """Returns `total` plus the product of x and a tile of any format, from `start` along K.

    If the tile holds several blocks along K, the values are scaled before the dot. If it lies
    within one block, the sums are scaled after it.

    `zero_points` and `global_scale` point to the weight's, or are None. The global scale is applied
    here only if `config.overflows_half`: a code times its block scale could overflow float16.
    """
    matrix: tl.constexpr = config.w
    values = _unscaled_tile(w, start, x.dtype, config)
    if matrix.block_depth < config.tile_depth and matrix.grid_columns > 1:  # Several blocks.
        values = _scaled_by_blocks(values, scales, zero_points, global_scale, column, start, config)
        total = tl.dot(values.to(x.dtype), x, total, input_precision="ieee")
    else:
        if zero_points is not None:
            values -= _zero_point_values(zero_points, column, start // matrix.block_depth, matrix)
        total = _add_scaled_afterwards(total, values.to(x.dtype), x, scales, column, start, matrix)
    return total


@triton.jit
def _load_codes(w: tl.tensor, start: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Loads the stored codes of the tile that begins at `start` along K, [tile_columns, bytes].

    The load has no mask, so the tile must not reach past the end of the weight's rows.
    """
    matrix: tl.constexpr = config.w
    first_byte = tl.multiple_of(start // matrix.pack, 16)
    return tl.load(w + first_byte + tl.arange(0, config.tile_depth // matrix.pack)[None, :])


@triton.jit
def _load_block_scales(
    scales: tl.tensor, row: tl.tensor, step: tl.tensor, matrix: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Returns the scales of one step as stored, [rows, blocks].

    With no clamp on the blocks, the compiler sees a tile and copies it asynchronously.
    """
    blocks_in_tile: tl.constexpr = config.tile_depth // matrix.block_depth
    return tl.load(
        _grid_pointers(
            scales, row, step * blocks_in_tile + tl.arange(0, blocks_in_tile)[None, :], matrix
        )
    )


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
    """Adds a tile of FP4, int4 or E4M3, which ptx.py decodes to bfloat16."""
    matrix: tl.constexpr = config.w
    start = step * config.tile_depth
    codes = _load_codes(w, start, config)
    if matrix.format == "e2m1":  # FP4, in the blocks of MXFP4 or NVFP4.
        block_scales = _load_block_scales(scales, column, step, matrix, config)
        is_e8m0: tl.constexpr = matrix.block_depth == 32  # MXFP4. NVFP4 has E4M3 scales.
        values = ptx.scaled_fp4_values(codes, block_scales, is_e8m0, config.decoder == "gpu")
        total = tl.dot(values, x, total)
    else:
        if matrix.pack == 2:  # Two codes in a byte are int4.
            values = ptx.int4_values(codes)
        elif config.decoder == "gpu":
            values = _e4m3_by_instruction(codes, tl.bfloat16)
        else:
            values = ptx.e4m3_values(codes)
        total = _add_scaled_afterwards(total, values, x, scales, column, start, matrix)
    return total


@triton.jit
def typed(codes: tl.tensor, matrix: tl.constexpr) -> tl.tensor:
    """Casts `codes`, a pointer to bytes, to a pointer to the matrix's FP8 or int8 type.

    Loaded as bytes, FP8 would be shuffled on its way to tensor cores. A pointer to FP4 stays as is.
    """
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
    """Adds a tile that is one block deep. Its FP8 sums are scaled, and added up in float32.

    `row` [1, tile_rows] numbers the tile's rows of x, by which their `x_scales` are found.
    """
    x_matrix: tl.constexpr = config.x
    w_matrix: tl.constexpr = config.w
    codes = _load_codes(w, step * config.tile_depth, config)
    if config.rows_first:  # `total` is transposed: [tile_rows, tile_columns].
        sums = tl.dot(tl.trans(x), tl.trans(codes))
        row = tl.trans(row)
        column = tl.trans(column)
    else:
        sums = tl.dot(codes, x)
    # A step is one block deep, so its number is that of the block.
    x_scale = scale_values(x_scales, row, step, x_matrix)
    if w_matrix.block_rows % config.tile_columns == 0:  # The tile has one scale of w.
        first_column = tl.program_id(1) * config.tile_columns
        total += sums * (x_scale * scale_values(scales, first_column, step, w_matrix))
    else:
        total += sums * x_scale * scale_values(scales, column, step, w_matrix)
    return total


@triton.jit
def whole_rows(
    total: tl.tensor, x: tl.tensor, w: tl.tensor, step: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Adds a tile of unscaled codes. A scale serves a whole row, so it waits for the sum."""
    codes = _load_codes(w, step * config.tile_depth, config)
    return total + tl.dot(codes, x, out_dtype=total.dtype)


@triton.jit
def _for_dot_scaled(scales: tl.tensor, matrix: tl.constexpr) -> tl.tensor:
    """Returns scales in the type that tells `tl.dot_scaled` what they are. Bytes mean E8M0."""
    if matrix.block_depth == 16:  # NVFP4 has E4M3 scales.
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
    """Adds a tile of MX or NVFP4 operands, whose scales the tensor cores apply.

    `row` [1, tile_rows] numbers the tile's rows of x, by which their `x_scales` are found.
    """
    x_matrix: tl.constexpr = config.x
    w_matrix: tl.constexpr = config.w
    x_format: tl.constexpr = x_matrix.format
    w_format: tl.constexpr = w_matrix.format
    codes = _load_codes(w, step * config.tile_depth, config)
    # `tl.dot_scaled` takes the scales of both operands as [rows, blocks], undecoded.
    row_as_column = tl.reshape(row, (config.tile_rows, 1))
    x_scale = _for_dot_scaled(
        _load_block_scales(x_scales, row_as_column, step, x_matrix, config), x_matrix
    )
    w_scale = _for_dot_scaled(_load_block_scales(scales, column, step, w_matrix, config), w_matrix)
    return tl.dot_scaled(codes, w_scale, w_format, x, x_scale, x_format, total)
