"""NVIDIA ModelOpt: NVFP4 with a global scale that multiplies, MXFP4, FP8 in blocks, and experts."""

from collections.abc import Iterator

from torch import Tensor

from dtype_bridge.checkpoints.files.shards import Shards
from dtype_bridge.checkpoints.publishers.weight_layout import (
    FP4,
    FP8,
    Weight,
    WeightLayout,
    check_codes,
    quantized_from,
    weights_in,
)
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.models.plans.hf_config import HfQuantization
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes


def _read_blocks(declared: Scheme | None, data: Tensor, scale: Tensor) -> QuantizedTensor:
    """Reads FP8 whose scales are [N / 128, 1, K / 128, 1]."""
    return quantized_from(declared, data, scale.squeeze((1, 3)))


def _read_stack(
    declared: Scheme | None, data: Tensor, scale: Tensor, global_scale: Tensor | None
) -> QuantizedTensor:
    """Reads experts [E, K, N], which are quantized as [E, N, K] and then transposed."""
    check_codes(data, rank=3)
    if scale.numel() == 1:
        return QuantizedTensor(data, scale.float().reshape(()), data.dtype)
    if scale.dim() != 3:
        raise CheckpointError(f"Scales of shape {tuple(scale.shape)} fit no stack of experts.")
    codes, scales = (as_bytes(part).mT.contiguous().view(part.dtype) for part in (data, scale))
    return quantized_from(declared, codes, scales, global_scale).mT


def weights(shards: Shards, config: HfQuantization | None) -> Iterator[Weight]:
    headers = shards.headers
    nvfp4 = WeightLayout(("weight", "weight_scale", "weight_scale_2"), FP4, quantized_from)
    fp8_blocks = WeightLayout(("weight", "weight_scale"), FP8, _read_blocks)
    suffixes, global_scale = ("_proj", "_proj_weight_scale"), ("_proj_weight_scale_2",)
    stacks = WeightLayout(suffixes, (*FP8, *FP4), _read_stack, global_scale, leaf="_proj")
    yield from weights_in(headers, nvfp4, stacks)
    if config is not None and config.method == "modelopt":
        yield from weights_in(
            headers, WeightLayout(("weight", "weight_scale"), FP4, quantized_from)
        )
    for weight in weights_in(headers, fp8_blocks):
        is_matrix = len(headers[weight.name].shape) == 2
        scale_shape = headers[f"{weight.name}_scale"].shape
        if is_matrix and len(scale_shape) == 4 and scale_shape[1] == scale_shape[3] == 1:
            yield weight
