"""Where a scheme's codes and scales go, for a tensor of any shape along any axis."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.tensors.kernels.job import Job
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import ceil_div, format_of, inverse, packed_bytes
from dtype_bridge.tensors.swizzle import swizzled_shape

Axis = int | tuple[int, ...]


class Layout(NamedTuple):
    order: list[int]  # The tensor's axes as the kernels see them: the quantized ones last.
    matrix: tuple[int, int, int]  # batch, rows, columns
    block: tuple[int, int]
    data: tuple[int, ...]  # The shape of the packed codes, in the tensor's own order of axes.
    grid: tuple[int, ...]  # That of the scales: () if the tensor has one.

    def arranged(self, shape: Sequence[int]) -> list[int]:
        return [shape[axis] for axis in self.order] if shape else []

    def scale_shape(self, swizzled: bool) -> tuple[int, ...]:
        return swizzled_shape(self.arranged(self.grid)) if swizzled else self.grid

    def to_kernel(self, tensor: Tensor) -> Tensor:
        """Values, codes or a grid, contiguous in the kernels' order."""
        return (tensor.permute(self.order) if tensor.dim() else tensor).contiguous()

    def from_kernel(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        tensor = tensor.view(self.arranged(shape))
        return tensor.permute(inverse(self.order)) if shape else tensor

    def job(self, scheme: Scheme, rule: str, find_global: bool, swizzled: bool) -> Job:
        element, scale = format_of(scheme.element), format_of(scheme.scale)
        return Job(
            element.name, element.bits, *self.block, scale.name, rule, find_global, True, swizzled
        )


def normalize_axis(axis: int | Sequence[int], rank: int, scheme: Scheme) -> Axis:
    """Counted from 0: an int, or a tuple if a block spans several axes."""
    rank = max(rank, 1)
    try:
        given = [operator.index(n) for n in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        given = []
    axes = [n % rank for n in given if -rank <= n < rank]
    if not given or len(set(axes)) != len(given):
        raise ArgumentError(f"axis={axis!r} does not name distinct axes of a {rank}-D tensor.")
    if len(scheme.block) == 2 and len(axes) == 1 and rank > 1:
        axes.insert(0, rank - 2 if axes[0] == rank - 1 else rank - 1)
    if len(axes) > max(len(scheme.block), 1) and scheme.block != (-1,):
        raise ArgumentError(f"The blocks of {scheme} do not span the {len(axes)} axes {axis}.")
    return axes[0] if len(axes) == 1 else tuple(axes)


def axes_of(axis: Axis) -> tuple[int, ...]:
    return (axis,) if isinstance(axis, int) else axis


def block_extents(shape: Sequence[int], scheme: Scheme, axis: Axis) -> list[int]:
    """How far one block reaches along each axis. -1 is all the way."""
    axes = axes_of(axis)
    extents = [1 if scheme.block else -1] * max(len(shape), 1)
    sizes = scheme.block * len(axes) if len(scheme.block) == 1 else scheme.block[-len(axes) :]
    for index, size in enumerate(sizes):
        extents[axes[index]] = size
    return extents


def layout_of(
    shape: Sequence[int], scheme: Scheme, axis: Axis, memory: list[int] | None = None
) -> Layout:
    """`memory` is the order of axes to keep, where neither blocks nor packing dictate one."""
    shape, axes, bits = tuple(shape) or (1,), axes_of(axis), format_of(scheme.element).bits
    order = [n for n in range(len(shape)) if n not in axes] + list(axes)
    extents = block_extents(shape, scheme, axis)
    sizes = [shape[n] for n in order]
    # Rows run through the whole tensor, through the other quantized axes, or along the next axis.
    outer = len(shape) - max(len(axes), 2) if scheme.block else 0
    batch, rows = math.prod(sizes[: max(outer, 0)]), math.prod(sizes[max(outer, 0) : -1])
    columns = sizes[-1]
    height = 1 if scheme.block and len(axes) == 1 else extents[order[-2:][0]]
    width = extents[order[-1]]
    if height == width == -1 and bits == 8:
        rows, columns = 1, rows * columns
        order = memory if memory and not scheme.block else order
    block = rows if height == -1 else height, columns if width == -1 else width
    data = tuple([packed_bytes(n, bits) if i == axes[-1] else n for i, n in enumerate(shape)])
    grid = [1 if e == -1 else ceil_div(n, e) for n, e in zip(shape, extents, strict=True)]
    return Layout(order, (batch, rows, columns), block, data, tuple(grid) if scheme.block else ())


def check_swizzle(scheme: Scheme) -> None:
    if format_of(scheme.scale).bits != 8 or len(scheme.block) != 1 or scheme.block == (-1,):
        raise ArgumentError(
            f"Only 8-bit scales of blocks along one axis are swizzled, and {scheme} has others."
        )


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.view(torch.uint8)
