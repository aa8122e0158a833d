"""NVIDIA ModelOpt: NVFP4 with a global scale that multiplies, and FP8 in blocks."""

from collections.abc import Iterator

from torch import Tensor

from dtype_bridge.checkpoints.files.shards import Shards
from dtype_bridge.checkpoints.publishers.weight_layout import (
    FP4,
    FP8,
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme


def _read_blocks(declared: Scheme | None, data: Tensor, scale: Tensor) -> QuantizedTensor:
    """Reads FP8 whose scales are [N / 128, 1, K / 128, 1]."""
    return quantized_from(declared, data, scale.squeeze((1, 3)))


def weights(shards: Shards, method: str) -> Iterator[Weight]:
    headers = shards.headers
    nvfp4 = WeightLayout(("weight", "weight_scale", "weight_scale_2"), FP4, quantized_from)
    fp8_blocks = WeightLayout(("weight", "weight_scale"), FP8, _read_blocks)
    yield from weights_in(headers, nvfp4)
    for weight in weights_in(headers, fp8_blocks):
        is_matrix = len(headers[weight.name].shape) == 2
        scale_shape = headers[f"{weight.name}_scale"].shape
        if is_matrix and len(scale_shape) == 4 and scale_shape[1] == scale_shape[3] == 1:
            yield weight
