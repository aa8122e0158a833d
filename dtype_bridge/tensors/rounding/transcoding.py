"""From one scheme to another, with no rounding wherever the target can hold the values.

The source is the QuantizedTensor that is converted. The target is a tensor in the new scheme.

The element is the format of the codes. A block is the values that share a scale. The first
`batch_dims` axes hold tensors that each have their own global scale.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.tensors.base import tensor_names
from dtype_bridge.tensors.casts import encode, pack
from dtype_bridge.tensors.kernels.reference import in_blocks
from dtype_bridge.tensors.layout import axes_of, normalize_axis
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.scaling import ScaleOptions, scaled_and_rounded
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, format_of, with_trailing_axes
from dtype_bridge.tensors.views.restating import only_subdivides_blocks, packed_along
from dtype_bridge.tensors.views.shapes import cloned, packed_axis_of, with_row_scales

_SMALLEST_NORMAL_FLOAT32 = 2.0**-126
# The source's scales are kept only if fresh ones give more than this many times their error.
_LEAST_ERROR_RATIO = 8


def _scale_of_each_value(q: QuantizedTensor) -> Tensor:
    """Returns scale x global_scale for each value of `q`, as float32 in the shape of `q`.

    It dequantizes a copy of `q` in which every code stands for 1 and every zero point is 0.
    """
    element = format_of(q.scheme.element)
    axis = packed_axis_of(q)
    # The ones are packed along a last axis, which then moves to where `q` has its packed one.
    other_sizes = list(q.data.shape)
    byte_count = other_sizes.pop(axis)
    padded_count = byte_count * 8 // element.bits
    code_of_one = encode(torch.ones(1, device=q.device), element.name)
    codes = code_of_one.expand(*other_sizes, padded_count)
    data = pack(codes, element.bits).movedim(-1, axis)
    zero_point = None if q.zero_point is None else torch.zeros_like(as_bytes(q.zero_point))
    return q._with(data=data, zero_point=zero_point).dequantize(torch.float32)


def _block_maxima(x: Tensor, like: QuantizedTensor) -> Tensor:
    """Returns the largest value of `x` in each block, or 0 for a block of only negative values.

    The blocks are those of `like`. `x` has its shape, and the result that of its plain scales.
    """
    # The layout views a tensor as [batch, rows, columns], with the quantized axis last.
    layout = like._layout()
    # No kernel runs it: the job only tells `in_blocks` the shape of a block.
    job = layout.job(like.scheme, rule="", find_global=False, swizzled=False)
    blocks = in_blocks(layout.to_kernel(x).view(layout.matrix), job)
    maxima = blocks.amax((2, 4)).clamp(min=0)  # These axes are each block's rows and columns.
    return layout.from_kernel(maxima.view(layout.arranged(layout.grid)))


def _raised_by_power_of_two(step: Tensor, least: Tensor) -> Tensor:
    """Returns `step` times the smallest power of two that makes it at least `least`.

    The power may be below 1: a step of 3 becomes 12 to reach 10, and 0.75 to reach 0.5.
    """
    ratio = least.double() / step * (1 - 2.0**-20)  # The margin forgives a rounding error.
    return step * ratio.log2().ceil().exp2().float()


def _inherited_global_scale(
    source: QuantizedTensor, block_scales: Tensor, target: QuantizedTensor
) -> Tensor:
    """Returns a global scale under which the largest block scale fits the scale type of `target`.

    `block_scales` are the float32 scales that the blocks of `target` need in all. The result has
    one entry for each tensor of its batch. If the source has global scales along no more axes than
    that, the result differs from them by powers of two.
    """
    scale_format = format_of(target.scheme.scale)
    batch_shape = target.shape[: target.batch_dims]
    largest = block_scales.reshape(*batch_shape, -1).amax(-1)
    if source.global_scale is not None and source.batch_dims <= target.batch_dims:
        source_scale = with_trailing_axes(source.global_scale, target.batch_dims)
        global_scale = _raised_by_power_of_two(source_scale, largest / scale_format.max)
    else:
        # The largest block scale becomes the scale type's largest power of two: 256 for E4M3.
        top_power_of_two = 2.0 ** (int(scale_format.max).bit_length() - 1)
        global_scale = largest / top_power_of_two
    is_usable = global_scale > 0  # Not for a tensor of zeros, and not if it is NaN.
    return global_scale.masked_fill(~is_usable, 1)


def _largest_source_scales(source: QuantizedTensor, x: Tensor, target: QuantizedTensor) -> Tensor:
    """Returns, for each block of `target`, the largest scale that its values had in `source`.

    `x` holds those values. Zeros, and values whose scale is not finite, are left out, and a block
    with no others gets 0.
    """
    source_scales = _scale_of_each_value(source).nan_to_num(0, 0, 0).masked_fill(x == 0, 0)
    return _block_maxima(source_scales, target)


def _least_scales(reach_below: Tensor, reach_above: Tensor, scheme: Scheme) -> Tensor:
    """Returns the smallest scale for each block under which none of its values is clipped.

    The values of a block lie from `-reach_below` to `reach_above`, and neither reach is negative.
    """
    element = format_of(scheme.element)
    if scheme.zero_point:
        return (reach_below + reach_above) / (element.max - element.min)
    return torch.maximum(reach_above / element.max, reach_below / -element.min)


def _inherited_scales(source: QuantizedTensor, x: Tensor, target: QuantizedTensor) -> ScaleOptions:
    """Returns scales for the blocks of `target` that are the source's times powers of two.

    Rescaling by a power of two changes only the exponent of a float code, so it usually rounds
    nothing. `x` holds the values of `source`. `target` gives only the scheme and the layout. The
    result is arguments for `quantize`, with a global scale or zero points if the scheme has them.
    """
    scheme = target.scheme
    # Zeros fit any scale, and NaN and infinity none. All three count as 0, and have no say.
    x = x.nan_to_num(0, 0, 0)
    source_scale = _largest_source_scales(source, x, target)
    reach_below = _block_maxima(-x, target)
    reach_above = _block_maxima(x, target)
    least_scale = _least_scales(reach_below, reach_above, scheme)
    # The source's scale is doubled or halved until it only just reaches the least scale.
    scale = _raised_by_power_of_two(source_scale, least_scale).nan_to_num(0, 0, 0)

    # A block of zeros has the scale 0 so far, but a scale has to be positive.
    scale_format = format_of(scheme.scale)
    smallest_scale = max(scale_format.smallest_subnormal, _SMALLEST_NORMAL_FLOAT32)
    if scheme.global_scale:
        global_scale = _inherited_global_scale(source, scale, target)
        block_scale = scale / with_trailing_axes(global_scale, scale.dim())
        # They go as codes, since a single number would be taken for the global scale.
        scale_codes = encode(block_scale.clamp(min=smallest_scale), scale_format.name)
        return ScaleOptions(scale=scale_codes, global_scale=global_scale)
    scale = scale.clamp(min=smallest_scale)
    if scheme.zero_point:  # It puts each block's most negative value at the lowest code.
        lowest_code = format_of(scheme.element).min
        return ScaleOptions(scale=scale, zero_point=(reach_below / scale).round() + lowest_code)
    return ScaleOptions(scale=scale)


def _l2_error(q: QuantizedTensor, x: Tensor) -> Tensor:
    """Returns the L2 norm of the difference between the values of `q` and `x`."""
    return (q.dequantize(torch.float32).detach() - x).double().norm()


def _choose_on_device(
    condition: Tensor, chosen: QuantizedTensor, other: QuantizedTensor
) -> QuantizedTensor:
    """Returns `other`, with all codes and scales taken from `chosen` if `condition` is true.

    `condition` is a tensor of one bool. `torch.where` applies it, since `if` would force a sync.
    """
    fields = {}
    for name in tensor_names(other.scheme):
        otherwise = getattr(other, name)
        field = torch.where(condition, as_bytes(getattr(chosen, name)), as_bytes(otherwise))
        fields[name] = field.view(otherwise.dtype)
    return other._with(**fields)


def _with_subdivided_blocks(source: QuantizedTensor, axis: int, width: int) -> QuantizedTensor:
    """Returns a copy in 1-D blocks of `width` along `axis`, with each of its scales repeated."""
    repacked = packed_along(source, axis)
    with_repeated_scales = with_row_scales(repacked, width)
    return cloned(with_repeated_scales)  # So that it shares no memory with the source.


def _better_of(inherited: QuantizedTensor, fresh: QuantizedTensor, x: Tensor) -> QuantizedTensor:
    """Returns `inherited` if it is far closer to `x` than `fresh` is, and else `fresh`."""
    # A NaN error picks the fresh scales: only they make a block with NaN decode to NaN as a whole.
    is_much_closer = _l2_error(inherited, x) * _LEAST_ERROR_RATIO < _l2_error(fresh, x)
    # The choice is made on the device, so that it needs no sync.
    return _choose_on_device(is_much_closer, inherited, fresh)


def transcode(
    source: QuantizedTensor,
    scheme: Scheme,
    axis: int | Sequence[int],
    batch_dims: int,
    options: ScaleOptions,
) -> QuantizedTensor:
    """Returns the values of `source` in another scheme, with as little new rounding as it can.

    If the new blocks only subdivide the source's, the codes are kept and the scales repeated.
    Otherwise it quantizes twice: with fresh scales, as `quantize` would, and with scales derived
    from the source's, which are used if their error is far smaller. If `options` decide the scales
    or the rounding, only the fresh scales are tried.
    """
    may_choose_scales = not (options.scale_rule or options.fixes_scales or options.is_stochastic)
    block_axis = axes_of(normalize_axis(axis, source.ndim, scheme))[-1]
    keeps_batch = batch_dims in (0, source.batch_dims)  # 0 is the default of `quantize`.
    if may_choose_scales and keeps_batch and only_subdivides_blocks(source, scheme, block_axis):
        return _with_subdivided_blocks(source, block_axis, width=scheme.block[0])

    x = source.dequantize(torch.float32)
    is_quantized_by_rows = axis in (-1, x.dim() - 1) and len(scheme.block) < 2
    if not batch_dims and is_quantized_by_rows:
        batch_dims = source.batch_dims  # Each tensor of a batch keeps a scale of its own.
    with_fresh_scales = scaled_and_rounded(QuantizedTensor, x, scheme, axis, batch_dims, options)
    with_fresh_scales = with_fresh_scales._with(dtype=source.dtype)
    if not may_choose_scales or x.numel() == 0:
        return with_fresh_scales

    x = x.detach()
    scales = _inherited_scales(source, torch.atleast_1d(x), with_fresh_scales)
    with_inherited_scales = scaled_and_rounded(QuantizedTensor, x, scheme, axis, batch_dims, scales)
    return _better_of(with_inherited_scales, with_fresh_scales, x)
