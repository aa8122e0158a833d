"""torchao's FP8 and integer tensors, as transformers flattens them into safetensors."""

import functools
import json
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.config import Block, HfQuantization, LayerConfig
from dtype_bridge.layouts.stored import RawTensors
from dtype_bridge.layouts.weight_layout import (
    FP8,
    Weight,
    WeightLayout,
    quantized_from,
)
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme

_CLASSES = "Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor"
_CODES_SUFFIX = "_weight_qdata"
_SUFFIXES = _CODES_SUFFIX, "_weight_scale"
_PARTS = {"qdata", "scale", "zero_point"}


def _read(
    block: tuple[int, ...],
    declared: Scheme | None,
    data: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
) -> QuantizedTensor:
    """Reads a weight. `block` is the rows and columns that one scale covers.

    Groups within a row are taken from it. Any other block is inferred from the scales' shape.
    """
    is_2d = len(block) == data.dim() == 2
    is_in_groups = is_2d and block[0] == 1 and block[1] < data.shape[1]  # As (1, 32) is.
    grouped_scheme = Scheme(data.dtype, block[1]) if is_in_groups else None
    return quantized_from(grouped_scheme, data, scale, zero_point=zero_point)


def _block_of(name: str, shards: RawTensors) -> tuple[int, ...]:
    """Returns a weight's block from the header's metadata. Raises for a class that is not read.

    The block is the rows and columns that one scale covers, such as (1, 32), or () if the metadata
    has none. A weight that has tensors besides its codes, scale and zero point is refused too.
    """
    try:
        entry = json.loads(shards.metadata[name])
        class_name = entry["_type"]
        parts = set(entry["_tensor_data_names"])
        block = tuple(map(int, entry["_data"].get("block_size") or ()))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"The header does not say which torchao class {name} is.") from error
    if class_name not in _CLASSES or not parts <= _PARTS:
        raise CheckpointError(
            f"{name} is torchao's {class_name} of {', '.join(sorted(map(str, parts)))}, which is "
            f"not supported. These are, with no scales for the inputs: {', '.join(_CLASSES)}."
        )
    return block


def weights(shards: RawTensors, config: HfQuantization | None) -> Iterator[Weight]:
    """Yields torchao's weights. Raises for one of a class that is not read."""
    for name in shards.headers:
        if name.endswith(_CODES_SUFFIX):
            stem = name.removesuffix(_CODES_SUFFIX)
            read = functools.partial(_read, _block_of(f"{stem}weight", shards))
            layout = WeightLayout(_SUFFIXES, (*FP8, torch.int8), read, ("_weight_zero_point",))
            if weight := layout.weight_at(stem, shards.headers):
                yield weight


def read_config(block: Block) -> HfQuantization:
    """Returns a rule that chooses nothing: each weight's scheme follows from its tensors."""
    unknown = LayerConfig(reason="torchao's config is not read")
    quantizes_inputs = "Activation" in repr(block.get("quant_type"))
    notes = ("torchao's scheme for the inputs is not applied.",) if quantizes_inputs else ()
    return HfQuantization("torchao", lambda names, classes: unknown, notes)
