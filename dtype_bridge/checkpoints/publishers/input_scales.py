"""The static scale of a layer's input, under each publisher's name for it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import format_of

_DIVISOR, _ZERO_POINT = "input_global_scale", "input_zero_point"
_SUFFIXES = _DIVISOR, "input_scale", "activation_scale", "scale_input", _ZERO_POINT


def input_names(checkpoint: Checkpoint, weight: str) -> dict[str, str]:
    """The tensors that hold the input scale of a quantized weight, by their suffixes."""
    stem = weight.removesuffix("weight") if weight.endswith("weight") else f"{weight}_"
    return {suffix: stem + suffix for suffix in _SUFFIXES if stem + suffix in checkpoint}


def fixed_input(
    checkpoint: Checkpoint, weights: Iterable[str], scheme: Scheme
) -> dict[str, Tensor]:
    """The arguments of `quantize`. Experts that are stacked take the largest of their scales."""
    scales, point = [], torch.zeros((), device="cpu")
    for weight in weights:
        names = input_names(checkpoint, weight)
        stored = {suffix: checkpoint[name].float() for suffix, name in names.items()}  # type: ignore[union-attr]
        point = stored.pop(_ZERO_POINT, point).reshape(-1)[0]
        suffix, values = next(iter(stored.items()), ("", None))
        if values is None or not values.numel():
            raise CheckpointError(
                f"The config gives the input of {weight} a static scale, but it is missing. "
                "To keep the inputs wide, pass activations=False."
            )
        scales.append((values.reciprocal() if suffix == _DIVISOR else values).max())
        if not 0 < scales[-1] < torch.inf:
            raise CheckpointError(f"{names[suffix]} is not a positive and finite scale.")
    found = {"global_scale" if scheme.global_scale else "scale": torch.stack(scales).max()}
    if scheme.zero_point:
        mask = 2 ** format_of(scheme.element).bits - 1
        found["zero_point"] = point.to(torch.int8).view(torch.uint8) & mask
    return found
