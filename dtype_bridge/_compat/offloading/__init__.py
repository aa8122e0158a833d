"""The offload hooks of accelerate and diffusers."""

import torch
from torch import nn

from dtype_bridge._compat.offloading import accelerate, diffusers
from dtype_bridge._compat.offloading.places import Place


def places_in(model: nn.Module) -> dict[nn.Module, Place]:
    """Returns the place of each module whose tensors a hook in this model offloads."""
    return dict([*accelerate.places_in(model), *diffusers.places_in(model)])


def offload_place_of(layer: nn.Module) -> Place | None:
    """Returns the place of a layer that a hook of its own offloads. A compiler is given none."""
    if "forward" not in vars(layer) or torch.compiler.is_compiling():
        return None
    return places_in(layer).get(layer)
