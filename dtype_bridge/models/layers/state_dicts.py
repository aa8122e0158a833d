"""Loads a converted layer's part of a state dict: all of it, or none if it is of another plan.

`stored` is a converted weight's record. It names the tensors that the layer holds for that weight:
codes, scales, its input's static scales, and an empty tensor that holds the original dtype.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat.distributed import is_dtensor
from dtype_bridge._compat.torch import buffers_of, own_tensors
from dtype_bridge.layouts import conv1d
from dtype_bridge.layouts.compressed_tensors import ConfigGroup
from dtype_bridge.models.layers.activations import fixed_scales
from dtype_bridge.models.layers.storage import (
    STATIC_KEYWORDS,
    SWIZZLED,
    WEIGHTS,
    StoredWeight,
    TensorNames,
    input_scale_name,
    prefix_of,
    stored_weights,
)
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.schemes import Scheme, can_be_static
from dtype_bridge.tensors.storage import as_bytes
from dtype_bridge.tensors.views.shapes import with_plain_scales

VERSION_KEY = "dtype_bridge_version"  # In the metadata of each converted layer.
STATE_VERSION = 5
OTHER_PLAN = "Convert the model with the plan that the state dict was made with."


def summary(tensors: Mapping[str, Tensor]) -> str:
    """Returns the tensors' names and shapes, as one line."""
    return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in sorted(tensors.items()))


def _with_other_swizzling(stored: StoredWeight, names: TensorNames) -> StoredWeight:
    """Returns the record with swizzled scales if its own are unswizzled, and the reverse."""
    if names.scale.endswith(SWIZZLED):
        scale_name = names.scale.removesuffix(SWIZZLED)
    else:
        scale_name = names.scale + SWIZZLED
    return replace(stored, names=names._replace(scale=scale_name))


def _with_layers_swizzling(
    stored: StoredWeight, given: dict[str, Tensor], own: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Returns the given tensors, with their scales swizzled exactly if the layer's own are.

    `given` is from the state dict, and `own` from the layer. Scales are swizzled only for quantized
    inputs, so another plan may give the other layout. If the two differ in any other way, or not at
    all, `given` is returned as it is.
    """
    names = stored.names  # Of the codes and scales, or None for a weight in a plain dtype.
    scheme = stored.entry.scheme
    if names is None or not (isinstance(scheme, Scheme) and can_swizzle(scheme)):
        return given
    other_layout = _with_other_swizzling(stored, names)
    has_other_layout = given.keys() == set(other_layout.tensor_names)
    if not has_other_layout:
        return given
    if given[names.data].shape != own[names.data].shape:  # The caller reports the mismatch.
        return given
    # The weight is read in that layout, and taken apart again in the layer's own.
    weight = other_layout.quantized(given)
    scales = stored.held_tensors(weight)[names.scale]
    return {name: scales if name == names.scale else given[name] for name in own}


def _extra_input_scale_names(stored: StoredWeight, given: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns the names of the static input scales that are given, and that the layer lacks.

    Converting with data gives a layer such scales, which its plan does not have. The result is by
    the keywords of `quantize`, and is empty unless all of them are given.
    """
    scheme = stored.entry.activations
    if scheme is None or not can_be_static(scheme):  # Its input has no use for such scales.
        return {}
    if stored.input_names:  # The layer has them already.
        return {}
    keywords = fixed_scales(scheme, (0.0, 1.0))  # Only its keys are used, so any range will do.
    names = {keyword: input_scale_name(stored.entry, keyword) for keyword in keywords}
    are_given_scalars = all(name in given and given[name].dim() == 0 for name in names.values())
    return names if are_given_scalars else {}


def _add_input_scales(
    layer: nn.Module, stored: StoredWeight, names: dict[str, str], scales: Mapping[str, Tensor]
) -> None:
    """Gives a layer copies of static input scales that its plan did not have.

    `names` maps each keyword of `quantize` to a tensor's name, and `scales` that name to its value.
    """
    device = own_tensors(layer)[stored.dtype_name].device
    is_offloaded = device.type == "meta"
    for name, scale in scales.items():
        scale_device = scale.device if is_offloaded else device
        buffers_of(layer)[name] = scale.to(scale_device, copy=True)
    with_scales = replace(stored, input_names=names)
    vars(layer)[WEIGHTS] = stored_weights(layer) | {stored.entry.weight: with_scales}


def _checkpoint_tensors(
    stored: StoredWeight, layer_tensors: Mapping[str, Tensor], weight_key: str
) -> Mapping[str, Tensor]:
    """Returns the tensors that a compressed-tensors checkpoint has for this weight, by key."""
    entry = stored.entry
    assert isinstance(entry.scheme, Scheme)
    q = with_plain_scales(stored.quantized(layer_tensors))  # A checkpoint's are not swizzled.
    group = ConfigGroup(entry.scheme, entry.activations)
    is_linear = entry.in_axis == 1  # Or else it is a Conv1D, whose weight is transposed.
    return group.tensors(weight_key, q) if is_linear else conv1d.tensors(group, weight_key, q)


def _has_same_bits(state: Mapping[str, Any], expected: Mapping[str, Tensor]) -> bool:
    """Whether `state` has each of the expected tensors under its key, bit for bit."""
    for key, tensor in expected.items():
        if key not in state:
            return False
        if not torch.equal(as_bytes(state[key]).cpu(), as_bytes(tensor).cpu()):
            return False
    return True


def _has_checkpoint_format(
    layer: nn.Module, weight_name: str, state: Mapping[str, Any], prefix: str
) -> bool:
    """Whether `state` has a checkpoint's scale for this weight, such as "fc.weight_scale".

    That key is an ordinary one if the layer has a tensor of that name itself.
    """
    scale_name = f"{weight_name}_scale"
    return prefix + scale_name in state and scale_name not in own_tensors(layer)


def _accept_own_checkpoint(
    layer: nn.Module, stored: StoredWeight, state: dict[str, Any], prefix: str
) -> bool:
    """Returns whether `state`, which has a checkpoint's format, has the weight as the layer does.

    transformers' Trainer resumes by passing what `save_pretrained` wrote, such as "fc.weight" and
    "fc.weight_scale", to `load_state_dict`. If their bits match the layer's, `state` gets the
    layer's current tensors in their place, so that loading changes nothing.
    """
    entry = stored.entry
    weight_key = prefix + entry.weight
    is_quantized_matrix = isinstance(entry.scheme, Scheme) and len(entry.shape) == 2
    if not is_quantized_matrix:
        return False
    layer_tensors = own_tensors(layer)
    dtype_holder = layer_tensors[stored.dtype_name]  # It is offloaded or sharded if the codes are.
    if dtype_holder.is_meta or is_dtensor(dtype_holder):
        return False
    saved_now = _checkpoint_tensors(stored, layer_tensors, weight_key)  # What saving would write.
    if not _has_same_bits(state, saved_now):
        return False

    # The layer has no tensors under a checkpoint's names, "input_scale" included, so torch would
    # report those keys as unexpected.
    input_keys = [f"{prefix}input_{keyword}" for keyword in STATIC_KEYWORDS]
    for key in [*saved_now, *input_keys]:
        state.pop(key, None)
    state.update({prefix + name: layer_tensors[name].detach() for name in stored.tensor_names})
    return True


def _pop_stored_tensors(
    layer: nn.Module, weight_name: str, state: dict[str, Any], prefix: str
) -> dict[str, Tensor]:
    """Takes a weight's stored tensors out of `state`, and returns them by their attributes.

    With the prefix "fc.", the key "fc.stored_weight_dtype" gives "stored_weight_dtype".
    """
    start_of_keys = prefix + prefix_of(weight_name)
    # The keys of a second weight such as "weight_hh" start like those of "weight".
    keys_of_other_weights = {
        prefix + tensor_name
        for other_name, other in stored_weights(layer).items()
        if other_name != weight_name
        for tensor_name in other.tensor_names
    }
    alike_keys = [key for key in state if key.startswith(start_of_keys)]
    keys = [key for key in alike_keys if key not in keys_of_other_weights]
    return {key.removeprefix(prefix): state.pop(key) for key in keys}


def _fit_stored_tensors(
    layer: nn.Module, stored: StoredWeight, state: dict[str, Any], prefix: str
) -> str | None:
    """Rewrites one weight's tensors in `state` as the layer holds them.

    Returns why they do not fit, or None if they do. The layer is given any static input scales that
    the state has and it lacks.
    """
    weight_name = stored.entry.weight
    layer_tensors = own_tensors(layer)
    own = {name: layer_tensors[name] for name in stored.tensor_names}
    given = _pop_stored_tensors(layer, weight_name, state, prefix)  # They go back only if they fit.
    # The input's static scales are set apart. This maps each keyword of `quantize` to a name.
    input_names = _extra_input_scale_names(stored, given)
    new_scales = {name: given.pop(name) for name in input_names.values()}

    has_codes_or_scales = any(name != stored.dtype_name for name in given)
    if has_codes_or_scales:
        # The scales are swizzled or unswizzled, if that is all that differs.
        given = _with_layers_swizzling(stored, given, own)
        if summary(given) != summary(own):  # The names or the shapes differ.
            return (
                f"{prefix}{weight_name} holds {summary(own)}, but the state dict has "
                f"{summary(given)}. {OTHER_PLAN}"
            )
    else:  # The dtype's tensor is empty, so nothing is lost if an ordinary model's state lacks it.
        given.setdefault(stored.dtype_name, own[stored.dtype_name].detach())

    if new_scales:
        _add_input_scales(layer, stored, input_names, new_scales)
    for name, tensor in (given | new_scales).items():
        state[prefix + name] = tensor
    return None


def fit_to_layer(layer: nn.Module, state: dict[str, Any], prefix: str) -> str | None:
    """Rewrites the layer's part of `state` as the layer holds it.

    Returns why it does not fit, or None if it does.
    """
    for weight_name, stored in stored_weights(layer).items():
        # A checkpoint's weight is accepted only if the layer holds that very weight already.
        is_checkpoint = _has_checkpoint_format(layer, weight_name, state, prefix)
        if is_checkpoint and not _accept_own_checkpoint(layer, stored, state, prefix):
            return (
                f"{prefix}{weight_name} is not the weight that this checkpoint has. Load the "
                "checkpoint with checkpoints.load."
            )
        # Only a quantized weight has `names`, and its own state has no key such as "fc.weight".
        if stored.names is not None and prefix + weight_name in state:
            return (
                f"{prefix}{weight_name} is quantized, and the state dict has it unquantized. "
                "Load it before models.convert, or after models.restore."
            )
        refusal = _fit_stored_tensors(layer, stored, state, prefix)
        if refusal is not None:
            return refusal
    return None
