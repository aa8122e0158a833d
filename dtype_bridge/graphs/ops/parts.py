"""Small parts of a problem, whose reference is cheap however large the problem is.

A part is a region of an operator's result, with the slices of the operands that give it. A new
kernel is checked by comparing such regions with the reference, which plain torch operations give.
An operand's place is its index among the operator's operands.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import ceil_div
from dtype_bridge.tensors.views import shapes, slicing

TILE = 128  # The rows, columns or channels of a part. Its batch entries and heads are one each.


class Part(NamedTuple):
    """The operator gives `result[region]` from these options and operands."""

    options: object
    operands: tuple[Tensor | None, ...]
    region: tuple[slice, ...]


class OutputAxis(NamedTuple):
    """An axis of the result, along which each index is computed alone."""

    size: int
    width: int  # How many of its indexes one part takes.
    operand_axes: Mapping[int, int]  # The place of each operand that has the axis -> its own axis.


def leading_axes(shape: Sequence[int], places: Sequence[int]) -> list[OutputAxis]:
    """Returns an OutputAxis for each axis of `shape` but the last: the batch axes, then the rows.

    The operands at `places` have the same leading axes as the result, and are sliced with it.
    """
    row_axis = len(shape) - 2
    axes = []
    for axis, size in enumerate(shape[:-1]):
        width = TILE if axis == row_axis else 1
        axes.append(OutputAxis(size, width, operand_axes=dict.fromkeys(places, axis)))
    return axes


def windows(size: int, width: int) -> tuple[slice, slice, slice]:
    """Returns slices of `width` indexes at the start, middle and end of an axis of this size.

    A size of 10 and a width of 4 give 0:4, 3:7 and 6:10.
    """
    width = min(width, size)
    last_start = size - width
    middle_start = last_start // 2
    return slice(0, width), slice(middle_start, middle_start + width), slice(last_start, size)


def _widened_to_whole_blocks(q: QuantizedTensor, axis: int, run: slice) -> slice:
    """Returns the slice `run` of an axis of q, widened to whole blocks and whole bytes of codes.

    With blocks of 32, the slice 40:70 becomes 32:96.
    """
    # How many values share a scale along this axis. -1 is all, and allows a cut anywhere.
    block_size = max(shapes.block_extents_of(q)[axis], 1)
    # The fewest codes that fill whole bytes: 2 where 4-bit codes are packed along the axis.
    codes_per_pack = shapes.pack_size_along(q, axis)
    multiple = math.lcm(block_size, codes_per_pack)
    start = run.start // multiple * multiple
    stop = ceil_div(run.stop, multiple) * multiple
    return slice(start, min(stop, q.shape[axis]))


def cut(operand: Operand, runs: Mapping[int, slice]) -> Tensor:
    """Returns a slice of an operand's values: `{1: slice(2, 5)}` gives `operand[:, 2:5]`.

    A quantized operand is returned in float32. To save work, it is first narrowed to the whole
    blocks and bytes that cover the slice, and only those are dequantized.
    """
    slices_left = dict(runs)  # What is still to be cut from `operand`, after any narrowing.
    if isinstance(operand, QuantizedTensor):
        for axis, run in runs.items():
            covering = _widened_to_whole_blocks(operand, axis, run)
            operand = slicing.sliced(operand, axis, covering.start, covering.stop)
            slices_left[axis] = slice(run.start - covering.start, run.stop - covering.start)
        operand = operand.dequantize(torch.float32)
    index = tuple(slices_left.get(axis, slice(None)) for axis in range(operand.dim()))
    return operand[index]


def _regions(axes: Sequence[OutputAxis], across: int) -> list[tuple[slice, ...]]:
    """Returns up to nine distinct regions of the result, each a slice for every axis.

    The axis numbered `across` takes its first, middle or last window. With each of those, all the
    other axes together take their first, middle or last.
    """
    regions: list[tuple[slice, ...]] = []
    # 0, 1 and 2 stand for the first, the middle and the last window.
    for across_window, other_window in itertools.product(range(3), repeat=2):
        region = []
        for number, axis in enumerate(axes):
            window = across_window if number == across else other_window
            region.append(windows(axis.size, axis.width)[window])
        if tuple(region) not in regions:
            regions.append(tuple(region))
    return regions


def _slices_of_operand(
    place: int, axes: Sequence[OutputAxis], region: Sequence[slice]
) -> dict[int, slice]:
    """Returns {axis: slice}: how to slice the operand at index `place` to get a result's region.

    `axes` and `region` have an entry for each axis of the result. An axis of the operand that
    matches none of them, such as the one that is summed, is left out, and so stays whole.
    """
    runs = {}
    for axis, run in zip(axes, region, strict=True):
        if place in axis.operand_axes:
            runs[axis.operand_axes[place]] = run
    return runs


def parts_along(
    options: object, operands: Operands, axes: Sequence[OutputAxis], across: int
) -> Iterator[Part]:
    """Yields up to nine parts of a result with these axes, each with its operands cut to it.

    For a matrix with `across=1`, they are the tiles where the first, middle and last rows meet the
    first, middle and last columns. Any further axes move along with the rows.
    """
    for region in _regions(axes, across):
        pieces = [
            None if x is None else cut(x, _slices_of_operand(place, axes, region))
            for place, x in enumerate(operands)
        ]
        yield Part(options, tuple(pieces), region)
