"""ComfyUI: one file, in which a tensor or the header gives each layer's format as JSON."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import CheckpointError, Shards, blaming
from dtype_bridge.checkpoints.publishers.weight_layout import (
    FP4,
    FP8,
    Weight,
    WeightLayout,
    check_codes,
    quantized_from,
    weights_in,
)
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.storage import as_bytes, ceil_div
from dtype_bridge.tensors.swizzle import unswizzle_scales

MARKERS = "comfy_quant", "scaled_fp8"  # These tensors are no weights.
_LONGEST = 1 << 16  # The bytes of one layer's JSON.
_SCALED = "weight", "weight_scale"


def _read_tiled(
    scheme: Scheme, claimed: object, data: Tensor, scale: Tensor, second: Tensor | None = None
) -> QuantizedTensor:
    check_codes(data)
    if scheme.global_scale:  # The even column is in the high nibble.
        data = as_bytes(data) >> 4 | as_bytes(data) << 4
    grid = len(data), ceil_div(data.shape[-1] * (1 + scheme.global_scale), scheme.block[0])
    plain = unswizzle_scales(as_bytes(scale).reshape(-1), grid).contiguous()
    return QuantizedTensor(data, plain, scheme, global_scale=second)


def _read_plain(element: str, claimed: object, data: Tensor, scale: Tensor) -> QuantizedTensor:
    """Older files hold FP8 codes as bytes."""
    return quantized_from(None, data, scale, element=element if data.dtype == torch.uint8 else None)


_BYTES = *FP8, torch.uint8
_FORMATS = {
    "float8_e4m3fn": WeightLayout(_SCALED, _BYTES, functools.partial(_read_plain, "e4m3")),
    "float8_e5m2": WeightLayout(_SCALED, _BYTES, functools.partial(_read_plain, "e5m2")),
    "int8_tensorwise": WeightLayout(_SCALED, (torch.int8,), functools.partial(_read_plain, "int8")),
    "mxfp8": WeightLayout(_SCALED, _BYTES, functools.partial(_read_tiled, PRESETS["mxfp8"])),
    "nvfp4": WeightLayout(
        (*_SCALED, "weight_scale_2"), FP4, functools.partial(_read_tiled, PRESETS["nvfp4"])
    ),
}


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"ComfyUI's description is not valid JSON: {error}.") from error


def _descriptions(shards: Shards) -> Iterator[tuple[str, Any]]:
    """The stem of each layer's tensors, and what is said of it."""
    whole = _parsed(shards.metadata.get("_quantization_metadata", "{}"))
    layers = whole.get("layers", {}) if isinstance(whole, dict) else None
    if not isinstance(layers, dict):
        raise CheckpointError("The header's _quantization_metadata has no object of layers.")
    for name in shards.headers:
        stem, parts = name.removesuffix("weight"), name.split(".")[:-1]
        if stem == name:
            continue
        if (marker := shards.headers.get(f"{stem}comfy_quant")) is not None:
            with blaming(name):
                if marker.nbytes > _LONGEST or marker.dtype != torch.uint8:
                    raise CheckpointError("Its comfy_quant is not a short run of bytes.")
                yield stem, _parsed(bytes(shards.read(f"{stem}comfy_quant").reshape(-1).tolist()))
        elif layers and shards.headers[name].dtype.itemsize == 1:
            # The header may leave out a prefix that the tensors have.
            keys = (".".join(parts[start:]) for start in range(len(parts)))
            yield stem, next((layers[key] for key in keys if key in layers), None)


def _weight(shards: Shards, stem: str, said: Any) -> Weight | None:
    said = said if isinstance(said, dict) else {"format": said}
    name, options = said.get("format"), said.get("params")
    if name is None and shards.headers[f"{stem}weight"].dtype in FP8:
        return None  # FP8 means the same in every layout.
    if not isinstance(name, str) or name not in _FORMATS:
        raise CheckpointError(
            f"ComfyUI's format {name!r} is not supported: only {', '.join(_FORMATS)}."
        )
    if said.get("convrot") or (isinstance(options, dict) and options.get("convrot")):
        raise CheckpointError("It is rotated (ComfyUI's convrot), which is not supported.")
    if f"{stem}pre_quant_scale" in shards.headers:
        raise CheckpointError(
            "Its inputs are scaled first (pre_quant_scale), which is not supported."
        )
    weight = _FORMATS[name].weight_at(stem, shards.headers)
    if weight is None:
        raise CheckpointError(f"It is said to be {name}, but its codes or scales are missing.")
    return weight


def weights(shards: Shards, method: str) -> Iterator[Weight]:
    for stem, said in list(_descriptions(shards)):
        with blaming(f"{stem}weight"):
            weight = _weight(shards, stem, said)
        yield from filter(None, [weight])
    yield from weights_in(
        shards.headers, WeightLayout(("weight", "scale_weight"), FP8, quantized_from)
    )
