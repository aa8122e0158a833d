"""What `to`, `half` and their kin do to a converted layer: they move its tensors, and cast none."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from dtype_bridge._compat.distributed import is_dtensor
from dtype_bridge._compat.torch import own_tensors, suggest_memory_format
from dtype_bridge.models.layers.storage import StoredWeight, name_of_format, stored_weights

Transform = Callable[[Tensor], Tensor]


def _transformed_in_same_layout(tensor: Tensor, transform: Transform) -> Tensor:
    """Transforms a tensor and keeps it contiguous, even under `to(memory_format=channels_last)`.

    The transform is given a flat view, which has no memory format to change.
    """
    if is_dtensor(tensor):
        return transform(tensor)
    flat = tensor.detach().view(-1)
    return transform(flat).view(tensor.shape).detach()


def moved_only(tensor: Tensor, transform: Transform) -> Tensor:
    """Returns the tensor on the device that the transform chooses, in its own dtype and layout.

    `transform` is the function that `to` or `half` applies to each of a module's tensors. If it
    changes the dtype, as `Module.type` does even for integers, only its result's device is used.
    """
    result = _transformed_in_same_layout(tensor, transform)
    return result if result.dtype == tensor.dtype else tensor.detach().to(result.device)


def _moved_in_place(tensor: Tensor, transform: Transform) -> Tensor:
    """Moves a tied tensor as the same object. torch would give each layer a new one."""
    moved = moved_only(tensor, transform)
    # Setting `data` cannot take a tensor to the meta device, or from it.
    if moved.is_meta == tensor.is_meta:
        tensor.data = moved
    elif isinstance(tensor, nn.Parameter):
        torch.utils.swap_tensors(tensor, nn.Parameter(moved, requires_grad=False))
    else:
        torch.utils.swap_tensors(tensor, moved)
    return tensor


def sparing_stored(layer: nn.Module, transform: Transform) -> Transform:
    """Returns a transform that only moves codes and scales, and is `transform` for the rest.

    `transform` is the function that `to` or `half` applies to each of a module's tensors.
    """
    tensors = own_tensors(layer)
    treatments = {}  # The id of a stored tensor -> the function that applies `transform` to it.
    for stored in stored_weights(layer).values():
        # Tied layers stay tied if their tensors move in place. Sharded ones are not moved so.
        is_unsharded = not is_dtensor(tensors[stored.dtype_name])
        keeps_tie = stored.tie.is_shared and is_unsharded
        for name in stored.tensor_names:
            treatments[id(tensors[name])] = _moved_in_place if keeps_tie else moved_only
        # The dtype tensor alone is cast, so that it follows the dtype of the model.
        treatments[id(tensors[stored.dtype_name])] = _transformed_in_same_layout

    def spare(tensor: Tensor) -> Tensor:
        treat = treatments.get(id(tensor))
        return transform(tensor) if treat is None else treat(tensor, transform)

    return spare


def with_memory_format(stored: StoredWeight, transform: Transform) -> StoredWeight:
    """Returns the weight's record with the memory format that it has after `transform`.

    `transform` is the opaque function that `to` applies to each tensor. It is tried on a small
    sample, to find out whether it asks for a format such as channels-last.
    """
    if len(stored.shape) not in (4, 5):  # Only these ranks have a channels-last format.
        return stored
    old_format = getattr(torch, stored.memory_format)
    sample = torch.empty([2] * len(stored.shape), memory_format=old_format)
    new_format = suggest_memory_format(transform(sample))
    return replace(stored, memory_format=name_of_format(new_format))
