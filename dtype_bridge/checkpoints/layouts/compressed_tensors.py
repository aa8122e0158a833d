"""What compressed-tensors can express, and its config for it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.checkpoints.layouts import layout as layouts
from dtype_bridge.checkpoints.shards import CheckpointError
from dtype_bridge.tensors.casts import decode
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, format_of

INPUT_SUFFIXES = "input_scale", "input_global_scale", "input_zero_point"
_MICROSCALED = {  # The format, its layout, and the dtype of its scales.
    "nvfp4": ("nvfp4-pack-quantized", layouts.NVFP4, "torch.float8_e4m3fn"),
    "mxfp4": ("mxfp4-pack-quantized", layouts.MXFP4, "torch.uint8"),
    "mxfp8": ("mxfp8-quantized", layouts.BYTES, "torch.uint8"),
}
# Output heads, which a checkpoint leaves out if they are tied.
_HEADS = "lm_head", "lm_head.decoder", "predictions.decoder", "vocab_projector", "proj_out"
_ELEMENTS = "float8_e4m3fn", "int8", "uint8", "int4", "uint4"


class Group(NamedTuple):
    """One of the config's groups."""

    weights: Scheme
    activations: Scheme | None = None
    static: bool = False

    @property
    def format(self) -> tuple[str, layouts.Layout]:
        element = format_of(self.weights.element)
        if self.weights.name in _MICROSCALED:
            return _MICROSCALED[self.weights.name][:2]
        if element.kind == "int" and (self.activations is None or element.bits < 8):
            return "pack-quantized", layouts.WORDS
        return f"{element.kind if self.activations else 'naive'}-quantized", layouts.BYTES

    def check(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2:
            raise CheckpointError(f"compressed-tensors holds matrices, not shape {tuple(shape)}.")
        for scheme in filter(None, (self.weights, self.activations)):
            _arguments(scheme)
            if len(scheme.block) == 1 and shape[1] % scheme.block[0]:
                raise CheckpointError(
                    f"compressed-tensors needs whole groups of {scheme.block[0]}, "
                    f"and it has {shape[1]} inputs."
                )
        inputs = self.activations
        if inputs and len(inputs.block) == 2:
            raise CheckpointError(f"compressed-tensors has no {inputs} activations.")
        if inputs and inputs.global_scale and not self.static:
            raise CheckpointError(
                f"Calibrate first: compressed-tensors stores a global scale for {inputs} inputs."
            )


def _arguments(scheme: Scheme, row: str = "channel") -> dict[str, Any]:
    element, block = format_of(scheme.element), scheme.block
    found: dict[str, Any] = {"num_bits": element.bits, "type": element.kind}
    found |= {"symmetric": not scheme.zero_point, "dynamic": False}
    if scheme.name in _MICROSCALED:
        strategy = "tensor_group" if scheme.global_scale else "group"
        dtype = _MICROSCALED[scheme.name][2]
        return found | {"strategy": strategy, "group_size": block[0], "scale_dtype": dtype}
    record, tiled = format_of(scheme.scale), len(block) == 2
    widens = record.name == "float32" or (not record.has_zero and block != (32,))
    if (
        element.name not in _ELEMENTS
        or not widens
        or (tiled and (-1 in block or element.kind == "int"))
    ):
        raise CheckpointError(f"compressed-tensors has no {scheme}.")
    if tiled:
        return found | {"strategy": "block", "block_structure": list(block)}
    if block in ((), (-1,)):
        return found | {"strategy": row if block else "tensor"}
    return found | {"strategy": "group", "group_size": block[0]}


def quantization_config(
    layers: Mapping[str, Group], ignored: Iterable[str], names_hold: bool = True
) -> dict[str, Any]:
    """Layers are listed by their whole names, which all loaders match alike.

    transformers renames the stored layers of some models, and would then drop their scales. Unless
    `names_hold`, the largest group therefore takes every Linear that is not listed elsewhere.
    """
    targets = defaultdict(list)
    for name, group in layers.items():
        targets[group].append(name)
    if not names_hold:
        targets[max(targets, key=lambda group: len(targets[group]))] = ["Linear"]
        heads = [head for head in _HEADS if not any(name.endswith(head) for name in layers)]
        ignored = [*ignored, *[f"re:.*{re.escape(head)}$" for head in heads]]
    groups = {}
    for number, (group, names) in enumerate(targets.items()):
        inputs = None
        if group.activations is not None:
            dynamic = "local" if group.activations.global_scale else not group.static
            inputs = _arguments(group.activations, "token") | {"dynamic": dynamic}
        groups[f"group_{number}"] = {
            "targets": names,
            "format": group.format[0],
            "weights": _arguments(group.weights),
            "input_activations": inputs,
        }
    formats = {group.format[0] for group in targets}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(set(ignored) - set(layers)),
    }


def input_tensors(scheme: Scheme, fixed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A static input scale, by its suffixes. Zero points are stored signed."""
    if "global_scale" in fixed:
        return {"input_global_scale": fixed["global_scale"].reciprocal().reshape(1)}
    scale, element = fixed["scale"].reshape(1), format_of(scheme.element)
    found = {"input_scale": scale if scale.dtype == torch.float32 else decode(scale, scheme.scale)}
    if "zero_point" in fixed:
        half = 0 if element.is_signed else 2 ** (element.bits - 1)
        point = decode(as_bytes(fixed["zero_point"]).reshape(1), element.name) - half
        found["input_zero_point"] = point.to(torch.int8)
    return found


def input_scales(scheme: Scheme, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reverse. modelopt calls a global scale input_scale, and there it multiplies."""
    values = {key: t.float().reshape(()) for key, t in stored.items() if t.numel() == 1}
    if scheme.global_scale and "input_global_scale" in values:
        return {"global_scale": values["input_global_scale"].reciprocal()}
    if "input_scale" not in values or (scheme.block and not scheme.global_scale):
        return {}
    found = {"global_scale" if scheme.global_scale else "scale": values["input_scale"]}
    if scheme.zero_point:
        point = values.get("input_zero_point", torch.zeros((), device="cpu")).to(torch.int8)
        found["zero_point"] = point.view(torch.uint8) & (2 ** format_of(scheme.element).bits - 1)
    return found
