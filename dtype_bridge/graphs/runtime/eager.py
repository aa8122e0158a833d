"""Runs a call on plain tensors: straight from the cache, or else after a search for a kernel."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import is_any_autocast_enabled
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.graphs.ops.operator import AnyOperator, Operator
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.problem import ALIGNMENT, Problem, checked_outputs
from dtype_bridge.graphs.runtime.route import Run
from dtype_bridge.graphs.runtime.selection import Policy, Search
from dtype_bridge.tensors.kernels.backends import PLAIN_TENSORS
from dtype_bridge.tensors.quantized import QuantizedTensor


def first_run(
    operator: AnyOperator, options: object, operands: Operands, policy: Policy, out: Tensor | None
) -> tuple[Run, list[Operand]]:
    """Checks and runs a call that is not cached. Returns a function to cache, and the results.

    On the CPU, that function checks values such as offsets and lengths again at every call.
    `policy` has the caller's `route` and `strict`. A kernel may write its result to `out`, or
    ignore it.
    """
    operator.check_types(operands)
    checked_outputs(operator, options, operands)  # Raises if devices or shapes do not fit.
    device = operands[0].device
    # The base class's method checks nothing.
    has_value_checks = type(operator).check_values is not Operator.check_values
    # On any other device, looking at values would mean waiting.
    checks_values = has_value_checks and device.type == "cpu"
    if checks_values:
        operator.check_values(options, operands)
    problem = Problem.of(operator, options, operands)
    # The target is the device, with torch's settings for determinism and for this operator's TF32.
    target = gpus.target_for_device(device, operator.tf32_switch)
    # This finds the best kernel and runs it. `prepared` runs it again on operands like these.
    prepared, results = Search(problem, target, policy, operands).first_run(out)
    if not checks_values:
        return prepared, results

    def check_values_and_run(operands: Operands, out: Tensor | None) -> list[Operand]:
        operator.check_values(options, operands)
        return prepared(operands, out)

    return check_values_and_run, results


# The next two tell apart whatever `spec_of` does. Every call pays for them, so they build plain
# tuples, which benchmarks/dispatch.py shows to matter.
def _tensor_key(x: Tensor) -> Hashable:
    """Returns all that a kernel depends on in x: its dtype, layout and any lazy negation."""
    return x.dtype, x.shape, x.stride(), x.data_ptr() % ALIGNMENT != 0, x.is_neg()


def _quantized_key(q: QuantizedTensor) -> Hashable:
    """Returns all that a kernel depends on in q: its scheme, and each of its tensors' layouts.

    `_spec` has the scheme, shape and axis, which fix the shape and dtype of the codes.
    """
    data, scale, global_scale, zero_point = q.data, q.scale, q.global_scale, q.zero_point
    return (
        q._spec,
        data.stride(),
        data.data_ptr() % ALIGNMENT != 0,
        scale.shape,
        scale.stride(),
        scale.data_ptr() % ALIGNMENT != 0,
        None if global_scale is None else _tensor_key(global_scale),
        None if zero_point is None else _tensor_key(zero_point),
    )


def run(
    operator: AnyOperator,
    options: Hashable,
    operands: Operands,
    route: str | None,
    strict: bool,
    out: Tensor | None = None,
) -> list[Operand] | None:
    """Runs a call and returns its results, or returns None to leave it to a torch operator.

    It is None if an operand needs a gradient, is on meta, or is neither an ordinary strided tensor
    nor a QuantizedTensor of such. A first call is checked, and what runs it is cached.

    `route` names the one back end to use, and `strict` refuses to upcast on a GPU. A kernel may
    write its result to `out`, or ignore it.

    Every eager call runs this, so it looks at each operand and builds the key in one pass.
    """
    # First the key is built. An operand that cannot run eagerly ends the attempt.
    key: list[Hashable] = [operator, options, route, strict]
    records_gradients = torch.is_grad_enabled()
    x: Any  # What a user passed, whose type is not checked yet.
    for x in operands:
        if x is None:
            key.append(None)
        elif type(x) is QuantizedTensor:
            # A quantized tensor needs a gradient if it has a `_proxy` to receive it. `_links` holds
            # that proxy, is usually None, and is faster to read, so it is tested first.
            wants_gradient = x._links is not None and x._proxy is not None
            if wants_gradient or type(x.data) not in PLAIN_TENSORS or x.data.is_meta:
                return None
            key += x.data.device, _quantized_key(x)
        elif type(x) not in PLAIN_TENSORS or x.is_meta or (records_gradients and x.requires_grad):
            return None
        else:
            try:
                key += x.device, _tensor_key(x)
            except RuntimeError:  # Sparse and nested tensors have no strides.
                return None
    if operands[0] is None:  # A user's mistake, which the caller's checks report.
        return None

    device_type = operands[0].device.type
    # Autocast would lower the precision of torch's accumulators, so the call starts again with it
    # off. The first test is cheaper than the second, and usually false.
    if is_any_autocast_enabled() and torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return run(operator, options, operands, route, strict, out)

    is_cuda = device_type == "cuda"
    if is_cuda:
        key += gpus.current_settings(operator.tf32_switch)  # Whether TF32 and determinism are on.
    # There is one table for CUDA and one for other devices, from a key to the function to run.
    calls = CACHE.calls[is_cuda]
    whole_key = tuple(key)
    if (prepared := calls.get(whole_key)) is not None:
        return prepared(operands, out)
    policy = Policy(route, bool(strict))
    prepared, results = first_run(operator, options, operands, policy, out)
    calls.keep(whole_key, prepared)
    return results
