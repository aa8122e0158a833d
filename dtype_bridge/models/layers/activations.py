"""What happens to an input on its way into a quantized operator."""

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.plans.entries import Range
from dtype_bridge.tensors.layout import Axis
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.hadamard import hadamard
from dtype_bridge.tensors.schemes import Scheme


def fixed_scales(
    scheme: Scheme, span: Range | Tensor, rule: str | None = None
) -> dict[str, Tensor]:
    """Returns the arguments that make `quantize` use the scale that this range gets."""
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


def input_axis(scheme: Scheme, spatial: int) -> Axis:
    """Returns the axis, or axes, along which an input with `spatial` spatial axes is quantized.

    Blocks run along the channels, and a row is one token or one whole image.
    """
    channel_axis = -spatial - 1
    return tuple(range(channel_axis, 0)) if scheme.block == (-1,) else channel_axis


def rotated(x: Tensor, size: int | None, axis: int = -1) -> Tensor:
    """Returns `x` after a layer's rotation, if it has one. Rotating again undoes it."""
    return x if size is None else hadamard(x, size, axis)


def dequantized(x: Operand) -> Tensor:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x
