"""matmul and linear as cuDNN graphs."""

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


def sides(
    operator: Matmul, a: Staged, b: Staged, names: Sequence[str] = "ab"
) -> tuple[Side, Side, tuple[int, int, int]]:
    """Returns the operands as cuDNN takes them, and the product's batch, M and N."""
    a_shape, b_shape = a.sample.shape, b.sample.shape
    batch = batch_shape(a_shape, b_shape)
    if len(b_shape) == 1:
        k_axis, columns = -1, 1
    elif operator.transposes_b:
        k_axis, columns = -1, b_shape[-2]
    else:
        k_axis, columns = -2, b_shape[-1]
    right = Side(names[1], b, k_axis, batch, is_weight=True)
    left = Side(names[0], a, -1, batch if right.is_batched else None)
    entries = math.prod(left.batch or ())
    rows = math.prod(operator.shape(a_shape, b_shape)) // (entries * columns)
    return left, right, (entries, rows, columns)


def _describe(problem: Problem, gpu: Gpu, fused: bool) -> Iterator[Description]:
    assert isinstance(problem.operator, Matmul)
    options, output = problem.options, problem.outputs[0]
    a, b, bias, residual, out_scale = staged_operands(problem.samples)
    left, right, shape = sides(problem.operator, a, b)
    entries, _, columns = shape
    has_bias, has_residual = bias.sample is not None, residual.sample is not None
    bias_is_row = has_bias and b.sample.ndim > 1 and bias.sample.numel() == columns
    bias_is_row = bias_is_row and bias.sample.shape[-1:] == (columns,)
    # cuBLASLt takes a bias for each row only, so this product is posed transposed. It matters only
    # where cuDNN's own engines take no shape overrides, and so do not come first anyway.
    flips = fused and bias_is_row and not has_residual and output.scheme is None
    flips = flips and not gpu.has(Ability.SHAPE_OVERRIDES)

    def spread(addend: Staged) -> Staged:
        if addend.sample.shape != output.shape:
            addend = addend.then(lambda t: t.expand(output.shape))
        return addend.then(lambda t: t.reshape(entries, -1, columns).contiguous())

    for multiplication in multiplications(left, [right], gpu):
        if output.dtype == torch.int32 and multiplication.upcast:
            continue
        graph = multiplication.blank_description()
        products = Products(graph, shape, flipped=flips and not multiplication.cublas_only)
        value = products.multiply(multiplication.method, left, right)
        port = products.output_port()
        if not fused:
            epilogue.add_bare_output(graph, value, port, problem.factors, output.shape)
            yield graph
            continue
        if has_bias:
            is_flat = bias_is_row or bias.sample.numel() == 1
            added = (
                bias.then(lambda t: t.reshape(1, 1, -1).contiguous()) if is_flat else spread(bias)
            )
            value = graph.node("add", value, products.broadcast("bias", added))
        value = epilogue.add_activation(graph, options, value)
        if has_residual:
            value = graph.node("add", value, products.broadcast("residual", spread(residual)))
        epilogue.add_outputs(graph, value, port, options, output, out_scale)
        yield graph


def lower(problem: Problem, gpu: Gpu) -> Iterator[Description]:
    return epilogue.fused_then_unfused(problem, gpu, functools.partial(_describe, problem, gpu))
