"""What happens to an input on its way into a quantized operator."""

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.plans.entries import Range
from dtype_bridge.tensors.layout import Axis
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme


def fixed_scales(scheme: Scheme, span: Range, rule: str | None = None) -> dict[str, Tensor]:
    """The arguments with which `quantize` gives every tensor the scale that this range gets."""
    q = quantize(torch.tensor(span, dtype=torch.float32, device="cpu"), scheme, scale_rule=rule)
    if q.global_scale is not None:
        return {"global_scale": q.global_scale}
    return {"scale": q.scale} | ({} if q.zero_point is None else {"zero_point": q.zero_point})


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    active = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if active else None


def input_axis(scheme: Scheme, spatial: int) -> Axis:
    """Blocks run along the channels, and a row is one token or one whole image."""
    return tuple(range(-spatial - 1, 0)) if scheme.block == (-1,) else -spatial - 1


def decoded(x: Operand) -> Tensor:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x
