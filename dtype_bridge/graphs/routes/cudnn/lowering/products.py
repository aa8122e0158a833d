"""The nodes of a product, by each method, for every operator that is made of products.

The order of the nodes is the one that cuDNN's cuBLASLt engine matches.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.ops.operands import (
    compute_dtype,
    element_of,
    has_zero_point,
    is_high_precision,
)
from dtype_bridge.graphs.routes.cudnn.description import Description, EnumMember, Port, dense_port
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import (
    Side,
    matrix_port,
    transposed,
    vector_layout,
)
from dtype_bridge.graphs.routes.cudnn.lowering.methods import (
    Method,
    is_int4_groups,
)
from dtype_bridge.graphs.routes.cudnn.lowering.operands import grid_of
from dtype_bridge.graphs.routes.cudnn.staging import Staged, constant
from dtype_bridge.tensors.storage import format_of
from dtype_bridge.tensors.views.restating import HARDWARE_BLOCKS


class Products:
    """Adds products to a description.

    Ports are given as the product [batch, M, N] sees them, and turned round if it is `flipped`.
    """

    def __init__(
        self, graph: Description, shape: tuple[int, int, int], flipped: bool = False
    ) -> None:
        self.graph, self.shape, self.flipped = graph, shape, flipped
        self.starts: str | None = None  # The first row of each expert, if the weights are experts.
        batch, rows, columns = shape
        graph.product = (batch, columns, rows) if flipped else shape

    def multiply(self, method: Method, x: Side, w: Side) -> str:
        add_nodes = {
            Method.DENSE: self._dense,
            Method.FP8: self._fp8,
            Method.INT8: self._int8,
            Method.BLOCK_SCALED: self._block_scaled,
            Method.FP8_BLOCKS: self._fp8_blocks,
            Method.UPCAST_ON_LOAD: self._upcast_on_load,
        }
        return add_nodes[method](x, w)

    def broadcast(self, name: str, source: Staged, is_transposed: bool = False) -> str:
        """Declares a contiguous [batch, M or 1, N or 1], or if it `is_transposed` [batch, N, 1]."""
        port = matrix_port(name, format_of(source.sample.dtype).name, source.sample)
        port = port._replace(has_rows=not is_transposed and port.shape[1] > 1)
        port = vector_layout(transposed(port) if is_transposed != self.flipped else port)
        return self.graph.input(port, source.aligned())

    def output_port(self) -> Port:
        port = dense_port("out", "float32", self.shape)._replace(has_rows=True)
        return vector_layout(transposed(port) if self.flipped else port)

    def _is_on_the_right(self, side: Side) -> bool:
        return side.is_weight != self.flipped

    def _input(self, side: Side, port: Port, source: Staged) -> str:
        port = port._replace(has_rows=not side.is_weight)
        return self.graph.input(transposed(port) if self._is_on_the_right(side) else port, source)

    def _operand(self, side: Side, data: Staged, dtype: str = "", spread: bool = True) -> str:
        port = matrix_port(side.name, dtype or element_of(side.operand.sample).name, data.sample)
        batch = self.shape[0]
        if spread and port.shape[0] < batch:  # cuBLASLt broadcasts by stride alone.
            port = port._replace(shape=(batch, *port.shape[1:]), strides=(0, *port.strides[1:]))
        return self._input(side, port, data)

    def _matmul(self, a: str, b: str, dtype: str) -> str:
        graph, compute = self.graph, "int32" if dtype == "int8" else ""
        graph.multiplies = dtype
        if self.starts is None:
            left, right = (b, a) if self.flipped else (a, b)
            return graph.node("matmul", left, right, compute=compute)
        # cuDNN would give each expert's scale a batch of its own.
        graph.result_layout = self.output_port()
        if dtype == "float8":
            graph.features |= {Feature.FP8_EXPERTS}
        mode = EnumMember("moe_grouped_matmul_mode", "NONE")
        return graph.node("moe_grouped_matmul", a, b, self.starts, compute=compute, mode=mode)

    def _dequantized(self, side: Side, data: str, scale: str, block: list[int], dtype: str) -> str:
        block = block[::-1] if self._is_on_the_right(side) else block
        results = [Port("", dtype)]
        return self.graph.call("block_scale_dequantize", (data, scale), results, block_size=block)[
            0
        ]

    def _scaled(
        self, value: str, sides: Sequence[Side], field: str = "scale", always: bool = False
    ) -> str:
        """Multiplies the sum by each side's scale, and with `always` by 1 where there is none."""
        for side in sides:
            scale = grid_of(side.operand, field)
            if scale is not None or always:
                column = side.column(scale or constant(1.0))
                factor = self.broadcast(f"{side.name}.{field}", column, side.is_weight)
                value = self.graph.node("mul", value, factor)
        return value

    def _dense(self, x: Side, w: Side) -> str:
        dtype = compute_dtype([x.operand.sample, w.operand.sample])
        x, w = x.upcast(dtype), w.upcast(dtype)
        a, b = self._operand(x, x.data()), self._operand(w, w.data())
        return self._matmul(a, b, format_of(dtype).name)

    def _fp8(self, x: Side, w: Side) -> str:
        a, b = self._operand(x, x.data(16)), self._operand(w, w.data(16))
        return self._scaled(self._matmul(a, b, "float8"), (x, w), always=self.starts is None)

    def _int8(self, x: Side, w: Side) -> str:
        x_codes, w_codes = _signed(x, x.data(16)), _signed(w, w.data(16))
        a, b = self._operand(x, x_codes, "int8"), self._operand(w, w_codes, "int8")
        value = self._matmul(a, b, "int8")
        for index, term in enumerate(_zero_point_terms(x, w, x_codes, w_codes)):
            offset = self.broadcast(f"{w.name}.offset{index}", term.then(Tensor.contiguous))
            value = self.graph.node("add", value, offset, compute="int32")
        return self._scaled(value, (x, w))

    def _block_dequantized(self, side: Side) -> str:
        scheme = side.operand.sample.scheme
        block = HARDWARE_BLOCKS[scheme.element, scheme.scale].size
        data = self._operand(side, side.data(32), spread=False)
        scale = self._input(side, *side.tiles(block))
        return self._dequantized(side, data, scale, [1, block], "float32")

    def _block_scaled(self, x: Side, w: Side) -> str:
        value = self._matmul(self._block_dequantized(x), self._block_dequantized(w), "block-scaled")
        of_x, of_w = grid_of(x.operand, "global_scale"), grid_of(w.operand, "global_scale")
        if of_x and of_w and of_x.sample.dim() == of_w.sample.dim() == 0:
            # cuBLASLt takes one factor here, and not two.
            both = self.graph.scalar(f"{w.name}.global_scale", of_x.then(torch.mul, of_w), rank=3)
            return self.graph.node("mul", value, both)
        return self._scaled(value, (x, w), "global_scale")

    def _fp8_blocks(self, x: Side, w: Side) -> str:
        """1 x 128 blocks against 128 x 128, in the one layout of scales that cuBLASLt takes."""
        rows = x.operand.sample.shape[-2] if x.operand.sample.ndim > 1 else 1
        block_rows, _ = x.block()

        def column_major(scale: Tensor) -> Tensor:
            scale = torch.atleast_2d(scale)
            if block_rows > 1:
                scale = scale.repeat_interleave(block_rows, -2)[..., :rows, :]
            return _in_fours(x.arrange(scale).mT)

        x_grid = x.operand.field("scale").then(column_major)
        w_grid = w.operand.field("scale").then(lambda t: _in_fours(w.arrange(t)))
        x_port = transposed(matrix_port(f"{x.name}.scale", "float32", x_grid.sample))
        w_port = matrix_port(f"{w.name}.scale", "float32", w_grid.sample)
        x_scale, w_scale = self._input(x, x_port, x_grid), self._input(w, w_port, w_grid.aligned())
        a = self._dequantized(x, self._operand(x, x.data(16)), x_scale, [1, 128], "float32")
        b = self._dequantized(w, self._operand(w, w.data(16)), w_scale, [128, 128], "float32")
        return self._matmul(a, b, "float8")

    def _upcast_on_load(self, x: Side, w: Side) -> str:
        """Codes are upcast as they are loaded, which spares a pass over memory."""
        dtype = format_of(compute_dtype([x.operand.sample, w.operand.sample])).name
        values, scaled_afterwards = [], []
        for side in x, w:
            value = self._operand(side, side.data())
            if is_int4_groups(side):
                grid = side.operand.field("scale").then(side.arrange).then(Tensor.contiguous)
                port = matrix_port(f"{side.name}.scale", "float32", grid.sample)
                scale = self._input(side, port, grid.aligned())
                value = self._dequantized(side, value, scale, list(side.block()), dtype)
            elif not is_high_precision(side.operand.sample):
                (value,) = self.graph.call("identity", [value], [Port("", dtype)])
                scaled_afterwards.append(side)
            values.append(value)
        a, b = values
        return self._scaled(self._matmul(a, b, dtype), scaled_afterwards)


def _in_fours(scales: Tensor) -> Tensor:
    """cuBLASLt reads these scales four at a time, so their runs start a multiple of 4 apart."""
    width = scales.shape[-1]
    if width % 4 == 0:
        return scales.contiguous()
    return functional.pad(scales, (0, -width % 4)).contiguous()[..., :width]


def _signed(side: Side, codes: Staged) -> Staged:
    """Returns uint8 less 128, as int8. The padding stays zero."""
    if element_of(side.operand.sample).is_signed:
        return codes
    depth, width = side.depth, codes.sample.shape[-1]
    return codes.then(
        lambda t: functional.pad(t[..., :depth] ^ 128, (0, width - depth)).contiguous()
    )


def _zero_point(side: Side) -> Staged | None:
    """Returns the zero point of the `_signed` codes, as a column."""
    grid = grid_of(side.operand, "zero_point")
    if grid is None:
        return None
    shift = 0 if element_of(side.operand.sample).is_signed else 128
    return side.column(grid).then(lambda t: t.int() - shift)


def _zero_point_terms(x: Side, w: Side, x_codes: Staged, w_codes: Staged) -> list[Staged]:
    """sum((x - zx)(w - zw)) = sum(xw) - zw sum(x) - zx (sum(w) - K zw), in exact integers."""
    if not has_zero_point(x.operand.sample) and not has_zero_point(w.operand.sample):
        return []
    depth = x.depth

    def row_sums(codes: Tensor) -> Tensor:
        return codes.view(torch.int8)[..., :depth].sum(-1, keepdim=True, dtype=torch.int32)

    x_sums, w_sums = x_codes.then(row_sums), w_codes.then(row_sums)
    x_zero, w_zero = _zero_point(x), _zero_point(w)
    terms = []
    if w_zero is not None:
        terms.append(x_sums.then(lambda sums, zero: sums * -zero.mT, w_zero))
        w_sums = w_sums.then(lambda sums, zero: sums - depth * zero, w_zero)
    if x_zero is not None:
        terms.append(w_sums.then(lambda sums, zero: sums.mT * -zero, x_zero))
    return terms
