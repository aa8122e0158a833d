"""From one scheme to another, with no rounding wherever the target can hold the values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.tensors.base import TENSORS
from dtype_bridge.tensors.casts import encode, pack
from dtype_bridge.tensors.kernels.reference import in_blocks
from dtype_bridge.tensors.layout import axes_of, normalize_axis
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.scaling import ScaleOptions, scaled_and_rounded
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, format_of, pack_size
from dtype_bridge.tensors.views.restating import along, is_cut_from
from dtype_bridge.tensors.views.shapes import cloned, with_row_scales


def _steps(q: QuantizedTensor) -> Tensor:
    """Returns, for each value, what a code of 1 is worth."""
    element, axis = format_of(q.scheme.element), axes_of(q.axis)[-1]
    shape = list(q.data.shape)
    shape.append(shape.pop(axis) * 8 // element.bits)
    one = encode(torch.ones(pack_size(element.bits), device=q.device), element.name)
    ones = pack(one[:1].expand(shape), element.bits).movedim(-1, axis)
    zeros = None if q.zero_point is None else torch.zeros_like(as_bytes(q.zero_point))
    return q._with(data=ones, zero_point=zeros).dequantize(torch.float32)


def _block_maxima(x: Tensor, like: QuantizedTensor) -> Tensor:
    """Returns the greatest of 0 and `x` in each block of `like`."""
    layout = like._layout()
    job = layout.job(like.scheme, rule="", find_global=False, swizzled=False)
    blocks = in_blocks(layout.to_kernel(x).view(layout.matrix), job)
    maxima = blocks.amax((2, 4)).clamp(min=0)
    return layout.from_kernel(maxima.view(layout.arranged(layout.grid)))


def _raised_by_power_of_two(step: Tensor, least: Tensor) -> Tensor:
    """Returns `step` times the smallest power of two that makes it reach `least`."""
    ratio = least.double() / step * (1 - 2.0**-20)  # The margin forgives a rounding error.
    return step * ratio.log2().ceil().exp2().float()


def _inherited_scales(source: QuantizedTensor, x: Tensor, like: QuantizedTensor) -> ScaleOptions:
    """Returns scales that differ from the source's by powers of two, which only move exponents."""
    element, record = format_of(like.scheme.element), format_of(like.scheme.scale)
    x = x.nan_to_num(0, 0, 0)
    steps = _steps(source).nan_to_num(0, 0, 0).masked_fill(x == 0, 0)
    step, below, above = (_block_maxima(t, like) for t in (steps, -x, x))
    if like.scheme.zero_point:
        least = (below + above) / (element.max - element.min)
    else:
        least = torch.maximum(above / element.max, below / -element.min)
    scale = _raised_by_power_of_two(step, least).nan_to_num(0, 0, 0)
    global_scale = zero_point = None
    if like.scheme.global_scale:
        by_tensor = scale.reshape(*x.shape[: like.batch_dims], -1).amax(-1)
        top = 2.0 ** (int(record.max).bit_length() - 1)
        global_scale = by_tensor / top
        if source.global_scale is not None and source.batch_dims in (0, like.batch_dims):
            global_scale = _raised_by_power_of_two(source.global_scale, by_tensor / record.max)
        global_scale = global_scale.masked_fill(~(global_scale > 0), 1)
        new_axes = [None] * (scale.dim() - global_scale.dim())
        scale = scale / global_scale[(..., *new_axes)]
    scale = scale.clamp(min=max(record.smallest_subnormal, 2.0**-126))
    if like.scheme.zero_point:
        zero_point = (below / scale).round() + element.min
    elif like.scheme.global_scale:  # One number would be taken for the global scale.
        scale = encode(scale, record.name)
    return ScaleOptions(scale=scale, global_scale=global_scale, zero_point=zero_point)


def transcode(
    source: QuantizedTensor,
    scheme: Scheme,
    axis: int | Sequence[int],
    batch_dims: int,
    options: ScaleOptions,
) -> QuantizedTensor:
    """Requantizes with the source's scales if they lose next to nothing, else the usual ones."""
    is_free = not (options.scale_rule or options.fixes_scales or options.is_stochastic)
    block_axis = axes_of(normalize_axis(axis, source.ndim, scheme))[-1]
    if is_free and batch_dims in (0, source.batch_dims) and is_cut_from(source, scheme, block_axis):
        return cloned(with_row_scales(along(source, block_axis), scheme.block[0]))
    x = source.dequantize(torch.float32)
    if source.batch_dims and not batch_dims and axis in (-1, x.dim() - 1):
        batch_dims = source.batch_dims if len(scheme.block) < 2 else 0
    usual = scaled_and_rounded(QuantizedTensor, x, scheme, axis, batch_dims, options)
    usual = usual._with(dtype=source.dtype)
    if not is_free or x.numel() == 0:
        return usual
    x = x.detach()
    fixed = _inherited_scales(source, torch.atleast_1d(x), usual)
    inherited = scaled_and_rounded(QuantizedTensor, x, scheme, axis, batch_dims, fixed)

    def error_of(q: QuantizedTensor) -> Tensor:
        return (q.dequantize(torch.float32).detach() - x).double().norm()

    # A NaN error picks the usual scales: only they make a block with NaN decode to NaN as a whole.
    inherits = error_of(inherited) * 8 < error_of(usual)
    chosen = {}
    for name in TENSORS:
        usual_part = getattr(usual, name)
        if usual_part is not None:
            part = torch.where(inherits, as_bytes(getattr(inherited, name)), as_bytes(usual_part))
            chosen[name] = part.view(usual_part.dtype)
    return usual._with(**chosen)
