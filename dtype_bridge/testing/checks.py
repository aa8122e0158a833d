"""Assertions on a kernel's results, which name the usual mistake that explains a wrong one.

A Reading is a quantized tensor's elements, block scales and global scales, decoded to float64. A
cause is the name of a usual mistake, such as "nibbles_swapped": a key of `mistakes.ADVICE`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.dtypes.registry import info
from dtype_bridge.tensors.interop.tensor_spec import as_operand, has_memory
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.testing import dead_kernels, mistakes, rounding
from dtype_bridge.testing.exact import Reading, Values, exact_values, reading_of

_ALL_LOST = 0.99  # The relative error of a tensor that holds nothing of the original.
_SLIGHT = 2.0**-22  # A relative difference of two of float32's last places.
_SAMPLE = 16  # The rows and columns on which a mistake is tried first.
# The second argument of each function in `mistakes.MISREADINGS`.
_MAKE_MISTAKE = False
_UNDO_MISTAKE = True


class Mismatch(AssertionError):
    """A result is wrong. `cause` names the usual mistake that explains it, or is None."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


def _first_index(mask: Tensor) -> tuple[int, ...]:
    """Returns the index of the first true value."""
    flat_index = int(mask.flatten().byte().argmax())
    return tuple(int(index) for index in np.unravel_index(flat_index, mask.shape))


def _mismatch(
    wrong: Tensor, actual: Tensor, expected: Tensor, rule: str, cause: str | None
) -> Mismatch:
    """Returns the error that counts the wrong values, shows the first, and gives the advice.

    `wrong` is a mask, and `rule` ends the sentence "3 of 8 values ...".
    """
    first = _first_index(wrong)
    advice = "None of the usual mistakes explains it."
    if cause is not None:
        advice = f"The cause is {cause}: {mistakes.ADVICE[cause]}"
    return Mismatch(
        f"{int(wrong.sum())} of {wrong.numel()} values {rule}. The first is at {first}: it is "
        f"{float(actual[first]):.8g}, and should be {float(expected[first]):.8g}. {advice}",
        cause,
    )


def _with_values(x: object, role: str) -> Tensor | QuantizedTensor:
    """Returns an argument as a tensor, or raises if it has no values to compare.

    `role` is the argument's name, for the error.
    """
    operand = as_operand(x)
    if not has_memory(operand if isinstance(operand, Tensor) else operand.data):
        raise ArgumentError(f"{role} is a meta or fake tensor, so it has no values to check.")
    if isinstance(operand, Tensor) and info(operand).bits < 8:
        raise ArgumentError(f"{role} holds packed codes. Wrap them in a QuantizedTensor.")
    return operand


def _quantized(q: object, role: str) -> QuantizedTensor:
    """Returns the argument, or raises ArgumentError unless it is a QuantizedTensor with values."""
    operand = _with_values(q, role)
    if not isinstance(operand, QuantizedTensor):
        raise ArgumentError(f"{role} must be a QuantizedTensor, not a {type(q).__name__}.")
    return operand


class _Roundings(NamedTuple):
    """The roundings that a right product may contain."""

    output: Format  # That of c.
    accumulator_bits: int  # The significant bits of the sums: 24 for float32.
    upcast: Format | None  # What the kernel rounds its dequantized operands to, if it does.

    def relative_sum_error(self, depth: int) -> float:
        """Returns the error of a sum of `depth` terms, relative to the sum of their magnitudes."""
        # Tensor cores truncate once for each 16 terms, and those errors add up: depth / 16. Errors
        # of rounding to nearest partly cancel: sqrt(depth). The 4 is a margin for short sums.
        rounding_count = depth / 16 + math.sqrt(depth) + 4
        accumulator_eps = 2.0 ** (1 - self.accumulator_bits)
        return rounding_count * accumulator_eps

    def gross_faults(
        self, c: Tensor, a: Tensor, b: Tensor, exact: Tensor
    ) -> list[dead_kernels.GrossFault]:
        """Returns the faults, such as a missing tile or a wrong gain, that c has or may have.

        It is for a c whose values are each within their bound of `exact`, which is a @ b.
        """
        # Values that saturate or come near to underflow in the output would distort the statistics.
        is_usable = (exact.abs() < self.output.max) & c.isfinite()
        if self.output.kind == "float":
            is_usable &= dead_kernels.typical_sums(a, b) > 4 * self.output.smallest_subnormal
        result = dead_kernels.BoundedResult(
            c=c,
            a=a,
            b=b,
            exact=exact,
            bound=self.bound(a, b, exact),
            is_usable=is_usable,
            # On average, a truncation loses half a step.
            shrinkage=self.relative_sum_error(a.shape[-1]) / 2,
        )
        return dead_kernels.gross_faults(result)

    def bound(self, a: Tensor, b: Tensor, exact: Tensor) -> Tensor:
        """Returns how far each value of a right product may be from `exact`, which is a @ b.

        It adds up the errors of the sums, of any rounding of the operands, and of the output's
        format.
        """
        if self.output.kind == "int":  # Integer sums are exact.
            return torch.zeros_like(exact)
        sum_error = self.relative_sum_error(a.shape[-1]) * (a.abs() @ b.abs())
        if self.upcast is not None:
            # Rounding each operand gives errors that partly cancel, so they grow as a sum with
            # random signs does. Rounding a scale changes all terms alike, in proportion to `exact`.
            # `typical_sums` is the size of such a sum: the root of its squared terms' total.
            random_part = 3 * dead_kernels.typical_sums(a, b)  # The 3 is a margin for outliers.
            sum_error += self.upcast.eps * (random_part + exact.abs())
        # Rounding to the output's format adds at most half of its spacing at this size.
        output_step = self.output.eps * (exact.abs() + sum_error) + self.output.smallest_subnormal
        return sum_error + output_step / 2

    def misses(self, c: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Returns (a mask of the values of c that rounding cannot explain, the product a @ b).

        Values past the output's range count as its largest. NaN is right where the product is not
        finite.
        """
        exact = a @ b
        bound = self.bound(a, b, exact).nan_to_num(0, 0, 0)  # NaN and infinities become 0.
        largest = self.output.max  # Past it, the output may saturate or overflow.
        lowest = (exact - bound).clamp(-largest, largest)
        highest = (exact + bound).clamp(-largest, largest)
        saturated = c.clamp(-largest, largest)
        is_close = (lowest <= saturated) & (saturated <= highest)
        is_nan_alike = c.isnan() & ~exact.isfinite()
        return ~(is_close | is_nan_alike), exact


class _Misreading(NamedTuple):
    """The float64 operands that a kernel with one of the usual mistakes in effect multiplies."""

    cause: str
    left: Tensor
    right: Tensor


def _in_either_or_both(
    cause: str,
    true_a: Tensor,
    true_b: Tensor,
    wrong_a: Iterable[Reading],
    wrong_b: Iterable[Reading],
) -> Iterator[_Misreading]:
    """Yields the operands of a kernel that makes the mistake `cause` in a, in b, or in both.

    `wrong_a` and `wrong_b` are the ways in which that mistake may misread each operand.
    """
    lefts = [true_a, *[reading.values() for reading in wrong_a]]
    rights = [true_b, *[reading.values() for reading in wrong_b]]
    for left, right in itertools.product(lefts, rights):
        are_both_true = left is true_a and right is true_b
        if not are_both_true:
            yield _Misreading(cause, left, right)


def _misread_operands(
    a: Tensor | QuantizedTensor, b: Tensor | QuantizedTensor
) -> Iterator[_Misreading]:
    """Yields each way in which a kernel might misread a and b."""
    true_a = exact_values(a)
    true_b = exact_values(b)
    reading_a = reading_of(a) if isinstance(a, QuantizedTensor) else None
    reading_b = reading_of(b) if isinstance(b, QuantizedTensor) else None

    # First the mistakes in reading one operand, then exchanged scales, then sums that stop early.
    for cause, misread in mistakes.MISREADINGS.items():
        wrong_a = () if reading_a is None else misread(reading_a, _MAKE_MISTAKE)
        wrong_b = () if reading_b is None else misread(reading_b, _MAKE_MISTAKE)
        yield from _in_either_or_both(cause, true_a, true_b, wrong_a, wrong_b)
    if reading_a is not None and reading_b is not None:
        wrong_a = mistakes.with_scales_of(reading_a, reading_b)
        wrong_b = mistakes.with_scales_of(reading_b, reading_a)
        yield from _in_either_or_both("scales_exchanged", true_a, true_b, wrong_a, wrong_b)
    for depth in mistakes.shortened_depths(true_a.shape[-1]):
        yield _Misreading("k_tail_dropped", true_a[..., :depth], true_b[..., :depth, :])


def _cause_of_product(
    c: Tensor,
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    wrong: Tensor,
    allowed: _Roundings,
) -> str | None:
    """Returns the usual mistake under which a @ b comes out as c, or None.

    `wrong` marks the wrong values of c, and `allowed` is the roundings that a right product may
    contain. A small sample, from the first wrong value on, rules most mistakes out.
    """
    *_, row, column = _first_index(wrong)
    rows = slice(row, row + _SAMPLE)
    columns = slice(column, column + _SAMPLE)
    for cause, left, right in _misread_operands(a, b):
        sample_misses, sample_product = allowed.misses(
            c[..., rows, columns], left[..., rows, :], right[..., columns]
        )
        # A mistake gives NaN where it would read unknown memory, and those values prove nothing.
        is_ruled_out = (sample_misses & ~sample_product.isnan()).any()
        if is_ruled_out:
            continue
        still_wrong, mistaken_product = allowed.misses(c, left, right)
        is_known = ~mistaken_product.isnan()
        concerns_a_wrong_value = (wrong & is_known).any()
        if concerns_a_wrong_value and not (still_wrong & is_known).any():
            return cause
    return None


def _shape_of_product(a: Tensor | QuantizedTensor, b: Tensor | QuantizedTensor) -> tuple[int, ...]:
    """Returns the shape of a @ b, or raises ArgumentError if they cannot be multiplied."""
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise ArgumentError(
            f"a is [M, K] and b is [K, N], but the shapes are {tuple(a.shape)} and "
            f"{tuple(b.shape)}. A weight [N, K] goes in as w.mT."
        )
    try:
        batch_shape = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError as error:
        raise ArgumentError(f"The batches of a and b do not broadcast: {error}") from error
    return (*batch_shape, a.shape[-2], b.shape[-1])


def _assert_no_gross_fault(
    c: Tensor, a: Tensor, b: Tensor, exact: Tensor, allowed: _Roundings
) -> None:
    """Raises if values that are each within their bound together show a fault, or could hide one.

    A missing tile is such a fault. `exact` is a @ b.
    """
    faults = allowed.gross_faults(c, a, b, exact)
    if not faults:
        return
    fault = faults[0]  # Certain faults come before those that cannot be ruled out.
    if fault.is_certain:
        raise Mismatch(f"Each value of c could be right alone, but {fault.description}.")
    raise ArgumentError(
        f"With K = {a.shape[-1]}, {allowed.accumulator_bits} bits and {c.numel()} values of "
        f"{allowed.output.name}, the check cannot tell whether {fault.description}. "
        "Use a smaller K, more values or a wider output."
    )


def assert_product(
    c: object, a: object, b: object, *, accumulator_bits: int = 24, upcast: object = None
) -> None:
    """Raises Mismatch unless c is a @ b, within what rounding explains.

    The bound follows from K, the size of each sum's terms, and the dtype of c. It allows sums with
    `accumulator_bits` significant bits: 24 is float32, and Hopper's FP8 tensor cores keep about 14.
    If the kernel rounds its dequantized operands to a dtype, give that as `upcast`. Where all that
    would hide a gain of a tenth or a missing tile, it raises ArgumentError.
    """
    c, a, b = _with_values(c, "c"), _with_values(a, "a"), _with_values(b, "b")
    if isinstance(c, QuantizedTensor):
        raise ArgumentError("c is quantized. Check it with assert_quantized(c, the product).")
    if type(accumulator_bits) is not int or not 1 <= accumulator_bits <= 53:
        raise ArgumentError(f"accumulator_bits is from 1 to 53, not {accumulator_bits!r}.")
    shape = _shape_of_product(a, b)
    if tuple(c.shape) != shape:
        raise Mismatch(f"c has shape {tuple(c.shape)}, but the product has {shape}.")

    output_format = info(c)
    upcast_format = None if upcast is None else info(upcast)
    roundings = _Roundings(output_format, accumulator_bits, upcast_format)
    actual = exact_values(c)
    left = exact_values(a)
    right = exact_values(b)
    wrong, expected = roundings.misses(actual, left, right)
    if wrong.any():
        cause = _cause_of_product(actual, a, b, wrong, roundings)
        raise _mismatch(wrong, actual, expected, "are further off than rounding explains", cause)
    _assert_no_gross_fault(actual, left, right, expected, roundings)


def _cause_of_quantizing(
    reading: Reading, wrong: Tensor, wrong_in: Callable[[Reading], Tensor]
) -> str | None:
    """Returns the name of the usual mistake whose undoing makes a quantized tensor right, or None.

    `wrong_in` gives the mask of a reading's wrong values, and `wrong` is that of `reading`.
    """
    for cause, misread in mistakes.MISREADINGS.items():
        for mended in misread(reading, _UNDO_MISTAKE):
            # Undoing gives NaN where it would need scales that were never stored. Skip those.
            is_known = ~mended.values().isnan()
            concerns_a_wrong_value = (wrong & is_known).any()
            if concerns_a_wrong_value and not (wrong_in(mended) & is_known).any():
                return cause
    return None


def _assert_not_all_lost(decoded: Tensor, original: Tensor) -> None:
    """Raises Mismatch if the decoded values are hardly nearer to the original than zeros are.

    That happens under scales that are far too large, even though each code is the nearest one.
    """
    # NaN and infinities count as 0. A block with a NaN is decoded as all NaN, so its original
    # values count as 0 too.
    finite_decoded = decoded.nan_to_num(0, 0, 0)
    finite_original = original.masked_fill(decoded.isnan(), 0).nan_to_num(0, 0, 0)
    error = (finite_decoded - finite_original).norm()
    if error > _ALL_LOST * finite_original.norm():
        raise Mismatch("The codes are the nearest under their scales, but those lose every value.")


def _applied(
    function: Callable[[Reading, Values], np.ndarray], reading: Reading, original: Tensor
) -> Tensor:
    """Calls `function(reading, x)` with `original` as the NumPy array x.

    The result, which has an entry for each value, is returned as a tensor of the original's shape.
    """
    array = function(reading, original.numpy().reshape(reading.elements.shape))
    return torch.tensor(array, device="cpu").reshape(original.shape)


def _assert_nearest_codes(reading: Reading, original: Tensor) -> None:
    """Raises Mismatch if a value has a nearer code under its scale."""
    misrounded = functools.partial(_applied, rounding.misrounded, original=original)
    wrong = misrounded(reading)
    if wrong.any():
        nearest = _applied(rounding.nearest_values, reading, original)
        cause = _cause_of_quantizing(reading, wrong, wrong_in=misrounded)
        raise _mismatch(wrong, reading.values(), nearest, "have a nearer code", cause)


def _assert_suitable_scales(reading: Reading, original: Tensor) -> None:
    """Raises Mismatch if a block's scale, or else the global scale, does not suit the values."""
    wrong = _applied(rounding.misscaled, reading, original)
    if wrong.any():
        rule = "have a scale that clips their block, or that is far too large for it"
        raise _mismatch(wrong, reading.values(), original, rule, cause=None)
    wrong = _applied(rounding.has_wrong_global_scale, reading, original)
    if wrong.any():
        rule = "have a global scale under which their blocks' scales overflow or underflow"
        raise _mismatch(wrong, reading.values(), original, rule, cause=None)


def assert_quantized(q: QuantizedTensor, x: object, *, check_scales: bool = True) -> None:
    """Raises Mismatch unless q is a right rounding of x. A tie may go either way.

    Each value must have the nearest code under its scale, and each scale must suit its block by one
    of the usual rules. For scales that were fixed beforehand, pass `check_scales=False`.
    """
    q = _quantized(q, "q")
    original = exact_values(_with_values(x, "x"))
    if q.shape != original.shape:
        raise Mismatch(f"q has shape {tuple(q.shape)}, but x has {tuple(original.shape)}.")
    if not original.numel():
        return
    reading = reading_of(q)
    with np.errstate(all="ignore"):
        _assert_nearest_codes(reading, original)
        if check_scales:
            _assert_suitable_scales(reading, original)
    _assert_not_all_lost(reading.values(), original)


def _differing(reading: Reading, expected: Tensor, tolerance: float) -> Tensor:
    """Returns a mask of the values that are off by more than a relative tolerance."""
    return ~torch.isclose(reading.values(), expected, rtol=tolerance, atol=0, equal_nan=True)


def assert_equal(q: QuantizedTensor, other: QuantizedTensor) -> None:
    """Raises Mismatch unless both have one scheme and exactly the same values.

    Strides, devices and the layout of the scales may differ. So may the sign of a zero and the
    scale of a block of zeros, on which quantizers disagree. NaN equals NaN.
    """
    q, other = _quantized(q, "q"), _quantized(other, "other")
    axes_differ = q.scheme.block and q.axis != other.axis  # With no blocks, any axis will do.
    if q.scheme != other.scheme or q.shape != other.shape or axes_differ:
        raise Mismatch(f"{q} has another scheme, shape or axis than {other}.")
    reading = reading_of(q)
    expected = exact_values(other)
    wrong = _differing(reading, expected, tolerance=0)
    if not wrong.any():
        return
    # Undoing a mistake in float32 scales is inexact, so the search for a cause has a tolerance. A
    # difference within it has no cause to look for.
    clearly_differing = functools.partial(_differing, expected=expected, tolerance=_SLIGHT)
    cause = None
    if clearly_differing(reading).any():
        cause = _cause_of_quantizing(reading, wrong, wrong_in=clearly_differing)
    raise _mismatch(wrong, reading.values(), expected, "differ", cause)
