"""Where a scheme's codes and scales go, for a tensor of any shape along any axis.

`scheme.block` is the shape that shares a scale: () is the whole tensor, (-1,) a whole row, (32,) is
32 values along one axis, and (128, 128) spans two axes. The quantized axes are those that a block
runs along. Swizzled scales are stored in tiles of 128 x 4.
"""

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

# At least this many matrices, each with fewer than this many rows, share their tiles of scales.
_MANY_MATRICES = 8
_FEW_ROWS = 16


class Layout(NamedTuple):
    """A tensor as the kernels see it: a batch of matrices, cut into blocks that share a scale."""

    order: list[int]  # The tensor's axes as the kernels see them: the quantized ones last.
    matrix: tuple[int, int, int]  # batch, rows, columns
    block: tuple[int, int]
    data: tuple[int, ...]  # The shape of the packed codes, in the tensor's own order of axes.
    grid: tuple[int, ...]  # The shape of the scales. With no blocks, that of the batch axes.
    matrices: tuple[int, ...]  # The leading sizes, in the kernels' order, that `batch` counts.
    is_plain: bool  # Whether the kernels' order is the tensor's own.

    @property
    def rows(self) -> int:
        return self.matrix[1]

    @property
    def columns(self) -> int:
        return self.matrix[2]

    def _permutes(self, rank: int) -> bool:
        """Returns whether a tensor with `rank` axes has to be permuted into the kernels' order.

        Only one with all the axes of the values can be. Tensor-level scales have fewer.
        """
        return not self.is_plain and rank == len(self.order)

    def arranged(self, shape: Sequence[int]) -> Sequence[int]:
        """Returns a shape in the kernels' order of axes."""
        return [shape[axis] for axis in self.order] if self._permutes(len(shape)) else shape

    @property
    def tiled_grid(self) -> tuple[int, ...]:
        """The shape [*batch, rows, blocks] in which scales are swizzled, one matrix at a time.

        Values [E, N, 64] in blocks of 32 give (E, N, 2), or (E x N, 2) if tiled as one matrix.
        """
        return *self.matrices, self.rows, self.arranged(self.grid)[-1]

    def scale_shape(self, swizzled: bool) -> tuple[int, ...]:
        """Returns the shape of the stored scales: [*batch, bytes] if swizzled, or else the grid."""
        return swizzled_shape(self.tiled_grid) if swizzled else self.grid

    def to_kernel(self, tensor: Tensor) -> Tensor:
        """Returns values, codes or scales, contiguous in the kernels' order."""
        if self._permutes(tensor.dim()):
            tensor = tensor.permute(self.order)
        return tensor.contiguous()

    def from_kernel(self, tensor: Tensor) -> Tensor:
        """Returns a view of a kernel's result in the tensor's own order of axes."""
        return tensor.permute(inverse(self.order)) if self._permutes(tensor.dim()) else tensor

    def job(self, scheme: Scheme, rule: str, find_global: bool, swizzled: bool) -> Job:
        """Returns the description of this tensor that the kernels take.

        `rule` finds the scales, or is "given" to read them. With `find_global`, the kernel finds
        the global scale too.
        """
        element = format_of(scheme.element)
        scale = format_of(scheme.scale)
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
    """Returns the axis counted from 0: an int, or a tuple if a block spans several axes.

    Axes that are out of range, repeated, or more than the blocks span are refused.
    """
    rank = max(rank, 1)  # A scalar is held as a vector.
    items = axis if isinstance(axis, Sequence) else [axis]
    try:
        given_axes = [operator.index(item) for item in items]
    except TypeError:
        # The check below refuses it.
        given_axes = []
    # An axis out of range is left out. Then, as with a repeated one, there are fewer distinct axes
    # than were given.
    axes = [number % rank for number in given_axes if -rank <= number < rank]
    if not given_axes or len(set(axes)) != len(given_axes):
        raise ArgumentError(f"axis={axis!r} does not name distinct axes of a {rank}-D tensor.")
    # A 2-D block needs two axes. If only one was named, the last of the others holds its rows:
    # in a 3-D tensor, axis 2 becomes (1, 2), and axis 0 becomes (2, 0).
    if len(scheme.block) == 2 and len(axes) == 1 and rank > 1:
        last_other_axis = rank - 2 if axes[0] == rank - 1 else rank - 1
        axes.insert(0, last_other_axis)
    spans_any_axes = scheme.block == (-1,)  # One scale for a row, which may have several axes.
    if len(axes) > max(len(scheme.block), 1) and not spans_any_axes:
        raise ArgumentError(f"The blocks of {scheme} do not span the {len(axes)} axes {axis}.")
    return as_axis(axes)


def as_axis(axes: Sequence[int]) -> Axis:
    """Returns axes as a tensor's `axis` field holds them: an int for one, or else a tuple."""
    return axes[0] if len(axes) == 1 else tuple(axes)


def axes_of(axis: Axis) -> tuple[int, ...]:
    return (axis,) if isinstance(axis, int) else axis


def check_batch_dims(batch_dims: int, axis: Axis) -> None:
    """Refuses a `batch_dims` that is no int, is negative, or takes in a quantized axis."""
    if type(batch_dims) is not int or not 0 <= batch_dims <= min(axes_of(axis)):
        raise ArgumentError(
            f"The batch axes come before the quantized axis {axis}, so batch_dims is from 0 to "
            f"{min(axes_of(axis))}, not {batch_dims!r}."
        )


def block_extents(
    shape: Sequence[int], scheme: Scheme, axis: Axis, batch_dims: int = 0
) -> list[int]:
    """Returns how many values share a scale along each axis, with -1 for the whole axis.

    For [N, K] in blocks of 32 along K, it is [1, 32]. With no blocks, it is 1 along the first
    `batch_dims` axes and -1 along the rest.
    """
    axes = axes_of(axis)
    rank = max(len(shape), 1)
    if not scheme.block:
        return [1 if dim < batch_dims else -1 for dim in range(rank)]
    # One size is repeated for every quantized axis: (-1,) along three axes gives (-1, -1, -1).
    # Two sizes go to two axes, but a vector has one axis, and takes only the second size.
    has_one_size = len(scheme.block) == 1
    sizes = scheme.block * len(axes) if has_one_size else scheme.block[-len(axes) :]
    extents = [1] * rank
    for index, size in enumerate(sizes):
        extents[axes[index]] = size
    return extents


def block_counts(shape: Sequence[int], extents: Sequence[int]) -> list[int]:
    """Returns how many blocks lie along each axis. The last one may be partly filled.

    `extents` has the size of a block along each axis, or -1 for the whole axis.
    """
    pairs = zip(shape, extents, strict=True)
    return [1 if extent == -1 else ceil_div(size, extent) for size, extent in pairs]


def packed_shape(shape: Sequence[int], packed_axis: int, bits: int) -> tuple[int, ...]:
    """Returns the shape of the bytes that hold codes of this shape."""
    sizes = list(shape)
    sizes[packed_axis] = packed_bytes(sizes[packed_axis], bits)
    return tuple(sizes)


def _matrix_batch_rank(rank: int, scheme: Scheme, axes: tuple[int, ...]) -> int:
    """Returns how many leading axes, in the kernels' order, count matrices and not their rows.

    `axes` are the quantized ones among the tensor's `rank`. [E, N, K] in blocks along K gives 1.
    A vector gives -1, which the caller clamps to 0.
    """
    if not scheme.block:  # Under one scale, all rows form one matrix.
        return 0
    # A matrix holds the quantized axes. If there is only one, the axis before it holds the rows.
    return rank - max(len(axes), 2)


def layout_of(
    shape: Sequence[int],
    scheme: Scheme,
    axis: Axis,
    batch_dims: int = 0,
    tile_batch_dims: int | None = None,
    memory: Sequence[int] | None = None,
) -> Layout:
    """Returns how the kernels see a tensor of this shape, and the shapes of its codes and scales.

    The kernels see [batch, rows, columns], with the quantized axis as the columns.
    `tile_batch_dims` is how many leading axes form that batch, in which each matrix gets its own
    tiles of swizzled scales. For values [E, N, K], 1 gives [E, N, K] and 0 gives [1, E x N, K].
    None takes all axes before a matrix's, or none if the scheme has no blocks.

    `batch_dims` is how many leading axes hold tensors that each have their own tensor-level scale.
    Those axes are always part of the batch.

    `memory` lists the axes from the largest stride to the smallest. It becomes the order of the
    kernels only for 8-bit codes under a single scale, where any order works.
    """
    shape = tuple(shape) or (1,)
    axes = axes_of(axis)
    bits = format_of(scheme.element).bits
    identity_order = list(range(len(shape)))
    # The kernels' order of axes has the quantized ones last.
    order = [dim for dim in identity_order if dim not in axes] + list(axes)

    batch_rank = tile_batch_dims
    if batch_rank is None:
        batch_rank = _matrix_batch_rank(len(shape), scheme, axes)
    batch_rank = max(batch_rank, batch_dims)  # No matrix spans two tensor-level scales.
    kernel_shape = [shape[dim] for dim in order]
    batch_shape = tuple(kernel_shape[:batch_rank])
    rows = math.prod(kernel_shape[batch_rank:-1])
    columns = kernel_shape[-1]

    # How far a block reaches along the rows and the columns. -1 is all the way.
    extents = block_extents(shape, scheme, axis)
    column_extent = extents[axes[-1]]
    if not scheme.block:  # One scale covers every row.
        row_extent = -1
    elif len(axes) == 1:  # Each row has its own scales.
        row_extent = 1
    else:
        row_extent = extents[axes[-2]]
    if row_extent == column_extent == -1 and bits == 8:
        # With one scale and no packing, a matrix is one long row.
        columns = rows * columns
        rows = 1
        if memory and not scheme.block and not batch_dims:
            order = list(memory)
    block_rows = rows if row_extent == -1 else row_extent
    block_columns = columns if column_extent == -1 else column_extent

    return Layout(
        order=order,
        matrix=(math.prod(batch_shape), rows, columns),
        block=(block_rows, block_columns),
        data=packed_shape(shape, axes[-1], bits),
        grid=tuple(block_counts(shape, extents)) if scheme.block else shape[:batch_dims],
        matrices=batch_shape,
        is_plain=order == identity_order,
    )


def tile_batch_dims_for(swizzle: object, shape: Sequence[int], scheme: Scheme, axis: Axis) -> int:
    """Returns how many leading axes form a batch of matrices that each get their own scale tiles.

    For values [E, N, K], 1 means a set of tiles for each of the E, and 0 means one set for all E x
    N rows. `swizzle` is True to choose by the shape, or "rows" for 0. A scheme that cannot be
    swizzled is refused.
    """
    check_swizzle(scheme)
    if isinstance(swizzle, str):
        if swizzle.strip().lower() != "rows":
            raise ArgumentError(f'swizzle is True, False or "rows", not {swizzle!r}.')
        return 0
    # Of the axes that are not quantized, the last holds a matrix's rows. A vector has none.
    other_sizes = [size for dim, size in enumerate(shape) if dim != axis]
    if not other_sizes:
        return 0
    *batch, rows = other_sizes
    # Many short matrices are a batch of decoding steps, whose tiles would be mostly padding.
    is_decoding = rows < _FEW_ROWS and math.prod(batch) >= _MANY_MATRICES
    return 0 if is_decoding else len(batch)


def can_swizzle(scheme: Scheme) -> bool:
    """Returns whether the scheme has 8-bit scales for blocks of a fixed size along one axis."""
    return format_of(scheme.scale).bits == 8 and len(scheme.block) == 1 and scheme.block != (-1,)


def check_swizzle(scheme: Scheme) -> None:
    if not can_swizzle(scheme):
        raise ArgumentError(
            f"Only 8-bit scales of blocks along one axis are swizzled, and {scheme} has others."
        )
