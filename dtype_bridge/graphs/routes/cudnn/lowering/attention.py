"""attention as a cuDNN graph, in 16 bits, FP8 or MXFP8.

q, k and v are [batch, heads, sequence, head size]. Each operand is held as a `Staged`, a value
that each call derives: `sample` is it on the meta device, or None if the call leaves it out, and
`then(f)` applies f to it. Such a value is the source of a graph's input, and the input's port is
its name, type, shape and strides as cuDNN is told them.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.gpus import Ability, Gpu
from dtype_bridge.graphs.ops.attention import Precision, precision_of
from dtype_bridge.graphs.ops.operands import Operand, data_of, element_of, values_of
from dtype_bridge.graphs.ops.sdpa import BOTTOM_RIGHT
from dtype_bridge.graphs.routes.cudnn.description import (
    Description,
    EnumMember,
    GraphOutput,
    Port,
    dense_port,
)
from dtype_bridge.graphs.routes.cudnn.known_faults import (
    AttentionTraits,
    attention_features,
    may_get_one_query_wrong,
)
from dtype_bridge.graphs.routes.cudnn.lowering.operands import codes_of, grid_of
from dtype_bridge.graphs.routes.cudnn.staging import Staged, constant, staged_operands
from dtype_bridge.graphs.runtime.problem import ALIGNMENT, Problem
from dtype_bridge.graphs.runtime.route import Upcast, why_native
from dtype_bridge.tensors.pages import capacity_of
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import as_bytes, format_of
from dtype_bridge.tensors.swizzle import padded_grid, swizzle_scales
from dtype_bridge.tensors.views import shapes

# Probabilities are at most 1, and are rounded to FP8 between the products.
_PROBABILITY_SCALE = 256.0


class _AttentionNode(NamedTuple):
    operation: str
    needs: Ability
    head_multiple: int  # What the sizes of the heads must divide by.
    causal_bound: str  # The attribute that says how far past the diagonal a query sees.
    amax_results: int  # How many the node gives, after the output and the statistics.


_NODES = {
    Precision.HALF: _AttentionNode("sdpa", Ability.ATTENTION, 8, "diagonal_band_right_bound", 0),
    Precision.FP8: _AttentionNode("sdpa_fp8", Ability.FP8_ATTENTION, 16, "right_bound", 2),
    Precision.MXFP8: _AttentionNode(
        "sdpa_mxfp8", Ability.MXFP8_ATTENTION, 32, "diagonal_band_right_bound", 1
    ),
}


def _plain_scales(x: Staged) -> Staged:
    """Returns an operand's block scales, unswizzled."""
    return x.then(shapes.with_plain_scales).field("scale")


def _tiles_port(name: str, grid_shape: Sequence[int]) -> Port:
    """Returns the port of MXFP8 scales [batch, heads, rows, blocks], padded to whole tiles."""
    batch, heads, rows, blocks = grid_shape
    padded_shape = (batch, heads, *padded_grid(rows, blocks))  # A tile is 128 rows by 4 blocks.
    return dense_port(f"{name}.scale", "float8_e8m0fnu", padded_shape, swizzled=True)


def _tiles_along_head(name: str, x: Staged) -> tuple[Port, Staged]:
    """Returns the port and the source of the swizzled MXFP8 scales of q or k.

    Their blocks of 32 run along the head, so the port is [batch, heads, sequence, blocks].
    """
    scale = _plain_scales(x)
    port = _tiles_port(name, scale.sample.shape)
    return port, scale.then(lambda t: swizzle_scales(as_bytes(t)))


def _tiles_along_sequence(name: str, v: Staged) -> tuple[Port, Staged]:
    """Returns the port and the source of the swizzled MXFP8 scales of v.

    Its blocks of 32 run along the sequence, so the port is [batch, heads, blocks, head size].
    """

    def swizzled(scale: Tensor) -> Tensor:
        codes = as_bytes(scale)  # [batch, heads, blocks, head size]
        missing_blocks = -codes.shape[2] % 4  # A tile is 4 blocks wide.
        whole_tiles = functional.pad(codes, (0, 0, 0, missing_blocks))
        # They are tiled as one matrix: a row for each column of v, through every head in turn.
        return swizzle_scales(whole_tiles.flatten(0, 2).mT)

    scale = _plain_scales(v)
    # Tiles have their blocks last. The port then swaps those two axes back.
    blocks_last = _tiles_port(name, scale.sample.mT.shape)
    order = 0, 1, 3, 2
    port = blocks_last._replace(
        shape=tuple(blocks_last.shape[axis] for axis in order),
        strides=tuple(blocks_last.strides[axis] for axis in order),
    )
    return port, scale.then(swizzled)


def _has_readable_strides(codes: Tensor) -> bool:
    """Returns whether the last axis has stride 1, and the others positive multiples of 16 bytes."""
    *outer_strides, head_stride = codes.stride()
    byte_strides = [stride * codes.itemsize for stride in outer_strides]
    are_aligned = all(stride > 0 and stride % ALIGNMENT == 0 for stride in byte_strides)
    return head_stride == 1 and are_aligned


def _operand_input(name: str, x: Staged) -> tuple[Port, Staged]:
    """Returns the port and the source of q, k or v.

    It is read where it lies if cuDNN takes its strides, such as a cache's, and else copied.
    """
    codes = codes_of(x)
    dense_layout = dense_port(name, element_of(x.sample).name, x.sample.shape)
    starts_aligned = codes.aligned() is codes  # `aligned` would otherwise give a copy.
    is_readable = starts_aligned and _has_readable_strides(codes.sample)
    # A contiguous tensor takes the dense port, since torch leaves the strides of its axes of size 1
    # arbitrary. `Tensor.contiguous` does not copy it.
    if is_readable and not codes.sample.is_contiguous():
        return dense_layout._replace(strides=codes.sample.stride()), codes
    return dense_layout, codes.then(Tensor.contiguous).aligned()


def _with_several_rows(q: Operand, heads: int, rows: int) -> Operand:
    """Returns q, which has one query, as [batch, heads, rows, head size].

    With fewer `heads` than q has, groups of heads become rows: [B, 8, 1, D] gives [B, 2, 4, D].
    With as many, the one row is repeated: [B, 8, 1, D] gives [B, 8, 2, D].
    """
    batch, given_heads, _, head_size = q.shape

    def with_new_rows(data: Tensor) -> Tensor:
        if heads == given_heads:
            return data.expand(batch, heads, rows, -1).contiguous()
        return data.reshape(batch, heads, rows, -1).contiguous()

    # `map_as_bytes` applies the function to 8-bit types as uint8, which torch has operators for.
    if not isinstance(q, QuantizedTensor):
        return shapes.map_as_bytes(q, with_new_rows)
    # Block scales are unswizzled, and then get the same rows as the codes.
    q = shapes.with_plain_scales(q)
    return q._with(
        data=shapes.map_as_bytes(q.data, with_new_rows),
        scale=shapes.map_as_bytes(q.scale, with_new_rows) if q.scheme.block else q.scale,
        shape=torch.Size([batch, heads, rows, head_size]),
    )


class _AttentionGraph:
    """Builds the description of an attention, which is one node."""

    def __init__(self, problem: Problem, gpu: Gpu, precision: Precision) -> None:
        """Holds q, k and v as [batch, heads, sequence, head size], and starts an empty graph."""
        self.gpu = gpu
        self.precision = precision
        self.node = _NODES[precision]
        self.options = problem.options
        self.output = problem.outputs[0]
        self.operand_count = len(problem.samples)
        staged = staged_operands(problem.samples)
        self.q, self.k, self.v, self.lengths, self.block_table, self.sinks = staged
        # How many keys one sequence has room for.
        self.capacity = capacity_of(self.k.sample.shape, self.block_table.sample)
        self.causal = self.options.causal
        self.rows_per_query = 1  # How many rows the graph has for each query.
        # The reason is what `check` reports, such as "The GPU multiplies in bfloat16."
        is_half = precision is Precision.HALF
        reason = why_native(element_of(self.q.sample).name if is_half else precision.name)
        operation = self.node.operation
        self.graph = Description(operation, Upcast.NONE, reason, multiplies=operation)

    def _traits(self) -> AttentionTraits:
        """Returns what decides which of cuDNN's known faults apply."""
        lengths = self.lengths.sample
        return AttentionTraits(
            is_fp8=self.precision is not Precision.HALF,
            queries=self.q.sample.shape[2],
            key_size=self.q.sample.shape[3],
            value_size=self.v.sample.shape[3],
            has_lengths=lengths is not None,
            # A user's lengths are [batch], and may be 0. Those that padding adds are [2, batch].
            may_be_empty=lengths is not None and lengths.dim() == 1,
            is_paged=self.block_table.sample is not None,
        )

    @property
    def _needs_more_query_rows(self) -> bool:
        """Whether there is one query, and the graph needs it as several rows.

        With one row, the FP8 kernels do not build, the MXFP8 one kills the process, and some in
        16 bits are wrong.
        """
        queries = self.q.sample.shape[2]
        if queries != 1:
            return False
        if self.precision is not Precision.HALF:
            return True
        # Turning heads into rows would change a window, which depends on the row's position, and
        # sinks, of which each head has its own.
        can_turn_heads_into_rows = self.options.window is None and self.sinks.sample is None
        return can_turn_heads_into_rows and may_get_one_query_wrong(self.gpu)

    @property
    def _named_operands(self) -> list[tuple[str, Staged]]:
        return [("q", self.q), ("k", self.k), ("v", self.v)]

    def _avoid_one_query_row(self) -> None:
        """Gives the single query several rows, since cuDNN's kernels fail on one.

        If query heads share a key head and no mask is left, they become its rows. Otherwise the row
        is repeated, and `_as_output` drops the copy.
        It replaces `q`, sets `rows_per_query`, and drops a causal mask that hides nothing.
        """
        heads = self.q.sample.shape[1]
        key_heads = self.k.sample.shape[1]
        if self.causal == BOTTOM_RIGHT:  # The one query sees every key.
            self.causal = None
        if heads > key_heads and self.causal is None:
            self.rows_per_query = heads // key_heads
            heads = key_heads
        else:
            self.rows_per_query = 2
        add_rows = functools.partial(_with_several_rows, heads=heads, rows=self.rows_per_query)
        # `share` has the new q computed once per call, though its codes and scales both read it.
        self.q = self.graph.share(self.q.then(add_rows), self.operand_count)

    def _scale_v_along_the_sequence(self) -> None:
        """Quantizes v again in blocks along the sequence, which the second product sums along.

        It replaces `v`, and adds a hint to the graph's reason.
        """
        rescaled = self.v.then(lambda v: quantize(v.dequantize(torch.float32), "mxfp8", axis=2))
        self.v = self.graph.share(rescaled, self.operand_count)
        self.graph.reason += (
            " v is scaled again along the sequence; quantize it with axis=-2 to spare that."
        )

    def _written_dtype(self) -> torch.dtype:
        """Returns the dtype that the kernel writes, from which torch makes the output's.

        A 16-bit kernel writes the dtype of q. The FP8 one writes that of q's codes, on a GPU where
        it cannot write 16 bits. Any other writes the output's if that has 16 bits, or bfloat16.
        """
        if self.precision is Precision.HALF:
            return self.q.sample.dtype
        writes_16_bits = self.gpu.has(Ability.FP8_ATTENTION_16_BIT_OUTPUT)
        if self.precision is Precision.FP8 and not writes_16_bits:
            return data_of(self.q.sample).dtype
        return self.output.dtype if self.output.dtype.itemsize == 2 else torch.bfloat16

    @property
    def _v_scale(self) -> Staged:
        """The one scale of an FP8 v, which is 1 if v is a plain tensor."""
        return grid_of(self.v) or constant(1.0)

    def _add_scales(self, writes_fp8: bool) -> list[str]:
        """Declares the scales, and returns their names in the order that the node takes them."""
        graph = self.graph
        if self.precision is Precision.HALF:
            return []
        if self.precision is Precision.MXFP8:
            return [
                graph.input(*_tiles_along_head("q", self.q)),
                graph.input(*_tiles_along_head("k", self.k)),
                graph.input(*_tiles_along_sequence("v", self.v)),
            ]
        # That leaves FP8, where each operand has one scale, or None if it is a plain tensor.
        scales = {f"{name}.scale": grid_of(x) for name, x in self._named_operands}
        # s is cuDNN's name for the probabilities.
        scales["s.scale"] = constant(1 / _PROBABILITY_SCALE)
        scales["1/s.scale"] = constant(_PROBABILITY_SCALE)
        scales["1/out.scale"] = None  # None is declared as 1.
        if writes_fp8:  # The output is a weighted mean of v's rows, so it fits under v's scale.
            scales["1/out.scale"] = self._v_scale.then(torch.reciprocal)
            graph.reason += " Its kernel rounds the output to FP8, under the scale of v."
        return [graph.scalar(name, source, rank=4) for name, source in scales.items()]

    def _add_lengths(self) -> dict[str, str]:
        """Declares how many queries and keys each sequence has, if there are lengths.

        It returns the inputs' names by the node's keywords.
        """
        lengths = self.lengths
        if lengths.sample is None:
            return {}
        if lengths.sample.dim() == 1:  # The user's lengths [batch] count only the keys.
            rows = self.q.sample.shape[2]
            capacity = self.capacity
            query_counts = lengths.then(lambda t: torch.full_like(t, rows, dtype=torch.int32))
            key_counts = lengths.then(lambda t: t.clamp(0, capacity).int().contiguous())
        else:  # Padding to a bucket gives lengths [2, batch]: of the queries, and of the keys.
            # The count of queries grows with the rows that `_avoid_one_query_row` gave each.
            rows_per_query = self.rows_per_query
            query_counts = lengths.then(
                lambda t: t[0] if rows_per_query == 1 else t[0] * rows_per_query
            )
            key_counts = lengths.then(lambda t: t[1])
        shape = self.output.shape[0], 1, 1, 1
        return {
            "seq_len_q": self.graph.dense_input("q.lengths", query_counts, shape),
            "seq_len_kv": self.graph.dense_input("k.lengths", key_counts, shape),
        }

    def _add_pages(self) -> dict[str, str]:
        """Declares any block table, and returns its name by the node's keywords.

        Its entries are clamped, so that none points outside the cache.
        """
        if self.block_table.sample is None:
            return {}
        last_page = self.k.sample.shape[0] - 1
        batch, pages_per_sequence = self.block_table.sample.shape
        clamped = self.block_table.then(lambda t: t.clamp(0, last_page).int().contiguous())
        table = self.graph.dense_input("block_table", clamped, (batch, 1, pages_per_sequence, 1))
        return {"paged_attention_k_table": table, "paged_attention_v_table": table}

    def _add_sinks(self) -> dict[str, str]:
        """Declares any sinks, and returns their name by the node's keyword."""
        if self.sinks.sample is None:
            return {}
        logits = self.sinks.then(lambda t: t.float().contiguous())
        shape = 1, self.output.shape[1], 1, 1
        return {"sink_token": self.graph.dense_input("sinks", logits, shape)}

    def _attributes(self) -> dict[str, object]:
        """Returns the node's options: the scale of the scores, and the masks."""
        head_size = self.q.sample.shape[3]
        scale = self.options.scale or head_size**-0.5
        attributes: dict[str, object] = {"attn_scale": scale, "generate_stats": False}
        if self.causal is not None:
            attributes[self.node.causal_bound] = 0  # No key past the diagonal is seen.
            attributes["diagonal_alignment"] = EnumMember("diagonal_alignment", self.causal)
        if self.lengths.sample is not None:
            attributes["use_padding_mask"] = True
        if self.options.window is not None:
            attributes["diagonal_band_left_bound"] = self.options.window
        if self.block_table.sample is not None:
            attributes["paged_attention_max_seq_len_kv"] = self.capacity
        return attributes

    def _as_output(self, buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
        """Turns what the kernel wrote into the output, in its dtype and with its own rows."""
        (y,) = buffers
        output = self.output
        is_fp8 = y.itemsize == 1
        if is_fp8:  # The kernel has quantized it with the scale of v.
            last_axis = 3
            spec = QuantizedSpec(Scheme(y.dtype), y.shape, last_axis, output.dtype)
            y = assembled(spec, y, self._v_scale.value(operands))
        y = values_of(y, output.dtype)
        # A single query was either repeated, and its copy is dropped, or had its heads turned into
        # rows, which the view turns back.
        has_copied_rows = y.numel() > math.prod(output.shape)
        if has_copied_rows:
            return [y[:, :, :1].contiguous()]
        return [y.view(output.shape)]

    def _add_node(
        self, inputs: list[str], named_inputs: dict[str, str], written_dtype: torch.dtype
    ) -> None:
        """Adds the attention node, and makes its first result the graph's output.

        If that has another shape or dtype than the caller's, a final step in torch converts it.
        """
        graph = self.graph
        written_shape = (*self.q.sample.shape[:3], self.output.shape[3])
        port = dense_port("out", format_of(written_dtype).name, written_shape)
        # The node also gives statistics and amaxes, which are declared but never read.
        statistics = Port("", "float32")
        amaxes = [dense_port("", "float32", (1, 1, 1, 1))] * self.node.amax_results
        results = [port, statistics, *amaxes]
        result_name, *_ = graph.call(
            self.node.operation, inputs, results, named_inputs, **self._attributes()
        )
        graph.outputs.append(GraphOutput(port, result_name, written_shape, written_dtype))
        if written_shape != self.output.shape or written_dtype != self.output.dtype:
            graph.final_steps.append(self._as_output)

    def described(self) -> Description:
        """Returns the whole graph.

        It adapts q and v where cuDNN needs that, declares the inputs, and adds the one node.
        """
        graph = self.graph
        if self._needs_more_query_rows:
            self._avoid_one_query_row()
        # These rule out the plans that are known to be wrong for such an attention.
        graph.features = attention_features(self._traits())
        # `axis` is the one that v's blocks run along, and axis 3 is the head size.
        has_mx_blocks_along_head = self.precision is Precision.MXFP8 and self.v.sample.axis == 3
        if has_mx_blocks_along_head:
            self._scale_v_along_the_sequence()

        qkv = [graph.input(*_operand_input(name, x)) for name, x in self._named_operands]
        named_inputs = self._add_lengths() | self._add_pages() | self._add_sinks()
        written_dtype = self._written_dtype()
        scales = self._add_scales(writes_fp8=written_dtype.itemsize == 1)
        self._add_node([*qkv, *scales], named_inputs, written_dtype)
        return graph


def _takes_options(problem: Problem, gpu: Gpu, precision: Precision) -> bool:
    """Returns whether the GPU's kernels in this precision have the problem's masks and cache.

    No kernel has a softcap. Only those in 16 bits have pages, sinks or a window.
    """
    q, _, v = problem.factors
    options = problem.options
    if options.softcap:
        return False
    if precision is Precision.HALF:
        return True
    is_paged = problem.sample_named("block_table") is not None
    has_sinks = problem.sample_named("sinks") is not None
    if is_paged or has_sinks or options.window:
        return False
    if precision is Precision.FP8:
        needs_bottom_right = options.causal == BOTTOM_RIGHT and q.shape[2] > 1
        return not needs_bottom_right or gpu.has(Ability.FP8_ATTENTION_BOTTOM_RIGHT)
    # That leaves MXFP8, where a v with blocks along the head has to be quantized again along the
    # sequence. For a cache, that would go over its whole capacity at every token.
    lengths = problem.sample_named("lengths")
    is_cache = lengths is not None and lengths.ndim == 1  # Those that padding adds are 2-D.
    is_scaled_along_head = getattr(v, "axis", None) == 3
    return not (is_cache and is_scaled_along_head)


def lower(problem: Problem, gpu: Gpu) -> Iterator[Description]:
    """Yields the one graph, if the GPU has a kernel for q, k and v as they are."""
    q, k, v = problem.factors
    # It is 16 bits, FP8 or MXFP8, or None for types that no kernel takes.
    precision = precision_of(q, k, v)
    if precision is None or not gpu.has(_NODES[precision].needs):
        return
    head_size_multiple = _NODES[precision].head_multiple
    heads_fit = q.shape[3] % head_size_multiple == 0 and v.shape[3] % head_size_multiple == 0
    if heads_fit and _takes_options(problem, gpu, precision):
        yield _AttentionGraph(problem, gpu, precision).described()
