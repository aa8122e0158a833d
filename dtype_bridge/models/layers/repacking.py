"""Codes that a plan's scheme holds as they are, so that they are not rounded again.

`stored` is a weight that is quantized already, and `entry` is the plan for what it is to become. A
stack is one weight with a matrix for each expert.
"""

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.plans.entries import LayerPlan, Range
from dtype_bridge.tensors.casts import cast, decode, encode, pack, unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of, pack_size
from dtype_bridge.tensors.views.shapes import with_plain_scales

_LEAST_NORMAL_EXPONENT = -126  # Of float32.


def _integer_values(stored: QuantizedTensor) -> Tensor:
    """Returns a weight's integers minus any zero points, unscaled and in float32.

    Its blocks have to run along its last axis.
    """
    element = format_of(stored.scheme.element)
    columns = stored.shape[-1]
    codes = unpack(as_bytes(stored.data), element.bits)[..., :columns]  # One a byte, unpadded.
    values = decode(codes, element.name)
    if stored.zero_point is not None:
        zero_points = decode(as_bytes(stored.zero_point), element.name)
        zero_points = zero_points.view(*values.shape[:-1], -1)  # [..., rows, groups]
        block = stored.scheme.block
        group_size = columns if block == (-1,) else block[0]  # A block of -1 is a whole row.
        group_of_column = torch.arange(columns, device=values.device) // group_size
        values -= zero_points[..., group_of_column]
    return values


def _in_other_integer_type(stored: QuantizedTensor, scheme: Scheme) -> QuantizedTensor | None:
    """Returns the same integers and scales in another integer type, as from uint4 to int4.

    Any zero point is subtracted from the integers. Returns None if they then do not fit the type.
    The blocks of `stored` have to run along its last axis.
    """
    new_format = format_of(scheme.element)
    values = _integer_values(stored)
    if values.min() < new_format.min or values.max() > new_format.max:
        return None
    padding = -stored.shape[-1] % pack_size(new_format.bits)  # A row takes whole bytes.
    codes = functional.pad(encode(values, new_format.name), (0, padding))
    data = pack(codes, new_format.bits)
    return QuantizedTensor(data, stored.scale, scheme, shape=stored.shape)


def _differ_only_in_integer_type(old: Scheme, new: Scheme) -> bool:
    """Whether both are integers with the same groups along one axis and the same type of scale.

    Only `old` may have a zero point.
    """
    has_same_groups = (old.block, old.scale) == (new.block, new.scale)
    are_integers = format_of(old.element).kind == format_of(new.element).kind == "int"
    return has_same_groups and are_integers and len(new.block) == 1 and not new.zero_point


def keeps_mxfp4_codes(entry: LayerPlan, stored: Value) -> bool:
    """Whether a weight goes from MXFP4 to NVFP4 with nothing that would change its codes."""
    is_mxfp4 = isinstance(stored, QuantizedTensor) and stored.scheme == PRESETS["mxfp4"]
    return is_mxfp4 and entry.scheme == PRESETS["nvfp4"] and not (entry.rotate or entry.scale_rule)


def _power_of_two_global_scale(amax: Tensor) -> Tensor:
    """Returns the NVFP4 global scale for an MXFP4 matrix whose largest magnitude is `amax`."""
    # With amax below 2^e, the global scale is 2^(e - 8). The smallest nonzero code is 0.5, so a
    # block that has one has a scale of at most 2^e. Its relative scale, at most 256, fits E4M3.
    exponent = torch.frexp(amax).exponent - 8
    return torch.ldexp(torch.ones_like(amax), exponent.clamp(min=_LEAST_NORMAL_EXPONENT))


def _mxfp4_in_nvfp4(
    stored: QuantizedTensor, entry: LayerPlan, shared: Range | None
) -> QuantizedTensor | None:
    """Returns an MXFP4 weight as NVFP4 with the same codes.

    Each scale becomes a power of two in E4M3 times a global scale, which covers the range `shared`
    if that is given. Only a block that is about 2^14 times smaller than the largest value is lost.
    Returns None if the blocks do not run along the input axis, or if a value is not finite.
    """
    in_axis = entry.in_axis % stored.ndim
    amax = stored.dequantize(torch.float32).abs().amax((-2, -1))  # Of each matrix in a stack.
    if stored.axis != in_axis or not amax.isfinite().all():
        return None
    # Layers that share a global scale all take it from the range of their whole group.
    if shared is not None:
        low, high = shared
        amax = torch.full_like(amax, max(-low, high))
    global_scale = _power_of_two_global_scale(amax)

    unswizzled = with_plain_scales(stored)
    block_scales = decode(as_bytes(unswizzled.scale), "e8m0")
    relative_scales = block_scales / global_scale[..., None, None]
    # Each block of 32 becomes two of 16 with the same scale.
    blocks_of_16 = ceil_div(stored.shape[in_axis], 16)
    nvfp4_scales = relative_scales.repeat_interleave(2, in_axis).narrow(in_axis, 0, blocks_of_16)
    return QuantizedTensor(
        stored.data,
        cast(nvfp4_scales, torch.float8_e4m3fn),
        "nvfp4",
        axis=in_axis,
        global_scale=global_scale,
        shape=stored.shape,
    )


def repacked(
    stored: QuantizedTensor, entry: LayerPlan, shared: Range | None = None
) -> QuantizedTensor | None:
    """Moves a quantized weight to `entry.scheme` without rounding it again, or else returns None.

    That works if the schemes are equal, or MXFP4 and NVFP4, or integers with the same groups.
    `shared` is the least and the greatest weight of the layers that share this one's global scale,
    all of which are in MXFP4, or None if it shares none.
    """
    scheme = entry.scheme
    assert isinstance(scheme, Scheme)
    is_matrix = stored.ndim - entry.batch_dims == 2
    if not is_matrix:  # It is neither a matrix nor a stack of them, as in a convolution.
        return None
    if entry.rotate or entry.scale_rule:  # The plan asks for other codes or scales.
        return None
    if stored.data.is_meta:
        return None
    if keeps_mxfp4_codes(entry, stored):
        return _mxfp4_in_nvfp4(stored, entry, shared)
    if stored.scheme == scheme:
        # The codes fit, but a layer holds only one global scale for each matrix, not for each row.
        if stored.global_scale is not None and stored.global_scale.dim() > entry.batch_dims:
            return None
        return stored

    if not _differ_only_in_integer_type(stored.scheme, scheme):
        return None
    has_inputs_last = entry.in_axis % stored.ndim == stored.ndim - 1
    if has_inputs_last:
        return _in_other_integer_type(stored, scheme)
    transposed = _in_other_integer_type(stored.mT, scheme)  # It needs blocks along the last axis.
    return None if transposed is None else transposed.mT
