"""The fused kernels. A program takes some pieces, each a row of its tile that shares one scale.

reference.py has the same operations in the same order. A codec is named as a constexpr before
it is passed on, as Triton 3.6 takes no bare object for an argument.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import (
    INFINITY,
    LARGEST,
    NAN,
    Codec,
    as_float,
    decode,
    encode,
    load_wide,
    magnitude,
    noise,
    round_stochastically,
    store_wide,
)


@dataclass(frozen=True)
class Recipe:
    """All that a kernel is specialised on."""

    element: Codec
    scale: Codec | None  # None for float32.
    rule: str
    spare: int  # The steps of an affine range that are left unused.
    swizzled: bool
    find_global: bool
    measured: bool  # The tensor is one block, and `measure` has found its range.
    reach: float  # The largest element times the largest scale.
    limit: int  # The bits of the largest decoded value.
    bits: int
    pack: int  # The codes in a pack, and
    pack_bytes: int  # its bytes.
    height: int  # Of a piece.
    width: int
    span: int  # The width, rounded up to a power of two.
    size: int  # The same for the whole piece.
    pieces: int  # In a program.


@triton.jit
def measure(
    values: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    finite_only: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Raises `ends` to the bits of the largest magnitudes below and above zero."""
    index = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)
    x = load_wide(values + index, index < count)
    sizes = magnitude(x)
    if finite_only:
        sizes = tl.where(sizes < INFINITY, sizes, 0)
    negative = x.to(tl.int32, bitcast=True) < 0
    tl.atomic_max(ends, tl.max(tl.where(negative, sizes, 0)), sem="relaxed")
    tl.atomic_max(ends + 1, tl.max(tl.where(negative, 0, sizes)), sem="relaxed")


@triton.jit
def _locate(
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    r: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Each piece's first row and column, the rows left below it, and the place of its scale."""
    piece = (tl.program_id(0) * r.pieces + tl.arange(0, r.pieces))[:, None]
    across, down = (columns - 1) // r.width + 1, (rows - 1) // r.height + 1
    entry, row = piece // across // down, piece // across % down * r.height
    column = (piece % across).to(tl.int64) * r.width
    grid_rows, grid_columns = (rows - 1) // block_rows + 1, (columns - 1) // block_columns + 1
    m, k = row // block_rows, column // block_columns
    if r.swizzled:
        band = entry.to(tl.int64) * ((grid_rows + 127) // 128) + m // 128
        tile = band * ((grid_columns + 3) // 4) + k // 4
        cell = tile * 512 + m % 32 * 16 + m % 128 // 32 * 4 + k % 4
    else:
        cell = (entry.to(tl.int64) * grid_rows + m) * grid_columns + k
    return entry.to(tl.int64) * rows + row, column, tl.where(entry < batch, rows - row, 0), cell


@triton.jit
def _spread(
    row: tl.tensor,
    column: tl.tensor,
    left: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    step: tl.constexpr,
    unit: tl.constexpr,
    r: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The offset and mask of every `step`-th value of each piece, where those take `unit` items."""
    index = tl.arange(0, r.size // step)[None, :]
    down, along = index // (r.span // step), index % (r.span // step)
    mask = (down < tl.minimum(left, r.height)) & (column + along * step < columns)
    if r.width < r.span:
        mask &= along * step < r.width
    return (row + down) * stride + (column // step + along) * unit, mask


@triton.jit
def _stored_scale(
    scales: tl.tensor, zero_points: tl.tensor, cell: tl.tensor, live: tl.tensor, r: tl.constexpr
) -> tuple[tl.tensor, ...]:
    elements: tl.constexpr = r.element
    scaling: tl.constexpr = r.scale
    if r.scale is None:
        scale = tl.load(scales + cell, live, other=1.0)
    else:
        scale = decode(tl.load(scales + cell, live, other=1).to(tl.int32), scaling)
    zero_point = tl.zeros_like(scale)
    if zero_points is not None:
        zero_point = decode(tl.load(zero_points + cell, live, other=0).to(tl.int32), elements)
    return scale, zero_point


@triton.jit
def _divide(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    """Rounded correctly, which Triton's own operator is not."""
    return tl.math.div_rn(x, tl.full(x.shape, 1.0, tl.float32) * by)


@triton.jit
def _positive(scale: tl.tensor) -> tl.tensor:
    return as_float(tl.maximum(magnitude(scale), 1))


@triton.jit
def _scale_down(x: tl.tensor, scale: tl.tensor, second: tl.tensor) -> tl.tensor:
    lift = tl.where(second < 2.0**-64, 2.0**64, 1.0)
    inverse = _divide(tl.full(scale.shape, 1.0, tl.float32), second * lift)
    return x * lift * _divide(inverse, scale)


@triton.jit
def _wide_scale(
    below: tl.tensor, above: tl.tensor, affine: tl.constexpr, r: tl.constexpr
) -> tl.tensor:
    largest = tl.maximum(below, above)
    if affine:
        steps: tl.constexpr = r.element.high - r.element.low - r.spare
        low, high = as_float(below), as_float(above)
        span = high + low
        halves = _divide(high, steps) + _divide(low, steps)
        scale = tl.where(magnitude(span) == INFINITY, halves, _divide(span, steps))
    else:
        scale = _divide(as_float(largest), r.element.high)
    scale = tl.where(largest == 0, 1.0, _positive(scale))
    return tl.where(largest >= INFINITY, as_float(tl.full((), NAN, tl.int32)), scale)


@triton.jit
def _error(x: tl.tensor, code: tl.tensor, second: tl.tensor, r: tl.constexpr) -> tl.tensor:
    elements: tl.constexpr = r.element
    scaling: tl.constexpr = r.scale
    scale = decode(code, scaling)
    nearest = decode(encode(_scale_down(x, scale, second), tl.zeros_like(x), elements), elements)
    back = tl.minimum(magnitude(as_float(magnitude(nearest)) * scale * second), LARGEST)
    difference = (as_float(back) - as_float(magnitude(x))).to(tl.float64)
    return tl.sum(difference * difference, 1, keep_dims=True)


@triton.jit
def _narrow_scale(
    x: tl.tensor, largest: tl.tensor, second: tl.tensor, r: tl.constexpr
) -> tl.tensor:
    scaling: tl.constexpr = r.scale
    ratio = _divide(as_float(largest), r.element.high)
    if r.scale.has_zero:
        wanted = _divide(ratio, second)
        code = tl.maximum(encode(wanted, ratio, scaling), 1)
        if r.rule == "up":
            code = tl.minimum(code + (decode(code, scaling) < wanted), r.scale.max_code)
        code = tl.where(largest == 0, 1 << (23 - r.scale.shift), code)
    elif r.rule == "floor" or r.rule == "even":
        half: tl.constexpr = (r.rule == "even") * (1 << (r.element.shift - 1))
        exponent = ((tl.minimum(largest, INFINITY) + half) >> 23) - r.element.top_exponent
        code = tl.minimum(tl.maximum(exponent, 0), r.scale.max_code)
    else:
        code = encode(ratio, ratio, scaling)
    if r.rule == "search":
        first: tl.constexpr = -1 - r.scale.has_zero
        stop: tl.constexpr = 7 * r.scale.has_zero
        usual, least = code, _error(x, code, second, r)
        for step in tl.static_range(first, stop):
            if step != 0:
                tried = tl.minimum(tl.maximum(usual + step, 0 + r.scale.has_zero), r.scale.max_code)
                found = _error(x, tried, second, r)
                better = found < least * (1 - 2.0**-16)
                code, least = tl.where(better, tried, code), tl.where(better, found, least)
    return tl.where(largest >= INFINITY, r.scale.nan_code, code)


@triton.jit
def quantize(
    values: tl.tensor, data: tl.tensor, scales: tl.tensor, zero_points: tl.tensor,
    global_scale: tl.tensor, seed: tl.tensor, ends: tl.tensor, batch: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, row_bytes: tl.tensor, block_rows: tl.tensor, block_columns: tl.tensor,
    r: tl.constexpr,
) -> None:  # fmt: skip
    elements: tl.constexpr = r.element
    scaling: tl.constexpr = r.scale
    row, column, left, cell = _locate(batch, rows, columns, block_rows, block_columns, r)
    offsets, mask = _spread(row, column, left, columns, columns, 1, 1, r)
    x = load_wide(values + offsets, mask)
    zero_point = tl.zeros(cell.shape, tl.float32)
    if r.rule == "none":
        if seed is not None:
            x = round_stochastically(x, noise(tl.load(seed), offsets), elements)
        codes = encode(x, zero_point, elements)
    else:
        second = tl.full((), 1.0, tl.float32)
        if r.find_global:
            most = tl.maximum(tl.load(ends), tl.load(ends + 1))
            second = tl.where(most == 0, 1.0, _positive(_divide(as_float(most), r.reach)))
            tl.store(global_scale, second, tl.program_id(0) == 0)
        elif global_scale is not None:
            second = tl.load(global_scale)
        if r.rule == "given":
            scale, zero_point = _stored_scale(scales, zero_points, cell, left > 0, r)
        else:
            writes, below = left > 0, tl.zeros(cell.shape, tl.int32)
            if r.measured:
                writes &= (row == 0) & (column == 0)
                below, above = below + tl.load(ends), below + tl.load(ends + 1)
            elif zero_points is not None:
                below = tl.max(tl.where(x < 0, magnitude(x), 0), 1, keep_dims=True)
                above = tl.max(tl.where(x < 0, 0, magnitude(x)), 1, keep_dims=True)
            else:
                above = tl.max(magnitude(x), 1, keep_dims=True)
            if r.scale is None:
                scale = _wide_scale(below, above, zero_points is not None, r)
                tl.store(scales + cell, scale, writes)
            else:
                code = _narrow_scale(x, tl.maximum(below, above), second, r)
                tl.store(scales + cell, code.to(tl.uint8), writes)
                scale = decode(code, scaling)
            if zero_points is not None:
                zero = encode(
                    _divide(as_float(below), scale) + 0.5 * r.spare,
                    zero_point + r.element.low,
                    elements,
                )
                tl.store(zero_points + cell, zero.to(tl.uint8), writes)
                zero_point = decode(zero, elements)
        scaled = _divide(x, scale) if r.scale is None else _scale_down(x, scale, second)
        if seed is not None:
            scaled = round_stochastically(scaled, noise(tl.load(seed), offsets), elements)
        codes = tl.where(
            magnitude(scale * second) > INFINITY, 0, encode(scaled, zero_point, elements)
        )
    if r.pack > 1:
        fields = tl.reshape(tl.where(mask, codes, 0), (r.pieces, r.size // r.pack, r.pack))
        if r.pack_bytes > 3:
            fields = fields.to(tl.int64)
        codes = tl.sum(fields << (tl.arange(0, r.pack) * r.bits)[None, None, :], 2)
    offsets, mask = _spread(row, column, left, columns, row_bytes, r.pack, r.pack_bytes, r)
    for byte in tl.static_range(tl.constexpr(r.pack_bytes)):
        tl.store(data + offsets + byte, (codes >> (8 * byte)).to(tl.uint8), mask)


@triton.jit
def dequantize(
    values: tl.tensor, data: tl.tensor, scales: tl.tensor, zero_points: tl.tensor,
    global_scale: tl.tensor, seed: tl.tensor, ends: tl.tensor, batch: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, row_bytes: tl.tensor, block_rows: tl.tensor, block_columns: tl.tensor,
    r: tl.constexpr,
) -> None:  # fmt: skip
    elements: tl.constexpr = r.element
    row, column, left, cell = _locate(batch, rows, columns, block_rows, block_columns, r)
    offsets, mask = _spread(row, column, left, columns, row_bytes, r.pack, r.pack_bytes, r)
    words = tl.zeros(offsets.shape, tl.int64 if r.pack_bytes > 3 else tl.int32)
    for byte in tl.static_range(tl.constexpr(r.pack_bytes)):
        words |= tl.load(data + offsets + byte, mask, other=0).to(words.dtype) << (8 * byte)
    fields = words[:, :, None] >> (tl.arange(0, r.pack) * r.bits)[None, None, :]
    codes = tl.reshape(fields & ((1 << r.element.bits) - 1), (r.pieces, r.size)).to(tl.int32)
    x = decode(codes, elements)
    if r.rule != "none":
        scale, zero_point = _stored_scale(scales, zero_points, cell, left > 0, r)
        product = (x - zero_point) * scale
        if global_scale is not None:
            product *= tl.load(global_scale)
        size, sign = magnitude(product), product.to(tl.int32, bitcast=True) >> 31 << 31
        finite = (tl.maximum(magnitude(x), magnitude(scale)) < INFINITY) & (size <= INFINITY)
        x = tl.where(finite, as_float(tl.minimum(size, r.limit) | sign), product)
    offsets, mask = _spread(row, column, left, columns, columns, 1, 1, r)
    store_wide(values + offsets, x, mask)
