"""Opens the pickles and state dicts of versions 1 to 4, whose layers held weights in child modules.

A child called `stored_weight` had the codes and scales, `stored_input` the input's static scales,
and up to version 0.2 `stored_norm` had the gain of a batch norm that was folded into the weight.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import children_of, own_tensors, parameters_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.layouts.stored import CACHE_SCALES
from dtype_bridge.models.layers.changes import (
    ChangeApplier,
    RoundedWeight,
    change_of,
    record_for,
    side_tensors,
)
from dtype_bridge.models.layers.kv_cache import CacheScales
from dtype_bridge.models.layers.model_methods import ParameterCount, QuantizedSave
from dtype_bridge.models.layers.state_dicts import OTHER_PLAN, summary
from dtype_bridge.models.layers.storage import (
    SWIZZLED,
    StoredWeight,
    as_integers,
    stored_weights,
)
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.subclasses import Derived, revert
from dtype_bridge.tensors.layout import Axis, axes_of
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme, to_fields
from dtype_bridge.tensors.storage import format_of

_NORM = "stored_norm"
_SCHEME = "scheme"  # The key of the scheme's fields in a state dict, as the bytes of their JSON.


class _Upgraded(NamedTuple):
    """The result of upgrading an old child, kept for the other tied layers that share it."""

    stored: StoredWeight
    codes: dict[str, Tensor]
    applier: ChangeApplier


class OldChild(nn.Module):
    """The class that an old child module, such as `stored_weight`, gets when it is unpickled."""

    dtype: torch.dtype
    trainable: bool
    axis: Axis
    memory_format = "contiguous_format"
    upgraded: _Upgraded | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads the child. One that holds a KV cache's scales becomes a CacheScales."""
        super().__setstate__(state)
        if own_tensors(self).keys() == set(CACHE_SCALES):
            self.__class__ = CacheScales  # type: ignore[assignment]


class Folded(Derived):
    """The mixin that old pickles have on a batch norm that was folded into a weight."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loads the norm as an ordinary one, without the mixin and the attributes that it added."""
        for name in "_step", "_dtype_bridge_step":
            state.pop(name, None)
        super().__setstate__(state)
        revert(self)


def old_save_guard(model: nn.Module) -> QuantizedSave:
    """Returns today's override of `save_pretrained`. Old pickles call this as `SaveGuard(model)`.

    It also gives the model today's override of `num_parameters`, if its class has that method.
    """
    if hasattr(type(model), ParameterCount.needs):
        vars(model)[ParameterCount.name] = ParameterCount(model)
    return QuantizedSave(model)


def _child_names(weight: str) -> tuple[str, str]:
    """Returns the names of the old children for a weight and for its input's scales.

    They are "stored_weight" and "stored_input", or "stored_up_proj" and "stored_up_proj_input".
    """
    input_child_name = "stored_input" if weight == "weight" else f"stored_{weight}_input"
    return f"stored_{weight}", input_child_name


def _weight_from_child(
    entry: LayerPlan, tensors: Mapping[str, Tensor], axis: Axis, dtype: torch.dtype
) -> QuantizedTensor:
    """Builds a quantized weight from an old child's tensors. It raises if they are of another plan.

    `entry` is the weight's plan, and `tensors` are the old child's, by name. `axis` is the axis or
    axes along which it was quantized, and `dtype` is what it dequantizes to.
    """
    scheme = entry.scheme
    assert isinstance(scheme, Scheme)
    # A child named its tensors "data_<format>" and "scale_<format>", with "_128x4" if swizzled.
    scale_name = f"scale_{format_of(scheme.scale).name}"
    is_swizzled = scale_name + SWIZZLED in tensors
    if is_swizzled:
        scale_name += SWIZZLED
    data = tensors[f"data_{format_of(scheme.element).name}"]
    packed_axis = axes_of(axis)[-1]
    # The codes are laid out with their packed axis innermost.
    data = data.movedim(packed_axis, -1).contiguous().movedim(-1, packed_axis)
    return QuantizedTensor(
        data,
        tensors[scale_name],
        scheme,
        global_scale=tensors.get("global_scale"),
        zero_point=tensors.get("zero_point"),
        shape=entry.held_shape,
        axis=axis,
        dtype=dtype,
        swizzled=is_swizzled,
    )


def _without_norm_gain(
    q: QuantizedTensor, gain: Tensor | None, entry: LayerPlan
) -> QuantizedTensor:
    """Returns the weight as it was before a batch norm's `gain` was multiplied into it.

    It is quantized anew, which gives the same codes if each channel has its own scale. A channel
    whose gain was zero has lost its weights, and gets zeros. With no gain, it returns `q`.
    """
    if gain is None:
        return q
    folded = q.dequantize(torch.float32)
    # The gain has one value for each output channel, and broadcasts over the other axes.
    gain_shape = [-1 if axis == entry.out_axes[0] else 1 for axis in range(folded.dim())]
    gain = gain.to(folded.device).view(gain_shape)
    values = torch.where(gain == 0, 0, folded / gain)
    return quantize(values, q.scheme, q.axis, entry.scale_rule)._with(dtype=q.dtype)


def _pickled_entries(layer: nn.Module) -> dict[str, LayerPlan]:
    """Takes the plan of each weight out of an unpickled layer."""
    if "planned" not in vars(layer):  # It is of a version after the first.
        return vars(layer).pop("_dtype_bridge_plans")
    entry = vars(layer).pop("planned")  # Version 1 kept one for all of a layer's weights.
    weights = [name for name in parameters_of(layer) if f"stored_{name}" in children_of(layer)]
    return {name: replace(entry, weight=name) for name in weights}


def _pickled_weight(
    layer: nn.Module,
    entry: LayerPlan,
    child: OldChild,
    input_child: OldChild | None,
    gain: Tensor | None,
) -> RoundedWeight:
    """Returns one weight of an old pickled layer, in the form that converting gives today.

    `child` has its dtype and any codes and scales, and `input_child` any static scales of its
    input. `gain` is that of a batch norm that was folded into the weight, and is divided out.
    """
    q = None
    if entry.is_quantized:
        folded = _weight_from_child(entry, own_tensors(child), child.axis, child.dtype)
        q = _without_norm_gain(folded, gain, entry)
    return RoundedWeight(
        q,
        child.dtype,
        device=getattr(layer, entry.weight).device if q is None else q.device,
        input_scales={} if input_child is None else own_tensors(input_child),
        memory_format=getattr(torch, child.memory_format),
    )


def _upgrade_child_once(
    child: OldChild, stored: StoredWeight, quantized: QuantizedTensor, applier: ChangeApplier
) -> _Upgraded:
    """Returns the record, codes and applier of the first layer that was upgraded with this child.

    They are left on the child, so that tied layers, which share one, stay tied.
    """
    if child.upgraded is None:
        child.upgraded = _Upgraded(stored, stored.held_tensors(quantized), applier)
    else:  # A tied layer has had the same child.
        child.upgraded.stored.tie.is_shared = True
    return child.upgraded


def upgrade_layer(layer: nn.Module) -> None:
    """Moves the tensors of an unpickled layer out of its children.

    The old children are removed, and the layer gets a record and tensors for each weight, as if it
    had just been converted. A folded batch norm's gain is divided out of the weight.
    """
    entries = _pickled_entries(layer)
    children = children_of(layer)
    gain = children.pop(_NORM).gain if _NORM in children else None
    weights: dict[str, StoredWeight] = {}
    new_tensors: dict[str, Tensor] = {}
    applier = ChangeApplier()
    for weight_name, entry in entries.items():
        child, input_child = [children.pop(name, None) for name in _child_names(weight_name)]
        old_weight = _pickled_weight(layer, entry, child, input_child, gain)
        stored = replace(record_for(entry, old_weight), trainable=child.trainable)
        # The empty tensor that holds the weight's dtype, and its input's static scales.
        new_tensors |= side_tensors(stored, old_weight)
        if old_weight.quantized is not None:  # A weight in a plain dtype has no codes.
            first = _upgrade_child_once(child, stored, old_weight.quantized, applier)
            stored = stored.tied_to(first.stored)
            new_tensors |= first.codes
            applier = first.applier  # One applier gives tied layers the same Parameters.
        weights[weight_name] = stored
    applier.apply(layer, change_of(layer, weights, new_tensors))


def _pop_and_check_scheme(
    given: dict[str, Tensor], scheme: Scheme | None, rotate: int | None
) -> bool:
    """Takes the scheme out of a child's tensors, and returns whether it is this one.

    Version 1 stored none, and its tensors pass for any scheme.
    """
    if _SCHEME not in given:
        return True
    rotation = {} if rotate is None else {"rotate": rotate}
    json_bytes = bytes(given.pop(_SCHEME).tolist())
    given_json = json_bytes.decode(errors="replace")
    return scheme is not None and given_json == json.dumps(to_fields(scheme) | rotation)


def _pop_prefixed(state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Takes the tensors under a prefix out of a state dict, and returns them without it."""
    keys = [key for key in state if key.startswith(prefix)]
    return {key.removeprefix(prefix): state.pop(key) for key in keys}


def _upgraded_tensors(
    stored: StoredWeight,
    weight_tensors: dict[str, Tensor],
    input_tensors: dict[str, Tensor],
    gain: Tensor | None,
) -> dict[str, Tensor] | None:
    """Returns a weight's tensors as a layer holds them now, or None if they are of another plan.

    `weight_tensors` and `input_tensors` are those of the old children for the weight and for its
    input. The "scheme" entry is removed from both. `gain` is that of any folded batch norm.
    """
    entry = stored.entry
    scheme = entry.scheme if isinstance(entry.scheme, Scheme) else None
    has_weight_scheme = _pop_and_check_scheme(weight_tensors, scheme, entry.rotate)
    has_input_scheme = _pop_and_check_scheme(input_tensors, entry.activations, rotate=None)
    has_same_schemes = has_weight_scheme and has_input_scheme
    has_same_input_scales = input_tensors.keys() == stored.input_names.keys()
    has_codes_if_quantized = bool(weight_tensors) == (scheme is not None)
    if not (has_same_schemes and has_same_input_scales and has_codes_if_quantized):
        return None

    # An old input scale, such as "scale", gets its present name and is held as integer bits.
    tensors = {stored.input_names[keyword]: as_integers(x) for keyword, x in input_tensors.items()}
    if scheme is None:  # The weight is unquantized, so the children had only the input's scales.
        return tensors
    try:
        q = _weight_from_child(entry, weight_tensors, stored.axis, torch.float32)
    except (KeyError, IndexError, ArgumentError):  # Their names, ranks or shapes do not fit.
        return None
    return tensors | stored.held_tensors(_without_norm_gain(q, gain, entry))


def _summary_of_children(
    weight_tensors: dict[str, Tensor], input_tensors: dict[str, Tensor]
) -> str:
    """Returns the names and shapes of both old children's tensors, as one line for an error."""
    labelled_inputs = {f"input {name}": tensor for name, tensor in input_tensors.items()}
    return summary(weight_tensors | labelled_inputs)


def _new_dtype_holder(layer: nn.Module, stored: StoredWeight, device: torch.device) -> Tensor:
    """Returns an empty tensor like the one that holds the weight's dtype in the layer."""
    dtype_holder = own_tensors(layer)[stored.dtype_name]
    return torch.empty(dtype_holder.shape, dtype=dtype_holder.dtype, device=device)


def upgrade_state(layer: nn.Module, state: dict[str, Any], prefix: str) -> str | None:
    """Rewrites a layer's part of an old state dict, or returns why it does not fit the layer.

    The keys of the old children, such as "fc.stored_weight.global_scale", are replaced in `state`
    by those that the layer has now. `prefix` is "fc." there. It returns None if all fit.
    """
    gain = _pop_prefixed(state, f"{prefix}{_NORM}.").get("gain")
    for weight_name, stored in stored_weights(layer).items():
        child_name, input_child_name = _child_names(weight_name)
        weight_tensors = _pop_prefixed(state, f"{prefix}{child_name}.")
        input_tensors = _pop_prefixed(state, f"{prefix}{input_child_name}.")
        if not weight_tensors and not input_tensors:  # It has no old children to rewrite.
            continue
        # It is for the error, and is made now because the next call removes entries.
        given_summary = _summary_of_children(weight_tensors, input_tensors)
        tensors = _upgraded_tensors(stored, weight_tensors, input_tensors, gain)
        if tensors is None:
            return (
                f"{prefix}{weight_name} is in {stored.entry.scheme}, but the state dict has "
                f"{given_summary}. {OTHER_PLAN}"
            )
        device = next(iter(tensors.values())).device
        # Old state dicts lack the empty tensor that holds the dtype.
        tensors[stored.dtype_name] = _new_dtype_holder(layer, stored, device)
        state.update({prefix + name: tensor for name, tensor in tensors.items()})
    return None
