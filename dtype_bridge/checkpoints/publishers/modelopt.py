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


def _read_blocks(claimed: Scheme | None, data: Tensor, scale: Tensor) -> QuantizedTensor:
    """The scales are [N / 128, 1, K / 128, 1]."""
    return quantized_from(claimed, data, scale.squeeze((1, 3)))


def weights(shards: Shards, method: str) -> Iterator[Weight]:
    headers = shards.headers
    yield from weights_in(
        headers, WeightLayout(("weight", "weight_scale", "weight_scale_2"), FP4, quantized_from)
    )
    for weight in weights_in(headers, WeightLayout(("weight", "weight_scale"), FP8, _read_blocks)):
        data, scale = headers[weight.name].shape, headers[f"{weight.name}_scale"].shape
        if (len(data), len(scale), scale[1::2]) == (2, 4, (1, 1)):
            yield weight
