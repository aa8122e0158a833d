"""Reads and writes a tensor as cuDNN would: from an address, by its dims, strides and type.

An element is one stored value, and its place is its index in the flat buffer. A ragged tensor holds
its sequences end to end, each from one of its `offsets`. Swizzled scales lie in tiles of 128 x 4.
"""

import functools
import math
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, UnsupportedGraphError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.graphs.custom.reference.graph import GraphTensor


def rounded(x: Tensor, number_format: Format) -> Tensor:
    """Returns float64 x, rounded to the format's nearest value with ties to even. NaN stays NaN.

    As on a GPU, all integers saturate, and so do floats of 8 bits or fewer. Wider floats overflow
    to infinity. A boolean is 1 for any value but 0.
    """
    if number_format.kind == "bool":
        return torch.where(x.isnan(), x, (x != 0).double())
    if number_format.kind == "int":
        return x.round().clamp(number_format.min, number_format.max)
    if number_format.bits == 64:
        return x
    if number_format.bits <= 8:
        x = x.clamp(number_format.min, number_format.max)
    # Subnormal values have the step of the smallest normal one.
    _, exponent = torch.frexp(x.abs().clamp(min=number_format.smallest_normal))
    leading_bit = exponent.double() - 1  # frexp's fraction is from 1/2 up to 1.
    step = torch.exp2(leading_bit - number_format.mantissa_bits)
    nearest = (x / step).round() * step
    # Times infinity keeps the sign of a value that overflows.
    return torch.where(nearest.abs() > number_format.max, nearest * math.inf, nearest)


@functools.cache
def _values_of_codes(number_format: Format) -> Tensor:
    """Returns the value of each code of a format, as NumPy or ml_dtypes reads it."""
    dtype = library_type(number_format, "numpy", default=None)
    if dtype is None:
        raise UnsupportedGraphError(f"The reference does not read {number_format.name}.")
    codes = numpy.arange(2**number_format.bits, dtype=numpy.uint8)
    with numpy.errstate(invalid="ignore"):
        return torch.from_numpy(codes.view(dtype).astype(numpy.float64))


def _uses_lookup_table(number_format: Format) -> bool:
    """Returns whether a format's elements are read as bytes, and looked up in a table."""
    return number_format.bits <= 8 and number_format.kind != "bool"


def _decoded(elements: Tensor, number_format: Format) -> Tensor:
    """Returns the float64 values of elements as they lie in memory."""
    if _uses_lookup_table(number_format):
        return _values_of_codes(number_format).to(elements.device)[elements.int()]
    return elements.double()


def _code_for_nan(values_of_codes: Tensor) -> Tensor:
    """Returns the first code that means NaN, or if there is none, that of the largest value."""
    is_nan = values_of_codes.isnan()
    if is_nan.any():
        return is_nan.byte().argmax()
    return values_of_codes.argmax()


def _encoded(values: Tensor, number_format: Format, dtype: torch.dtype) -> Tensor:
    """Returns the elements to store in memory, as `dtype`, for values that are already rounded.

    In 8 bits or fewer, NaN becomes the code for NaN, or else that of the largest value. In a wider
    integer or a boolean it becomes 0.
    """
    if not _uses_lookup_table(number_format):
        if number_format.kind != "float":
            values = values.nan_to_num(0)
        return values.to(dtype)
    table = _values_of_codes(number_format).to(values.device)
    # Each value is looked up among the format's sorted values, where NaN sorts as infinity.
    with_nan_last = table.nan_to_num(nan=math.inf, posinf=math.inf, neginf=-math.inf)
    # The table is indexed by code, so the indexes that sort it are codes.
    ordered_values, ordered_codes = with_nan_last.sort(stable=True)
    without_nan = values.nan_to_num(number_format.max).contiguous()
    codes = ordered_codes[torch.searchsorted(ordered_values, without_nan)]
    return torch.where(values.isnan(), _code_for_nan(table), codes).to(dtype)


def _bits_per_element(tensor: GraphTensor) -> int:
    """Returns how many bits one element takes in memory."""
    if tensor.format.kind == "bool":
        return 1 if tensor.has_packed_bits else 8
    return tensor.format.bits


def _bytes_from(buffer: Tensor) -> Tensor:
    """Returns the bytes from the buffer's address to the end of its allocation."""
    whole = torch.empty(0, dtype=torch.uint8, device=buffer.device).set_(buffer.untyped_storage())
    return whole[buffer.storage_offset() * buffer.itemsize :]


def _bit_offsets(bits: int, device: torch.device) -> Tensor:
    """Returns where each element of a byte starts. The first is in the low bits."""
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def _elements(raw: Tensor, tensor: GraphTensor) -> Tensor:
    """Views the bytes as a flat list of elements. Those of less than a byte are copied out."""
    bits = _bits_per_element(tensor)
    if bits < 8:  # With 4 bits, the byte 0x21 gives the elements 1 and 2.
        shifted = raw[:, None] >> _bit_offsets(bits, raw.device)
        return (shifted & (2**bits - 1)).flatten()
    if bits == 8:
        return raw
    itemsize = bits // 8
    # `view` needs a whole number of elements, so any bytes left over are dropped.
    whole_elements = raw[: len(raw) // itemsize * itemsize]
    return whole_elements.view(library_type(tensor.format, "torch"))


def _pack_into(raw: Tensor, elements: Tensor, bits: int) -> None:
    """Packs elements of less than a byte into the bytes `raw`. This undoes `_elements`."""
    fields = elements.view(len(raw), -1) << _bit_offsets(bits, raw.device)  # [bytes, per byte]
    raw.copy_(fields.sum(1))  # A byte's fields do not overlap, so their sum is their OR.


def _broadcast_indexes(shape: tuple[int, ...], device: torch.device) -> list[Tensor]:
    """Returns each axis's indexes, shaped to broadcast with the others'.

    The shape (2, 3) gives [[0], [1]] and [[0, 1, 2]].
    """
    indexes = []
    for axis, size in enumerate(shape):
        along_axis = [1] * len(shape)
        along_axis[axis] = size
        indexes.append(torch.arange(size, device=device).view(along_axis))
    return indexes


def _distances(strides: tuple[int, ...], indexes: list[Tensor]) -> list[Tensor]:
    """Returns stride * index for each axis. Their sum is an element's index in the flat buffer."""
    return [stride * index for stride, index in zip(strides, indexes, strict=True)]


def _swizzled_places(row: Tensor, column: Tensor, columns: int) -> Tensor:
    """Returns the flat index of the scale at [row, column], in a swizzled matrix of `columns`.

    The matrix is stored as tiles of 128 rows by 4 columns, one row of tiles after another. A tile
    is stored as [row % 32, row // 32, column], whose strides are 16, 4 and 1.
    """
    tile = row // 128 * (columns // 4) + column // 4
    row_in_tile = row % 128
    return tile * (128 * 4) + (row_in_tile % 32) * 16 + (row_in_tile // 32) * 4 + column % 4


def _places_tiled_across_heads(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns where each scale of attention's v lies, for [batch, heads, blocks, channels].

    They are swizzled as one matrix of [channels, batch * heads * blocks].
    """
    batch, heads, blocks, _ = shape
    sequence, head, block, channel = _broadcast_indexes(shape, device)
    column = (sequence * heads + head) * blocks + block
    return _swizzled_places(row=channel, column=column, columns=batch * heads * blocks)


def _tiled_places(tensor: GraphTensor, device: torch.device) -> Tensor:
    """Returns where each element of swizzled scales lies. Raises unless the tiles are whole."""
    if tensor.tiles_span_heads:
        return _places_tiled_across_heads(tensor.shape, device)
    # The four columns of a tile run along the axis with unit stride.
    if tensor.strides[-1] == 1:
        row_axis = -2
        column_axis = -1
    else:
        row_axis = -1
        column_axis = -2
    rows = tensor.shape[row_axis]
    columns = tensor.shape[column_axis]
    are_whole_tiles = rows % 128 == 0 and columns % 4 == 0
    are_rows_dense = tensor.strides[row_axis] == columns
    if not (are_whole_tiles and are_rows_dense):
        raise ArgumentError(f"The swizzled scales {tensor.name} are not whole, dense tiles.")

    indexes = _broadcast_indexes(tensor.shape, device)
    # The axes before the last two choose a matrix, by ordinary strides.
    matrix_start = sum(_distances(tensor.strides[:-2], indexes[:-2]))
    return matrix_start + _swizzled_places(indexes[row_axis], indexes[column_axis], columns)


class _ElementPlaces(NamedTuple):
    """Where a tensor's elements lie. Both fields have the tensor's shape."""

    places: Tensor  # Each element's index in the flat buffer.
    is_present: Tensor  # False only past the end of a ragged sequence.


def _sequence_starts(tensor: GraphTensor, offsets: Tensor) -> Tensor:
    """Returns the place where each ragged sequence starts, and then where the last one ends.

    Raises unless there are that many offsets, and they rise from 0 or more.
    """
    expected_count = tensor.shape[0] + 1
    starts = offsets.flatten().long() * tensor.ragged_multiplier
    if len(starts) != expected_count or starts[0] < 0 or (starts.diff() < 0).any():
        raise ArgumentError(
            f"The ragged offsets of {tensor.name} are {expected_count} that rise from 0 up."
        )
    return starts


def _ragged_places(tensor: GraphTensor, offsets: Tensor) -> _ElementPlaces:
    """Returns each element's index in the flat buffer, and whether it lies within its sequence.

    The tensor is declared as [batch, heads, longest sequence, size], and `offsets` says where each
    sequence starts.
    """
    sequence_starts = _sequence_starts(tensor, offsets)
    sequence, *inner_indexes = _broadcast_indexes(tensor.shape, offsets.device)
    # From the sequence's start, along [heads, tokens, size].
    distances = _distances(tensor.strides[1:], inner_indexes)
    places = sequence_starts[sequence] + sum(distances)
    distance_along_tokens = distances[1]
    elements_in_sequence = sequence_starts.diff()[sequence]
    is_present = distance_along_tokens < elements_in_sequence
    return _ElementPlaces(places, is_present.expand(places.shape))


def _places(tensor: GraphTensor, offsets: Tensor | None, device: torch.device) -> _ElementPlaces:
    """Returns each element's index in the flat buffer, and whether the buffer holds that element.

    The tensor is ragged if it has `offsets`. Otherwise this raises unless it is swizzled scales.
    """
    if offsets is not None:
        return _ragged_places(tensor, offsets)
    if tensor.reordering != "F8_128x4":
        raise UnsupportedGraphError(
            f"The reference does not read the reordering {tensor.reordering} of {tensor.name}."
        )
    places = _tiled_places(tensor, device).expand(tensor.shape)
    return _ElementPlaces(places, is_present=torch.ones_like(places, dtype=torch.bool))


def _check_buffer_length(tensor: GraphTensor, reach: int, elements: Tensor) -> None:
    """Raises if the buffer has fewer than `reach` elements."""
    if reach > len(elements):
        raise ArgumentError(
            f"{tensor.name} reaches over {reach} elements, and its buffer has {len(elements)}."
        )


def _strided(elements: Tensor, tensor: GraphTensor) -> Tensor:
    """Views the flat elements by the tensor's dims and strides."""
    pairs = zip(tensor.shape, tensor.strides, strict=True)
    last_place = sum((size - 1) * stride for size, stride in pairs)
    _check_buffer_length(tensor, last_place + 1, elements)
    return elements.as_strided(tensor.shape, tensor.strides)


def read(buffer: Tensor, tensor: GraphTensor, offsets: Tensor | None) -> Tensor:
    """Returns the tensor's values in float64. What a ragged tensor does not hold is NaN."""
    elements = _elements(_bytes_from(buffer), tensor)
    if tensor.reordering is None and offsets is None:
        return _decoded(_strided(elements, tensor), tensor.format)
    places, is_present = _places(tensor, offsets, buffer.device)
    places = torch.where(is_present, places, 0)  # Any valid index will do for those masked below.
    _check_buffer_length(tensor, int(places.max()) + 1, elements)
    return _decoded(elements[places], tensor.format).masked_fill(~is_present, math.nan)


def write(buffer: Tensor, tensor: GraphTensor, offsets: Tensor | None, values: Tensor) -> None:
    """Stores values that the format holds, and leaves the rest of the buffer as it is.

    `values` may stop short of the tensor's dims, as scales do of their padding.
    """
    # `raw` shares the buffer's memory, and so does `elements` unless they are under a byte.
    raw = _bytes_from(buffer)
    elements = _elements(raw, tensor)
    encoded = _encoded(values, tensor.format, elements.dtype)
    region = tuple(slice(size) for size in values.shape)
    if tensor.reordering is None and offsets is None:
        _strided(elements, tensor)[region].copy_(encoded)
    else:
        # Swizzled or ragged elements are written by their flat indexes.
        places, is_present = _places(tensor, offsets, buffer.device)
        is_present = is_present[region]
        places = torch.where(is_present, places[region], 0)  # Absent ones add nothing to the reach.
        _check_buffer_length(tensor, int(places.max()) + 1, elements)
        elements[places[is_present]] = encoded[is_present]
    bits = _bits_per_element(tensor)
    if bits < 8:  # The elements are a copy, so they are packed back into their bytes.
        _pack_into(raw, elements, bits)
