"""out = x @ w^T + bias, for a narrow w that is decoded a tile at a time, in registers.

The weight is the left operand of the dot, which is the one that tensor cores take from registers.
Before Triton 3.8, `tl.zeros` takes no size from the recipe, so `tl.full` stands in its place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import Codec, decode, decode_quickly


class Recipe(NamedTuple):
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
def _rows_of_tile(offsets: tl.tensor, rows: tl.tensor, r: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's expert, its first row, and the end of the expert's rows."""
    tile = tl.program_id(0)
    index = tl.arange(0, r.expert_span)
    starts = _rising(
        tl.load(offsets + index - 1, (index > 0) & (index <= r.experts), other=0), rows
    )
    ends = _rising(tl.load(offsets + index, index < r.experts, other=0), rows)
    tiles = (ends - starts + r.tile_rows - 1) // r.tile_rows
    before = tl.cumsum(tiles, 0) - tiles
    mine = (before <= tile) & (tile < before + tiles)
    first = tl.sum(tl.where(mine, starts + (tile - before) * r.tile_rows, 0))
    return tl.sum(tl.where(mine, index, 0)), first, tl.sum(tl.where(mine, ends, 0))


@triton.jit
def _grid(pointer: tl.tensor, column: tl.tensor, block: tl.tensor, r: tl.constexpr) -> tl.tensor:
    """The scales or zero points of these rows of the weight, and these blocks along them."""
    block = tl.minimum(block, r.grid_columns - 1)
    if r.swizzled:
        tile = column // 128 * ((r.grid_columns + 3) // 4) + block // 4
        cell = tile * 512 + column % 32 * 16 + column % 128 // 32 * 4 + block % 4
    else:
        cell = column // r.block_rows * r.grid_columns + block
    return tl.load(pointer + cell)


@triton.jit
def _scales(scales: tl.tensor, column: tl.tensor, block: tl.tensor, r: tl.constexpr) -> tl.tensor:
    scaling: tl.constexpr = r.scale
    found = _grid(scales, column, block, r)
    if r.scale is not None:
        found = decode(found.to(tl.int32), scaling)
    return found


@triton.jit
def _from_pairs(pairs: tl.tensor, dtype: tl.constexpr, r: tl.constexpr) -> tl.tensor:
    """Each half of a word has a code in its low bits. Both are decoded at once, in 16 bits."""
    both: tl.constexpr = 0x10001
    exponent_bits: tl.constexpr = 8 if dtype == tl.bfloat16 else 5
    if r.element.is_float:
        # The fields move to where the wide type has them, and one product mends the bias.
        mantissa_shift: tl.constexpr = 15 - exponent_bits - (23 - r.element.shift)
        sizes = pairs & (r.element.magnitudes * both)
        words = (pairs & (r.element.sign * both)) * (1 << (16 - r.element.bits)) + (
            sizes << mantissa_shift
        )
        if r.element.has_nan:
            words |= (((sizes + both) >> (r.element.bits - 1)) & both) * 0x7FFF
    else:  # The code becomes the low bits of 128 or of 1024.
        words = pairs ^ ((r.element.sign + (0x4300 if dtype == tl.bfloat16 else 0x6400)) * both)
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)
    if r.element.is_float:
        gain: tl.constexpr = r.element.half_gain * (2.0**112 if dtype == tl.bfloat16 else 1.0)
        values = halves * tl.full((), gain, dtype)
    else:
        values = halves - tl.full((), r.element.sign + (1 << (15 - exponent_bits)), dtype)
    return values


@triton.jit
def _values(data: tl.tensor, start: tl.tensor, dtype: tl.constexpr, r: tl.constexpr) -> tl.tensor:
    """A tile of the weight, unscaled. `data` points to each of its rows."""
    elements: tl.constexpr = r.element
    at = (start // r.pack + tl.arange(0, r.tile_depth // r.pack))[None, :] * r.pack_bytes
    words = tl.full((r.tile_columns, r.tile_depth // r.pack), 0, tl.uint32)
    for byte in tl.static_range(tl.constexpr(r.pack_bytes)):
        if r.depth % r.tile_depth:
            loaded = tl.load(data + at + byte, at < r.row_bytes, other=0)
        else:
            loaded = tl.load(data + at + byte)
        words |= loaded.to(tl.uint32) << (8 * byte)
    if r.decoder == "card":
        values = loaded.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(dtype)
    elif r.decoder == "pairs" and r.pack == 2:
        values = _from_pairs(words * 0x1001 & 0xF000F, dtype, r)
    elif r.decoder == "pairs":
        even, odd = tl.split(tl.reshape(words, (r.tile_columns, r.tile_depth // 2, 2)))
        values = _from_pairs(even | odd << 16, dtype, r)
    else:
        if r.pack == 2:
            words = tl.join(words, words >> r.element.bits)
        elif r.pack == 4:
            odd, two = words >> r.element.bits, 2 * r.element.bits
            words = tl.join(tl.join(words, words >> two), tl.join(odd, odd >> two))
        values = decode_quickly(words.to(tl.int32), elements)
    return tl.reshape(values, (r.tile_columns, r.tile_depth))


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, zero_points: tl.tensor,
    global_scale: tl.tensor, offsets: tl.tensor, bias: tl.tensor, out: tl.tensor, rows: tl.tensor,
    r: tl.constexpr,
) -> None:  # fmt: skip
    elements: tl.constexpr = r.element
    expert, first, end = tl.full((), 0, tl.int32), tl.program_id(0) * r.tile_rows, rows
    if offsets is not None:
        expert, first, end = _rows_of_tile(offsets, rows, r)
    if first < end:
        # Past an edge the last row or column is read again, which needs no mask.
        row = first + tl.arange(0, r.tile_rows)[None, :]
        own = tl.program_id(1) * r.tile_columns + tl.arange(0, r.tile_columns)[:, None]
        column = tl.minimum(own, r.columns - 1)
        inputs = x + tl.minimum(row, end - 1).to(tl.int64) * r.depth
        codes = data + (expert.to(tl.int64) * r.columns + column) * r.row_bytes
        scales += expert.to(tl.int64) * r.cells
        total = tl.full((r.tile_columns, r.tile_rows), 0, tl.float32)
        for step in range((r.depth + r.tile_depth - 1) // r.tile_depth):
            start = step * r.tile_depth
            k = start + tl.arange(0, r.tile_depth)[:, None]
            if r.depth % r.tile_depth:
                a = tl.load(inputs + k, k < r.depth, other=0.0)
            else:
                a = tl.load(inputs + k)
            w = _values(codes, start, a.dtype, r)
            if r.block_depth < r.tile_depth and r.grid_columns > 1:
                count: tl.constexpr = r.tile_depth // r.block_depth
                blocks = step * count + tl.arange(0, count)[None, :]
                w = tl.reshape(w, (r.tile_columns, count, r.block_depth))
                if zero_points is not None:
                    zeros = _grid(zero_points + expert * r.cells, column, blocks, r)
                    w -= decode(zeros.to(tl.int32), elements)[:, :, None]
                factors = _scales(scales, column, blocks, r)
                if r.overflows_half:
                    factors *= tl.load(global_scale + expert * r.levels)
                elif r.scales_in_half:
                    factors = factors.to(w.dtype)
                w = tl.reshape(w * factors[:, :, None], (r.tile_columns, r.tile_depth))
                total = tl.dot(w.to(a.dtype), a, total, input_precision="ieee")
            else:  # The codes are exact in 16 bits, so the scale waits for the sum.
                block = start // r.block_depth
                if zero_points is not None:
                    zeros = _grid(zero_points + expert * r.cells, column, block, r)
                    w -= decode(zeros.to(tl.int32), elements)
                if r.grid_columns > 1:
                    total += tl.dot(w.to(a.dtype), a, input_precision="ieee") * _scales(
                        scales, column, block, r
                    )
                else:
                    total = tl.dot(w.to(a.dtype), a, total, input_precision="ieee")
        if r.grid_columns == 1:
            total *= _scales(scales, column, 0, r)
        if global_scale is not None and not r.overflows_half:
            total *= tl.load(global_scale + expert * r.levels)
        if bias is not None:
            total += tl.load(bias + column).to(tl.float32)
        inside = (row < end) & (own < r.columns)
        tl.store(out + row.to(tl.int64) * r.columns + own, total.to(out.dtype.element_ty), inside)
