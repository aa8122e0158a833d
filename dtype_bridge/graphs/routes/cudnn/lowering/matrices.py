"""A matmul's operand as [batch, rows, K], whichever side it is on.

K is the axis that the product sums along. A `Staged` is a tensor that each call derives from its
operands: `sample` is it on the meta device, and `then(f)` applies f to it. A port is a tensor's
name, type, shape and strides as cuDNN is told them. A grid is a tensor of scales or zero points.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.ops.operands import element_of, is_high_precision
from dtype_bridge.graphs.routes.cudnn.description import Port, dense_port, dense_strides
from dtype_bridge.graphs.routes.cudnn.lowering.operands import codes_of, upcast
from dtype_bridge.graphs.routes.cudnn.staging import Staged
from dtype_bridge.graphs.runtime.problem import ALIGNMENT
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of
from dtype_bridge.tensors.swizzle import padded_grid, swizzle_scales
from dtype_bridge.tensors.views import shapes


def _cudnn_strides(matrices: Tensor) -> tuple[int, int, int]:
    """Returns the strides of a tensor [batch, rows, columns], with dense ones for axes of size 1.

    cuDNN reads a layout from those too, and torch leaves them arbitrary. One contiguous row
    [1, 1, 8] gives (8, 8, 1), whatever strides torch has for its first two axes.
    """
    batch, rows, columns = matrices.shape
    batch_stride, row_stride, column_stride = matrices.stride()
    if columns == 1:
        column_stride = 1
    if rows == 1:
        row_stride = columns if column_stride == 1 else 1
    if batch == 1:
        batch_stride = max(rows * row_stride, columns * column_stride)
    return batch_stride, row_stride, column_stride


def matrix_port(name: str, dtype: str, sample: Tensor) -> Port:
    """Returns the port of a tensor [batch, rows, columns], whose bytes may hold packed codes."""
    # cuDNN counts 4-bit values where torch counts bytes.
    values_per_item = 8 * sample.dtype.itemsize // format_of(dtype).bits
    batch, rows, columns = sample.shape
    batch_stride, row_stride, column_stride = _cudnn_strides(sample)
    strides = batch_stride * values_per_item, row_stride * values_per_item, column_stride
    return Port(name, dtype, (batch, rows, columns * values_per_item), strides)


def transposed(port: Port) -> Port:
    """Returns the same memory with the rows as columns."""
    batch, rows, columns = port.shape
    batch_stride, row_stride, column_stride = port.strides
    strides = batch_stride, column_stride, row_stride
    return port._replace(shape=(batch, columns, rows), strides=strides)


def vector_layout(port: Port) -> Port:
    """Gives the port of a contiguous row or column the row-major strides that cuDNN expects.

    Its epilogues need those, and `transposed` leaves others on the axis of size 1. A port with
    several rows and several columns is returned as it is.
    """
    is_vector = 1 in port.shape[1:]
    return port._replace(strides=dense_strides(port.shape)) if is_vector else port


def _is_row_or_column_major(tensor: Tensor) -> bool:
    """Returns whether matrices [batch, rows, columns] are row- or column-major, gaps allowed."""
    _, rows, columns = tensor.shape
    _, row_stride, column_stride = _cudnn_strides(tensor)
    is_row_major = column_stride == 1 and row_stride >= columns
    is_column_major = row_stride == 1 and column_stride >= rows
    return is_row_major or is_column_major


def _has_aligned_rows(codes: Tensor, row_bytes: int) -> bool:
    """Returns whether codes [batch, rows, bytes] are in the layout that tensor cores need.

    That is row-major, with rows of exactly `row_bytes` that lie a multiple of 16 bytes apart.
    """
    batch_stride, row_stride, column_stride = _cudnn_strides(codes)
    is_row_major = column_stride == 1 and row_stride >= row_bytes
    are_aligned = row_stride % ALIGNMENT == 0 and batch_stride % ALIGNMENT == 0
    return codes.shape[-1] == row_bytes and is_row_major and are_aligned


@dataclass(frozen=True)
class Side:
    """One operand of a product. K is the axis that the product sums along."""

    name: str
    operand: Staged
    k_axis: int  # -1 or -2, in the operand as it was given.
    batch: tuple[int, ...] | None  # That of the product, or None to fold all into the rows.
    is_weight: bool = False  # Whether it is on the right.

    @property
    def is_batched(self) -> bool:
        return math.prod(self.operand.sample.shape[:-2]) > 1

    @property
    def depth(self) -> int:
        return int(self.operand.sample.shape[self.k_axis])

    def block(self) -> tuple[int, int]:
        """Returns the rows and the K that one scale covers, where -1 is all of them.

        That is (1, 32) for MXFP8 along K, (1, -1) for a scale for each row, and (-1, -1) for one
        scale for a whole matrix. It returns (0, 0) if a block spans batch entries.
        """
        # An extent is how many values share a scale along an axis. The 1 is a vector's one row.
        *batch_extents, second_last, last = [1, *shapes.block_extents_of(self.operand.sample)]
        spans_batch = any(extent != 1 for extent in batch_extents)
        if spans_batch and self.operand.sample.scheme.block:  # A per-tensor scale is no block.
            return 0, 0
        if self.k_axis == -1:
            return second_last, last
        return last, second_last

    def upcast(self, dtype: torch.dtype) -> "Side":
        """Returns the side with its operand's values in `dtype`, which torch computes."""
        return replace(self, operand=upcast(self.operand, dtype))

    def arrange(self, tensor: Tensor) -> Tensor:
        """Reshapes the operand's codes, or its unswizzled scales, to [batch or 1, rows, K].

        K is moved last. If `self.batch` is None, the leading axes fold into the rows, so that
        [2, 3, K] becomes [1, 6, K]. Otherwise a batched operand is broadcast to `self.batch`.
        """
        if self.k_axis == -2:
            tensor = tensor.mT
        tensor = torch.atleast_2d(tensor)
        if self.batch is None or not self.is_batched:
            return tensor.reshape(1, -1, tensor.shape[-1])
        return tensor.expand(*self.batch, -1, -1).reshape(-1, *tensor.shape[-2:])

    def data(self, multiple: int = 1) -> Staged:
        """Returns the codes as [batch or 1, rows, K], which are copied only if need be.

        A copy is made if cuDNN cannot read their strides or their address, or to pad them.
        Low-precision codes are bytes, with K padded by zeros to a `multiple`. High-precision values
        are not padded.
        """
        data = codes_of(self.operand).then(self.arrange)
        sample = data.sample
        # `width` is how long a row has to be, in torch's items: values, or else bytes.
        if is_high_precision(self.operand.sample):
            width = self.depth
            is_readable = _is_row_or_column_major(sample)
        else:
            padded_depth = ceil_div(self.depth, multiple) * multiple
            width = padded_depth * element_of(self.operand.sample).bits // 8
            is_readable = _has_aligned_rows(sample, width)
        byte_offset = sample.storage_offset() * sample.dtype.itemsize
        if is_readable and byte_offset % ALIGNMENT == 0:
            return data
        if width > sample.shape[-1]:
            return data.then(lambda t: functional.pad(t, (0, width - t.shape[-1])).contiguous())
        return data.then(lambda t: t.clone(memory_format=torch.contiguous_format))

    def column(self, grid: Staged) -> Staged:
        """Returns scales or zero points that are constant along K, as [batch, rows or 1, 1].

        `grid` has the operand's axes, or is a single number, which gives [1, 1, 1]. For an operand
        [4, 8, K] that keeps its batch, a grid [4, 1, 1] stays as it is. If the batch folds into the
        rows, that grid is repeated for each row, as [1, 32, 1].
        """
        if grid.sample.numel() == 1:
            return grid.then(lambda t: t.reshape(1, 1, 1))
        column_shape = list(self.operand.sample.shape)
        column_shape[self.k_axis] = 1
        keeps_batch = self.batch is not None and self.is_batched
        has_one_for_each_matrix = math.prod(grid.sample.shape[-2:]) == 1
        if keeps_batch and has_one_for_each_matrix:  # It need not be repeated for each row.
            column_shape[-2:] = 1, 1
        if list(grid.sample.shape) != column_shape:
            grid = grid.then(lambda t: t.expand(column_shape))
        return grid.then(lambda t: self.arrange(t).contiguous())

    def _has_stored_tiles_for(self, batch: int) -> bool:
        """Returns whether the stored scales are already swizzled as for `batch` matrices.

        Each stored matrix is padded to whole tiles of 128 rows. So scales that were swizzled as two
        matrices of 128 rows also serve for one of 256, but two of 100 do not serve for one of 200.
        """
        q = self.operand.sample
        if not q.swizzled:
            return False
        stored_batch, stored_rows, _stored_columns = q._layout().matrix
        # With `self.batch` None, the product folds all the matrices into one.
        folds_whole_tiles = self.batch is None and stored_rows % 128 == 0
        return bool(stored_batch == batch or folds_whole_tiles)

    def tiles(self, block: int) -> tuple[Port, Staged]:
        """Returns swizzled scales, one for each 1 x `block` values: their port, and their bytes.

        The scales of larger blocks are repeated. Swizzled scales lie in tiles of 128 rows by 4
        blocks. The result is padded to whole tiles, since cuDNN reads those without checking the
        size.
        """
        q = self.operand.sample
        # The same values in blocks of 1 x `block`. That is q itself if it has those already.
        with_needed_blocks = shapes.with_row_scales(q, block)
        has_needed_blocks = with_needed_blocks is q
        # A blank grid goes through `arrange` only to learn its shape as [batch, rows, blocks].
        blank_grid = torch.empty(with_needed_blocks._layout().grid, device="meta")
        batch, grid_rows, grid_columns = self.arrange(blank_grid).shape
        is_stored_as_needed = has_needed_blocks and self._has_stored_tiles_for(batch)

        def swizzled(scale: Tensor) -> Tensor:
            """Returns the stored scales as the bytes of the tiles that cuDNN reads."""
            if is_stored_as_needed:
                return as_bytes(scale).contiguous()
            if q.swizzled or not has_needed_blocks:  # They go back to a plain grid first.
                # `_with` puts this call's scales in the sample, whose other tensors are not read.
                repeated = shapes.with_row_scales(q._with(scale=scale), block)
                scale = shapes.with_plain_scales(repeated).scale
            return swizzle_scales(self.arrange(as_bytes(scale)))

        tiles = self.operand.field("scale").then(swizzled)
        padded_shape = (batch, *padded_grid(grid_rows, grid_columns))
        dtype = format_of(q.scheme.scale).name
        port = dense_port(f"{self.name}.scale", dtype, padded_shape, swizzled=True)
        return port, tiles.aligned()
