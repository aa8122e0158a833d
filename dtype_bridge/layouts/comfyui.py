"""ComfyUI: one file, in which a tensor or the header gives each layer's format as JSON."""

import functools
import json
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import CheckpointError, errors_about
from dtype_bridge.layouts.config import HfQuantization
from dtype_bridge.layouts.stored import RawTensors
from dtype_bridge.layouts.weight_layout import (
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
INPUT_SCALE = "scale_input"
_MAX_JSON_BYTES = 1 << 16  # For one layer.
_SCALED = "weight", "weight_scale"


def _read_swizzled(
    scheme: Scheme,
    declared: object,
    data: Tensor,
    scale: Tensor,
    global_scale: Tensor | None = None,
) -> QuantizedTensor:
    """Reads MXFP8 or NVFP4 whose scales are swizzled, and puts those back in plain rows.

    `scheme` says which of the two it is, so the config's `declared` is not used.
    """
    check_codes(data)
    columns = data.shape[-1]
    if scheme.name == "nvfp4":  # A byte holds two columns, the even one in its high nibble.
        columns *= 2
        data = (as_bytes(data) >> 4) | (as_bytes(data) << 4)  # We hold the even one in the low.
    # Swizzled scales are padded tiles of 128 rows by 4 blocks. They become [rows, blocks].
    scale_shape = len(data), ceil_div(columns, scheme.block[0])
    unswizzled = unswizzle_scales(as_bytes(scale).reshape(-1), scale_shape).contiguous()
    return QuantizedTensor(data, unswizzled, scheme, global_scale=global_scale)


def _read_plain(element: str, declared: object, data: Tensor, scale: Tensor) -> QuantizedTensor:
    """Reads FP8 or int8. Older files hold FP8 codes as bytes."""
    if data.dtype == torch.uint8:  # Only `element` says what the bytes are.
        return quantized_from(None, data, scale, element=element)
    return quantized_from(None, data, scale)


_BYTES = *FP8, torch.uint8
_FORMATS = {
    "float8_e4m3fn": WeightLayout(_SCALED, _BYTES, functools.partial(_read_plain, "e4m3")),
    "float8_e5m2": WeightLayout(_SCALED, _BYTES, functools.partial(_read_plain, "e5m2")),
    "int8_tensorwise": WeightLayout(_SCALED, (torch.int8,), functools.partial(_read_plain, "int8")),
    "mxfp8": WeightLayout(_SCALED, _BYTES, functools.partial(_read_swizzled, PRESETS["mxfp8"])),
    "nvfp4": WeightLayout(
        (*_SCALED, "weight_scale_2"), FP4, functools.partial(_read_swizzled, PRESETS["nvfp4"])
    ),
}


def _parse_json(text: str | bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"ComfyUI's description is not valid JSON: {error}.") from error


def _header_entry(weight: str, layers: Mapping[str, object]) -> object:
    """Returns the header's entry for a weight's layer, or None.

    Its key may lack a prefix: for "model.blocks.0.fc.weight", it may be "blocks.0.fc".
    """
    parts = weight.split(".")[:-1]
    for start in range(len(parts)):
        layer = ".".join(parts[start:])
        if layer in layers:
            return layers[layer]
    return None


def _descriptions(shards: RawTensors) -> Iterator[tuple[str, object]]:
    """Yields the stem of each layer's tensors, and the JSON that describes the layer.

    The stem of "fc.weight" is "fc.". The JSON is in the tensor "fc.comfy_quant", or else in the
    header's metadata. It is None for a weight of bytes if the metadata lists only other layers.
    Raises for JSON that is malformed.
    """
    metadata = _parse_json(shards.metadata.get("_quantization_metadata", "{}"))
    layers = metadata.get("layers", {}) if isinstance(metadata, dict) else None
    if not isinstance(layers, dict):
        raise CheckpointError("The header's _quantization_metadata has no object of layers.")
    for name in shards.headers:
        if not name.endswith("weight"):
            continue
        stem = name.removesuffix("weight")
        json_header = shards.headers.get(f"{stem}comfy_quant")
        if json_header is not None:
            with errors_about(name):
                if json_header.nbytes > _MAX_JSON_BYTES or json_header.dtype != torch.uint8:
                    raise CheckpointError("Its comfy_quant is not a short run of bytes.")
                text = bytes(shards.read(f"{stem}comfy_quant").reshape(-1).tolist())
                yield stem, _parse_json(text)
        elif layers and shards.headers[name].dtype.itemsize == 1:  # Codes have a 1-byte dtype.
            yield stem, _header_entry(name, layers)


def _described_weight(shards: RawTensors, stem: str, description: object) -> Weight | None:
    """Returns the weight that a description gives, or None to leave it to another layout.

    `stem` starts the names of the layer's tensors, as "fc." does. A description is a JSON object,
    just the name of a format, or None. Raises if the format or an option is not supported, or if a
    tensor is missing.
    """
    if not isinstance(description, dict):
        description = {"format": description}
    format_name = description.get("format")
    options = description.get("params")
    if format_name is None and shards.headers[f"{stem}weight"].dtype in FP8:
        return None  # FP8 means the same in every layout.
    if not isinstance(format_name, str) or format_name not in _FORMATS:
        raise CheckpointError(
            f"ComfyUI's format {format_name!r} is not supported: only {', '.join(_FORMATS)}."
        )
    if description.get("convrot") or (isinstance(options, dict) and options.get("convrot")):
        raise CheckpointError("It is rotated (ComfyUI's convrot), which is not supported.")
    if f"{stem}pre_quant_scale" in shards.headers:
        raise CheckpointError(
            "Its inputs are scaled first (pre_quant_scale), which is not supported."
        )
    weight = _FORMATS[format_name].weight_at(stem, shards.headers)
    if weight is None:
        raise CheckpointError(
            f"It is said to be {format_name}, but its codes or scales are missing."
        )
    return weight


def weights(shards: RawTensors, config: HfQuantization | None) -> Iterator[Weight]:
    """Yields the weights that ComfyUI describes, and then those of its oldest FP8 layout."""
    for stem, description in list(_descriptions(shards)):
        with errors_about(f"{stem}weight"):
            weight = _described_weight(shards, stem, description)
        if weight is not None:
            yield weight
    scaled_fp8 = WeightLayout(("weight", "scale_weight"), FP8, quantized_from)
    yield from weights_in(shards.headers, scaled_fp8)
