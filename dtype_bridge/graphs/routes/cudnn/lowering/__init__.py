"""Each operator as cuDNN graphs: one file for each, and what they share."""

from collections.abc import Callable, Iterator

from dtype_bridge.graphs.gpus import Gpu
from dtype_bridge.graphs.routes.cudnn.description import Description
from dtype_bridge.graphs.routes.cudnn.lowering import attention, conv, gated, grouped, matmul
from dtype_bridge.graphs.runtime.problem import Problem

_LOWERINGS: dict[str, Callable[[Problem, Gpu], Iterator[Description]]] = {
    "matmul": matmul.lower,
    "linear": matmul.lower,
    "gated_linear": gated.lower,
    "grouped_linear": grouped.lower,
    "conv": conv.lower,
    "conv_transpose": conv.lower,
    "attention": attention.lower,
}


def descriptions(problem: Problem, gpu: Gpu) -> Iterator[Description]:
    """Yields the graphs that compute a problem, best first."""
    lower = _LOWERINGS.get(problem.operator.name)
    return iter(()) if lower is None else lower(problem, gpu)
