"""torchao's FP8 and integer tensors, as transformers flattens them into safetensors."""

import json
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import CheckpointError, Shards
from dtype_bridge.checkpoints.publishers.weight_layout import (
    FP8,
    Weight,
    WeightLayout,
    quantized_from,
    weights_in,
)
from dtype_bridge.models.plans.hf_config import HfQuantization
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme

_CLASSES = "Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor"
_PARTS = {"qdata", "scale", "zero_point"}


def _read(
    declared: Scheme | None, data: Tensor, scale: Tensor, zero_point: Tensor | None
) -> QuantizedTensor:
    return quantized_from(None, data, scale, zero_point=zero_point)


def _check_class(name: str, shards: Shards) -> None:
    """The header's metadata names each tensor's class and parts."""
    try:
        entry = json.loads(shards.metadata[name])
        class_name, parts = entry["_type"], set(entry["_tensor_data_names"])
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"The header does not say which torchao class {name} is.") from error
    if class_name not in _CLASSES or not parts <= _PARTS:
        raise CheckpointError(
            f"{name} is torchao's {class_name} of {', '.join(sorted(map(str, parts)))}, which is "
            f"not supported. These are, with no scales for the inputs: {', '.join(_CLASSES)}."
        )


def weights(shards: Shards, config: HfQuantization | None) -> Iterator[Weight]:
    for name in shards.headers:
        if name.endswith("_weight_qdata"):
            _check_class(name.removesuffix("_weight_qdata") + "weight", shards)
    suffixes = "_weight_qdata", "_weight_scale"
    layout = WeightLayout(suffixes, (*FP8, torch.int8), _read, ("_weight_zero_point",))
    return weights_in(shards.headers, layout)
