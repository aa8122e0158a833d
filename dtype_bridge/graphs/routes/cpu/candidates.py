"""The CPU route's candidates, best first."""

from collections.abc import Iterator

import torch

from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.ops.attention import ATTENTION
from dtype_bridge.graphs.ops.conv import CONV
from dtype_bridge.graphs.ops.norm import RmsNorm
from dtype_bridge.graphs.ops.operands import accumulator
from dtype_bridge.graphs.routes.cpu import attention, convolution, integers, norm, weight_only
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Candidate

NAME = "cpu"


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Yields the native kernels' candidates, unless the problem is in float64 or off the CPU.

    A problem is an operator with its operands' types and shapes, and a candidate is one method for
    it. Convolutions, attention, norms and products with a weight have some. Others have none.
    """
    is_cpu = target.gpu is None and target.device is not None and target.device.type == "cpu"
    # The sums of float64 or of plain int8 operands are kept in float64.
    needs_float64 = torch.float64 in (accumulator(problem.factors), problem.outputs[0].dtype)
    if not is_cpu or needs_float64:
        return
    if problem.operator is CONV:
        yield from convolution.candidates(problem)
    elif problem.operator is ATTENTION:
        yield from attention.candidates(problem)
    elif isinstance(problem.operator, RmsNorm):  # LayerNorm is a subclass.
        yield from norm.candidates(problem)
    elif problem.products:
        yield from integers.candidates(problem)
        yield from weight_only.candidates(problem)
