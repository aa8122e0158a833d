"""The Triton kernels that quantize and dequantize.

A piece is a part of the tensor that has one scale: a block, or a part of a very large block. A
program works on a tile that has one piece in each row.

reference.py has the same operations in the same order. A codec is named as a constexpr before
it is passed on, as Triton 3.6 takes no bare object for an argument.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import (
    INFINITY,
    LARGEST,
    NAN,
    Codec,
    as_float,
    decode,
    decode_quickly,
    encode,
    fused_multiply_add,
    largest,
    load_wide,
    magnitude,
    noise,
    round_stochastically,
    store_wide,
)

MOST_MEASURERS = tl.constexpr(256)  # The programs that share the search for one range.


class QuantizeConfig(NamedTuple):
    """All that a kernel is specialised on. Triton's compile hooks turn it into JSON."""

    element: Codec
    scale: Codec | None  # None for float32.
    rule: str
    spare: int  # The steps of an affine range that are left unused.
    swizzled: bool
    pads_scales: bool  # Whether swizzled scales that are found end in padding, to be cleared.
    find_global: bool
    measured: bool  # A block is too long for one program, and `measure` has found its range.
    flat: bool  # Each piece is a block, and they lie one after another with no ragged ends.
    in_runs: bool  # See `_load_in_runs`. 8-bit codes with 8-bit scales do not need it.
    whole_vectors: bool  # Rows and pieces are multiples of 16 values long.
    convert: str  # The PTX that encodes four bytes of codes, where the GPU has it.
    reach: float  # The largest element times the largest scale.
    limit: int  # The bits of the largest decoded value.
    bits: int
    pack: int  # The fewest codes that fill whole bytes.
    pack_bytes: int  # The bytes that they fill.
    height: int  # The rows of a piece.
    width: int  # The columns of a piece.
    span: int  # The width, rounded up to a power of two.
    size: int  # The values in a piece, with height and width rounded up to powers of two.
    pieces: int  # The pieces that one program takes.


@triton.jit(do_not_specialize=["measurers"])
def measure(
    values: tl.tensor,
    extremes: tl.tensor,
    length: tl.tensor,
    measurers: tl.tensor,
    finite_only: tl.constexpr,
    signed: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Finds the bits of the largest magnitude in a share of a run of `length` values.

    Each run has `measurers` programs, and each of those a pair in `extremes`, whose second entry
    takes its result. If `signed`, the values below zero are measured apart, into the first.
    """
    run, index = tl.program_id(0) // measurers, tl.arange(0, size)[None, :]
    values += run.to(tl.int64) * length
    below, above = tl.zeros((1, 1), tl.int32), tl.zeros((1, 1), tl.int32)
    for part in range(tl.program_id(0) % measurers, (length - 1) // size + 1, measurers):
        start = tl.cast(part, tl.int64) * size
        x = load_wide(values + start + index, index < tl.minimum(length - start, size).to(tl.int32))
        if finite_only:
            x = tl.where(tl.abs(x) < float("inf"), x, 0.0)
        if signed:
            below = tl.maximum(below, largest(tl.where(x < 0, x, 0.0)))
            x = tl.where(x < 0, 0.0, x)
        above = tl.maximum(above, largest(x))
    tl.store(extremes + 2 * tl.program_id(0), tl.max(below))
    tl.store(extremes + 2 * tl.program_id(0) + 1, tl.max(above))


@triton.jit
def _measured(
    extremes: tl.tensor, run: tl.tensor, is_live: tl.tensor, measurers: tl.tensor
) -> tl.tensor:
    """Returns the largest of what the measurers of each run have found, given its first entry."""
    measurer = tl.arange(0, MOST_MEASURERS)[None, :]
    pointers = extremes + 2 * (run * measurers + measurer)
    return tl.max(tl.load(pointers, is_live & (measurer < measurers), other=0), 1, keep_dims=True)


@triton.jit
def swizzled_index(band: tl.tensor, m: tl.tensor, k: tl.tensor, across: tl.tensor) -> tl.tensor:
    """Returns the index of the swizzled scale at row `m` and column `k`. A band is 128 rows."""
    return (band * ((across + 3) // 4) + k // 4) * 512 + m % 32 * 16 + m % 128 // 32 * 4 + k % 4


@triton.jit
def clear_padding(scales: tl.tensor, batch: tl.tensor, rows: tl.tensor, across: tl.tensor) -> None:
    """Writes this program's share of the zeros that fill up each matrix of swizzled scales."""
    step: tl.constexpr = 512
    bands, width = (rows + 127) // 128, (across + 3) // 4 * 4
    below_last_row = (bands * 128 - rows).to(tl.int64) * width
    beside_a_row = tl.maximum(width - across, 1)
    in_a_matrix = below_last_row + rows.to(tl.int64) * (width - across)
    for part in range(tl.program_id(0), tl.cdiv(batch * in_a_matrix, step), tl.num_programs(0)):
        index = tl.cast(part, tl.int64) * step + tl.arange(0, step)
        entry, cell = index // in_a_matrix, index % in_a_matrix
        beside = cell - below_last_row
        m = tl.where(beside < 0, rows + cell // width, beside // beside_a_row)
        k = tl.where(beside < 0, cell % width, across + beside % beside_a_row)
        tl.store(scales + swizzled_index(entry * bands + m // 128, m, k, across), 0, entry < batch)


@triton.jit
def _locate(
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each piece's first row and column, the rows from there on, and its scale's index."""
    piece = (tl.program_id(0) * config.pieces + tl.arange(0, config.pieces))[:, None]
    across, down = (columns - 1) // config.width + 1, (rows - 1) // config.height + 1
    if config.flat:  # As if the tensor had one block in each row.
        row, column, scale_index = piece.to(tl.int64), tl.zeros_like(piece), piece
        rows_left = (piece < batch * rows * across).to(tl.int32)
        if config.swizzled:  # The matrices are whole bands of tiles, or there is only one.
            m = piece.to(tl.uint32) // across.to(tl.uint32)
            scale_index = swizzled_index(
                m // 128, m, piece.to(tl.uint32) - m * across.to(tl.uint32), across
            )
    else:
        entry, row = piece // across // down, piece // across % down * config.height
        # Adding this zero gives `column` as many bits as `columns` has.
        column = (piece % across + (columns - columns)) * config.width
        grid_rows, grid_columns = (rows - 1) // block_rows + 1, (columns - 1) // block_columns + 1
        m, k = row // block_rows, column // block_columns
        if config.swizzled:
            scale_index = swizzled_index(
                entry.to(tl.int64) * ((grid_rows + 127) // 128) + m // 128, m, k, grid_columns
            )
        else:
            scale_index = (entry.to(tl.int64) * grid_rows + m) * grid_columns + k
        row, rows_left = entry.to(tl.int64) * rows + row, tl.where(entry < batch, rows - row, 0)
    return row, column, rows_left, scale_index


@triton.jit
def _offsets_and_mask(
    row: tl.tensor,
    column: tl.tensor,
    rows_left: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    step: tl.constexpr,
    unit: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns offsets and a mask for each group of `step` values, which takes `unit` elements."""
    index = tl.arange(0, config.size // step)[None, :]
    if config.flat:
        offsets, mask = (
            (row * (config.width // step) + index) * unit,
            (rows_left > 0) & (index >= 0),
        )
    else:
        down, along = index // (config.span // step), index % (config.span // step)
        ahead = (tl.minimum(columns - column, config.width).to(tl.int32) + step - 1) // step
        if config.whole_vectors:
            # This shows the compiler that `ahead` is whole vectors. `tl.multiple_of` would
            # crash it where a program has one piece.
            ahead = ahead // (16 // step) * (16 // step)
        mask = (down < tl.minimum(rows_left, config.height)) & (along < ahead)
        offsets = (row + down) * stride + (column // step + along) * unit
    return offsets, mask


@triton.jit
def _stored_scale(
    scales: tl.tensor,
    zero_points: tl.tensor,
    scale_index: tl.tensor,
    live: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    elements: tl.constexpr = config.element
    scale_codec: tl.constexpr = config.scale
    if config.scale is None:
        scale = tl.load(scales + scale_index, live, other=1.0)
    else:
        scale = decode(tl.load(scales + scale_index, live, other=1).to(tl.int32), scale_codec)
    zero_point = tl.zeros_like(scale)
    if zero_points is not None:
        zero_point = decode(
            tl.load(zero_points + scale_index, live, other=0).to(tl.int32), elements
        )
    return scale, zero_point


@triton.jit
def _divide(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    """Divides with correct rounding, which Triton's own operator does not."""
    return tl.math.div_rn(x, tl.full(x.shape, 1.0, tl.float32) * by)


@triton.jit
def divide_many(x: tl.tensor, scale: tl.tensor, may_overflow: tl.constexpr) -> tl.tensor:
    """Divides many values by one scale. Equals `_divide` wherever that could decide a code.

    A product with the rounded reciprocal and one step of refinement is the rounded quotient
    (Brisebarre, Muller and Raina, 2004), unless something underflows. `lift` prevents that.
    """
    lift = tl.where(
        tl.abs(scale) < 2.0**-50, 2.0**80, tl.where(tl.abs(scale) > 2.0**60, 2.0**-60, 1.0)
    )
    x, scale = x * lift, scale * lift
    if may_overflow:  # 2^20 is past every low-precision format.
        bound = tl.abs(scale) * 2.0**20
        x = tl.clamp(x, -bound, bound, propagate_nan=tl.PropagateNan.ALL)
    inverse = _divide(tl.full(scale.shape, 1.0, tl.float32), scale)
    near = x * inverse
    return fused_multiply_add(fused_multiply_add(near, scale, x * -1.0), inverse * -1.0, near)


@triton.jit
def _at_least_subnormal(scale: tl.tensor) -> tl.tensor:
    return as_float(tl.maximum(magnitude(scale), 1))


@triton.jit
def global_scale_for(amax_bits: tl.tensor, config: tl.constexpr) -> tl.tensor:
    scale = _at_least_subnormal(_divide(as_float(amax_bits), config.reach))
    return tl.where(amax_bits == 0, 1.0, scale)


@triton.jit
def scale_down(x: tl.tensor, scale: tl.tensor, outer_scale: tl.tensor) -> tl.tensor:
    lift = tl.where(outer_scale < 2.0**-64, 2.0**64, 1.0)
    inverse = _divide(tl.full(scale.shape, 1.0, tl.float32), outer_scale * lift)
    return x * lift * _divide(inverse, scale)


@triton.jit
def float32_scale(
    below: tl.tensor, above: tl.tensor, affine: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    amax_bits = tl.maximum(below, above)
    if affine:
        steps: tl.constexpr = config.element.high - config.element.low - config.spare
        low, high = as_float(below), as_float(above)
        span = high + low
        divided_first = _divide(high, steps) + _divide(low, steps)
        scale = tl.where(magnitude(span) == INFINITY, divided_first, _divide(span, steps))
    else:
        scale = _divide(as_float(amax_bits), config.element.high)
    scale = tl.where(amax_bits == 0, 1.0, _at_least_subnormal(scale))
    return tl.where(amax_bits >= INFINITY, as_float(tl.full((), NAN, tl.int32)), scale)


@triton.jit
def _squared_error(
    x: tl.tensor, code: tl.tensor, outer_scale: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    elements: tl.constexpr = config.element
    scale_codec: tl.constexpr = config.scale
    scale = decode(code, scale_codec)
    nearest = decode(
        encode(scale_down(x, scale, outer_scale), tl.zeros_like(x), elements), elements
    )
    restored = tl.minimum(magnitude(as_float(magnitude(nearest)) * scale * outer_scale), LARGEST)
    difference = (as_float(restored) - as_float(magnitude(x))).to(tl.float64)
    return tl.sum(difference * difference, 1, keep_dims=True)


@triton.jit
def scale_code(
    x: tl.tensor, amax_bits: tl.tensor, outer_scale: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    scale_codec: tl.constexpr = config.scale
    ratio = _divide(as_float(amax_bits), config.element.high)
    if config.scale.has_zero:
        wanted = _divide(ratio, outer_scale)
        code = tl.maximum(encode(wanted, ratio, scale_codec), 1)
        if config.rule == "up":
            code = tl.minimum(code + (decode(code, scale_codec) < wanted), config.scale.max_code)
        code = tl.where(amax_bits == 0, 1 << (23 - config.scale.shift), code)
    elif config.rule == "floor" or config.rule == "even":
        half: tl.constexpr = (config.rule == "even") * (1 << (config.element.shift - 1))
        exponent = ((tl.minimum(amax_bits, INFINITY) + half) >> 23) - config.element.top_exponent
        code = tl.minimum(tl.maximum(exponent, 0), config.scale.max_code)
    else:
        code = encode(ratio, ratio, scale_codec)
    if config.rule == "search":
        first: tl.constexpr = -1 - config.scale.has_zero
        stop: tl.constexpr = 7 * config.scale.has_zero
        usual, least = code, _squared_error(x, code, outer_scale, config)
        for step in tl.static_range(first, stop):
            if step != 0:
                tried = tl.minimum(
                    tl.maximum(usual + step, 0 + config.scale.has_zero), config.scale.max_code
                )
                error = _squared_error(x, tried, outer_scale, config)
                better = error < least * (1 - 2.0**-16)
                code, least = tl.where(better, tried, code), tl.where(better, error, least)
    return tl.where(amax_bits >= INFINITY, config.scale.nan_code, code)


@triton.jit
def _load_in_runs(
    values: tl.tensor, program: tl.tensor, count: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Loads a flat tile with a run of values in each thread, so fewer threads find each scale."""
    run: tl.constexpr = 32 if config.size >= 32 else 16
    first = tl.arange(0, config.pieces * config.size // run)[:, None] * run
    pointers = (
        values
        + program.to(tl.int64) * (config.pieces * config.size)
        + (first + tl.arange(0, 8)[None, :])
    )
    mask = first // config.size < count - program * config.pieces
    if run == 32:
        x = tl.join(
            tl.join(load_wide(pointers, mask, None), load_wide(pointers + 16, mask, None)),
            tl.join(load_wide(pointers + 8, mask, None), load_wide(pointers + 24, mask, None)),
        )
        x = tl.permute(x, (0, 2, 3, 1))
    else:
        x = tl.permute(
            tl.join(load_wide(pointers, mask, None), load_wide(pointers + 8, mask, None)), (0, 2, 1)
        )
    return tl.reshape(x, (config.pieces, config.size))


@triton.jit
def packed_codes(
    x: tl.tensor, zero_point: tl.tensor, mask: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns the codes of scaled values, a pack in each word."""
    elements: tl.constexpr = config.element
    convert: tl.constexpr = config.convert
    if not config.flat and config.pack > 1:  # Padding is zeros.
        x = tl.where(mask, x, 0.0 - zero_point)
    if config.convert != "" and config.bits == 4:
        pairs = tl.split(tl.reshape(x, (config.pieces, config.size // 2, 2)))
        codes = tl.inline_asm_elementwise(convert, "=r,f,f,f,f,f,f,f,f", pairs, tl.uint8, True, 4)
    else:
        if config.convert != "":
            codes = tl.inline_asm_elementwise(convert, "=r,f,f,f,f", [x], tl.uint8, True, 4)
        else:
            codes = encode(x, zero_point, elements, config.rule == "none" or config.rule == "given")
        if config.pack > 1:
            fields = tl.reshape(codes, (config.pieces, config.size // config.pack, config.pack))
            fields = fields.to(tl.int64 if config.pack_bytes > 3 else tl.int32)
            codes = tl.sum(fields << (tl.arange(0, config.pack) * config.bits)[None, None, :], 2)
    return codes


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
    elements: tl.constexpr = config.element
    scale_codec: tl.constexpr = config.scale
    row, column, rows_left, scale_index = _locate(
        batch, rows, columns, block_rows, block_columns, config
    )
    offsets, mask = _offsets_and_mask(row, column, rows_left, columns, columns, 1, 1, config)
    if config.in_runs:
        x = _load_in_runs(
            values, tl.program_id(0), batch * rows * (columns // config.width), config
        )
    else:
        x = load_wide(values + offsets, mask)
    zero_point = tl.zeros(scale_index.shape, tl.float32)
    if config.rule == "none":
        if seed is not None:
            x = round_stochastically(x, noise(tl.load(seed), offsets), elements)
    else:
        outer_scale = tl.full((), 1.0, tl.float32)
        if config.find_global:
            amax_bits = tl.max(_measured(extremes + 1, 0, True, measurers))
            outer_scale = global_scale_for(amax_bits, config)
            tl.store(global_scale, outer_scale, tl.program_id(0) == 0)
        elif global_scale is not None:
            outer_scale = tl.load(global_scale)
        if config.rule == "given":
            scale, zero_point = _stored_scale(
                scales, zero_points, scale_index, rows_left > 0, config
            )
        else:
            writes, below = rows_left > 0, tl.zeros(scale_index.shape, tl.int32)
            if config.measured:
                writes &= (row % block_rows == 0) & (column == 0)
                above = _measured(extremes + 1, scale_index, rows_left > 0, measurers)
                if zero_points is not None:
                    below = _measured(extremes, scale_index, rows_left > 0, measurers)
            elif zero_points is not None:
                below, above = largest(tl.where(x < 0, x, 0.0)), largest(tl.where(x < 0, 0.0, x))
            else:
                above = largest(x)
            if config.scale is None:
                scale = float32_scale(below, above, zero_points is not None, config)
                tl.store(scales + scale_index, scale, writes)
            else:
                code = scale_code(x, tl.maximum(below, above), outer_scale, config)
                tl.store(scales + scale_index, code.to(tl.uint8), writes)
                scale = decode(code, scale_codec)
            if zero_points is not None:
                zero_code = encode(
                    _divide(as_float(below), scale) + 0.5 * config.spare,
                    zero_point + config.element.low,
                    elements,
                )
                tl.store(zero_points + scale_index, zero_code.to(tl.uint8), writes)
                zero_point = decode(zero_code, elements)
        if config.scale is None:
            x = divide_many(x, scale, config.rule == "given")
        elif not config.scale.has_zero and config.rule != "given":
            # The reciprocal of a power of two is another one.
            x *= decode(254 - tl.minimum(code, 254), scale_codec)
        elif global_scale is None:
            x *= _divide(tl.full(scale.shape, 1.0, tl.float32), scale)
        else:
            x = scale_down(x, scale, outer_scale)
        if seed is not None:
            x = round_stochastically(x, noise(tl.load(seed), offsets), elements)
        has_nan_scale = magnitude(scale * outer_scale) > INFINITY
        if config.pack_bytes > 1:
            x, zero_point = (
                tl.where(has_nan_scale, 0.0, x),
                tl.where(has_nan_scale, 0.0, zero_point),
            )
    codes = packed_codes(x, zero_point, mask, config)
    offsets, mask = _offsets_and_mask(
        row, column, rows_left, columns, row_bytes, config.pack, config.pack_bytes, config
    )
    if config.rule != "none" and config.pack_bytes == 1:
        # Codes under a NaN scale are zeros. A second store costs less than a choice for each value.
        tl.store(data + offsets, 0, mask & has_nan_scale)
        mask &= ~has_nan_scale
    for byte in tl.static_range(tl.constexpr(config.pack_bytes)):
        tl.store(data + offsets + byte, (codes >> (8 * byte)).to(tl.uint8), mask)
    if config.pads_scales:
        clear_padding(scales, batch, rows, (columns - 1) // block_columns + 1)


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
    elements: tl.constexpr = config.element
    row, column, rows_left, scale_index = _locate(
        batch, rows, columns, block_rows, block_columns, config
    )
    offsets, mask = _offsets_and_mask(
        row, column, rows_left, columns, row_bytes, config.pack, config.pack_bytes, config
    )
    words = tl.zeros(offsets.shape, tl.int64 if config.pack_bytes > 3 else tl.int32)
    for byte in tl.static_range(tl.constexpr(config.pack_bytes)):
        words |= tl.load(data + offsets + byte, mask, other=0).to(words.dtype) << (8 * byte)
    fields = words[:, :, None] >> (tl.arange(0, config.pack) * config.bits)[None, None, :]
    codes = tl.reshape(fields & ((1 << config.element.bits) - 1), (config.pieces, config.size)).to(
        tl.int32
    )
    x = decode(codes, elements) if config.rule == "none" else decode_quickly(codes, elements)
    if config.rule != "none":
        scale, zero_point = _stored_scale(scales, zero_points, scale_index, rows_left > 0, config)
        product = (x - zero_point) * scale
        if global_scale is not None:
            product *= tl.load(global_scale)
        # Finite codes and scales give finite values.
        limit = as_float(tl.where(magnitude(scale) < INFINITY, config.limit, INFINITY))
        within = tl.clamp(product, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
        x = (
            within
            if config.element.infinity_code < 0
            else tl.where(magnitude(x) < INFINITY, within, product)
        )
    offsets, mask = _offsets_and_mask(row, column, rows_left, columns, columns, 1, 1, config)
    store_wide(values + offsets, x, mask)
