"""The ways to multiply two operands in a cuDNN graph, for every operator that is made of products.

The order of the nodes is the one that cuDNN's cuBLASLt engine matches.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.ops.operator import compute_dtype, element_of, is_wide
from dtype_bridge.graphs.routes.cudnn.description import Description, Member, Port, dense_port
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import (
    Side,
    matrix_port,
    transposed,
    vector_layout,
)
from dtype_bridge.graphs.routes.cudnn.lowering.operands import (
    FAMILIES,
    FIRST_CARD,
    family_of,
    grid_of,
    has_zero_point,
)
from dtype_bridge.graphs.routes.cudnn.staging import Staged, constant
from dtype_bridge.graphs.runtime.route import Widening, why_emulated
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import format_of

# (element, scale type) that Blackwell's tensor cores take -> what they pair with, and their block
_BLOCK_SCALED = {
    (DataType.FLOAT8_E4M3FN, DataType.FLOAT8_E8M0FNU): ("MXFP8", 32),
    (DataType.FLOAT8_E5M2, DataType.FLOAT8_E8M0FNU): ("MXFP8", 32),
    (DataType.FLOAT4_E2M1FN, DataType.FLOAT8_E8M0FNU): ("MXFP4", 32),
    (DataType.FLOAT4_E2M1FN, DataType.FLOAT8_E4M3FN): ("NVFP4", 16),
}


class Products:
    """Adds products to a description, by the method that it is named for.

    Ports are given as the product [batch, M, N] sees them, and turned round if it is `flipped`.
    """

    def __init__(
        self, graph: Description, shape: tuple[int, int, int], flipped: bool = False
    ) -> None:
        self.graph, self.shape, self.flipped = graph, shape, flipped and not graph.cublas_only
        self.starts: str | None = None  # The first row of each expert, if the weights are experts.
        graph.product = (shape[0], shape[2], shape[1]) if self.flipped else shape

    def multiply(self, x: Side, w: Side) -> str:
        return str(getattr(self, f"_{self.graph.name}")(x, w))

    def broadcast(self, name: str, source: Staged, turned: bool = False) -> str:
        """A contiguous [batch, M or 1, N or 1]. If `turned`, it comes as [batch, N, 1]."""
        port = matrix_port(name, format_of(source.sample.dtype).name, source.sample)
        port = vector_layout(transposed(port) if turned != self.flipped else port)
        return self.graph.input(port, source.aligned())

    def output_port(self) -> Port:
        port = dense_port("out", "float32", self.shape)
        return vector_layout(transposed(port) if self.flipped else port)

    def _input(self, side: Side, port: Port, source: Staged) -> str:
        return self.graph.input(
            transposed(port) if side.is_weight != self.flipped else port, source
        )

    def _operand(self, side: Side, data: Staged, dtype: str = "", spread: bool = True) -> str:
        port = matrix_port(side.name, dtype or element_of(side.operand.sample).name, data.sample)
        if spread and port.shape[0] < self.shape[0]:  # cuBLASLt broadcasts by stride alone.
            port = port._replace(
                shape=(self.shape[0], *port.shape[1:]), strides=(0, *port.strides[1:])
            )
        return self._input(side, port, data)

    def _matmul(self, a: str, b: str, dtype: str) -> str:
        graph, compute = self.graph, "int32" if dtype == "int8" else ""
        graph.multiplies = dtype
        if self.starts is None:
            return graph.node("matmul", *((b, a) if self.flipped else (a, b)), compute=compute)
        graph.layout = (
            self.output_port()
        )  # cuDNN would give each expert's scale a batch of its own.
        if dtype == "float8":
            graph.features |= {Feature.FP8_EXPERTS}
        mode = Member("moe_grouped_matmul_mode", "NONE")
        return graph.node("moe_grouped_matmul", a, b, self.starts, compute=compute, mode=mode)

    def _dequantized(self, side: Side, data: str, scale: str, block: list[int], dtype: str) -> str:
        block = block[::-1] if side.is_weight != self.flipped else block
        return self.graph.call(
            "block_scale_dequantize", (data, scale), [Port("", dtype)], block_size=block
        )[0]

    def _scaled(
        self, value: str, sides: Sequence[Side], field: str = "scale", always: bool = False
    ) -> str:
        for side in sides:
            if scale := grid_of(side.operand, field) or (constant(1.0) if always else None):
                port = self.broadcast(f"{side.name}.{field}", side.column(scale), side.is_weight)
                value = self.graph.node("mul", value, port)
        return value

    def _dense(self, *sides: Side) -> str:
        dtype = compute_dtype([side.operand.sample for side in sides])
        a, b = (self._operand(wide := side.widened(dtype), wide.data()) for side in sides)
        return self._matmul(a, b, format_of(dtype).name)

    def _fp8(self, *sides: Side) -> str:
        a, b = (self._operand(side, side.data(16)) for side in sides)
        return self._scaled(self._matmul(a, b, "float8"), sides, always=self.starts is None)

    def _int8(self, *sides: Side) -> str:
        codes = [_signed(side, side.data(16)) for side in sides]
        a, b = (self._operand(*pair, "int8") for pair in zip(sides, codes, strict=True))
        value = self._matmul(a, b, "int8")
        if any(has_zero_point(side.operand.sample) for side in sides):
            # sum((a - za)(b - zb)) = sum(ab) - zb sum(a) - za (sum(b) - K zb), in exact integers
            depth = sides[0].depth
            sums = [x.then(lambda t: _row_sums(t, depth)) for x in codes]
            za, zb = map(_zero_point, sides)
            terms = []
            if zb:
                terms.append(sums[0].then(lambda s, z: s * -z.mT, zb))
                sums[1] = sums[1].then(lambda s, z: s - depth * z, zb)
            if za:
                terms.append(sums[1].then(lambda s, z: s.mT * -z, za))
            for index, term in enumerate(terms):
                port = self.broadcast(
                    f"{sides[1].name}.offset{index}", term.then(Tensor.contiguous)
                )
                value = self.graph.node("add", value, port, compute="int32")
        return self._scaled(value, sides)

    def _block_scaled(self, *sides: Side) -> str:
        values = []
        for side in sides:
            block = _BLOCK_SCALED[
                side.operand.sample.scheme.element, side.operand.sample.scheme.scale
            ][1]
            data = self._operand(side, side.data(32), spread=False)
            scale = self._input(side, *side.tiles(block))
            values.append(self._dequantized(side, data, scale, [1, block], "float32"))
        value = self._matmul(values[0], values[1], "block-scaled")
        first, second = (grid_of(side.operand, "global_scale") for side in sides)
        if first and second and first.sample.dim() == second.sample.dim() == 0:
            # cuBLASLt takes one factor here, and not two.
            both = self.graph.scalar(
                f"{sides[1].name}.global_scale", first.then(torch.mul, second), 3
            )
            return self.graph.node("mul", value, both)
        return self._scaled(value, sides, "global_scale")

    def _fp8_blocks(self, left: Side, right: Side) -> str:
        """1 x 128 blocks against 128 x 128, in the one layout of scales that cuBLASLt takes."""
        rows, height = left.operand.sample.shape[-2:-1] or (1,), left.block()[0]

        def by_column(scale: Tensor) -> Tensor:
            scale = torch.atleast_2d(scale)
            scale = scale.repeat_interleave(height, -2)[..., : rows[0], :] if height > 1 else scale
            return _in_fours(left.arrange(scale).mT)

        of_a = left.operand.field("scale").then(by_column)
        of_b = right.operand.field("scale").then(lambda t: _in_fours(right.arrange(t)))
        scale_a = self._input(
            left, transposed(matrix_port(f"{left.name}.scale", "float32", of_a.sample)), of_a
        )
        scale_b = self._input(
            right, matrix_port(f"{right.name}.scale", "float32", of_b.sample), of_b.aligned()
        )
        a, b = (
            self._dequantized(side, self._operand(side, side.data(16)), scale, block, "float32")
            for side, scale, block in ((left, scale_a, [1, 128]), (right, scale_b, [128, 128]))
        )
        return self._matmul(a, b, "float8")

    def _widened_inside(self, *sides: Side) -> str:
        """Narrow codes are widened as they are loaded, which spares a pass over memory."""
        name = format_of(compute_dtype([side.operand.sample for side in sides])).name
        values, outer = [], []
        for side in sides:
            value = self._operand(side, side.data())
            if _is_int4_groups(side):
                grid = side.operand.field("scale").then(side.arrange).then(Tensor.contiguous)
                scale = self._input(
                    side, matrix_port(f"{side.name}.scale", "float32", grid.sample), grid.aligned()
                )
                value = self._dequantized(side, value, scale, list(side.block()), name)
            elif not is_wide(side.operand.sample):
                (value,) = self.graph.call("identity", [value], [Port("", name)])
                outer.append(side)
            values.append(value)
        return self._scaled(self._matmul(values[0], values[1], name), outer)


def _in_fours(scales: Tensor) -> Tensor:
    """cuBLASLt reads these scales four at a time, so their runs start a multiple of 4 apart."""
    width = scales.shape[-1]
    if width % 4 == 0:
        return scales.contiguous()
    return functional.pad(scales, (0, -width % 4)).contiguous()[..., :width]


def _signed(side: Side, codes: Staged) -> Staged:
    """uint8 less 128, as int8. The padding stays zero."""
    if element_of(side.operand.sample).is_signed:
        return codes
    depth, width = side.depth, codes.sample.shape[-1]
    return codes.then(
        lambda t: functional.pad(t[..., :depth] ^ 128, (0, width - depth)).contiguous()
    )


def _row_sums(codes: Tensor, depth: int) -> Tensor:
    return codes.view(torch.int8)[..., :depth].sum(-1, keepdim=True, dtype=torch.int32)


def _zero_point(side: Side) -> Staged | None:
    grid = grid_of(side.operand, "zero_point")
    shift = 0 if element_of(side.operand.sample).is_signed else 128
    return grid and side.column(grid).then(lambda t: t.int() - shift)


def _block_family(side: Side) -> str | None:
    """A block that is a whole number of the hardware's own counts too: its scale is repeated."""
    q = side.operand.sample
    if not isinstance(q, QuantizedTensor) or not q.scheme.block:
        return None
    family, block = _BLOCK_SCALED.get((q.scheme.element, q.scheme.scale), (None, 1))
    axes, (rows, depth) = axes_of(q.axis), side.block()
    along_k = axes[-1] == side.k_axis % q.ndim and (len(axes) == 1 or len(q.scheme.block) == 2)
    return family if along_k and rows and (depth == -1 or depth % block == 0) else None


def _float32_blocks(side: Side) -> tuple[int, int] | None:
    q = side.operand.sample
    plain = isinstance(q, QuantizedTensor) and q.scheme.scale == DataType.FLOAT32
    return side.block() if plain and not q.scheme.zero_point else None


def _is_int4_groups(side: Side) -> bool:
    is_int4 = element_of(side.operand.sample).name == "int4" and not side.is_batched
    return (
        is_int4 and side.is_weight and side.depth % 128 == 0 and _float32_blocks(side) == (1, 128)
    )


def _are_fp8_blocks(a: Side, b: Side) -> bool:
    fp8 = all(FAMILIES.get(element_of(side.operand.sample).name) == "FP8" for side in (a, b))
    blocks = _float32_blocks(a) in ((1, 128), (128, 128)) and _float32_blocks(b) == (128, 128)
    whole = not b.is_batched and not any(size % 128 for size in b.operand.sample.shape[-2:])
    return fp8 and blocks and whole and b.operand.sample.ndim > 1


def _native_method(x: Side, w: Side, card: int) -> tuple[str, str] | None:
    """The method, and what it multiplies in."""
    if is_wide(x.operand.sample) and is_wide(w.operand.sample):
        return "dense", element_of(x.operand.sample).name
    family, other = (family_of(side.operand.sample, [side.k_axis]) for side in (x, w))
    if family and family == other:
        return (family.lower(), family) if card >= FIRST_CARD[family] else None
    if (family := _block_family(x)) and family == _block_family(w):
        return ("block_scaled", family) if card >= FIRST_CARD["block-scaled"] else None
    return ("fp8_blocks", "block FP8") if card // 100 == 9 and _are_fp8_blocks(x, w) else None


def _can_be_loaded(side: Side) -> bool:
    operand = side.operand.sample
    narrow = (
        family_of(operand, [side.k_axis]) and side.depth % 16 == 0 and not has_zero_point(operand)
    )
    return bool(is_wide(operand) or _is_int4_groups(side) or narrow)


def methods(x: Side, weights: Sequence[Side], card: int) -> Iterator[Description]:
    """An empty description for each method that takes x with all these weights, best first."""
    factors = [side.operand.sample for side in (x, *weights)]
    native, *others = {_native_method(x, w, card) for w in weights}
    if native is not None and not others:
        reason = f"The card multiplies in {native[1]}."
        yield Description(native[0], Widening.NONE, reason, cublas_only=native[0] == "fp8_blocks")
    if not all(map(is_wide, factors)):
        if all(map(_can_be_loaded, (x, *weights))) and compute_dtype(factors).itemsize == 2:
            yield Description("widened_inside", Widening.IN_REGISTERS, why_emulated(factors))
        yield Description("dense", Widening.IN_MEMORY, why_emulated(factors))
