"""A matmul's operand as [batch, rows, K], whichever side it is on."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.problem import element_of, is_wide
from dtype_bridge.graphs.routes.cudnn.description import Port
from dtype_bridge.graphs.routes.cudnn.operands import codes_of, extents_of, widen
from dtype_bridge.graphs.routes.cudnn.staging import ALIGNMENT, Staged
from dtype_bridge.tensors.layout import layout_of
from dtype_bridge.tensors.storage import ceil_div, format_of
from dtype_bridge.tensors.swizzle import padded_grid, swizzle_scales, unswizzle_scales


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

    @property
    def is_batched(self) -> bool:
        return math.prod(self.operand.sample.shape[:-2]) > 1

    @property
    def depth(self) -> int:
        return int(self.operand.sample.shape[self.k_axis])

    def block(self) -> tuple[int, int]:
        """The rows and the K that one scale covers. Zeros if it covers several batch entries."""
        *batch, rows, depth = [1, *extents_of(self.operand.sample)]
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
        """A grid with one value along K, as [batch, rows, 1] or one number."""
        if grid.sample.numel() == 1:
            return grid.then(lambda t: t.reshape(1, 1, 1))
        shape = list(self.operand.sample.shape)
        shape[self.k_axis] = 1
        return grid.then(lambda t: self.arrange(t.expand(shape)).contiguous())

    def tiles(self, once: bool) -> tuple[Port, Staged]:
        """The block scales, swizzled and padded. cuDNN does not check their size."""
        q = self.operand.sample
        layout = layout_of(q.shape, q.scheme, q.axis)
        grid = self.arrange(torch.empty(layout.grid, device="meta")).shape
        own_batch = math.prod(q.shape[:-2])
        ready = q.swizzled and (
            own_batch == grid[0] or (self.batch is None and q.shape[-2] % 128 == 0)
        )

        def swizzled(scale: Tensor) -> Tensor:
            scale = scale.view(torch.uint8)
            if ready:
                return scale.contiguous()
            if q.swizzled:
                plain = unswizzle_scales(scale, layout.arranged(layout.grid))
                scale = layout.from_kernel(plain)
            return swizzle_scales(self.arrange(scale))

        scale, purpose = self.operand.field("scale"), (self.k_axis, self.batch, layout.grid)
        tiles = (scale.once(swizzled, purpose) if once else scale.then(swizzled)).aligned()
        rows, columns = padded_grid(*grid[1:])
        shape, strides = (grid[0], rows, columns), (rows * columns, columns, 1)
        dtype = format_of(q.scheme.scale).name
        return Port(f"{self.name}.scale", dtype, shape, strides, swizzled=True), tiles
