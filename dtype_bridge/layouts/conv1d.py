"""GPT-2's Conv1D, whose weight is [K, N], in the compressed-tensors layout as vLLM reads it.

Its tensors are those of the Linear that computes the same. vLLM transposes whatever is called
`weight`, so codes of that name are stored as [K, N]. `dtype_bridge.json` lists these weights.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.layouts.stored import Value
from dtype_bridge.layouts.weight_layout import Weight, check_codes
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes

SECTION = "conv1d"  # Its key in the notes, which are the content of `dtype_bridge.json`.


def tensors(group: ConfigGroup, name: str, q: QuantizedTensor) -> dict[str, Tensor]:
    """Returns the tensors to store for a Conv1D's weight `q` [K, N], by their names.

    They are those of the Linear [N, K]. Only codes that keep the weight's own name are transposed
    back to [K, N], since vLLM transposes that tensor as it loads.
    """
    stored = group.tensors(name, q.mT)
    return {key: tensor.mT if key == name else tensor for key, tensor in stored.items()}


def _read(weight: Weight, declared: Scheme | None, codes: Tensor, *others: Tensor | None) -> Value:
    """Reads a weight that was stored as a Linear's [N, K], and returns it as [K, N].

    `others` are the scales and whatever else `weight.read` takes after the codes.
    """
    codes_name = weight.tensors[0]
    has_transposed_codes = codes_name == weight.name  # True of "weight", not of "weight_packed".
    if has_transposed_codes:
        check_codes(codes)
        codes = as_bytes(codes).mT.contiguous().view(codes.dtype)
    return weight.read(declared, codes, *others).mT


def listed_in(notes: Mapping[str, Any]) -> list[str]:
    """Returns the Conv1D weights that `dtype_bridge.json` names. Malformed entries are ignored."""
    listed = notes.get(SECTION)
    if not isinstance(listed, list):
        return []
    return [name for name in listed if isinstance(name, str)]


def as_held(weights: Mapping[str, Weight], notes: Mapping[str, Any]) -> dict[str, Weight]:
    """Returns those of `weights` that are a Conv1D's, changed to be read as the model holds them.

    That is as [K, N]. `notes` is the content of `dtype_bridge.json`, which lists these weights.
    """
    return {
        name: weights[name]._replace(read=functools.partial(_read, weights[name]))
        for name in listed_in(notes)
        if name in weights
    }
