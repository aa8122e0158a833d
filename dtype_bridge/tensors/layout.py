"""Where a scheme's codes and scales go, for a tensor of any shape along any axis."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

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
    grid: tuple[int, ...]  # The shape of the scales. With no blocks, that of the batch axes.
    matrices: tuple[int, ...]  # The leading sizes, in the kernels' order, that `batch` counts.
    is_plain: bool  # Whether the kernels' order is the tensor's own.

    def _permutes(self, rank: int) -> bool:
        return not self.is_plain and rank == len(self.order)

    def arranged(self, shape: Sequence[int]) -> Sequence[int]:
        """Returns a shape in the kernels' order of axes."""
        return [shape[axis] for axis in self.order] if self._permutes(len(shape)) else shape

    @property
    def tiled_grid(self) -> tuple[int, ...]:
        """The shape of the scales as the matrices that are swizzled one by one."""
        return *self.matrices, self.matrix[1], self.arranged(self.grid)[-1]

    def scale_shape(self, swizzled: bool) -> tuple[int, ...]:
        return swizzled_shape(self.tiled_grid) if swizzled else self.grid

    def to_kernel(self, tensor: Tensor) -> Tensor:
        """Returns values, codes or scales, contiguous in the kernels' order."""
        return (tensor.permute(self.order) if self._permutes(tensor.dim()) else tensor).contiguous()

    def from_kernel(self, tensor: Tensor) -> Tensor:
        return tensor.permute(inverse(self.order)) if self._permutes(tensor.dim()) else tensor

    def job(self, scheme: Scheme, rule: str, find_global: bool, swizzled: bool) -> Job:
        element, scale = format_of(scheme.element), format_of(scheme.scale)
        batch, rows, columns = self.matrix
        block_rows, block_columns = self.block
        saturate = True
        # A hot path, so the fields go by position.
        return Job(
            element.name,
            element.bits,
            batch,
            rows,
            columns,
            block_rows,
            block_columns,
            scale.name,
            rule,
            find_global,
            saturate,
            swizzled,
        )


def normalize_axis(axis: int | Sequence[int], rank: int, scheme: Scheme) -> Axis:
    """Returns the axis counted from 0: an int, or a tuple if a block spans several axes."""
    rank = max(rank, 1)
    try:
        given = [operator.index(n) for n in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        given = []
    axes = [n % rank for n in given if -rank <= n < rank]
    if not given or len(set(axes)) != len(given):
        raise ArgumentError(f"axis={axis!r} does not name distinct axes of a {rank}-D tensor.")
    if len(scheme.block) == 2 and len(axes) == 1 and rank > 1:
        last_other_axis = rank - 2 if axes[0] == rank - 1 else rank - 1
        axes.insert(0, last_other_axis)
    if len(axes) > max(len(scheme.block), 1) and scheme.block != (-1,):
        raise ArgumentError(f"The blocks of {scheme} do not span the {len(axes)} axes {axis}.")
    return as_axis(axes)


def as_axis(axes: Sequence[int]) -> Axis:
    return axes[0] if len(axes) == 1 else tuple(axes)


def axes_of(axis: Axis) -> tuple[int, ...]:
    return (axis,) if isinstance(axis, int) else axis


def check_batch_dims(batch_dims: int, axis: Axis) -> None:
    if type(batch_dims) is not int or not 0 <= batch_dims <= min(axes_of(axis)):
        raise ArgumentError(
            f"The batch axes come before the quantized axis {axis}, so batch_dims is from 0 to "
            f"{min(axes_of(axis))}, not {batch_dims!r}."
        )


def block_extents(
    shape: Sequence[int], scheme: Scheme, axis: Axis, batch_dims: int = 0
) -> list[int]:
    """Returns how far one block reaches along each axis. -1 is all the way."""
    axes = axes_of(axis)
    extents = [1 if scheme.block or n < batch_dims else -1 for n in range(max(len(shape), 1))]
    sizes = scheme.block * len(axes) if len(scheme.block) == 1 else scheme.block[-len(axes) :]
    for index, size in enumerate(sizes):
        extents[axes[index]] = size
    return extents


def layout_of(
    shape: Sequence[int],
    scheme: Scheme,
    axis: Axis,
    batch_dims: int = 0,
    tiled_apart: int | None = None,
    memory: Sequence[int] | None = None,
) -> Layout:
    """Returns how the kernels see a tensor of this shape, and the shapes of its codes and scales.

    `tiled_apart` counts the leading axes whose matrices of scales are swizzled one by one.
    `memory` is the order of axes to keep, where neither blocks nor packing dictate one.
    """
    shape = tuple(shape) or (1,)
    axes = axes_of(axis)
    bits = format_of(scheme.element).bits
    identity = list(range(len(shape)))
    order = [n for n in identity if n not in axes] + list(axes)
    extents = block_extents(shape, scheme, axis)
    sizes = [shape[n] for n in order]
    # Rows run through the whole tensor, through the other quantized axes, or along the next axis.
    if tiled_apart is not None:
        batch_rank = tiled_apart
    else:
        batch_rank = len(shape) - max(len(axes), 2) if scheme.block else 0
    batch_rank = max(batch_rank, batch_dims)
    matrices = tuple(sizes[:batch_rank])
    batch, rows, columns = math.prod(matrices), math.prod(sizes[batch_rank:-1]), sizes[-1]

    row_axis = order[-2] if len(order) > 1 else order[0]
    height = 1 if scheme.block and len(axes) == 1 else extents[row_axis]
    width = extents[order[-1]]
    if height == width == -1 and bits == 8:  # One scale and no packing: a matrix is one long row.
        rows, columns = 1, rows * columns
        if memory and not scheme.block and not batch_dims:
            order = list(memory)
    block = (rows if height == -1 else height), (columns if width == -1 else width)

    data = tuple([packed_bytes(n, bits) if i == axes[-1] else n for i, n in enumerate(shape)])
    cells = [1 if e == -1 else ceil_div(n, e) for n, e in zip(shape, extents, strict=True)]
    grid = tuple(cells) if scheme.block else shape[:batch_dims]
    matrix = batch, rows, columns
    is_plain = order == identity
    return Layout(order, matrix, block, data, grid, matrices, is_plain)


def tiled_apart(swizzle: object, shape: Sequence[int], scheme: Scheme, axis: Axis) -> int:
    """Returns `layout_of`'s `tiled_apart` for a `swizzle`. "rows" makes all leading axes rows."""
    check_swizzle(scheme)
    if isinstance(swizzle, str) and swizzle.strip().lower() != "rows":
        raise ArgumentError(f'swizzle is True, False or "rows", not {swizzle!r}.')
    *batch, rows = [size for n, size in enumerate(shape) if n != axis] or [1]
    # Many short matrices are a batch of decoding steps, whose tiles would be mostly padding.
    if isinstance(swizzle, str) or (rows < 16 and math.prod(batch) >= 8):
        return 0
    return len(batch)


def can_swizzle(scheme: Scheme) -> bool:
    return format_of(scheme.scale).bits == 8 and len(scheme.block) == 1 and scheme.block != (-1,)


def check_swizzle(scheme: Scheme) -> None:
    if not can_swizzle(scheme):
        raise ArgumentError(
            f"Only 8-bit scales of blocks along one axis are swizzled, and {scheme} has others."
        )
