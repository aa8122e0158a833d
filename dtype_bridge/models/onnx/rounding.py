"""Rounds an input as `quantize` does, in the operators that ONNX has. See docs/schemes.md."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.onnx import exporter
from dtype_bridge.models.onnx.exporter import FixedScale
from dtype_bridge.tensors.kernels.reference import spare_steps
from dtype_bridge.tensors.layout import Axis, axes_of
from dtype_bridge.tensors.schemes import Scheme, scale_rule_for
from dtype_bridge.tensors.storage import format_of

_E8M0_EXPONENTS = -127, 127


class ScaledRows(NamedTuple):
    """A quantized input, both parts in float32: `codes * scales` is its dequantized value."""

    codes: Tensor
    scales: Tensor


def _one_if_zero(scale: Tensor) -> Tensor:
    """Returns the scale, with 1 where it is not positive, so that it can be divided by."""
    return torch.where(scale > 0, scale, 1.0)


def _scale_of_tensor(x: Tensor, scheme: Scheme) -> FixedScale:
    """Returns the dynamic scale of a whole tensor, or its global scale, and any zero point."""
    element = format_of(scheme.element)
    if scheme.global_scale:
        # The largest value is to get the largest code under the largest block scale.
        largest_scaled_code = element.max * format_of(scheme.scale).max
        return FixedScale(_one_if_zero(x.abs().max() / largest_scaled_code))
    if not scheme.zero_point:
        return FixedScale(_one_if_zero(x.abs().max() / element.max))
    # Rounding the zero point shifts the range. If the scheme's default scale rule is "up", `spare`
    # is 1: a step is left unused, half at each end, so that nothing clips. Otherwise it is 0.
    spare = spare_steps(element, scale_rule_for(scheme, None))
    # The range always includes 0, so that 0 has an exact code.
    low = x.min().clamp(max=0)
    high = x.max().clamp(min=0)
    scale = _one_if_zero((high - low) / (element.max - element.min - spare))
    zero_point = (-low / scale + spare / 2).round() + element.min
    return FixedScale(scale, zero_point.clamp(element.min, element.max))


def _ceil_power_of_two(ratio: Tensor) -> Tensor:
    """Returns the smallest power of two that is at least `ratio`, for an E8M0 scale.

    A runtime's log2 may be inexact, so this takes the nearest power and doubles it if it is short.
    """
    guess = 2.0 ** ratio.log2().round().clamp(*_E8M0_EXPONENTS)
    return torch.where(guess < ratio, 2 * guess, guess)


def _quantized_along(
    x: Tensor, scheme: Scheme, axes: tuple[int, ...], fixed: FixedScale | None
) -> ScaledRows:
    """Quantizes x with one scale for all the values along `axes`, and returns codes and scales.

    `fixed` is the scheme's global scale, if it has one. The returned scales include it.
    """
    element = format_of(scheme.element)
    scale_format = format_of(scheme.scale)
    nearest = exporter.current().nearest  # It rounds to a format, and gives float32 again.
    exact_scales = x.abs().amax(axes, keepdim=True) / element.max
    if scale_format.bits == 32:
        scales = _one_if_zero(exact_scales)
        return ScaledRows(nearest(x / scales, element), scales)
    if not scale_format.has_zero:  # E8M0
        scales = _ceil_power_of_two(exact_scales)
        return ScaledRows(nearest(x / scales, element), scales)
    # Here, as in NVFP4, the scales are themselves rounded to a small float, under the global scale.
    # The clamp keeps a block of zeros from being divided by 0.
    global_scale = x.new_ones(()) if fixed is None else fixed.scale
    block_scales = nearest(exact_scales / global_scale, scale_format)
    block_scales = block_scales.clamp(min=scale_format.smallest_subnormal)
    inverse_scales = 1 / global_scale / block_scales
    codes = nearest(x * inverse_scales, element)
    return ScaledRows(codes, block_scales * global_scale)


def has_scaled_rows(scheme: Scheme) -> bool:
    """Returns whether the scheme has one scale for each row, and nothing else."""
    return scheme.block == (-1,) and not (scheme.zero_point or scheme.global_scale)


def scaled_rows(x: Tensor, scheme: Scheme) -> ScaledRows:
    """Quantizes x with one scale for each row, along its last axis."""
    return _quantized_along(x.float(), scheme, axes=(-1,), fixed=None)


def _rounded_in_blocks(x: Tensor, scheme: Scheme, axis: Axis, fixed: FixedScale | None) -> Tensor:
    """Rounds x with a scale for each row or each block along an axis.

    It returns the dequantized values. `fixed` is the scheme's global scale, if it has one.
    """
    (block,) = scheme.block
    if block == -1:  # A whole row.
        codes, scales = _quantized_along(x, scheme, axes_of(axis), fixed)
        return codes * scales
    (block_axis,) = axes_of(axis)
    rows = x.movedim(block_axis, -1)
    size = rows.shape[-1]
    # [..., size] is padded with zeros to whole blocks, and becomes [..., blocks, block].
    padded_rows = functional.pad(rows, (0, -size % block))
    blocks = padded_rows.unflatten(-1, (-1, block))
    codes, scales = _quantized_along(blocks, scheme, (-1,), fixed)
    rounded_rows = (codes * scales).flatten(-2)
    without_padding = rounded_rows[..., :size]
    return without_padding.movedim(-1, block_axis)


def rounded(x: Tensor, scheme: Scheme, axis: Axis, fixed: FixedScale | None) -> Tensor:
    """Returns x, quantized and dequantized again. `fixed` is its static scale, if it has one.

    Raises for blocks that span two axes or have zero points.
    """
    has_2d_blocks = len(scheme.block) > 1
    has_block_zero_points = scheme.block and scheme.zero_point
    if has_2d_blocks or has_block_zero_points:
        raise ArgumentError(f"{scheme} cannot be found in an ONNX graph. Use fp8_row or int8_row.")
    values = x.float()
    has_tensor_scale = scheme.global_scale or not scheme.block
    if fixed is None and has_tensor_scale:
        fixed = _scale_of_tensor(values, scheme)
    if not scheme.block:
        return exporter.current().nearest(values, format_of(scheme.element), fixed).to(x.dtype)
    # An exporter may have a runtime's own operators for these blocks. If not, it gives None.
    from_custom_nodes = exporter.current().in_own_nodes(values, scheme, axis, fixed)
    if from_custom_nodes is not None:
        return from_custom_nodes.to(x.dtype)
    return _rounded_in_blocks(values, scheme, axis, fixed).to(x.dtype)
