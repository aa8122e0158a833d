"""Has an offloaded layer's backward pass read its codes again, so that none are kept for it.

A stored tensor is one that converting added to the layer, such as its codes or scales.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import offloading
from dtype_bridge._compat.torch import has_saved_tensor_hooks, own_tensors
from dtype_bridge.models.layers.storage import stored_names


class _ViewOfStored(NamedTuple):
    name: str
    outline: Tensor  # A meta tensor with the view's dtype, shape and strides.
    device: torch.device


def _stored_names_by_memory(layer: nn.Module) -> dict[tuple[int, int], str]:
    """Returns the names of the layer's stored tensors, by their address and size in bytes."""
    tensors = own_tensors(layer)
    return {
        (tensors[name].data_ptr(), tensors[name].nbytes): name
        for name in stored_names(layer)
        if tensors[name].numel() > 1  # Scalars are small enough for autograd to keep.
    }


def rereading(layer: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Returns a context for the layer's forward pass, in which autograd saves no stored tensor.

    It saves the tensor's name, and backward reads it again. The context does nothing if the layer
    is not offloaded, or under activation checkpointing, whose own hooks it would hide.
    """
    place = offloading.offload_place_of(layer)  # It reads the offloaded tensors by name.
    if place is None or has_saved_tensor_hooks():
        return contextlib.nullcontext()
    name_by_memory = _stored_names_by_memory(layer)

    def pack(saved: Tensor) -> Tensor | _ViewOfStored:
        """Returns how to read `saved` again if it views a stored tensor, and else the tensor."""
        name = None
        if type(saved) is Tensor:  # A subclass may have no memory of its own.
            name = name_by_memory.get((saved.data_ptr(), saved.nbytes))
        if name is None:
            return saved.detach()
        outline = torch.empty_strided(saved.shape, saved.stride(), dtype=saved.dtype, device="meta")
        return _ViewOfStored(name, outline, saved.device)

    def unpack(packed: Tensor | _ViewOfStored) -> Tensor:
        """Returns the tensor that `pack` was given, for the backward pass."""
        if isinstance(packed, Tensor):
            return packed
        name, outline, device = packed
        # The tensor is read again, and viewed with the dtype, shape and strides that were saved.
        stored = place.read(name).to(device).view(outline.dtype)
        return stored.as_strided(outline.shape, outline.stride())

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
