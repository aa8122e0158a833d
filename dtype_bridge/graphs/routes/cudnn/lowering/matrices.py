"""A matmul's operand as [batch, rows, K], whichever side it is on."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.ops.operator import element_of, is_wide
from dtype_bridge.graphs.routes.cudnn.description import Port, dense_port, dense_strides
from dtype_bridge.graphs.routes.cudnn.lowering.operands import codes_of, widen
from dtype_bridge.graphs.routes.cudnn.staging import Staged
from dtype_bridge.graphs.runtime.problem import ALIGNMENT
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of
from dtype_bridge.tensors.swizzle import padded_grid, swizzle_scales
from dtype_bridge.tensors.views import shapes


def matrix_port(name: str, dtype: str, sample: Tensor) -> Port:
    """The port of a tensor [batch, rows, columns], which holds bytes if the type is narrow."""
    per_item = 8 * sample.dtype.itemsize // format_of(dtype).bits
    (batch, rows, columns), (outer, down, across) = sample.shape, sample.stride()
    # cuDNN reads the layout from the strides of axes of size 1 too, which torch leaves arbitrary.
    across = 1 if columns == 1 else across
    down = down if rows > 1 else columns if across == 1 else 1
    outer = outer if batch > 1 else max(rows * down, columns * across)
    strides = outer * per_item, down * per_item, across
    return Port(name, dtype, (batch, rows, columns * per_item), strides)


def transposed(port: Port) -> Port:
    shape, strides = ((a, c, b) for a, b, c in (port.shape, port.strides))
    return port._replace(shape=shape, strides=strides)


def vector_layout(port: Port) -> Port:
    """A contiguous row or column is declared row-major, which cuDNN's epilogues expect."""
    return port._replace(strides=dense_strides(port.shape)) if 1 in port.shape[1:] else port


def _is_matrix(tensor: Tensor) -> bool:
    """Whether one axis has unit stride, and the steps of the other do not overlap."""
    _, _, (_, rows, columns), (_, down, across), _ = matrix_port("", "uint8", _as_bytes(tensor))
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def _as_bytes(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.uint8, device="meta")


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
        """The rows and the K that one scale covers. Zeros if it covers several batch entries."""
        *batch, rows, depth = [1, *shapes.extents_of(self.operand.sample)]
        if set(batch) - {1} and self.operand.sample.scheme.block:
            return 0, 0
        return (rows, depth) if self.k_axis == -1 else (depth, rows)

    def widened(self, dtype: torch.dtype) -> "Side":
        return replace(self, operand=widen(self.operand, dtype))

    def arrange(self, tensor: Tensor) -> Tensor:
        """Codes, or a grid with a row for each of theirs. With no batch, it keeps one of 1."""
        tensor = torch.atleast_2d(tensor.mT if self.k_axis == -2 else tensor)
        if self.batch is None or not self.is_batched:
            return tensor.reshape(1, -1, tensor.shape[-1])
        return tensor.expand(*self.batch, -1, -1).reshape(-1, *tensor.shape[-2:])

    def data(self, multiple: int = 1) -> Staged:
        """The codes, copied only if cuDNN could not read them. K is padded to a multiple."""
        data = codes_of(self.operand).then(self.arrange)
        sample, bits = data.sample, element_of(self.operand.sample).bits
        if is_wide(self.operand.sample):
            fits, width = _is_matrix(sample), self.depth
        else:  # Tensor cores take narrow types along K alone, in rows that are all aligned.
            width = ceil_div(self.depth, multiple) * multiple * bits // 8
            outer, down, across = matrix_port("", "uint8", sample).strides
            rows_fit = down >= width and not (down % ALIGNMENT or outer % ALIGNMENT)
            fits = sample.shape[-1] == width and across == 1 and rows_fit
        if fits and sample.storage_offset() * sample.dtype.itemsize % ALIGNMENT == 0:
            return data
        if width > sample.shape[-1]:
            return data.then(lambda t: functional.pad(t, (0, width - t.shape[-1])).contiguous())
        return data.then(lambda t: t.clone(memory_format=torch.contiguous_format))

    def column(self, grid: Staged) -> Staged:
        """A grid with one value along K, as [batch, rows or 1, 1] or one number."""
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
        """The scales for such blocks, swizzled and padded. cuDNN does not check their size."""
        q = self.operand.sample
        finer = shapes.with_row_scales(q, block)
        grid = self.arrange(torch.empty(finer._layout().grid, device="meta")).shape
        batch, rows, _ = q._layout().matrix
        same_tiles = batch == grid[0] or (self.batch is None and rows % 128 == 0)

        def swizzled(scale: Tensor) -> Tensor:
            if finer is q and q.swizzled and same_tiles:
                return as_bytes(scale).contiguous()
            if finer is not q or q.swizzled:
                scale = shapes.retiled(
                    shapes.with_row_scales(q._with(scale=scale), block), None
                ).scale
            return swizzle_scales(self.arrange(as_bytes(scale)))

        tiles = self.operand.field("scale").then(swizzled)
        shape, dtype = (grid[0], *padded_grid(*grid[1:])), format_of(q.scheme.scale).name
        return dense_port(f"{self.name}.scale", dtype, shape, swizzled=True), tiles.aligned()
