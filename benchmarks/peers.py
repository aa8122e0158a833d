"""torchao's quantizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.quantization import Float8Tensor, Int8Tensor, PerBlock, PerRow, PerTensor


def _mx(element: torch.dtype) -> Callable[[Tensor], Any]:
    return lambda x: mx_tensor.MXTensor.to_mx(x, element, 32, ScaleCalculationMode.RCEIL)


def _nvfp4(x: Tensor) -> Any:
    second = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=second)


QUANTIZERS: dict[str, Callable[[Tensor], Any]] = {
    "mxfp8": _mx(torch.float8_e4m3fn),
    "mxfp4": _mx(torch.float4_e2m1fn_x2),
    "nvfp4": _nvfp4,
    "fp8": lambda x: Float8Tensor.from_hp(x, granularity=PerTensor()),
    "fp8_row": lambda x: Float8Tensor.from_hp(x, granularity=PerRow()),
    "fp8_block": lambda x: Float8Tensor.from_hp(x, granularity=PerBlock([128, 128])),
    "int8": lambda x: Int8Tensor.from_hp(x, PerTensor()),
    "int8_row": lambda x: Int8Tensor.from_hp(x, PerRow()),
}


def dequantize(q: Any) -> Tensor:
    return q.dequantize(torch.bfloat16)
