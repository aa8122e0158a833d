"""The nodes of a product, by each method, for every operator that is made of products.

The order of the nodes is the one that cuDNN's cuBLASLt engine matches.

A side is one operand, x or w, seen as [batch, rows, K], where K is the axis of the sums. A `Staged`
is a tensor that each call derives from its operands: `sample` is it on the meta device, and
`then(f)` applies f to it. A port is a tensor's name, type, shape and strides as cuDNN is told them.
A grid is a tensor of scales or zero points. `side.data(multiple=16)` is the codes, with K padded to
a multiple of 16. A value in the graph is passed around as its name.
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

    Callers describe every tensor as for x @ w^T, which is [batch, M, N]. If `flipped`, the graph
    computes the transpose, w @ x^T, and this class transposes the ports to match.
    """

    def __init__(
        self, graph: Description, shape: tuple[int, int, int], flipped: bool = False
    ) -> None:
        """Also records the shape in `graph.product`, by which cuDNN's plans are ranked."""
        self.graph = graph
        self.shape = shape
        self.flipped = flipped
        self.starts: str | None = None  # The first row of each expert, if the weights are experts.
        batch, rows, columns = shape
        graph.product = (batch, columns, rows) if flipped else shape

    def multiply(self, method: Method, x: Side, w: Side) -> str:
        """Adds x @ w^T by this method, and returns the name of the scaled sums."""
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
        """Declares an input that is broadcast over the result, and returns its name.

        `source` is a contiguous [batch, M or 1, N or 1]. If it `is_transposed`, it is
        [batch, N, 1], as a weight's scales are, and is declared as [batch, 1, N].
        """
        port = matrix_port(name, format_of(source.sample.dtype).name, source.sample)
        _, rows, _ = port.shape
        varies_by_input_row = not is_transposed and rows > 1
        # A port that `has_rows` is resized when the graph runs on another number of input rows.
        port = port._replace(has_rows=varies_by_input_row)
        if is_transposed:
            port = transposed(port)
        return self.graph.input(self._oriented(port), source.aligned())

    def output_port(self) -> Port:
        """Returns the port of a contiguous float32 result."""
        return self._oriented(dense_port("out", "float32", self.shape)._replace(has_rows=True))

    def _oriented(self, port: Port) -> Port:
        """Returns a port [batch, M, N] as cuDNN is to see it, which is transposed if `flipped`."""
        return vector_layout(transposed(port) if self.flipped else port)

    def _is_on_the_right(self, side: Side) -> bool:
        """Returns whether it is cuDNN's right operand: the weight, or the input if `flipped`."""
        return side.is_weight != self.flipped

    def _declare_side_input(self, side: Side, port: Port, source: Staged) -> str:
        """Declares a side's codes or scales [batch, rows, K] as an input, and returns its name.

        cuDNN's right operand is [batch, K, rows], so there the port is transposed, with no copy.
        """
        port = port._replace(has_rows=not side.is_weight)
        if self._is_on_the_right(side):
            port = transposed(port)
        return self.graph.input(port, source)

    def _declare_codes(
        self, side: Side, data: Staged, dtype: str = "", repeats_over_batch: bool = True
    ) -> str:
        """Declares a side's codes, as `dtype` or else their own type, and returns their name.

        With `repeats_over_batch`, one matrix is repeated for the whole batch.
        """
        dtype = dtype or element_of(side.operand.sample).name
        port = matrix_port(side.name, dtype, data.sample)
        batch = self.shape[0]
        if repeats_over_batch and port.shape[0] < batch:
            # cuBLASLt broadcasts by stride alone, so the port gets the whole batch, at stride 0.
            port = port._replace(shape=(batch, *port.shape[1:]), strides=(0, *port.strides[1:]))
        return self._declare_side_input(side, port, data)

    def _matmul(self, x: str, w: str, dtype: str) -> str:
        """Adds the product of the values named `x` and `w`, and returns the name of the sums.

        `dtype` says what goes into the tensor cores, such as "bfloat16", "float8" or
        "block-scaled", and is recorded in the graph. For experts, the node is cuDNN's grouped
        product.
        """
        graph = self.graph
        graph.multiplies = dtype
        compute = "int32" if dtype == "int8" else ""  # "" is the graph's default float.
        if self.starts is None:  # There are no experts.
            operands = (w, x) if self.flipped else (x, w)
            return graph.node("matmul", *operands, compute=compute)
        # Without a fixed layout, cuDNN would infer a batch axis from the experts' scales.
        graph.result_layout = self.output_port()
        if dtype == "float8":
            # Plans that are known to compute this wrongly are then left out.
            graph.features |= {Feature.FP8_EXPERTS}
        # In this mode cuDNN neither gathers nor scatters rows: x is already sorted by expert.
        mode = EnumMember("moe_grouped_matmul_mode", "NONE")
        return graph.node("moe_grouped_matmul", x, w, self.starts, compute=compute, mode=mode)

    def _dequantized(self, side: Side, data: str, scale: str, block: list[int], dtype: str) -> str:
        """Adds the node that multiplies a side's codes by the scales of blocks [rows, K].

        `data` and `scale` name the inputs. It returns the name of the values, of type `dtype`.
        """
        if self._is_on_the_right(side):
            block = block[::-1]
        (values,) = self.graph.call(
            "block_scale_dequantize", (data, scale), [Port("", dtype)], block_size=block
        )
        return values

    def _times_scales(
        self, value: str, sides: Sequence[Side], field: str = "scale", always: bool = False
    ) -> str:
        """Multiplies `value` by each side's scale, and returns the name of the result.

        `field` is "scale" or "global_scale". A side that has no such scale is skipped, unless
        `always` is set: then it is multiplied by a constant 1.
        """
        for side in sides:
            scale = grid_of(side.operand, field)
            if scale is not None or always:
                # A side's scales are [batch, rows, 1]. The weight's rows are the result's columns.
                column = side.column(scale or constant(1.0))
                factor = self.broadcast(
                    f"{side.name}.{field}", column, is_transposed=side.is_weight
                )
                value = self.graph.node("mul", value, factor)
        return value

    def _dense(self, x: Side, w: Side) -> str:
        """Adds a product of high-precision values. torch dequantizes any others first."""
        dtype = compute_dtype([x.operand.sample, w.operand.sample])
        x = x.upcast(dtype)
        w = w.upcast(dtype)
        x_values = self._declare_codes(x, x.data())
        w_values = self._declare_codes(w, w.data())
        return self._matmul(x_values, w_values, format_of(dtype).name)

    def _fp8(self, x: Side, w: Side) -> str:
        """Adds a product of FP8 codes, and then their scales."""
        x_codes = self._declare_codes(x, x.data(multiple=16))
        w_codes = self._declare_codes(w, w.data(multiple=16))
        sums = self._matmul(x_codes, w_codes, "float8")
        # cuBLASLt runs only a graph that multiplies by both scales, so a missing one becomes 1.
        # It never runs experts, so their graphs need no such filler.
        has_experts = self.starts is not None
        return self._times_scales(sums, (x, w), always=not has_experts)

    def _int8(self, x: Side, w: Side) -> str:
        """Adds a product of 8-bit integers, the terms of any zero points, and then the scales."""
        # cuDNN gets int8 alone, so uint8 codes and their zero points are lowered by 128.
        x_signed = _signed_codes(x, x.data(multiple=16))
        w_signed = _signed_codes(w, w.data(multiple=16))
        x_codes = self._declare_codes(x, x_signed, "int8")
        w_codes = self._declare_codes(w, w_signed, "int8")
        sums = self._matmul(x_codes, w_codes, "int8")
        for index, term in enumerate(_zero_point_terms(x, w, x_signed, w_signed)):
            offset = self.broadcast(f"{w.name}.offset{index}", term.then(Tensor.contiguous))
            sums = self.graph.node("add", sums, offset, compute="int32")
        return self._times_scales(sums, (x, w))

    def _block_dequantized(self, side: Side) -> str:
        """Adds a side's codes and swizzled scales, as Blackwell's tensor cores read them."""
        scheme = side.operand.sample.scheme
        block_size = HARDWARE_BLOCKS[scheme.element, scheme.scale].size
        data = self._declare_codes(side, side.data(multiple=32), repeats_over_batch=False)
        scale_port, swizzled_scales = side.tiles(block_size)  # In tiles of 128 rows by 4 blocks.
        scale = self._declare_side_input(side, scale_port, swizzled_scales)
        return self._dequantized(side, data, scale, [1, block_size], "float32")

    def _block_scaled(self, x: Side, w: Side) -> str:
        """Adds a product in MXFP8, MXFP4 or NVFP4, and then any global scales."""
        # The graph says to dequantize and then multiply, which cuDNN runs as one scaled product.
        sums = self._matmul(self._block_dequantized(x), self._block_dequantized(w), "block-scaled")
        # Each is None if its side has no global scale.
        x_global = grid_of(x.operand, "global_scale")
        w_global = grid_of(w.operand, "global_scale")
        if x_global and w_global and x_global.sample.dim() == w_global.sample.dim() == 0:
            # Each is a single number. cuBLASLt takes one factor here, so torch multiplies the two.
            combined_scale = x_global.then(torch.mul, w_global)
            factor = self.graph.scalar(f"{w.name}.global_scale", combined_scale, rank=3)
            return self.graph.node("mul", sums, factor)
        return self._times_scales(sums, (x, w), "global_scale")

    def _declare_scales_by_column(self, x: Side) -> str:
        """Declares the input's float32 scales for blocks of 1 x 128, and returns their name.

        cuBLASLt reads them column-major. Scales of 128 x 128 blocks are repeated for each row.
        """
        rows = x.operand.sample.shape[-2] if x.operand.sample.ndim > 1 else 1
        block_rows, _ = x.block()  # The rows of x that share a scale: 1 or 128.

        def column_major(scale: Tensor) -> Tensor:
            """Returns the scales as [batch, blocks along K, rows], in aligned lines."""
            scale = torch.atleast_2d(scale)
            if block_rows > 1:
                scale = scale.repeat_interleave(block_rows, -2)[..., :rows, :]
            return _with_stride_in_fours(x.arrange(scale).mT)

        grid = x.operand.field("scale").then(column_major)
        # The port swaps the two axes back, to [batch, rows, blocks along K].
        port = transposed(matrix_port(f"{x.name}.scale", "float32", grid.sample))
        return self._declare_side_input(x, port, grid)

    def _declare_scales_by_row(self, side: Side, grid: Staged) -> str:
        """Declares float32 scales [batch, rows, blocks along K], and returns their name."""
        port = matrix_port(f"{side.name}.scale", "float32", grid.sample)
        return self._declare_side_input(side, port, grid.aligned())

    def _fp8_blocks(self, x: Side, w: Side) -> str:
        """Adds a product of FP8 in blocks of 128, with its scales laid out as cuBLASLt needs.

        w has blocks of 128 x 128. x has blocks of 1 x 128, or of 128 x 128, which are declared as 1
        x 128 with repeated scales.
        """
        x_scale = self._declare_scales_by_column(x)
        w_grid = w.operand.field("scale").then(lambda t: _with_stride_in_fours(w.arrange(t)))
        w_scale = self._declare_scales_by_row(w, w_grid)

        x_codes = self._declare_codes(x, x.data(multiple=16))
        x_values = self._dequantized(x, x_codes, x_scale, block=[1, 128], dtype="float32")
        w_codes = self._declare_codes(w, w.data(multiple=16))
        w_values = self._dequantized(w, w_codes, w_scale, block=[128, 128], dtype="float32")
        return self._matmul(x_values, w_values, "float8")

    def _loaded_as(self, side: Side, dtype: str) -> str:
        """Declares a side, adds any node that upcasts it to `dtype`, and returns its values' name.

        int4 in groups is dequantized. FP8 and int8 are only converted, and still lack their scales.
        """
        stored = self._declare_codes(side, side.data())
        if is_high_precision(side.operand.sample):
            return stored
        if is_int4_groups(side):
            grid = side.operand.field("scale").then(side.arrange).then(Tensor.contiguous)
            scale = self._declare_scales_by_row(side, grid)
            return self._dequantized(side, stored, scale, list(side.block()), dtype)
        # An identity node converts to the type of its result.
        (converted,) = self.graph.call("identity", [stored], [Port("", dtype)])
        return converted

    def _upcast_on_load(self, x: Side, w: Side) -> str:
        """Adds a product whose codes are upcast on loading, which spares a pass over memory.

        The scales of int4 in groups go on before the product, and those of FP8 and int8 after it.
        """
        dtype = format_of(compute_dtype([x.operand.sample, w.operand.sample])).name
        x_values = self._loaded_as(x, dtype)
        w_values = self._loaded_as(w, dtype)
        sums = self._matmul(x_values, w_values, dtype)
        quantized_sides = [side for side in (x, w) if not is_high_precision(side.operand.sample)]
        unscaled_sides = [side for side in quantized_sides if not is_int4_groups(side)]
        return self._times_scales(sums, unscaled_sides)


def _with_stride_in_fours(scales: Tensor) -> Tensor:
    """Returns the same scales with a row stride that divides by 4, as cuBLASLt reads four at once.

    For scales [2, 6], the strides are (8, 1).
    """
    width = scales.shape[-1]
    if width % 4 == 0:
        return scales.contiguous()
    padding = -width % 4
    padded = functional.pad(scales, (0, padding)).contiguous()
    return padded[..., :width]  # This view keeps the padded stride.


def _signed_codes(side: Side, codes: Staged) -> Staged:
    """Returns a side's codes [batch, rows, padded K] as the bytes of int8.

    int8 codes stay as they are, and 128 is subtracted from uint8 ones. The padding past the true K
    stays zero, so that it adds nothing to the sums.
    """
    if element_of(side.operand.sample).is_signed:
        return codes
    depth = side.depth
    padding = codes.sample.shape[-1] - depth

    def shifted(unsigned: Tensor) -> Tensor:
        # Flipping the top bit subtracts 128, once the byte is read as int8.
        return functional.pad(unsigned[..., :depth] ^ 128, (0, padding)).contiguous()

    return codes.then(shifted)


def _signed_zero_point(side: Side) -> Staged | None:
    """Returns a side's zero points as int32 [batch, rows or 1, 1], or None if it has none.

    uint8 codes are lowered by 128 to make them int8, so their zero points are lowered alike.
    """
    grid = grid_of(side.operand, "zero_point")
    if grid is None:
        return None
    shift = 0 if element_of(side.operand.sample).is_signed else 128
    return side.column(grid).then(lambda zero_point: zero_point.int() - shift)


def _zero_point_terms(x: Side, w: Side, x_codes: Staged, w_codes: Staged) -> list[Staged]:
    """Returns what has to be added to the sums of the codes for the zero points zx and zw.

    `x_codes` and `w_codes` are signed codes [batch, rows, padded K]. There is one term for each
    operand that has a zero point, and it broadcasts over the result [batch, M, N].

    In exact integers, sum((x - zx)(w - zw)) = sum(xw) - zw sum(x) - zx (sum(w) - K zw).
    """
    if not has_zero_point(x.operand.sample) and not has_zero_point(w.operand.sample):
        return []
    depth = x.depth

    def row_sums(codes: Tensor) -> Tensor:
        return codes.view(torch.int8)[..., :depth].sum(-1, keepdim=True, dtype=torch.int32)

    x_sums = x_codes.then(row_sums)
    w_sums = w_codes.then(row_sums)
    # Sums and zero points are [batch, rows or 1, 1]. `.mT` lays the weight's along N.
    # `a.then(f, b)` is f(a, b).
    x_zero = _signed_zero_point(x)
    w_zero = _signed_zero_point(w)
    terms = []
    if w_zero is not None:
        # -zw sum(x)
        terms.append(x_sums.then(lambda sums, zero: sums * -zero.mT, w_zero))
        # From here on, `w_sums` is sum(w) - K zw.
        w_sums = w_sums.then(lambda sums, zero: sums - depth * zero, w_zero)
    if x_zero is not None:
        # -zx (sum(w) - K zw)
        terms.append(w_sums.then(lambda sums, zero: sums.mT * -zero, x_zero))
    return terms
