"""A call's way to its kernel: straight from the cache, unless autograd or a tracer must see it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor
from torch.autograd import forward_ad

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.gpus import current_settings, target_on
from dtype_bridge.graphs.ops.operator import Operand, Operands, Operator, Output
from dtype_bridge.graphs.runtime import selection, torch_operators
from dtype_bridge.graphs.runtime.cache import CACHE
from dtype_bridge.graphs.runtime.problem import (
    ALIGNMENT,
    Problem,
    checked_outputs,
    spec_of,
    summary,
)
from dtype_bridge.graphs.runtime.route import Run
from dtype_bridge.graphs.runtime.selection import Policy
from dtype_bridge.tensors.kernels.backends import PLAIN_TENSORS, is_tracing
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import check_tensor

_Arguments = ParamSpec("_Arguments")


class Call(NamedTuple):
    """A user's arguments, sorted out."""

    operator: Operator
    options: Any
    operands: Operands
    route: str | None = None
    strict: bool = False
    out: Operand | None = None


def check_types(operator: Operator, operands: Operands) -> None:
    for name, x in zip(operator.operands, operands, strict=True):
        is_factor = name in (operator.operands[0], *operator.weights)
        if (is_factor and not isinstance(x, QuantizedTensor)) or (not is_factor and x is not None):
            check_tensor(x, name)


def _first_run(
    operator: Operator, options: Any, operands: Operands, policy: Policy, out: Tensor | None
) -> tuple[Run, list[Operand]]:
    """Checks and runs a call that the cache lacks. Returns what to cache, and the results."""
    check_types(operator, operands)
    checked_outputs(operator, options, operands)
    device = operands[0].device
    # On any other device, looking at values would mean waiting.
    checks_values = (
        device.type == "cpu" and type(operator).check_values is not Operator.check_values
    )
    if checks_values:
        operator.check_values(options, operands)
    problem, target = Problem.of(operator, options, operands), target_on(device, operator.backend)
    prepared, results = selection.Search(problem, target, policy, operands).first_run(out)

    def checked(operands: Operands, out: Tensor | None) -> list[Operand]:
        operator.check_values(options, operands)
        return prepared(operands, out)

    return checked if checks_values else prepared, results


def run(
    operator: Operator,
    options: Any,
    operands: Operands,
    route: Any,
    strict: Any,
    out: Tensor | None = None,
) -> list[Operand] | None:
    """The results, or None if an operand is not a plain tensor that needs no gradient."""
    key: list[Any] = [operator, options, route, strict]
    recording_gradients = torch.is_grad_enabled()
    for x in operands:
        if x is None:
            key.append(None)
            continue
        data = x
        if type(x) is QuantizedTensor:
            data = x.data
            if x._links is not None and x._proxy is not None:
                return None
        elif type(x) not in PLAIN_TENSORS or (recording_gradients and x.requires_grad):
            return None
        if type(data) not in PLAIN_TENSORS or data.is_meta:
            return None
        try:
            key += data.device, spec_of(x)
        except RuntimeError:  # Sparse and nested tensors have no strides.
            return None
    device_type = operands[0].device.type
    # Autocast would narrow the accumulators of torch's operators.
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return run(operator, options, operands, route, strict, out)
    on_card = device_type == "cuda"
    if on_card:
        key += current_settings(operator.backend)
    calls, whole_key = CACHE.calls[on_card], tuple(key)
    if (prepared := calls.get(whole_key)) is not None:
        return prepared(operands, out)
    prepared, results = _first_run(operator, options, operands, Policy(route, bool(strict)), out)
    calls.keep(whole_key, prepared)
    return results


def check_out(out: Any, output: Output, device: torch.device) -> None:
    if not isinstance(out, QuantizedTensor):
        check_tensor(out, "out")
    kind = out.scheme if isinstance(out, QuantizedTensor) else out.dtype
    if (kind, tuple(out.shape), out.device) != (
        output.scheme or output.dtype,
        output.shape,
        device,
    ):
        raise ArgumentError(
            f"The result is {output.scheme or output.dtype}{list(output.shape)} on {device}, "
            f"but out is {summary(out)} on {out.device}."
        )


def is_direct(out: Any, operands: Operands) -> bool:
    """Whether a kernel may write to `out` itself."""
    if (
        type(out) not in PLAIN_TENSORS
        or not out.is_contiguous()
        or out.is_neg()
        or out.data_ptr() % ALIGNMENT
    ):
        return False
    read = [x.data if isinstance(x, QuantizedTensor) else x for x in operands if x is not None]
    return all(x.untyped_storage() is not out.untyped_storage() for x in read)


def _into(call: Call) -> list[Operand]:
    operator, options, operands, route, strict, out = call
    check_types(operator, operands)
    check_out(out, checked_outputs(operator, options, operands)[0], operands[0].device)
    if any([torch_operators.wants_gradient(x) for x in (*operands, out)]):
        raise ArgumentError(
            "No gradient flows through out=. Leave it out, or call under torch.no_grad()."
        )
    assert out is not None
    direct = not is_tracing() and is_direct(out, operands)
    results = run(operator, options, operands, route, strict, out) if direct else None  # type: ignore[arg-type]
    y, *rest = results or _results(call)
    if direct and y.data_ptr() == out.data_ptr():  # type: ignore[union-attr]
        torch.autograd.graph.increment_version(out)  # type: ignore[arg-type]
    else:
        out.copy_(y)  # type: ignore[arg-type]
    return [out, *rest]


def _results(call: Call) -> list[Operand]:
    operator, options, operands, route, strict, _ = call
    if not is_tracing():
        if forward_ad._current_level >= 0:
            raise ArgumentError("Forward-mode gradients are not supported. Use reverse mode.")
        if (results := run(operator, options, operands, route, strict)) is not None:
            return results
    check_types(operator, operands)
    return torch_operators.recorded(operator, options, operands, route, bool(strict))


def dispatch(call: Call) -> Any:
    if call.route is not None and not isinstance(call.route, str):
        raise ArgumentError(f"route is a name or None, not {call.route!r:.80}.")
    results = _results(call) if call.out is None else _into(call)
    return results[0] if len(results) == 1 else tuple(results)


def public(arguments: Callable[_Arguments, Call]) -> Callable[_Arguments, Any]:
    """Makes an operator's public function from one that sorts out its arguments."""

    @functools.wraps(arguments)
    def function(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Any:
        return dispatch(arguments(*args, **kwargs))

    return function


def register(kind: type[Operator]) -> Any:
    """Makes the operator, and the torch operator through which tracers and autograd see it."""
    operator = kind()
    torch_operators.define_for(operator, run)
    return operator
