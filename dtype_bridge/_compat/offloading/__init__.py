"""The offload hooks of accelerate and diffusers."""

import torch
from torch import nn

from dtype_bridge._compat.offloading import accelerate, diffusers
from dtype_bridge._compat.offloading.places import Place


def places_in(model: nn.Module) -> dict[nn.Module, Place]:
    """Returns, for each offloaded module, the Place that reads and replaces its tensors."""
    return dict([*accelerate.places_in(model), *diffusers.places_in(model)])


def offload_place_of(layer: nn.Module) -> Place | None:
    """Returns the Place that reads a layer's offloaded tensors, if a hook on the layer has them.

    Returns None for any other layer, and always while torch.compile traces.
    """
    has_wrapped_forward = "forward" in vars(layer)  # Both libraries' hooks set it on the instance.
    if not has_wrapped_forward or torch.compiler.is_compiling():
        return None
    return places_in(layer).get(layer)
