"""gated_linear as cuDNN graphs: two products that share their input."""

import functools
import math
from collections.abc import Iterator

from dtype_bridge.graphs.gpus import Gpu
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering import epilogue
from dtype_bridge.graphs.routes.cudnn.lowering.matrices import Side
from dtype_bridge.graphs.routes.cudnn.lowering.methods import multiplications
from dtype_bridge.graphs.routes.cudnn.lowering.products import Products
from dtype_bridge.graphs.routes.cudnn.staging import staged_operands
from dtype_bridge.graphs.runtime.problem import Problem


def _describe(problem: Problem, gpu: Gpu, fused: bool) -> Iterator[Description]:
    """Yields a graph of activation(x @ gate^T) * (x @ up^T) for each way to multiply.

    If `fused`, the graph also rounds or quantizes that value. Otherwise it leaves that to torch.
    """
    options = problem.options
    output = problem.outputs[0]
    rows = math.prod(output.shape[:-1])
    x, gate, up, out_scale = staged_operands(problem.samples)
    # A side is an operand seen as [batch, rows, K]. With `batch=None` the leading axes of x fold
    # into its rows, and with `batch=()` each weight is a single matrix.
    left = Side("x", x, k_axis=-1, batch=None)
    gate_side = Side("gate", gate, k_axis=-1, batch=(), is_weight=True)
    up_side = Side("up", up, k_axis=-1, batch=(), is_weight=True)
    for multiplication in multiplications(left, [gate_side, up_side], gpu):
        if multiplication.cublas_only:  # cuBLASLt takes one product.
            continue
        graph = multiplication.blank_description()
        products = Products(graph, shape=(1, rows, output.shape[-1]))
        gates = products.multiply(multiplication.method, left, gate_side)
        ups = products.multiply(multiplication.method, left, up_side)
        activated_gates = epilogue.add_activation(graph, options, gates)
        value = graph.node("mul", activated_gates, ups)
        port = products.output_port()
        if fused:
            epilogue.add_outputs(graph, value, port, options, output, out_scale)
        else:
            epilogue.add_bare_output(graph, value, port, problem.factors, output.shape)
        yield graph


def lower(problem: Problem, gpu: Gpu) -> Iterator[Description]:
    """Yields the graphs that compute the problem, best first."""
    return epilogue.fused_then_unfused(problem, gpu, functools.partial(_describe, problem, gpu))
