"""grouped_linear as cuDNN graphs.

x is [rows, K], w is [experts, columns, K], and `offsets` has the row at which each expert ends.
A `Staged` is a value that each call derives from its operands: `sample` is it on the meta device,
`then(f)` applies f to it, and `value(operands)` computes it in a call.
"""

import functools
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.gpus import Gpu
from dtype_bridge.graphs.ops import buckets
from dtype_bridge.graphs.ops.experts import (
    expert_edges,
    places_on_tiles,
    tiled_height,
    zero_unrouted_rows,
)
from dtype_bridge.graphs.ops.operands import Operand, has_zero_point
from dtype_bridge.graphs.routes.cudnn.description import Description, Step
from dtype_bridge.graphs.routes.cudnn.lowering import epilogue
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import Side
from dtype_bridge.graphs.routes.cudnn.lowering.methods import (
    Method,
    Multiplication,
    multiplications,
)
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products
from dtype_bridge.graphs.routes.cudnn.staging import Staged, staged_operands
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.views import shapes, slicing


class _StagedRows(NamedTuple):
    """The input as the graph reads it, and where each expert's rows lie in it."""

    x: Staged  # [height, K]
    height: int
    starts: Staged  # The first row of each expert.
    places: Staged | None  # Where each of the caller's rows is, or None if they are not moved.


def _spread_over_tiles(x: QuantizedTensor, places: Tensor, height: int) -> QuantizedTensor:
    """Returns a matrix of `height` rows, in which row i of x, with its scales, is row `places[i]`.

    The gaps hold copies of row 0. Places [0, 1, 4] and a height of 5 give the rows 0, 1, 0, 0, 2.
    """
    row_numbers = torch.arange(len(places), dtype=places.dtype, device=places.device)
    # For each row of the result, the row of x that it is taken from.
    source_rows = row_numbers.new_zeros(height).index_put_((places,), row_numbers)
    unswizzled = shapes.with_plain_scales(x)
    return slicing.gathered(unswizzled, 0, source_rows)


def _sides(x: Staged, w: Staged) -> tuple[Side, Side]:
    """Returns the input as one matrix, and the weight as a batch of experts."""
    experts = w.sample.shape[0]
    left = Side("x", x, k_axis=-1, batch=None)
    right = Side("w", w, k_axis=-1, batch=(experts,), is_weight=True)
    return left, right


def _rows_as_given(x: Staged, offsets: Staged) -> _StagedRows:
    """Returns the input unmoved, with each expert starting where the one before it ends."""
    rows = x.sample.shape[0]
    # The edges are 0 and then each expert's end. cuDNN reads all but the last, as the starts.
    starts = offsets.then(lambda ends: expert_edges(ends, rows))
    return _StagedRows(x, height=rows, starts=starts, places=None)


def _rows_on_tiles(
    graph: Description, x: Staged, offsets: Staged, experts: int, operand_count: int
) -> _StagedRows:
    """Returns the input moved so that each expert starts a new tile of 128 rows of swizzled scales.

    The moving is added to `graph.shared`, so that it runs once per call.
    """
    rows = x.sample.shape[0]
    height = tiled_height(rows, experts)
    # A pair of tensors: each expert's new first row, and the new index of every row of x.
    starts_and_places = offsets.then(lambda ends: places_on_tiles(ends, rows))
    starts_and_places = graph.share(starts_and_places, operand_count)
    starts = starts_and_places.then(itemgetter(0))
    places = starts_and_places.then(itemgetter(1))
    spread = functools.partial(_spread_over_tiles, height=height)
    moved_x = graph.share(x.then(spread, places), operand_count)
    return _StagedRows(moved_x, height=height, starts=starts, places=places)


def _add_epilogue(problem: Problem, products: Products, sums: str, bias: Staged) -> None:
    """Adds activation(sums + each expert's bias), and makes that the output."""
    graph = products.graph
    value = sums
    if bias.sample is not None:
        # [experts, columns] becomes [experts, 1, columns].
        bias_by_expert = bias.then(lambda t: t[:, None].contiguous())
        value = graph.node("add", value, products.broadcast("bias", bias_by_expert))
    value = epilogue.add_activation(graph, problem.options, value)
    _, height, columns = products.shape
    output = problem.outputs[0]._replace(shape=(height, columns))
    port = products.output_port()
    epilogue.add_outputs(graph, value, port, problem.options, output, out_scale=None)


def _collecting_step(offsets: Staged, places: Staged | None) -> Step:
    """Returns the final step, which puts moved rows back and clears those that no expert takes.

    `places` has the graph's row for each of the caller's, or is None if no rows were moved.
    """

    def collect(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
        (y,) = buffers
        if places is not None:
            y = y.index_select(0, places.value(operands))
        # The rows from the largest offset on have no expert.
        last_end = offsets.value(operands).amax(0, keepdim=True)
        return [zero_unrouted_rows(y, last_end)]

    return collect


def _graph(problem: Problem, multiplication: Multiplication, fused: bool) -> Description:
    """Returns the graph for one way to multiply. Unless it is `fused`, it gives the bare sums.

    For block-scaled operands the graph has more rows than x, since each expert's are moved to the
    start of a tile. A final step in torch picks the true rows out again.
    """
    graph = multiplication.blank_description()
    x, w, offsets, bias = staged_operands(problem.samples)
    experts, columns, _ = w.sample.shape
    if multiplication.method is Method.BLOCK_SCALED:
        # cuDNN does not document whether an expert's scales must start on a tile, so they do.
        rows = _rows_on_tiles(graph, x, offsets, experts, operand_count=len(problem.samples))
    else:
        rows = _rows_as_given(x, offsets)

    products = Products(graph, shape=(1, rows.height, columns))
    # Once `starts` is set, `multiply` adds cuDNN's grouped product in place of a plain one.
    products.starts = graph.dense_input("starts", rows.starts, shape=(experts, 1, 1))
    left, right = _sides(rows.x, w)
    sums = products.multiply(multiplication.method, left, right)
    # None keeps cuDNN's own order of plans. They cannot be ranked by how well their tiles fit the
    # product, since that depends on how many rows each expert gets.
    graph.product = None

    if fused:
        _add_epilogue(problem, products, sums, bias)
    else:
        port = products.output_port()
        epilogue.add_bare_output(graph, sums, port, problem.factors, (rows.height, columns))
    graph.final_steps.append(_collecting_step(offsets, rows.places))
    return graph


def _works_for_experts(problem: Problem, multiplication: Multiplication) -> bool:
    """Returns whether this way to multiply works for experts too.

    Zero points do not, nor does a method that only cuBLASLt runs. An int32 output needs int8.
    """
    if multiplication.method is Method.BLOCK_SCALED:
        can_move_rows_with_their_scales = buckets.is_matrix_of_rows(problem.factors[0])
        return can_move_rows_with_their_scales
    if multiplication.method is Method.INT8:
        return not any(map(has_zero_point, problem.factors))
    return not multiplication.cublas_only and problem.outputs[0].dtype != torch.int32


def _describe(problem: Problem, gpu: Gpu, fused: bool) -> Iterator[Description]:
    """Yields a graph for each way to multiply."""
    x, w, *_ = staged_operands(problem.samples)
    left, right = _sides(x, w)
    for multiplication in multiplications(left, [right], gpu):
        if _works_for_experts(problem, multiplication):
            yield _graph(problem, multiplication, fused)


def lower(problem: Problem, gpu: Gpu) -> Iterator[Description]:
    """Yields the graphs that compute the problem, best first."""
    return epilogue.fused_then_unfused(problem, gpu, functools.partial(_describe, problem, gpu))
