"""The usual mistakes of a block-scaled kernel, each as what it makes of an operand.

A scale that a mistaken kernel would read from beyond its buffer is unknown, and comes out as NaN.
Fresh memory often holds zeros, so those are tried too.

A Reading is a quantized tensor's elements, block scales and global scales, decoded to float64. A
mistake yields the Readings that a kernel with it would in effect use.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.registry import info
from dtype_bridge.testing.exact import Reading, Values, quantized_axes, tile_offsets

ADVICE = {
    "plain_scales_read_as_tiles": "Scales in a plain grid were read as 128 x 4 tiles. "
    "Swizzle them first: q.swizzle(), or cute_gemm_args and triton_operand, which do it for you.",
    "tiles_read_as_plain": "Scales in 128 x 4 tiles were read as a plain grid. "
    "Pass q.unswizzle().scale, or index the tiles.",
    "wrong_tile_size": "Tiles of 8 x 4 scales were taken for tiles of 128 x 4, or the reverse. "
    'Choose between q.scales_as("128x4") and q.scales_as("8x4").',
    "scales_exchanged": "An operand was read with the other one's scales. "
    "Check the order of sfa and sfb, above all if the kernel swaps a and b.",
    "nibbles_swapped": "The two codes of each byte were swapped. The first is in the low 4 bits.",
    "global_scale_dropped": "The global scale was left out. Multiply by it, as alpha.",
    "global_scale_inverted": "The global scale was inverted. It multiplies the values.",
    "e8m0_bias": "The E8M0 scales are off by a factor of 2. A byte e stands for 2 ** (e - 127).",
    "k_tail_dropped": "The end of K was left out of the sums. "
    "Round the number of K tiles up, and count FP4's K in values, not in bytes.",
}


class _ScaleBuffer(NamedTuple):
    offsets: NDArray[np.int64]  # Of each scale, in the shape of the grid with its blocks last.
    size: int


def _buffer(layout: str, grid: tuple[int, ...]) -> _ScaleBuffer:
    """Returns where a layout keeps each scale of a grid: one padded matrix after another.

    `grid` is the shape [..., rows, blocks]. The layout "plain" is row-major. "padded" is too, but
    is padded to multiples of 128 x 4. "128x4" and "8x4" are stored in whole tiles of that shape.
    """
    *batch, rows, blocks = (1, *grid)  # The 1 makes a vector one row.
    tile_rows = 8 if layout == "8x4" else 128
    height = rows
    width = blocks
    if layout != "plain":
        height = math.ceil(rows / tile_rows) * tile_rows
        width = math.ceil(blocks / 4) * 4
    if layout in ("plain", "padded"):
        within_matrix = np.arange(rows)[:, None] * width + np.arange(blocks)
    else:
        within_matrix = tile_offsets(rows, blocks, tile_rows)
    matrices = math.prod(batch)
    starts = np.arange(matrices)[:, None, None] * height * width
    return _ScaleBuffer((starts + within_matrix).reshape(grid), size=matrices * height * width)


def _blocks_last(reading: Reading) -> Values:
    """Returns the grid of scales as [..., rows, blocks]."""
    return np.moveaxis(reading.scales, quantized_axes(reading.q)[-1], -1)


def _reread(
    reading: Reading,
    source: Reading,
    written_as: str,
    read_as: str,
    padding: float,
    beyond: float = np.nan,
) -> Reading:
    """Returns `reading` with the scales of `source`, written in one layout and read in another.

    `padding` is what the written layout's padding holds, and `beyond` what lies past its end.

    `source` is `reading` itself, unless the kernel was handed the other operand's scales.
    """
    # Write the scales to a flat memory at one layout's offsets, and read at the other's.
    source_scales = _blocks_last(source)
    written_buffer = _buffer(written_as, source_scales.shape)
    read_buffer = _buffer(read_as, _blocks_last(reading).shape)
    memory = np.full(max(written_buffer.size, read_buffer.size), beyond)
    memory[: written_buffer.size] = padding
    memory[written_buffer.offsets] = source_scales
    scales = np.moveaxis(memory[read_buffer.offsets], -1, quantized_axes(reading.q)[-1])
    return reading._replace(scales=scales)


def _has_block_scales(reading: Reading) -> bool:
    return bool(reading.q.scheme.block) and reading.scales.size > 0


def _misread_layouts(*pairs: tuple[str, str]) -> Callable[[Reading, bool], Iterator[Reading]]:
    """Returns a mistake in which scales are written in one layout and read in another.

    Each pair is (the layout written, the layout read), such as ("plain", "128x4").
    """

    def misread(reading: Reading, undo: bool) -> Iterator[Reading]:
        """Yields each way to make the mistake, or with `undo` to take it back."""
        if not _has_block_scales(reading):
            return
        for written_as, read_as in pairs:
            # Undoing swaps the layouts. A scale that then comes from padding is unknown. The
            # mistake itself is tried with unknown memory past the buffer, and with zeros.
            if undo:
                yield _reread(reading, reading, read_as, written_as, padding=np.nan)
            else:
                yield _reread(reading, reading, written_as, read_as, padding=0.0)
                yield _reread(reading, reading, written_as, read_as, padding=0.0, beyond=0.0)

    return misread


def _swapped_nibbles(reading: Reading, undo: bool) -> Iterator[Reading]:
    """Yields a 4-bit operand with the two codes of each byte exchanged, and nothing for others.

    If the count is odd, the last code becomes zero. Exchanging twice restores the others, so `undo`
    is ignored.
    """
    axis = quantized_axes(reading.q)[-1]
    size = reading.elements.shape[axis]
    if info(reading.q.element_type).bits == 4:
        with_padding = np.insert(reading.elements, size, 0.0, axis)  # Appends a 0 to each row.
        partners = np.arange(size) ^ 1  # 1, 0, 3, 2, ...
        yield reading._replace(elements=with_padding.take(partners, axis))


def _dropped_global_scale(reading: Reading, undo: bool) -> Iterator[Reading]:
    """Yields the operand with a global scale of 1, if it has one. `undo` is ignored."""
    if reading.q.scheme.global_scale:
        yield reading._replace(global_scales=np.ones_like(reading.global_scales))
    elif not reading.q.scheme.block:  # Its one scale is a global scale too.
        yield reading._replace(scales=np.ones_like(reading.scales))


def _inverted_global_scale(reading: Reading, undo: bool) -> Iterator[Reading]:
    """Yields the operand with its global scale inverted. That undoes itself, so `undo` is ignored.

    A scheme without blocks has one scale, which counts as its global scale.
    """
    if reading.q.scheme.global_scale:
        yield reading._replace(global_scales=1 / reading.global_scales)
    elif not reading.q.scheme.block:
        yield reading._replace(scales=1 / reading.scales)


def _biased_exponents(reading: Reading, undo: bool) -> Iterator[Reading]:
    """Yields the operand with any E8M0 scales doubled, and then halved. Each undoes the other."""
    if reading.q.scheme.scale == DataType.FLOAT8_E8M0FNU:
        yield reading._replace(scales=reading.scales * 2)
        yield reading._replace(scales=reading.scales / 2)


# A cause -> the ways to make that mistake in one operand, or with `undo` to take it back.
MISREADINGS = {
    "global_scale_dropped": _dropped_global_scale,
    "global_scale_inverted": _inverted_global_scale,
    "e8m0_bias": _biased_exponents,
    "nibbles_swapped": _swapped_nibbles,
    "plain_scales_read_as_tiles": _misread_layouts(("plain", "128x4"), ("padded", "128x4")),
    "tiles_read_as_plain": _misread_layouts(("128x4", "plain"), ("128x4", "padded")),
    "wrong_tile_size": _misread_layouts(("8x4", "128x4"), ("128x4", "8x4")),
}


def with_scales_of(reading: Reading, other: Reading) -> Iterator[Reading]:
    """Yields `reading` with the scales of the `other` operand, once for each layout of scales.

    It yields nothing unless both have block scales of the same type.
    """
    have_one_type = reading.q.scheme.scale == other.q.scheme.scale
    if have_one_type and _has_block_scales(reading) and _has_block_scales(other):
        for layout in "128x4", "plain":
            yield _reread(reading, other, layout, layout, padding=0.0)


def shortened_depths(depth: int) -> list[int]:
    """Returns the values of K at which a faulty kernel might stop summing, the largest first.

    It may drop its last tile of K, of any usual size, or count FP4's K in bytes and stop halfway.
    For a `depth` of 100, they are [96, 64, 50].
    """
    last_tile_starts = {(depth - 1) // tile * tile for tile in (16, 32, 64, 128, 256, 512)}
    ends = last_tile_starts | {depth // 2}
    return sorted((end for end in ends if end > 0), reverse=True)
