"""What happens to an input on its way into a quantized operator."""

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.plans.entries import LayerPlan, Range
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.tensors.inputs import InputFormat
from dtype_bridge.tensors.layout import Axis, as_axis, can_swizzle
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.hadamard import hadamard
from dtype_bridge.tensors.schemes import Scheme


def fixed_scales(
    scheme: Scheme, span: Range | Tensor, rule: str | None = None
) -> dict[str, Tensor]:
    """Returns the arguments that make `quantize` use the scale that this range gets.

    `span` has the least and the greatest value, and `rule` is the scale rule. If the scheme has a
    global scale, as NVFP4 does, only that is fixed: block scales are still found at each call.
    """
    if not isinstance(span, Tensor):
        span = torch.tensor(span, dtype=torch.float32, device="cpu")
    q = quantize(span, scheme, scale_rule=rule)
    if q.global_scale is not None:
        return {"global_scale": q.global_scale}
    if q.zero_point is not None:
        return {"scale": q.scale, "zero_point": q.zero_point}
    return {"scale": q.scale}


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Returns the dtype that autocast would compute `x` in, or None if it would not act."""
    device = x.device.type
    active = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if active else None


def compute_and_output_dtypes(entry: LayerPlan, x: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """Returns the dtype to compute in, and that of the output. Raises unless `x` is floating.

    Under autocast both are autocast's dtype, whatever the plan says.
    """
    if not x.is_floating_point():
        raise ArgumentError(f"{shown(entry.module)} takes floating inputs, not {x.dtype}.")
    autocast = autocast_dtype(x)
    if autocast is not None:
        return autocast, autocast
    compute_dtype = entry.compute or x.dtype
    return compute_dtype, x.dtype


def input_axis(scheme: Scheme, spatial: int) -> Axis:
    """Returns the axis, or axes, along which an input with `spatial` spatial axes is quantized.

    Blocks run along the channels: -1 for a linear layer, and -3 for [N, C, H, W]. A scheme with one
    scale per row covers the spatial axes too, so that a row is one token or one whole image.
    """
    channel_axis = -spatial - 1
    has_scale_per_row = scheme.block == (-1,)
    return as_axis(range(channel_axis, 0)) if has_scale_per_row else channel_axis


def input_format(entry: LayerPlan) -> InputFormat:
    """Returns how a layer quantizes its input. Only a linear layer's scales may be swizzled."""
    scheme = entry.activations
    assert scheme is not None
    spatial_axes = len(entry.shape) - entry.batch_dims - 2  # Two are for the channels.
    is_one_matrix = len(entry.shape) == 2
    is_swizzled = is_one_matrix and can_swizzle(scheme)
    return InputFormat(scheme, input_axis(scheme, spatial_axes), is_swizzled)


def rotated(x: Tensor, size: int | None, axis: int = -1) -> Tensor:
    """Returns `x` after a Hadamard transform of this size, or unchanged if `size` is None.

    Rotating again undoes it.
    """
    return x if size is None else hadamard(x, size, axis)


def dequantized(x: Operand) -> Tensor:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x
