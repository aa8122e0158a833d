"""The Triton kernels that quantize a matrix along its rows and its columns in one pass.

A program takes a square tile, and treats its transpose just as it treats the tile itself. It loads
that again, from the cache, which takes fewer instructions than moving values between threads.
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
from dtype_bridge.tensors.kernels.triton_kernels import (
    QuantizeConfig,
    divide_many,
    float32_scale,
    global_scale_for,
    packed_codes,
    scale_code,
    scale_down,
    swizzled_index,
)


class TileConfig(NamedTuple):
    """All that the kernels are specialised on."""

    codes: QuantizeConfig  # A piece is a part of a tile's row that has one stored scale.
    tile: int
    block_height: int  # Of the values in a tile that share a scale.
    block_width: int
    stored_height: int  # Of the values that share a stored scale, which may reach past the tile.
    stored_width: int
    measured: str  # What `measure` finds the largest magnitude of: "row", "tensor" or "".
    stores_float32: bool
    hadamard_stages: int  # The base-2 logarithm of the transform's size, or 0 for none.
    sign_bits: int  # Bit i is set if value i of each 16 is negated before the transform.


@triton.jit
def _corner(columns: tl.tensor, tile: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the first row and column of this program's tile. Tiles cover whole bands of 128."""
    across = (columns + 127) // 128 * (128 // tile)
    return tl.program_id(0) // across * tile, tl.program_id(0) % across * tile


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
    """Loads `count` values `step` apart after each pointer, onto new last axes of size 2.

    Triton keeps what is joined in one thread, which can then find a piece's scale alone.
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
    """Returns the tile, loaded in vectors of eight."""
    width: tl.constexpr = config.codes.width
    top, left = _corner(columns, config.tile)
    piece = tl.arange(0, config.codes.pieces)[:, None]
    row = top + piece // (config.tile // width)
    column = left + piece % (config.tile // width) * width + tl.arange(0, 8)[None, :]
    pointers = values + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    end = (row < rows) * columns
    x = _load_joined(pointers, column, end, tl.cast(column_stride, tl.int64), 0, 8, width // 8)
    x = tl.permute(tl.reshape(x, (config.codes.pieces, 8, width // 8)), (0, 2, 1))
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
    """Returns the tile's transpose, with each run of its rows through the Hadamard transform."""
    width: tl.constexpr = config.codes.width
    top, left = _corner(columns, config.tile)
    row = top + tl.arange(0, config.tile // width)[None, :] * width
    column = left + tl.arange(0, config.tile)[:, None]
    pointers = values + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    end = (column < columns) * rows
    x = _load_joined(pointers, row, end, tl.cast(row_stride, tl.int64), 0, 1, width)
    x = tl.reshape(x, (config.tile, config.tile))
    if config.hadamard_stages > 0:
        size: tl.constexpr = 1 << config.hadamard_stages
        runs: tl.constexpr = config.tile * config.tile // size
        is_negated = (config.sign_bits >> (tl.arange(0, size) % 16)) & 1
        factors = tl.where(is_negated == 1, -(size**-0.5), size**-0.5)
        x = tl.reshape(x, (runs, size)) * factors[None, :]
        for _ in tl.static_range(tl.constexpr(config.hadamard_stages)):
            even, odd = tl.split(tl.reshape(x, (runs, size // 2, 2)))
            x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (runs, size))
        x = tl.reshape(x, (config.tile, config.tile))
    return x


@triton.jit
def _measure_rows(
    x: tl.tensor, maxima: tl.tensor, top: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> None:
    if config.codes.find_global:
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
    """Finds the bits of the largest magnitudes that no tile can find alone. They start as zeros."""
    top, left = _corner(columns, config.tile)
    x = _load_rows(values, rows, columns, row_stride, column_stride, config)
    _measure_rows(x, row_maxima, top, rows, config)
    if column_maxima is not None:
        x = _load_columns(values, rows, columns, row_stride, column_stride, config)
        _measure_rows(x, column_maxima, left, columns, config)


@triton.jit
def _block_maxima(pieces: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Returns, for each piece, the bits of the largest magnitude in its block."""
    down: tl.constexpr = config.tile // config.block_height
    across: tl.constexpr = config.tile // config.block_width
    within: tl.constexpr = config.block_width // config.codes.width
    grid = tl.reshape(largest(pieces), (down, config.block_height, across, within))
    of_blocks = tl.max(tl.max(grid, 3, keep_dims=True), 1, keep_dims=True)
    return tl.reshape(tl.maximum(grid, of_blocks), (config.codes.pieces, 1))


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
    inside = (row < rows) & (column < columns)
    m, k = row // config.stored_height, column // config.stored_width
    if config.codes.swizzled:  # The padding of the last tiles is written too.
        across = (columns - 1) // config.stored_width + 1
        index = swizzled_index((m // 128).to(tl.int64), m, k, across)
        tl.store(scales + index, tl.where(inside, stored, 0), k < (across + 3) // 4 * 4)
    else:
        is_first = (row % config.stored_height == 0) & (column % config.stored_width == 0)
        index = m.to(tl.int64) * down_stride + k.to(tl.int64) * across_stride
        tl.store(scales + index, stored, inside & is_first)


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
    """Writes the codes and scales of a tile of a matrix, with blocks along its rows."""
    codes: tl.constexpr = config.codes
    elements: tl.constexpr = config.codes.element
    scale_codec: tl.constexpr = config.codes.scale
    per_row: tl.constexpr = config.tile // config.codes.width
    x = tl.reshape(x, (config.codes.pieces, config.codes.width))
    piece = tl.arange(0, config.codes.pieces)[:, None]
    row, column = top + piece // per_row, left + piece % per_row * config.codes.width

    outer_scale = tl.full((), 1.0, tl.float32)
    if config.codes.find_global:
        outer_scale = global_scale_for(tl.load(maxima), codes)
        tl.store(global_scale, outer_scale, tl.program_id(0) == 0)
    if config.measured == "row":
        amax_bits = tl.load(maxima + row, row < rows, other=0)
    elif config.measured == "tensor" and not config.codes.find_global:
        amax_bits = tl.load(maxima) + tl.zeros_like(row)
    else:
        amax_bits = _block_maxima(x, config)

    if config.codes.scale is None:
        scale = float32_scale(amax_bits, amax_bits, False, codes)
        stored = scale
        x = divide_many(x, scale, False)
    else:
        code = scale_code(x, amax_bits, outer_scale, codes)
        scale = decode(code, scale_codec)
        stored = scale if config.stores_float32 else code.to(tl.uint8)
        if config.codes.scale.has_zero:
            x = scale_down(x, scale, outer_scale)
        else:  # The reciprocal of a power of two is another one.
            x *= decode(254 - tl.minimum(code, 254), scale_codec)
    _store_scales(scales, stored, row, column, rows, columns, down_stride, across_stride, config)

    if seed is not None:
        index = row.to(tl.int64) * columns + column + tl.arange(0, config.codes.width)[None, :]
        x = round_stochastically(x, noise(tl.load(seed), index), elements)
    words = packed_codes(x, tl.zeros_like(scale), None, codes)
    words = tl.where(magnitude(scale) > INFINITY, 0, words)  # Codes under a NaN scale are zeros.

    pack: tl.constexpr = config.codes.pack
    row_bytes = (columns + pack - 1) // pack
    tile_row = top + tl.arange(0, config.tile)[:, None]
    byte = left // pack + tl.arange(0, config.tile // pack)[None, :]
    tl.store(
        data + tile_row.to(tl.int64) * row_bytes + byte,
        tl.reshape(words.to(tl.uint8), (config.tile, config.tile // pack)),
        (tile_row < rows) & (byte < row_bytes),
    )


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
    top, left = _corner(columns, config.tile)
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
        run: tl.constexpr = 1 << config.hadamard_stages
        _quantize_rows(
            _load_columns(values, rows, columns, row_stride, column_stride, config),
            left,
            top,
            columns,
            (rows + run - 1) // run * run,
            column_data,
            column_scales,
            column_global_scale,
            column_maxima,
            column_seed,
            column_scale_down_stride,
            column_scale_across_stride,
            config,
        )
