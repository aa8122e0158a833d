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


def candidates(problem: Problem, target: Target) -> Iterator[Candidate]:
    """Yields the candidates of the Triton kernel that suits this problem, if one does.

    The kernels are for norms, products with a quantized weight, and attention with quantized keys
    or with options that torch's lacks. They need a GPU with bfloat16, or Triton's interpreter.
    """
    is_interpreted = target.gpu is None and os.environ.get("TRITON_INTERPRET") == "1"
    has_tensor_cores = target.gpu is not None and target.gpu.has(Ability.BFLOAT16)
    if not (is_interpreted or has_tensor_cores):
        return
    is_norm = isinstance(problem.operator, RmsNorm)
    is_attention = isinstance(problem.operator, Attention)
    # torch's attention takes a cache, a window, a softcap or sinks only with copies or masks.
    is_beyond_torch = is_attention and fusion_of(problem) != Fusion.WHOLE
    if not (is_norm or is_beyond_torch):
        weight_or_keys = problem.factors[1]
        if is_high_precision(weight_or_keys):
            return
    if not is_available("triton"):
        return
    # Triton is slow to import, and absent beside torch's CPU build.
    from dtype_bridge.graphs.routes.triton import attention, norm, products

    if is_norm:
        yield from norm.candidates(problem, target)
    elif problem.products:
        yield from products.candidates(problem, target)
    elif is_attention and target.gpu is not None:
        yield from attention.candidates(problem, target)
