"""The first-use check: a kernel runs once, and parts of its result meet the reference."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.arithmetic import reference_arithmetic
from dtype_bridge.graphs.ops.operands import (
    Operand,
    Operands,
    accumulator,
    element_of,
    is_high_precision,
    values_of,
)
from dtype_bridge.graphs.ops.parts import cut
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.seeded import seeded_operands
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import format_of

# One sum may cancel to nearly nothing, so a smaller result is computed again from other operands.
_FEWEST_VALUES = 32
_GAIN_TOLERANCE = 0.04

RunOnce = Callable[[Operands], list[Operand]]


class Sampled(NamedTuple):
    """Values from a kernel beside the reference's, flat and in float32."""

    actual: Tensor
    expected: Tensor


class _WrongResultError(Exception):
    """Says what is wrong with a kernel's result."""


def tolerance(problem: Problem, tf32: bool) -> float:
    """Returns the relative error that rounding the operands and the result explains."""
    output, factors = problem.outputs[0], problem.factors
    in_float32 = not tf32 and all(is_high_precision(x) and x.dtype.itemsize > 2 for x in factors)
    of_operands = 1e-4 if in_float32 or output.dtype == torch.int32 else 0.015
    # A part is quantized under its own scales, so its roundings are not those of the whole.
    result = format_of(output.scheme.element if output.scheme else output.dtype)
    of_result = result.eps / 2 if result.kind == "float" else 16 / result.max
    return of_operands + of_result + problem.operator.tolerance(problem.options, problem.samples)


def _check_form(problem: Problem, results: list[Operand]) -> None:
    actual = [(tuple(y.shape), y.dtype, getattr(y, "scheme", None)) for y in results]
    expected = [(output.shape, output.dtype, output.scheme) for output in problem.outputs]
    if actual != expected:
        raise _WrongResultError(f"it gave {actual} in place of {expected}")


def _check_amax(y: Operand, amax: Tensor, allowed: float) -> None:
    """It is taken before the output is rounded, and so may exceed an output that saturates."""
    values = values_of(y, y.dtype if y.dtype.itemsize > 1 else torch.bfloat16)
    largest = float(torch.linalg.vector_norm(values, math.inf))
    ceiling = element_of(y).max
    if isinstance(y, QuantizedTensor):
        level = (
            y.scale if y.global_scale is None else y.global_scale * format_of(y.scheme.scale).max
        )
        ceiling *= float(values_of(level, torch.float32).max())
    largest, claimed = min(largest, ceiling), min(float(amax), ceiling)
    if not abs(claimed - largest) <= 2 * allowed * largest:
        raise _WrongResultError(f"its amax is {claimed:.3g}, but its output reaches {largest:.3g}")


def _check_total(total: Tensor, problem: Problem, operands: Operands, allowed: float) -> None:
    summands = [operands[place] for place in problem.operator.summands]
    expected = sum(values_of(x, torch.float32) for x in summands if x is not None)
    assert isinstance(expected, Tensor)
    if not (total - expected).norm() <= allowed * expected.norm():
        raise _WrongResultError("its total is not that of its operands")


def _compare_parts(problem: Problem, operands: Operands, y: Operand) -> list[Sampled]:
    operator, output = problem.operator, problem.outputs[0]
    arithmetic = reference_arithmetic(accumulator(operator.factors(operands)))
    # A part's operands are dequantized, and so no longer say which dtype the result has.
    options = problem.options
    if options.out_dtype is None:
        dtype: object = output.dtype
        if output.scheme is not None and options.out_scheme is None:  # FP8 under `out_scale`.
            dtype = output.scheme.element
        options = options._replace(out_dtype=format_of(dtype).name)
    limit = min(format_of(output.dtype).max, format_of("float32").max)  # Equal infinities agree.
    comparisons = []
    for part in operator.parts(options, operands):
        expected = operator.compute(part.options, part.operands, arithmetic)[0]
        pair = cut(y, dict(enumerate(part.region))), expected
        flat = [values_of(values, torch.float32).clamp(-limit, limit).flatten() for values in pair]
        comparisons.append(Sampled(*flat))
    return comparisons


def _joined(comparisons: list[Sampled]) -> Sampled:
    return Sampled(*[torch.cat(values) for values in zip(*comparisons, strict=True)])


def _judge(comparison: Sampled, allowed: float) -> None:
    actual, expected = (values.cpu().double() for values in comparison)
    if torch.equal(actual, expected):
        return
    difference = actual - expected
    overall = difference.norm() / expected.norm()
    worst = difference.abs().max() / expected.abs().max()
    error = float(torch.maximum(overall, worst / 4).nan_to_num(math.inf))
    if error > allowed:
        raise _WrongResultError(
            f"its result is off by {error:.2g}, where rounding explains {allowed:.2g}"
        )
    # Coarse rounding allows a large error, but it averages out where a wrong scale does not.
    gain = float(actual @ expected / expected.square().sum())
    if not abs(gain - 1) <= _GAIN_TOLERANCE + 3 * float(overall) / math.sqrt(len(expected)):
        raise _WrongResultError(f"its result is {gain:.2f} times the right one")


def _sample(run: RunOnce, problem: Problem, operands: Operands, allowed: float) -> Sampled:
    results = run(operands)
    _check_form(problem, results)
    y, *others = results
    comparison = _joined(_compare_parts(problem, operands, y))
    if others and problem.operator.summands:
        _check_total(values_of(others[0], torch.float32), problem, operands, allowed)
    elif others:
        _check_amax(y, values_of(others[0], torch.float32), allowed)
    return comparison


def fault_on_seeded_operands(
    run: RunOnce, problem: Problem, device: torch.device, tf32: bool
) -> str | None:
    """Returns what is wrong with a kernel, if anything. It waits for the device."""
    allowed = tolerance(problem, tf32)
    rounds = math.ceil(_FEWEST_VALUES / math.prod(problem.outputs[0].shape))
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        try:
            comparisons = [
                _sample(run, problem, seeded_operands(problem, device, seed), allowed)
                for seed in range(rounds)
            ]
            _judge(_joined(comparisons), allowed)
        except _WrongResultError as error:
            return str(error)
    return None


def fault_on_own_operands(
    run: RunOnce, problem: Problem, operands: Operands, tf32: bool
) -> str | None:
    """The same on the caller's operands, for when a second set does not fit in memory."""
    allowed = tolerance(problem, tf32)
    with torch.no_grad(), torch.autocast(operands[0].device.type, enabled=False):
        try:
            comparison = _sample(run, problem, operands, allowed)
            if comparison.expected.isnan().any() or not comparison.expected.any():
                raise torch.OutOfMemoryError(
                    f"There is no memory to check the kernel for {problem} before its first use. "
                    "Free some, or make the first call on operands that give more than zeros."
                )
            _judge(comparison, allowed)
        except _WrongResultError as error:
            return str(error)
    return None
