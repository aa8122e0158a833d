"""Triton's candidates: products with a quantized weight, and attention over a cache."""

import os
from collections.abc import Iterator

from dtype_bridge.dtypes.registry import is_available
from dtype_bridge.graphs.gpus import Ability, Target
from dtype_bridge.graphs.ops.attention import Attention
from dtype_bridge.graphs.ops.norm import RmsNorm
from dtype_bridge.graphs.ops.operands import is_high_precision
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Candidate, Fusion, fusion_of

NAME = "triton"


def _can_run_on(target: Target) -> bool:
    """Returns whether it is a GPU with bfloat16, or Triton's interpreter is on in place of one."""
    if target.gpu is None:
        return os.environ.get("TRITON_INTERPRET") == "1"
    return target.gpu.has(Ability.BFLOAT16)


def _has_work_for_triton(problem: Problem) -> bool:
    """Returns whether a Triton kernel could do better here than torch's operators.

    It could for a norm, for an attention that is more than one call of torch's, and for a
    low-precision weight or keys.
    """
    if isinstance(problem.operator, RmsNorm):
        return True
    # torch's attention takes a cache, a window, a softcap or sinks only with copies or masks.
    if isinstance(problem.operator, Attention) and fusion_of(problem) != Fusion.WHOLE:
        return True
    weight_or_keys = problem.factors[1]
    return not is_high_precision(weight_or_keys)


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Yields the candidates of the Triton kernel that suits this problem, if one does."""
    if not (_can_run_on(target) and _has_work_for_triton(problem) and is_available("triton")):
        return
    # Triton is slow to import, and absent beside torch's CPU build.
    from dtype_bridge.graphs.routes.triton import attention, norm, products

    if isinstance(problem.operator, RmsNorm):
        yield from norm.candidates(problem, target)
    elif problem.products:
        yield from products.candidates(problem, target)
    elif isinstance(problem.operator, Attention) and target.gpu is not None:
        yield from attention.candidates(problem, target)
