"""What the two kernels for norms share: the memory for their results, and what follows them."""

import typing
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.norm import NormOperands, quantized_result
from dtype_bridge.graphs.ops.operands import Operand, Operands
from dtype_bridge.graphs.routes.quantized_results import quantizer_of
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Run
from dtype_bridge.tensors.inputs import check_static_scale
from dtype_bridge.tensors.leaves import from_leaves


class NormBuffers(NamedTuple):
    """A kernel's operands, all contiguous, and the memory that it writes."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    given_scale: Tensor | None  # The user's `out_scale`.
    total: Tensor | None  # For x + residual.
    out: Tensor  # Values, or codes.
    scales: Tensor | None  # For the scales that the kernel finds.
    own_scale: Tensor | None  # For the result's own copy of `given_scale`.


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _values_run(problem: Problem, launch: Callable[[NormBuffers], None]) -> Run:
    """Returns the run of a kernel that writes floats. Any quantizing follows as a second step."""
    output = problem.outputs[0]
    # Values that are quantized afterwards stay in float32, so that they are rounded only once.
    values_dtype = output.dtype if output.scheme is None else torch.float32

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        x, weight, bias, residual, out_scale = typing.cast(NormOperands, operands)
        total = None if residual is None else x.new_empty(output.shape)
        inputs = x.contiguous(), _contiguous(residual), _contiguous(weight), _contiguous(bias)
        values = x.new_empty(output.shape, dtype=values_dtype)
        # A hot path, so the fields go by position. The three that are None are for scales.
        launch(NormBuffers(*inputs, None, total, values, None, None))
        y = quantized_result(problem.options, values, output.dtype, out_scale)
        return [y] if total is None else [y, total]

    return run


def _quantizing_run(problem: Problem, launch: Callable[[NormBuffers], None]) -> Run:
    """Returns the run of a kernel that writes codes and scales."""
    output = problem.outputs[0]
    # The kernel does the quantizing. This only allocates the result's tensors, and has its spec.
    quantizer = quantizer_of(problem)

    def run(operands: Operands, out: Tensor | None) -> list[Operand]:
        x, weight, bias, residual, out_scale = typing.cast(NormOperands, operands)
        total = None if residual is None else x.new_empty(output.shape)
        inputs = x.contiguous(), _contiguous(residual), _contiguous(weight), _contiguous(bias)
        # The result's tensors, still unwritten: its codes, and any scales that are found.
        leaves = quantizer.blank(x)
        codes = leaves[0]
        scales = leaves[1] if quantizer.finds_scales else None
        own_scale = None
        if out_scale is not None:
            check_static_scale(out_scale)
            # The kernel copies `out_scale` here, so the result does not alias the caller's.
            own_scale = out_scale.new_empty(())
            leaves.append(own_scale)
        # A hot path, so the fields go by position.
        launch(NormBuffers(*inputs, out_scale, total, codes, scales, own_scale))
        # This wraps the written tensors as a QuantizedTensor of the result's scheme and shape.
        y = from_leaves(quantizer.request.spec, iter(leaves))
        return [y] if total is None else [y, total]

    return run


def norm_run(problem: Problem, quantizes: bool, launch: Callable[[NormBuffers], None]) -> Run:
    """Returns a run that allocates a norm's results, and calls `launch` to fill them.

    If `quantizes` is true, the kernel writes codes and scales. Otherwise it writes floats, and the
    run quantizes those afterwards if the output has a scheme. The run returns [norm], or
    [norm, x + residual] if there is a residual. It ignores `out`: the results get new memory.
    """
    if quantizes:
        return _quantizing_run(problem, launch)
    return _values_run(problem, launch)
