"""The ways to run a matmul in cuDNN, best first.

The order of the nodes is the one that cuDNN's cuBLASLt engine matches.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.problem import (
    Operands,
    Options,
    Output,
    batch_shape,
    compute_dtype,
    element_of,
    is_wide,
)
from dtype_bridge.graphs.routes.cudnn.description import Description, Port, dense_strides
from dtype_bridge.graphs.routes.cudnn.matrices import Side, matrix_port, transposed
from dtype_bridge.graphs.routes.cudnn.operands import (
    FAMILIES,
    FIRST_CARD,
    family_of,
    has_zero_point,
    scale_of,
    why_emulated,
)
from dtype_bridge.graphs.routes.cudnn.staging import Staged, constant_one, staged_operands
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import format_of

# (element, block, scale type) that Blackwell's tensor cores take -> what they pair with
_BLOCK_SCALED = {
    (DataType.FLOAT8_E4M3FN, 32, DataType.FLOAT8_E8M0FNU): "MXFP8",
    (DataType.FLOAT8_E5M2, 32, DataType.FLOAT8_E8M0FNU): "MXFP8",
    (DataType.FLOAT4_E2M1FN, 32, DataType.FLOAT8_E8M0FNU): "MXFP4",
    (DataType.FLOAT4_E2M1FN, 16, DataType.FLOAT8_E4M3FN): "NVFP4",
}


class _Matmul:
    """Builds one description. Ports are given as the product [batch, M, N] sees them."""

    def __init__(
        self, options: Options, samples: Operands, output: Output, status: str, reason: str
    ) -> None:
        a, b, self.bias, self.out_scale = staged_operands(samples)
        self.options, self.shape = options, output.shape
        self.graph = Description(status, reason, output)
        self.sides = _sides(options, a, b)
        k_axis, batch = self.sides[1].k_axis, self.sides[0].batch
        columns = b.sample.shape[-3 - k_axis] if b.sample.ndim > 1 else 1
        entries = math.prod(batch or ())
        self.product = entries, math.prod(output.shape) // (entries * columns), columns
        bias = self.bias.sample
        self.bias_is_row = bias is not None and b.sample.ndim > 1 and bias.shape[-1:] == (columns,)
        self.bias_is_row = self.bias_is_row and bias.numel() == columns
        # cuBLASLt takes a bias for each row only, so such a product is posed as its transpose.
        self.flipped = self.bias_is_row

    def _input(self, port: Port, source: Staged, is_b: bool = False) -> str:
        return self.graph.input(transposed(port) if is_b != self.flipped else port, source)

    def _broadcast(self, name: str, source: Staged, is_b: bool = False) -> str:
        """A contiguous [batch, M or 1, N or 1]. That of b comes as [batch, N, 1]."""
        port = matrix_port(name, format_of(source.sample.dtype).name, source.sample)
        port = _vector_layout(transposed(port) if is_b != self.flipped else port)
        return self.graph.input(port, source.aligned())

    def _operand(self, side: Side, data: Staged, dtype: str = "", spread: bool = True) -> str:
        port = matrix_port(side.name, dtype or element_of(side.operand.sample).name, data.sample)
        if spread and port.shape[0] < self.product[0]:  # cuBLASLt broadcasts by stride alone.
            port = port._replace(shape=(self.product[0], *port.shape[1:]))
            port = port._replace(strides=(0, *port.strides[1:]))
        return self._input(port, data, side.name == "b")

    def _multiply(self, a: str, b: str, dtype: str) -> str:
        self.graph.operand_dtype = dtype
        compute = "int32" if dtype == "int8" else ""
        return self.graph.node("matmul", *((b, a) if self.flipped else (a, b)), compute=compute)

    def _dequantized(self, side: Side, data: str, scale: str, block: list[int], dtype: str) -> str:
        block = block[::-1] if (side.name == "b") != self.flipped else block
        return self.graph.node("block_scale_dequantize", data, scale, dtype=dtype, block_size=block)

    def _scaled(self, value: str, always: bool) -> str:
        for side in self.sides:
            if scale := scale_of(side.operand) or (constant_one() if always else None):
                port = self._broadcast(f"{side.name}.scale", side.column(scale), side.name == "b")
                value = self.graph.node("mul", value, port)
        return value

    def _conclude(self, value: str) -> Description:
        if self.bias.sample is not None:
            shape, product = self.shape, self.product
            if self.bias_is_row or self.bias.sample.numel() == 1:
                bias = self.bias.then(lambda t: t.reshape(1, 1, -1).contiguous())
            else:
                bias = self.bias.then(lambda t: t.expand(shape).reshape(product).contiguous())
            value = self.graph.node("add", value, self._broadcast("bias", bias))
        dtype = format_of(self.graph.output.dtype).name
        port = Port("out", dtype, self.product, dense_strides(self.product, range(3)))
        port = _vector_layout(transposed(port) if self.flipped else port)
        self.graph.conclude(self.options, value, port, self.out_scale)
        return self.graph

    def dense(self, dtype: torch.dtype) -> Description:
        sides = [side.widened(dtype) for side in self.sides]
        a, b = (self._operand(side, side.data()) for side in sides)
        return self._conclude(self._multiply(a, b, format_of(dtype).name))

    def fp8(self) -> Description:
        a, b = (self._operand(side, side.data(16)) for side in self.sides)
        return self._conclude(self._scaled(self._multiply(a, b, "float8"), always=True))

    def int8(self) -> Description:
        codes = [_signed(side, side.data(16)) for side in self.sides]
        a, b = (self._operand(*pair, "int8") for pair in zip(self.sides, codes, strict=True))
        value = self._multiply(a, b, "int8")
        if any(has_zero_point(side.operand.sample) for side in self.sides):
            # sum((a - za)(b - zb)) = sum(ab) - zb sum(a) - za (sum(b) - K zb), in exact integers
            depth = self.sides[0].depth
            sums = [x.then(lambda t: _row_sums(t, depth)) for x in codes]
            za, zb = map(_zero_point, self.sides)
            terms = []
            if zb:
                terms.append(sums[0].then(lambda s, z: s * -z.mT, zb))
                sums[1] = sums[1].then(lambda s, z: s - depth * z, zb)
            if za:
                terms.append(sums[1].then(lambda s, z: s.mT * -z, za))
            for index, term in enumerate(terms):
                port = self._broadcast(f"offset{index}", term.then(Tensor.contiguous))
                value = self.graph.node("add", value, port, compute="int32")
        return self._conclude(self._scaled(value, always=False))

    def block_scaled(self) -> Description:
        values, seconds = [], []
        for side in self.sides:
            is_b = side.name == "b"
            data = self._operand(side, side.data(32), spread=False)
            scale = self._input(*side.tiles(once=is_b), is_b)
            values.append(self._dequantized(side, data, scale, list(side.block()), "float32"))
            if side.operand.sample.global_scale is not None:
                seconds.append(side.operand.field("global_scale"))
        value = self._multiply(values[0], values[1], "block-scaled")
        if seconds:  # cuBLASLt takes one factor here, and not two.
            both = seconds[0].then(torch.mul, seconds[1]) if len(seconds) == 2 else seconds[0]
            value = self.graph.node("mul", value, self.graph.scalar("global_scale", both, 3))
        return self._conclude(value)

    def fp8_blocks(self) -> Description:
        """1 x 128 blocks against 128 x 128, in the one layout of scales that cuBLASLt takes."""
        self.graph.cublas_only, self.flipped = True, False
        left, right = self.sides
        rows, height = left.operand.sample.shape[-2:-1] or (1,), left.block()[0]

        def by_column(scale: Tensor) -> Tensor:
            scale = torch.atleast_2d(scale).repeat_interleave(height, -2)[..., : rows[0], :]
            return left.arrange(scale).mT.clone(memory_format=torch.contiguous_format)

        of_a = left.operand.field("scale").then(by_column)
        of_b = right.operand.field("scale").then(lambda t: right.arrange(t).contiguous()).aligned()
        scale_a = self._input(transposed(matrix_port("a.scale", "float32", of_a.sample)), of_a)
        scale_b = self._input(matrix_port("b.scale", "float32", of_b.sample), of_b, True)
        a, b = (
            self._dequantized(side, self._operand(side, side.data(16)), scale, block, "float32")
            for side, scale, block in ((left, scale_a, [1, 128]), (right, scale_b, [128, 128]))
        )
        return self._conclude(self._multiply(a, b, "float8"))

    def widened_inside(self, dtype: torch.dtype) -> Description:
        """Narrow codes are widened as they are loaded, which spares a pass over memory."""
        name, values, outer = format_of(dtype).name, [], []
        for side in self.sides:
            if is_wide(side.operand.sample):
                values.append(self._operand(side, side.data()))
            elif _is_int4_groups(side):
                grid = side.operand.field("scale").then(side.arrange).then(Tensor.contiguous)
                port = matrix_port("b.scale", "float32", grid.sample)
                data, scale = (
                    self._operand(side, side.data()),
                    self._input(port, grid.aligned(), True),
                )
                values.append(self._dequantized(side, data, scale, list(side.block()), name))
            else:
                values.append(
                    self.graph.node("identity", self._operand(side, side.data()), dtype=name)
                )
                outer.append(side)
        self.sides = outer
        return self._conclude(self._scaled(self._multiply(values[0], values[1], name), False))


def _vector_layout(port: Port) -> Port:
    """A contiguous row or column is declared row-major, which cuDNN's epilogues expect."""
    is_vector = 1 in port.shape[1:]
    return port._replace(strides=dense_strides(port.shape, range(3))) if is_vector else port


def _sides(options: Options, a: Staged, b: Staged) -> list[Side]:
    k_axis = -1 if options.kind == "linear" or b.sample.ndim == 1 else -2
    batch = batch_shape(a.sample.shape, b.sample.shape)
    right = Side("b", b, k_axis, batch)
    return [Side("a", a, -1, batch if right.is_batched else None), right]


def _signed(side: Side, codes: Staged) -> Staged:
    """uint8 less 128, as int8. The padding stays zero."""
    if element_of(side.operand.sample).is_signed:
        return codes
    depth, width = side.depth, codes.sample.shape[-1]
    return codes.then(
        lambda t: torch.nn.functional.pad(t[..., :depth] ^ 128, (0, width - depth)).contiguous()
    )


def _row_sums(codes: Tensor, depth: int) -> Tensor:
    return codes.view(torch.int8)[..., :depth].sum(-1, keepdim=True, dtype=torch.int32)


def _zero_point(side: Side) -> Staged | None:
    if not has_zero_point(side.operand.sample):
        return None
    shift = 0 if element_of(side.operand.sample).is_signed else 128
    return side.column(side.operand.field("zero_point")).then(lambda t: t.int() - shift)


def _block_family(side: Side) -> str | None:
    q = side.operand.sample
    if not isinstance(q, QuantizedTensor) or len(q.scheme.block) != 1 or side.block()[0] != 1:
        return None
    return _BLOCK_SCALED.get((q.scheme.element, side.block()[1], q.scheme.scale))


def _float32_blocks(side: Side) -> tuple[int, int] | None:
    q = side.operand.sample
    plain = isinstance(q, QuantizedTensor) and q.scheme.scale == DataType.FLOAT32
    return side.block() if plain and not q.scheme.zero_point else None


def _is_int4_groups(side: Side) -> bool:
    is_int4 = element_of(side.operand.sample).name == "int4" and not side.is_batched
    fits = side.name == "b" and side.depth % 128 == 0
    return is_int4 and fits and _float32_blocks(side) == (1, 128)


def _are_fp8_blocks(a: Side, b: Side) -> bool:
    fp8 = all(FAMILIES.get(element_of(side.operand.sample).name) == "FP8" for side in (a, b))
    blocks = _float32_blocks(a) in ((1, 128), (128, 128)) and _float32_blocks(b) == (128, 128)
    whole = not b.is_batched and not any(size % 128 for size in b.operand.sample.shape[-2:])
    return fp8 and blocks and whole and b.operand.sample.ndim > 1


def lower(options: Options, samples: Operands, output: Output, card: int) -> Iterator[Description]:
    """`card` is the compute capability as cuDNN counts it: 900 for an H100."""
    dtype = compute_dtype(samples)
    sides = _sides(options, *staged_operands(samples)[:2])

    def native(kind: str) -> _Matmul:
        return _Matmul(options, samples, output, "native", f"The card multiplies in {kind}.")

    if is_wide(samples.a) and is_wide(samples.b):
        yield native(format_of(dtype).name).dense(dtype)
        return
    families = [family_of(side.operand.sample, [side.k_axis]) for side in sides]
    blocks = [_block_family(side) for side in sides]
    needs = None
    if (needs := families[0]) and needs == families[1]:
        if card >= FIRST_CARD[needs]:
            yield native(needs).fp8() if needs == "FP8" else native(needs).int8()
    elif (needs := blocks[0]) and needs == blocks[1]:
        if card >= FIRST_CARD["block-scaled"]:
            yield native(needs).block_scaled()
    elif (needs := "block FP8" if _are_fp8_blocks(*sides) else None) and card == 900:
        yield native(needs).fp8_blocks()
    if output.dtype == torch.int32:
        return

    def emulated() -> _Matmul:
        reason = why_emulated(samples.a, samples.b, needs, dtype)
        return _Matmul(options, samples, output, "emulated", reason)

    loadable = [
        is_wide(side.operand.sample)
        or _is_int4_groups(side)
        or (family and side.depth % 16 == 0 and not has_zero_point(side.operand.sample))
        for side, family in zip(sides, families, strict=True)
    ]
    if all(loadable) and dtype.itemsize == 2:
        yield emulated().widened_inside(dtype)
    yield emulated().dense(dtype)
