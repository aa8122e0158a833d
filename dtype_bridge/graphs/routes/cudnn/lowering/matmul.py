"""matmul and linear as cuDNN graphs.

A side is one operand, seen as [batch, rows, K], where K is the axis of the sums. A `Staged` is a
tensor that each call derives from its operands: `sample` is it on the meta device, or None if the
call leaves it out, and `then(f)` applies f to it.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from dtype_bridge.graphs.gpus import Ability, Gpu
from dtype_bridge.graphs.ops.matmul import Matmul, batch_shape
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering import epilogue
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import Side
from dtype_bridge.graphs.routes.cudnn.lowering.methods import multiplications
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products
from dtype_bridge.graphs.routes.cudnn.staging import Staged, staged_operands
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Upcast


def sides(
    operator: Matmul, a: Staged, b: Staged, names: Sequence[str] = "ab"
) -> tuple[Side, Side, tuple[int, int, int]]:
    """Returns the operands as cuDNN takes them, and the product's batch, M and N.

    `names` has the two names that a and b get in the graph, by default "a" and "b".
    """
    a_shape = a.sample.shape
    b_shape = b.sample.shape
    # The axes before the last two, broadcast together.
    batch = batch_shape(a_shape, b_shape)
    if len(b_shape) == 1:  # A vector is one column.
        k_axis = -1
        columns = 1
    elif operator.transposes_b:  # linear, whose weight is [N, K].
        k_axis = -1
        columns = b_shape[-2]
    else:  # matmul, whose b is [K, N].
        k_axis = -2
        columns = b_shape[-1]
    right = Side(names[1], b, k_axis, batch, is_weight=True)
    # If b is a single matrix, `batch=None` folds the batch of a into its rows: [2, 3, K] counts as
    # batch 1 and M = 6.
    left = Side(names[0], a, k_axis=-1, batch=batch if right.is_batched else None)
    batch_size = math.prod(left.batch or ())
    result_shape = operator.shape(a_shape, b_shape)
    rows = math.prod(result_shape) // (batch_size * columns)
    return left, right, (batch_size, rows, columns)


def _has_row_as_bias(problem: Problem, columns: int) -> bool:
    """Returns whether there is a bias with one value for each column of the result."""
    _, b = problem.factors
    bias = problem.sample_named("bias")
    if bias is None or b.ndim == 1:
        return False
    return math.prod(bias.shape) == columns and bias.shape[-1:] == (columns,)


def _should_transpose(problem: Problem, gpu: Gpu, columns: int) -> bool:
    """Returns whether the graph should compute the result's transpose, so that cuBLASLt takes it.

    Through cuDNN, cuBLASLt adds a bias with one value per row, and a layer's has one per column.
    A GPU with shape overrides needs no transpose, since cuDNN's own engines are preferred there.
    """
    if gpu.has(Ability.SHAPE_OVERRIDES) or not _has_row_as_bias(problem, columns):
        return False
    return problem.sample_named("residual") is None and problem.outputs[0].scheme is None


def _as_whole_result(
    addend: Staged, output_shape: tuple[int, ...], product_shape: tuple[int, int, int]
) -> Staged:
    """Returns an addend broadcast to the output's shape, as a contiguous [batch, M, N]."""
    batch_size, _, columns = product_shape
    if addend.sample.shape != output_shape:
        addend = addend.then(lambda t: t.expand(output_shape))
    return addend.then(lambda t: t.reshape(batch_size, -1, columns).contiguous())


def _declare_bias(problem: Problem, products: Products, bias: Staged) -> str:
    """Declares the bias as an input of the graph, and returns its name.

    cuDNN broadcasts one row or one number itself. Any other bias is expanded in torch.
    """
    _, _, columns = products.shape
    if _has_row_as_bias(problem, columns) or bias.sample.numel() == 1:
        bias = bias.then(lambda t: t.reshape(1, 1, -1).contiguous())
    else:
        bias = _as_whole_result(bias, problem.outputs[0].shape, products.shape)
    return products.broadcast("bias", bias)


def _add_epilogue(problem: Problem, products: Products, sums: str) -> None:
    """Adds activation(sums + bias) + residual, and makes that the output.

    `sums` names the product [batch, M, N], which `products` has already added to its graph.
    """
    graph = products.graph
    output = problem.outputs[0]
    _a, _b, bias, residual, out_scale = staged_operands(problem.samples)
    value = sums
    if bias.sample is not None:
        value = graph.node("add", value, _declare_bias(problem, products, bias))
    value = epilogue.add_activation(graph, problem.options, value)
    if residual.sample is not None:
        residual = _as_whole_result(residual, output.shape, products.shape)
        value = graph.node("add", value, products.broadcast("residual", residual))
    epilogue.add_outputs(graph, value, products.output_port(), problem.options, output, out_scale)


def _describe(problem: Problem, gpu: Gpu, fused: bool) -> Iterator[Description]:
    """Yields a graph for each way to multiply. Unless it is `fused`, it gives the bare sums."""
    assert isinstance(problem.operator, Matmul)
    output = problem.outputs[0]
    a, b, *_ = staged_operands(problem.samples)
    # `shape` is (batch, M, N).
    left, right, shape = sides(problem.operator, a, b)
    wants_transpose = fused and _should_transpose(problem, gpu, columns=shape[-1])
    for multiplication in multiplications(left, [right], gpu):
        if output.dtype == torch.int32 and multiplication.upcast != Upcast.NONE:
            continue  # Only the integer tensor cores give exact sums.
        graph = multiplication.blank_description()
        # Only FP8 in blocks of 128 is `cublas_only`. cuBLASLt takes its scales in just one layout,
        # so that product cannot be transposed.
        has_fixed_layout = multiplication.cublas_only
        products = Products(graph, shape, flipped=wants_transpose and not has_fixed_layout)
        sums = products.multiply(multiplication.method, left, right)
        if fused:
            _add_epilogue(problem, products, sums)
        else:
            port = products.output_port()
            epilogue.add_bare_output(graph, sums, port, problem.factors, output.shape)
        yield graph


def lower(problem: Problem, gpu: Gpu) -> Iterator[Description]:
    """Yields the graphs that compute the problem, best first."""
    return epilogue.fused_then_unfused(problem, gpu, functools.partial(_describe, problem, gpu))
