"""Sends a call to its kernel: directly, unless autograd or a tracer must see it."""

from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import is_in_forward_mode
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.operands import Operand, Operands, data_of
from dtype_bridge.graphs.ops.operator import Call, Output
from dtype_bridge.graphs.runtime import eager, torch_operators
from dtype_bridge.graphs.runtime.problem import ALIGNMENT, checked_outputs, summary
from dtype_bridge.tensors.kernels.backends import PLAIN_TENSORS, is_tracing
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import check_tensor

# The output, or with `return_amax` a pair of it and its amax.
Result = Tensor | QuantizedTensor | tuple[Tensor | QuantizedTensor, Tensor]


def check_out(out: Operand, output: Output, device: torch.device) -> None:
    """Checks that `out` has the type, shape and device of the result."""
    if not isinstance(out, QuantizedTensor):
        check_tensor(out, "out")
    kind = out.scheme if isinstance(out, QuantizedTensor) else out.dtype
    wanted_kind = output.scheme or output.dtype
    if kind != wanted_kind or tuple(out.shape) != output.shape or out.device != device:
        raise ArgumentError(
            f"The result is {wanted_kind}{list(output.shape)} on {device}, "
            f"but out is {summary(out)} on {out.device}."
        )


def directly_writable(out: Operand | None, operands: Operands) -> Tensor | None:
    """Returns `out` if a kernel may write to it itself, and else None.

    It has to be a dense, aligned Tensor or Parameter that shares no memory with an operand. A
    lazily negated view will not do, since its memory does not hold its values.
    """
    if not isinstance(out, Tensor) or type(out) not in PLAIN_TENSORS:
        return None
    if not out.is_contiguous() or out.is_neg() or out.data_ptr() % ALIGNMENT != 0:
        return None
    storages = [data_of(x).untyped_storage() for x in operands if x is not None]
    shares_memory = any(storage is out.untyped_storage() for storage in storages)
    return None if shares_memory else out


def copied_into(out: Operand, y: Operand) -> Operand:
    """Copies a result into `out`, which is of the same kind, and returns `out`."""
    if isinstance(out, QuantizedTensor):  # The two cases differ only for the type checker.
        return out.copy_(y)
    assert isinstance(y, Tensor)
    return out.copy_(y)


def _results(call: Call) -> list[Operand]:
    """Returns a call's results: eagerly if it can, and else through its torch operator.

    Raises ArgumentError under forward-mode autograd.
    """
    operator, options, operands, route, strict, _ = call
    if not is_tracing():
        if is_in_forward_mode():
            raise ArgumentError("Forward-mode gradients are not supported. Use reverse mode.")
        # `eager.run` gives None if an operand needs a gradient, is on meta, or is of a subclass.
        if (results := eager.run(operator, options, operands, route, strict)) is not None:
            return results
    # Eager calls check their own types. This one is traced, or `eager.run` has declined it.
    operator.check_types(operands)
    return torch_operators.recorded(call)  # Runs it so that autograd and tracers see it.


def _results_in(out: Operand, call: Call) -> list[Operand]:
    """Runs a call, and returns its results with the first one written to `out`.

    Raises ArgumentError if `out` does not fit the result, or if a gradient is wanted.
    """
    operator, options, operands, route, strict, _ = call
    operator.check_types(operands)
    first_output = checked_outputs(operator, options, operands)[0]  # Its shape and type.
    check_out(out, first_output, operands[0].device)
    if any([torch_operators.wants_gradient(x) for x in (*operands, out)]):
        raise ArgumentError(
            "No gradient flows through out=. Leave it out, or call under torch.no_grad()."
        )

    # This is `out` if a kernel may write to it. If it is None, the result is copied into `out`.
    direct_out = None if is_tracing() else directly_writable(out, operands)
    results = None
    if direct_out is not None:
        results = eager.run(operator, options, operands, route, strict, direct_out)
    if results is None:  # The call cannot run eagerly into `out`.
        results = _results(call)

    y, *other_results = results
    # A kernel may ignore `direct_out`, and return a tensor of its own.
    if direct_out is not None and data_of(y).data_ptr() == direct_out.data_ptr():
        # The kernel wrote to it outside torch, so autograd has to be told that it changed.
        torch.autograd.graph.increment_version(direct_out)
    else:
        copied_into(out, y)
    return [out, *other_results]


def dispatch(call: Call) -> Any:
    """Runs a call, and returns its output, or a tuple if it has more, such as (output, amax)."""
    if call.route is not None and not isinstance(call.route, str):
        raise ArgumentError(f"route is a name or None, not {call.route!r:.80}.")
    results = _results(call) if call.out is None else _results_in(call.out, call)
    return results[0] if len(results) == 1 else tuple(results)
