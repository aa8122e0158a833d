"""A matmul's operand as [batch, rows, K], whichever side it is on."""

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


def _strides(matrices: Tensor) -> tuple[int, int, int]:
    """cuDNN reads a layout from the strides of axes of size 1 too, which torch leaves arbitrary."""
    (batch, rows, columns), (outer, down, across) = matrices.shape, matrices.stride()
    if columns == 1:
        across = 1
    if rows == 1:
        down = columns if across == 1 else 1
    if batch == 1:
        outer = max(rows * down, columns * across)
    return outer, down, across


def matrix_port(name: str, dtype: str, sample: Tensor) -> Port:
    """Returns the port of a tensor [batch, rows, columns], whose bytes may hold packed codes."""
    per_item = 8 * sample.dtype.itemsize // format_of(dtype).bits
    (batch, rows, columns), (outer, down, across) = sample.shape, _strides(sample)
    strides = outer * per_item, down * per_item, across
    return Port(name, dtype, (batch, rows, columns * per_item), strides)


def transposed(port: Port) -> Port:
    (batch, rows, columns), (outer, down, across) = port.shape, port.strides
    return port._replace(shape=(batch, columns, rows), strides=(outer, across, down))


def vector_layout(port: Port) -> Port:
    """A contiguous row or column is declared row-major, which cuDNN's epilogues expect."""
    return port._replace(strides=dense_strides(port.shape)) if 1 in port.shape[1:] else port


def _is_matrix(tensor: Tensor) -> bool:
    """Returns whether one axis has unit stride, and the steps of the other do not overlap."""
    (_, rows, columns), (_, down, across) = tensor.shape, _strides(tensor)
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _has_aligned_rows(codes: Tensor, row_bytes: int) -> bool:
    """Tensor cores take codes along K alone, in rows that are all aligned."""
    outer, down, across = _strides(codes)
    are_aligned = down % ALIGNMENT == 0 and outer % ALIGNMENT == 0
    return codes.shape[-1] == row_bytes and across == 1 and down >= row_bytes and are_aligned


@dataclass(frozen=True)
class Side:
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
        """Returns the rows and the K that one scale covers, or zeros if it spans batch entries."""
        *batch, rows, depth = [1, *shapes.extents_of(self.operand.sample)]
        if set(batch) - {1} and self.operand.sample.scheme.block:
            return 0, 0
        return (rows, depth) if self.k_axis == -1 else (depth, rows)

    def upcast(self, dtype: torch.dtype) -> "Side":
        return replace(self, operand=upcast(self.operand, dtype))

    def arrange(self, tensor: Tensor) -> Tensor:
        """Returns codes, or a grid with a row for each of theirs, as [batch or 1, rows, K]."""
        tensor = torch.atleast_2d(tensor.mT if self.k_axis == -2 else tensor)
        if self.batch is None or not self.is_batched:
            return tensor.reshape(1, -1, tensor.shape[-1])
        return tensor.expand(*self.batch, -1, -1).reshape(-1, *tensor.shape[-2:])

    def data(self, multiple: int = 1) -> Staged:
        """Returns the codes, with K padded to a multiple. They are copied only if need be."""
        data = codes_of(self.operand).then(self.arrange)
        sample, bits = data.sample, element_of(self.operand.sample).bits
        if is_high_precision(self.operand.sample):
            width = self.depth
            is_readable = _is_matrix(sample)
        else:
            width = ceil_div(self.depth, multiple) * multiple * bits // 8
            is_readable = _has_aligned_rows(sample, width)
        if is_readable and sample.storage_offset() * sample.dtype.itemsize % ALIGNMENT == 0:
            return data
        if width > sample.shape[-1]:
            return data.then(lambda t: functional.pad(t, (0, width - t.shape[-1])).contiguous())
        return data.then(lambda t: t.clone(memory_format=torch.contiguous_format))

    def column(self, grid: Staged) -> Staged:
        """Returns a grid with one value along K as [batch, rows or 1, 1], or as one number."""
        if grid.sample.numel() == 1:
            return grid.then(lambda t: t.reshape(1, 1, 1))
        shape = list(self.operand.sample.shape)
        shape[self.k_axis] = 1
        if self.batch is not None and self.is_batched and math.prod(grid.sample.shape[-2:]) == 1:
            shape[-2:] = 1, 1
        if list(grid.sample.shape) != shape:
            grid = grid.then(lambda t: t.expand(shape))
        return grid.then(lambda t: self.arrange(t).contiguous())

    def tiles(self, block: int) -> tuple[Port, Staged]:
        """Returns the scales for such blocks, swizzled and padded. cuDNN does not check them."""
        q = self.operand.sample
        finer = shapes.with_row_scales(q, block)
        batch, *grid = self.arrange(torch.empty(finer._layout().grid, device="meta")).shape
        stored_batch, stored_rows, _ = q._layout().matrix
        has_same_tiles = stored_batch == batch or (self.batch is None and stored_rows % 128 == 0)

        def swizzled(scale: Tensor) -> Tensor:
            if finer is q and q.swizzled and has_same_tiles:
                return as_bytes(scale).contiguous()
            if finer is not q or q.swizzled:
                repeated = shapes.with_row_scales(q._with(scale=scale), block)
                scale = shapes.retiled(repeated, None).scale
            return swizzle_scales(self.arrange(as_bytes(scale)))

        tiles = self.operand.field("scale").then(swizzled)
        shape, dtype = (batch, *padded_grid(*grid)), format_of(q.scheme.scale).name
        return dense_port(f"{self.name}.scale", dtype, shape, swizzled=True), tiles.aligned()
