"""A tensor's exact values, read from its bytes by NumPy and ml_dtypes and not by our kernels.

A code is the bits of one low-precision value, and `record` describes its format. A grid has one
entry for each block of values that share a scale. A scalar is treated as a vector of one value.
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.dtypes.registry import info, library_type
from dtype_bridge.tensors.quantized import QuantizedTensor

Codes = NDArray[np.uint8]
Values = NDArray[np.float64]
_Entry = TypeVar("_Entry", bound=np.generic)


def bytes_of(tensor: Tensor) -> Codes:
    return tensor.detach().view(torch.uint8).cpu().numpy()


def values_of_codes(codes: Codes, record: Format) -> Values:
    """Returns what each code stands for. A signed integer is in two's complement."""
    if record.kind != "int":
        return codes.view(library_type(record.name, "numpy")).astype(np.float64)
    numbers = codes.astype(np.float64) % 2**record.bits  # Only the low bits are the code.
    return np.where(numbers > record.max, numbers - 2**record.bits, numbers)


def finite_codes(record: Format) -> Codes:
    """Returns every code that is a number, in the order of their values."""
    codes = np.arange(2**record.bits, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        values = values_of_codes(codes, record)
    order = np.argsort(values, kind="stable")
    return codes[order][np.isfinite(values[order])]


def _values_of(tensor: Tensor, record: Format) -> Values:
    """Returns a tensor in float64. One whose format has 8 bits or fewer is read as codes."""
    if record.bits > 8:
        return tensor.detach().cpu().double().numpy()
    return values_of_codes(bytes_of(tensor), record)


def quantized_axes(q: QuantizedTensor) -> tuple[int, ...]:
    return (q.axis,) if isinstance(q.axis, int) else q.axis


def codes_of(q: QuantizedTensor) -> Codes:
    """Returns the unpacked codes, one to a byte. In a packed byte, the first has the low bits."""
    bits = info(q.element_type).bits
    axis = quantized_axes(q)[-1]
    packed = np.moveaxis(bytes_of(q.data), axis, -1)
    if bits >= 8:
        return np.moveaxis(packed, -1, axis)
    count = q.shape[axis] if q.ndim else 1
    # The bytes are split into single bits, without a row's padding, and regrouped into codes.
    bit_stream = np.unpackbits(packed, -1, count * bits, bitorder="little")
    bits_of_codes = bit_stream.reshape(*packed.shape[:-1], count, bits)
    codes = np.packbits(bits_of_codes, -1, bitorder="little")[..., 0]  # Each fits in one byte.
    return np.moveaxis(codes, -1, axis)


def block_shape(q: QuantizedTensor) -> list[int]:
    """Returns how many values share a scale along each axis.

    For [64, 256], it is [1, 32] in MXFP8, [1, 256] with a scale for each row, and [64, 256] with
    one scale.
    """
    shape = [max(size, 1) for size in q.shape or (1,)]  # A scalar or an empty axis counts as 1.
    axes = quantized_axes(q)
    block = q.scheme.block
    if not block:  # The first `batch_dims` axes count tensors that each have one scale.
        return [1 if axis < q.batch_dims else size for axis, size in enumerate(shape)]
    if len(block) == 1:  # One size serves every quantized axis.
        block_sizes = block * len(axes)
    elif len(axes) == 1:  # A vector has only the second size of a 2-D block.
        block_sizes = block[1:]
    else:
        block_sizes = block
    sizes = [1] * len(shape)
    for axis, size in zip(axes, block_sizes, strict=True):
        sizes[axis] = shape[axis] if size == -1 else size  # -1 spans the whole axis.
    return sizes


def tile_offsets(rows: int, columns: int, tile_rows: int = 128) -> NDArray[np.int64]:
    """Returns the flat offset of each of [rows, columns] scales that are stored in tiles.

    A tile is 128 x 4, or 8 x 4, and the tiles follow each other in row-major order. In tiles of
    128 x 4, the scale [0, 1] is at 1, [32, 0] at 4, [1, 0] at 16, and [0, 4] at 512.
    """
    row, column = np.indices((rows, columns))
    tile = row // tile_rows * math.ceil(columns / 4) + column // 4
    line = row % tile_rows  # Each line of a tile holds four scales of one row.
    if tile_rows == 128:  # Its lines hold the rows 0, 32, 64, 96, 1, 33, 65, 97, and so on.
        line = line % 32 * 4 + line // 32
    return (tile * tile_rows + line) * 4 + column % 4


def scales_of(q: QuantizedTensor) -> Values:
    """Returns each block's scale in an unswizzled grid that has as many axes as `q`.

    For [64, 256] in blocks of 32 along the rows, the grid is [64, 8].
    """
    scales = _values_of(q.scale, info(q.scheme.scale))
    grid = [
        math.ceil(size / block) for size, block in zip(q.shape or (1,), block_shape(q), strict=True)
    ]
    if not q.swizzled:
        return _with_rank(scales, len(grid))
    columns = grid.pop(quantized_axes(q)[-1])  # `grid` now has only the other axes.
    # Swizzled scales are [*batch, bytes]. The axes of the grid after those of that batch were
    # flattened into the rows of one matrix.
    batch_rank = scales.ndim - 1
    rows = math.prod(grid[batch_rank:])
    # `tile_offsets` has each scale's place among a matrix's bytes, as [rows, columns].
    plain = scales[..., tile_offsets(rows, columns)].reshape(*grid, columns)
    return np.moveaxis(plain, -1, quantized_axes(q)[-1])


def _with_rank(grid: Values, rank: int) -> Values:
    """Appends axes of size 1 until the grid has `rank` axes."""
    return grid.reshape(*grid.shape, *[1] * (rank - grid.ndim))


def for_each_value(grid: NDArray[_Entry], q: QuantizedTensor) -> NDArray[_Entry]:
    """Repeats each block's entry, such as its scale, for each of the block's values in `q`.

    In blocks of 2, [s, t] becomes [s, s, t, t]. An axis of size 1 is left to broadcast.
    """
    for axis, (size, block) in enumerate(zip(q.shape, block_shape(q), strict=False)):
        if grid.shape[axis] > 1:
            grid = grid.take(np.arange(size) // block, axis)
    return grid


def zero_points_of(q: QuantizedTensor) -> Values:
    """Returns each block's zero point, or 0 if there are none, with as many axes as `q`."""
    zeros = np.zeros(()) if q.zero_point is None else _values_of(q.zero_point, info(q.element_type))
    return _with_rank(zeros, max(q.ndim, 1))


def global_scales_of(q: QuantizedTensor) -> Values:
    """Returns the global scales, or 1 if there are none, shaped to broadcast against `q`."""
    scales = np.ones(()) if q.global_scale is None else _values_of(q.global_scale, info("float32"))
    return _with_rank(scales, max(q.ndim, 1))


class Reading(NamedTuple):
    """A quantized tensor's parts, decoded to float64. Each has as many axes as the tensor."""

    q: QuantizedTensor
    elements: Values  # Less their zero points.
    scales: Values  # One for each block.
    global_scales: Values

    def steps(self) -> Values:
        """Returns what each element is multiplied by: its block's scale times the global scale."""
        return for_each_value(self.scales, self.q) * self.global_scales

    def values(self) -> Tensor:
        """Returns the dequantized values, in float64."""
        with np.errstate(invalid="ignore", over="ignore"):
            return torch.from_numpy(self.elements * self.steps()).reshape(self.q.shape)


def reading_of(q: QuantizedTensor) -> Reading:
    """Decodes the codes, zero points and scales of `q` to float64."""
    elements = values_of_codes(codes_of(q), info(q.element_type))
    elements = elements - for_each_value(zero_points_of(q), q)
    return Reading(q, elements, scales_of(q), global_scales_of(q))


def exact_values(x: Tensor | QuantizedTensor) -> Tensor:
    """Returns the values in float64, on the CPU."""
    if isinstance(x, QuantizedTensor):
        return reading_of(x).values()
    return torch.from_numpy(np.asarray(_values_of(x, info(x.dtype))))
