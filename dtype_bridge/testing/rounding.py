"""What a right rounding is, in float64: of each value under its scale, and of each scale.

`x` is the original values, and a Reading is the quantized tensor's parts, decoded to float64. Its
`steps()` are each value's block scale times the global scale, so `elements * steps()` dequantizes
it. `for_each_value` repeats a block's entry for each of its values.
"""

import numpy as np
from numpy.typing import NDArray

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.dtypes.registry import info
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.testing.exact import (
    Reading,
    Values,
    block_shape,
    finite_codes,
    for_each_value,
    values_of_codes,
    zero_points_of,
)

Mask = NDArray[np.bool_]
# Quantizers divide in float32 and in different orders, so this close to a tie either way is right.
_TIE_WIDTH = 2.0**-21


def _nearest(scaled: Values, record: Format) -> Values:
    """Returns the nearest finite value of a format, by a search among all of them."""
    table = values_of_codes(finite_codes(record), record)
    midpoints = (table[:-1] + table[1:]) / 2
    return table[np.searchsorted(midpoints, scaled)]


def _per_block(reduce: np.ufunc, values: Values, q: QuantizedTensor) -> Values:
    """Reduces `values`, in the shape of `q`, to one for each block, as by np.maximum or np.add."""
    for axis, size in enumerate(block_shape(q)):
        if size > 1:
            block_starts = np.arange(0, values.shape[axis], size)
            values = reduce.reduceat(values, block_starts, axis)
    return values


def nearest_values(reading: Reading, x: Values) -> Values:
    """Returns what each value of x rounds to under the scales and zero points of `reading`."""
    zero_points = for_each_value(zero_points_of(reading.q), reading.q)
    steps = reading.steps()  # Each value's block scale times the global scale.
    # Under a scale of 0, the quotient is taken to be 0.
    scaled = np.divide(x, steps, out=np.zeros_like(x), where=steps != 0) + zero_points
    return (_nearest(scaled, info(reading.q.element_type)) - zero_points) * steps


def misrounded(reading: Reading, x: Values) -> Mask:
    """Returns a mask of the values of x that have a nearer code than `reading` gives them.

    In a block with NaN or infinity, it marks those that are not read as NaN.
    """
    decoded = reading.elements * reading.steps()
    least_error = np.abs(nearest_values(reading, x) - x)
    zero_points = for_each_value(zero_points_of(reading.q), reading.q)
    # Close to a tie, either code is right. Close is relative to the size of the value and of its
    # zero point. The 2 is because a value d past a tie is 2 * d nearer to one of the codes.
    slack = 2 * _TIE_WIDTH * (np.abs(x) + np.abs(zero_points * reading.steps()))
    is_nearest = np.abs(decoded - x) <= least_error + slack
    is_block_finite = np.isfinite(_per_block(np.maximum, np.abs(x), reading.q))
    is_right = np.where(for_each_value(is_block_finite, reading.q), is_nearest, np.isnan(decoded))
    return ~is_right


def _ideal_scales(reading: Reading, x: Values) -> Values:
    """Returns the unrounded scale under which each block would just fill the elements' range."""
    q = reading.q
    element = info(q.element_type)
    if not q.scheme.zero_point:
        return _per_block(np.maximum, np.abs(x), q) / element.max / reading.global_scales
    # With a zero point, the codes span the block's own range, widened to include 0.
    highest = _per_block(np.maximum, np.maximum(x, 0), q)
    lowest = _per_block(np.minimum, np.minimum(x, 0), q)
    return (highest - lowest) / (element.max - element.min)


def _most_clipping(element: Format, scale: Format) -> float:
    """Returns the largest ratio of a block's unrounded scale to the one that a usual rule picks.

    A smaller scale clips the block's largest values. For E2M1 under E8M0 scales, it is 8 / 6.
    """
    if scale.mantissa_bits == 0:  # E8M0.
        # The MX rule lets a scaled value reach the power of two above the largest element.
        next_power_of_two = 2.0 ** (np.floor(np.log2(element.max)) + 1)
        return next_power_of_two / element.max
    rounding_of_scale = scale.eps / 2  # The relative error of rounding it to the nearest.
    if element.kind == "int":  # Some rules divide by 127.5 for int8, and not by 127.
        return 1 + max(rounding_of_scale, 1 / (element.max - element.min))
    return 1 + rounding_of_scale


def _beats_usual_scale(reading: Reading, x: Values, ideal_scales: Values) -> Mask:
    """Returns a mask of the blocks whose error is no larger than under the usual 8-bit scale.

    The usual scale is the block's unrounded one, in `ideal_scales`, rounded to the scales' format.
    """
    scale_format = info(reading.q.scheme.scale)
    if scale_format.mantissa_bits == 0:  # E8M0 rounds up to a power of two.
        usual_scales = 2.0 ** np.ceil(np.log2(ideal_scales))
    else:
        usual_scales = _nearest(ideal_scales, scale_format)
    usual_values = nearest_values(reading._replace(scales=usual_scales), x)
    usual_error = _per_block(np.add, (usual_values - x) ** 2, reading.q)
    error = _per_block(np.add, (reading.elements * reading.steps() - x) ** 2, reading.q)
    return error <= usual_error * (1 + 2.0**-12)  # A search sums its errors in float32.


def misscaled(reading: Reading, x: Values) -> Mask:
    """Returns a mask of the values whose block has a scale that no usual rule gives.

    A rule rounds the ideal scale, under which the block just fills the elements' range, up or down.
    An 8-bit scale may lie further off if its error is no larger, as a search would choose it.
    """
    element = info(reading.q.element_type)
    scale_format = info(reading.q.scheme.scale)
    ideal_scales = _ideal_scales(reading, x)
    # The smallest scale that a usual rule picks. It clips the block's largest values the most.
    least_usual = ideal_scales / _most_clipping(element, scale_format)
    # The margins allow for float32's rounding, and for a scale that was rounded to a subnormal.
    least_allowed = least_usual * (1 - _TIE_WIDTH) - scale_format.smallest_subnormal
    # Rounding up at most doubles a scale, and a tiny one may be held at the format's low end.
    most_allowed = np.maximum(2 * ideal_scales * (1 + _TIE_WIDTH), 2 * scale_format.smallest_normal)
    is_right = (least_allowed <= reading.scales) & (reading.scales <= most_allowed)
    if scale_format.bits == 8:
        is_right |= _beats_usual_scale(reading, x, ideal_scales)
    is_right |= (ideal_scales == 0) | ~np.isfinite(ideal_scales)  # Any scale suits such a block.
    return np.broadcast_to(for_each_value(~is_right, reading.q), x.shape)


def has_wrong_global_scale(reading: Reading, x: Values) -> Mask:
    """Returns a mask of the values whose global scale is wrong. It marks whole tensors of a batch.

    Under a wrong one, the largest block needs a scale outside the normal range of its format.
    """
    q = reading.q
    scale_format = info(q.scheme.scale)
    if q.global_scale is None:
        return np.zeros(x.shape, dtype=np.bool_)
    # The unrounded scale that each block needs under this global scale, and each tensor's largest.
    ideal_scales = np.nan_to_num(_ideal_scales(reading, x), nan=0, posinf=0)
    largest = ideal_scales.max(axis=tuple(range(q.batch_dims, ideal_scales.ndim)), keepdims=True)
    is_too_large = largest > scale_format.max * (1 + scale_format.eps)
    is_too_small = (largest > 0) & (largest < scale_format.smallest_normal)
    # A global scale at the bottom of float32's range is excused, since it could not be smaller.
    is_at_float32_limit = reading.global_scales <= np.finfo(np.float32).smallest_normal
    return np.broadcast_to((is_too_large | is_too_small) & ~is_at_float32_limit, x.shape)
