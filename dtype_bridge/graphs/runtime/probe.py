"""The first-use check: a kernel runs once, and parts of its result meet the reference.

The reference is the operator in plain torch operations, on dequantized operands. A part is a small
region of the result, with the slices of the operands that give it. A problem is an operator with
its options and its operands' types and shapes, and its factors are the operands that it multiplies.
Seeded operands are random ones of those types and shapes. `tf32` says whether TF32 is allowed.
"""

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
_GAIN_TOLERANCE = 0.04  # How far from 1 the factor between a result and the reference may be.
# The relative error that a kernel's arithmetic may add: in float32, and in 16 bits or TF32.
_FLOAT32_ERROR = 1e-4
_HALF_PRECISION_ERROR = 0.015
_INTEGER_ERROR_STEPS = 16  # An integer result's relative error, in steps of 1 / its largest code.

RunOnce = Callable[[Operands], list[Operand]]


class Sampled(NamedTuple):
    """Values from a kernel beside the reference's, flat and in float32."""

    actual: Tensor
    expected: Tensor


class _WrongResultError(Exception):
    """Says what is wrong with a kernel's result."""


def _arithmetic_error(problem: Problem, tf32: bool) -> float:
    """Returns the relative error that a kernel may add while it multiplies and sums."""
    has_32_bits = all(is_high_precision(x) and x.dtype.itemsize > 2 for x in problem.factors)
    multiplies_in_32_bits = has_32_bits and not tf32
    sums_integers = problem.outputs[0].dtype == torch.int32  # Sums of int8 are exact.
    return _FLOAT32_ERROR if multiplies_in_32_bits or sums_integers else _HALF_PRECISION_ERROR


def _result_rounding_error(problem: Problem) -> float:
    """Returns the relative error that rounding the result to its type may add.

    The reference rounds too, but may round the other way: it is computed in small regions, and
    quantizes each under scales of its own.
    """
    output = problem.outputs[0]
    result_format = format_of(output.scheme.element if output.scheme else output.dtype)
    if result_format.kind == "float":
        return result_format.eps / 2
    # An integer's step is a share of the largest value, which may be many times a usual one.
    return _INTEGER_ERROR_STEPS / result_format.max


def tolerance(problem: Problem, tf32: bool) -> float:
    """Returns the relative error that rounding the operands and the result explains."""
    # This is 0 but for quantized attention, whose kernels round the softmax.
    operator_error = problem.operator.tolerance(problem.options, problem.samples)
    return _arithmetic_error(problem, tf32) + _result_rounding_error(problem) + operator_error


def _check_shapes_and_types(problem: Problem, results: list[Operand]) -> None:
    """Checks the number, shapes and types of the results."""
    actual = [(tuple(y.shape), y.dtype, getattr(y, "scheme", None)) for y in results]
    expected = [(output.shape, output.dtype, output.scheme) for output in problem.outputs]
    if actual != expected:
        raise _WrongResultError(f"it gave {actual} in place of {expected}")


def _saturation_point(y: Operand) -> float:
    """Returns the largest magnitude that an output can hold, under its scales."""
    largest_code = element_of(y).max
    if not isinstance(y, QuantizedTensor):
        return largest_code
    scales = y.scale
    if y.global_scale is not None:  # A block's scale may then rise to the largest of its format.
        scales = y.global_scale * format_of(y.scheme.scale).max
    return largest_code * float(values_of(scales, torch.float32).max())


def _check_amax(y: Operand, amax: Tensor, allowed: float) -> None:
    """Raises _WrongResultError unless an amax matches its output, which may saturate below it.

    `allowed` is the relative error that rounding explains. This one value may be off by twice that.
    """
    is_plain_fp8 = y.dtype.itemsize == 1  # torch takes no norm of that.
    values = values_of(y, torch.bfloat16 if is_plain_fp8 else y.dtype)
    ceiling = _saturation_point(y)
    # The infinity norm is the largest magnitude. Both are capped where the output saturates.
    largest = min(float(torch.linalg.vector_norm(values, math.inf)), ceiling)
    claimed = min(float(amax), ceiling)
    if not abs(claimed - largest) <= 2 * allowed * largest:  # Written so that NaN fails.
        raise _WrongResultError(f"its amax is {claimed:.3g}, but its output reaches {largest:.3g}")


def _check_total(total: Tensor, problem: Problem, operands: Operands, allowed: float) -> None:
    """Raises _WrongResultError unless `total`, a norm's second result, is x + residual.

    `allowed` is the relative error that rounding explains.
    """
    # `summands` has the indexes of x and the residual among the operands.
    summands = [operands[place] for place in problem.operator.summands]
    expected = sum(values_of(x, torch.float32) for x in summands if x is not None)
    assert isinstance(expected, Tensor)
    if not (total - expected).norm() <= allowed * expected.norm():  # Written so that NaN fails.
        raise _WrongResultError("its total is not that of its operands")


def _options_for_parts(problem: Problem) -> object:
    """Returns the problem's options with an explicit `out_dtype`.

    By default the output has the input's dtype. The reference runs on slices that may have been
    dequantized to float32, and would otherwise not round its result as the kernel does.
    """
    options = problem.options
    if options.out_dtype is not None:
        return options
    output = problem.outputs[0]
    dtype: object = output.dtype
    # A scheme that the options do not ask for comes from an FP8 `out_dtype` with `out_scale`. The
    # reference needs that FP8 type, whereas `output.dtype` is the dequantized one.
    if output.scheme is not None and options.out_scheme is None:
        dtype = output.scheme.element
    return options._replace(out_dtype=format_of(dtype).name)


def _compare_parts(problem: Problem, operands: Operands, y: Operand) -> list[Sampled]:
    """Returns each part of a kernel's output `y`, beside the reference's values for it."""
    operator = problem.operator
    # The reference multiplies in float32, or in float64 for operands of float64 or plain int8.
    arithmetic = reference_arithmetic(accumulator(operator.factors(operands)))
    largest_finite = min(format_of(problem.outputs[0].dtype).max, format_of("float32").max)

    def flat(values: Operand) -> Tensor:
        # Clamped, so that equal infinities agree.
        return values_of(values, torch.float32).clamp(-largest_finite, largest_finite).flatten()

    comparisons = []
    for part in operator.parts(_options_for_parts(problem), operands):
        expected = operator.compute(part.options, part.operands, arithmetic)[0]
        # The region is a slice for each axis of y.
        slice_by_axis = dict(enumerate(part.region))
        actual = cut(y, slice_by_axis)  # y[part.region], dequantized if y is quantized.
        comparisons.append(Sampled(flat(actual), flat(expected)))
    return comparisons


def _concatenated(comparisons: list[Sampled]) -> Sampled:
    """Returns one comparison that has the values of all of these."""
    actual = torch.cat([comparison.actual for comparison in comparisons])
    expected = torch.cat([comparison.expected for comparison in comparisons])
    return Sampled(actual, expected)


def _check_gain(actual: Tensor, expected: Tensor, overall_error: float) -> None:
    """Raises _WrongResultError if the values are off by a common factor, as under a wrong scale.

    `overall_error` is the norm of their difference, relative to that of `expected`.
    """
    # The gain is the least-squares factor from the expected values to the actual ones.
    gain = float(actual @ expected / expected.square().sum())
    standard_error = overall_error / math.sqrt(len(expected))
    allowed_gain_error = _GAIN_TOLERANCE + 3 * standard_error  # Few values make the gain noisy.
    if not abs(gain - 1) <= allowed_gain_error:  # Written so that NaN fails.
        raise _WrongResultError(f"its result is {gain:.2f} times the right one")


def _check_close(comparison: Sampled, allowed: float) -> None:
    """Raises _WrongResultError if the values differ by more than rounding, or by a factor.

    `allowed` is the relative error that rounding explains.
    """
    actual = comparison.actual.cpu().double()
    expected = comparison.expected.cpu().double()
    if torch.equal(actual, expected):
        return
    difference = actual - expected
    overall_error = difference.norm() / expected.norm()
    worst_error = difference.abs().max() / expected.abs().max()
    # One value may be off by four times as much as all are on average.
    error = float(torch.maximum(overall_error, worst_error / 4).nan_to_num(math.inf))
    if error > allowed:
        raise _WrongResultError(
            f"its result is off by {error:.2g}, where rounding explains {allowed:.2g}"
        )
    # Coarse rounding allows a large error, but it averages out where a wrong scale does not.
    _check_gain(actual, expected, float(overall_error))


def _run_and_sample(run: RunOnce, problem: Problem, operands: Operands, allowed: float) -> Sampled:
    """Runs the kernel, and returns a sample of its first result beside the reference's.

    The caller judges those values. This raises _WrongResultError for a wrong shape or type, and for
    a wrong second result, which is a norm's total or an amax.
    """
    results = run(operands)
    _check_shapes_and_types(problem, results)
    y, *others = results
    comparison = _concatenated(_compare_parts(problem, operands, y))
    if others:
        second_result = values_of(others[0], torch.float32)
        if problem.operator.summands:  # Only a norm has summands: x and its residual.
            _check_total(second_result, problem, operands, allowed)
        else:
            _check_amax(y, second_result, allowed)
    return comparison


def fault_on_seeded_operands(
    run: RunOnce, problem: Problem, device: torch.device, tf32: bool
) -> str | None:
    """Runs a kernel on random operands. Returns what is wrong with it, or None if it passes.

    The operands have the problem's types, shapes and strides. This waits for the device.
    """
    allowed = tolerance(problem, tf32)
    # A tiny output is computed from several seeds, until there are enough values to judge.
    rounds = math.ceil(_FEWEST_VALUES / math.prod(problem.outputs[0].shape))
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        try:
            comparisons = [
                _run_and_sample(run, problem, seeded_operands(problem, device, seed), allowed)
                for seed in range(rounds)
            ]
            _check_close(_concatenated(comparisons), allowed)
        except _WrongResultError as error:
            return str(error)
    return None


def fault_on_own_operands(
    run: RunOnce, problem: Problem, operands: Operands, tf32: bool
) -> str | None:
    """Returns what is wrong with a kernel on the caller's operands, or None if it passes.

    It is the fallback for when random operands do not fit in memory. If the reference has a NaN or
    is all zeros, the comparison proves nothing. This then raises torch.OutOfMemoryError, since it
    is the lack of memory that leaves the kernel unchecked.
    """
    allowed = tolerance(problem, tf32)
    with torch.no_grad(), torch.autocast(operands[0].device.type, enabled=False):
        try:
            comparison = _run_and_sample(run, problem, operands, allowed)
            proves_nothing = comparison.expected.isnan().any() or not comparison.expected.any()
            if proves_nothing:
                raise torch.OutOfMemoryError(
                    f"There is no memory to check the kernel for {problem} before its first use. "
                    "Free some, or make the first call on operands that give more than zeros."
                )
            _check_close(comparison, allowed)
        except _WrongResultError as error:
            return str(error)
    return None
