"""out = x @ w^T + bias, for a narrow w that is decoded a tile at a time, in registers.

The weight is the left operand of the dot, which is the one that tensor cores take from registers.
Before Triton 3.8, `tl.zeros` takes no size from the config, so `tl.full` stands in its place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import Codec, decode, decode_quickly


class ProductConfig(NamedTuple):
    """All that the kernel is specialised on. The weight is [experts, columns, depth]."""

    element: Codec
    scale: Codec | None  # None for float32.
    pack: int  # The codes in a pack, and
    pack_bytes: int  # its bytes.
    experts: int
    expert_span: int  # The same, rounded up to a power of two.
    columns: int
    depth: int
    row_bytes: int
    block_rows: int
    block_depth: int
    grid_columns: int
    cells: int  # From one expert's scales to the next one's.
    levels: int  # And so for the global scale.
    overflows_half: bool  # A code times its scale may, unless the global scale comes first.
    scales_in_half: bool  # Such a product is exact in the type of x.
    decoder: str  # "card" is its own conversion, "pairs" is `_from_pairs`, and "" takes anything.
    swizzled: bool
    tile_rows: int
    tile_columns: int
    tile_depth: int


@triton.jit
def _later(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _rising(offsets: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The running maximum within x, so that no two experts share a row whatever the offsets are."""
    within = tl.minimum(tl.maximum(offsets, 0), rows).to(tl.int32)
    return tl.associative_scan(within, 0, _later)


@triton.jit
def _rows_of_tile(
    offsets: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's expert, its first row, and the end of the expert's rows."""
    tile = tl.program_id(0)
    index = tl.arange(0, config.expert_span)
    starts = _rising(
        tl.load(offsets + index - 1, (index > 0) & (index <= config.experts), other=0), rows
    )
    ends = _rising(tl.load(offsets + index, index < config.experts, other=0), rows)
    tiles = (ends - starts + config.tile_rows - 1) // config.tile_rows
    before = tl.cumsum(tiles, 0) - tiles
    mine = (before <= tile) & (tile < before + tiles)
    first = tl.sum(tl.where(mine, starts + (tile - before) * config.tile_rows, 0))
    return tl.sum(tl.where(mine, index, 0)), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _grid(
    pointer: tl.tensor, column: tl.tensor, block: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """The scales or zero points of these rows of the weight, and these blocks along them."""
    block = tl.minimum(block, config.grid_columns - 1)
    if config.swizzled:
        tile = column // 128 * ((config.grid_columns + 3) // 4) + block // 4
        cell = tile * 512 + column % 32 * 16 + column % 128 // 32 * 4 + block % 4
    else:
        cell = column // config.block_rows * config.grid_columns + block
    return tl.load(pointer + cell)


@triton.jit
def _scales(
    scales: tl.tensor, column: tl.tensor, block: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    scaling: tl.constexpr = config.scale
    values = _grid(scales, column, block, config)
    if config.scale is not None:
        values = decode(values.to(tl.int32), scaling)
    return values


@triton.jit
def _from_pairs(pairs: tl.tensor, dtype: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """Each half of a word has a code in its low bits. Both are decoded at once, in 16 bits."""
    both: tl.constexpr = 0x10001
    exponent_bits: tl.constexpr = 8 if dtype == tl.bfloat16 else 5
    if config.element.is_float:
        # The fields move to where the wide type has them, and one product mends the bias.
        mantissa_shift: tl.constexpr = 15 - exponent_bits - (23 - config.element.shift)
        sizes = pairs & (config.element.magnitudes * both)
        words = (pairs & (config.element.sign * both)) * (1 << (16 - config.element.bits)) + (
            sizes << mantissa_shift
        )
        if config.element.has_nan:
            words |= (((sizes + both) >> (config.element.bits - 1)) & both) * 0x7FFF
    else:  # The code becomes the low bits of 128 or of 1024.
        words = pairs ^ (
            (config.element.sign + (0x4300 if dtype == tl.bfloat16 else 0x6400)) * both
        )
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)
    if config.element.is_float:
        gain: tl.constexpr = config.element.half_gain * (2.0**112 if dtype == tl.bfloat16 else 1.0)
        values = halves * tl.full((), gain, dtype)
    else:
        values = halves - tl.full((), config.element.sign + (1 << (15 - exponent_bits)), dtype)
    return values


@triton.jit
def _values(
    data: tl.tensor, start: tl.tensor, dtype: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """A tile of the weight, unscaled. `data` points to each of its rows."""
    elements: tl.constexpr = config.element
    at = (start // config.pack + tl.arange(0, config.tile_depth // config.pack))[
        None, :
    ] * config.pack_bytes
    words = tl.full((config.tile_columns, config.tile_depth // config.pack), 0, tl.uint32)
    for byte in tl.static_range(tl.constexpr(config.pack_bytes)):
        if config.depth % config.tile_depth:
            loaded = tl.load(data + at + byte, at < config.row_bytes, other=0)
        else:
            loaded = tl.load(data + at + byte)
        words |= loaded.to(tl.uint32) << (8 * byte)
    if config.decoder == "card":
        values = loaded.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(dtype)
    elif config.decoder == "pairs" and config.pack == 2:
        values = _from_pairs(words * 0x1001 & 0xF000F, dtype, config)
    elif config.decoder == "pairs":
        even, odd = tl.split(tl.reshape(words, (config.tile_columns, config.tile_depth // 2, 2)))
        values = _from_pairs(even | odd << 16, dtype, config)
    else:
        if config.pack == 2:
            words = tl.join(words, words >> config.element.bits)
        elif config.pack == 4:
            odd, two = words >> config.element.bits, 2 * config.element.bits
            words = tl.join(tl.join(words, words >> two), tl.join(odd, odd >> two))
        values = decode_quickly(words.to(tl.int32), elements)
    return tl.reshape(values, (config.tile_columns, config.tile_depth))


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, zero_points: tl.tensor,
    global_scale: tl.tensor, offsets: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor,
    config: tl.constexpr,
) -> None:  # fmt: skip
    elements: tl.constexpr = config.element
    expert, first, end = tl.full((), 0, tl.int32), tl.program_id(0) * config.tile_rows, rows
    if offsets is not None:
        expert, first, end = _rows_of_tile(offsets, rows, config)
    if first < end:
        # Past an edge the last row or column is read again, which needs no mask.
        row = first + tl.arange(0, config.tile_rows)[None, :]
        own = tl.program_id(1) * config.tile_columns + tl.arange(0, config.tile_columns)[:, None]
        column = tl.minimum(own, config.columns - 1)
        inputs = x + tl.minimum(row, end - 1).to(tl.int64) * config.depth
        codes = data + (expert.to(tl.int64) * config.columns + column) * config.row_bytes
        scales += expert.to(tl.int64) * config.cells
        total = tl.full((config.tile_columns, config.tile_rows), 0, tl.float32)
        for step in range((config.depth + config.tile_depth - 1) // config.tile_depth):
            start = step * config.tile_depth
            k = start + tl.arange(0, config.tile_depth)[:, None]
            if config.depth % config.tile_depth:
                a = tl.load(inputs + k, k < config.depth, other=0.0)
            else:
                a = tl.load(inputs + k)
            w = _values(codes, start, a.dtype, config)
            if config.block_depth < config.tile_depth and config.grid_columns > 1:
                count: tl.constexpr = config.tile_depth // config.block_depth
                blocks = step * count + tl.arange(0, count)[None, :]
                w = tl.reshape(w, (config.tile_columns, count, config.block_depth))
                if zero_points is not None:
                    zeros = _grid(zero_points + expert * config.cells, column, blocks, config)
                    w -= decode(zeros.to(tl.int32), elements)[:, :, None]
                factors = _scales(scales, column, blocks, config)
                if config.overflows_half:
                    factors *= tl.load(global_scale + expert * config.levels)
                elif config.scales_in_half:
                    factors = factors.to(w.dtype)
                w = tl.reshape(w * factors[:, :, None], (config.tile_columns, config.tile_depth))
                total = tl.dot(w.to(a.dtype), a, total, input_precision="ieee")
            else:  # The codes are exact in 16 bits, so the scale waits for the sum.
                block = start // config.block_depth
                if zero_points is not None:
                    zeros = _grid(zero_points + expert * config.cells, column, block, config)
                    w -= decode(zeros.to(tl.int32), elements)
                if config.grid_columns > 1:
                    total += tl.dot(w.to(a.dtype), a, input_precision="ieee") * _scales(
                        scales, column, block, config
                    )
                else:
                    total = tl.dot(w.to(a.dtype), a, total, input_precision="ieee")
        if config.grid_columns == 1:
            total *= _scales(scales, column, 0, config)
        if global_scale is not None and not config.overflows_half:
            total *= tl.load(global_scale + expert * config.levels)
        if bias is not None:
            total += tl.load(bias + column).to(tl.float32)
        inside = (row < end) & (own < config.columns)
        tl.store(
            out + row.to(tl.int64) * config.columns + own, total.to(out.dtype.element_ty), inside
        )
