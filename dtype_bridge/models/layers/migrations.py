"""Migrates models stored by versions up to 0.2, whose weights had a batch norm's gain folded in."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import children_of
from dtype_bridge.models.layers.storage import StoredWeight, plans_of, slot
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.subclasses import Derived, revert
from dtype_bridge.tensors.quantization import quantize

_NORM = slot("norm")  # The child that held the gain, and the folded bias.


class Folded(Derived):
    """The role of such a norm in a pickle. The norm sheds it as it is loaded."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name in "_step", "_dtype_bridge_step":
            state.pop(name, None)
        super().__setstate__(state)
        revert(self)


def _unfolded(stored: StoredWeight, gain: Tensor, entry: LayerPlan) -> StoredWeight:
    """Divides the gain out. With a scale for each channel, the codes stay as they are.

    The weights of a channel whose gain was zero were not stored, and become zeros.
    """
    folded = stored.quantized().dequantize(torch.float32)
    shape = [-1 if axis == entry.out_axes[0] else 1 for axis in range(folded.dim())]
    gain = gain.to(folded.device).view(shape)
    values = torch.where(gain == 0, 0, folded / gain)
    q = quantize(values, stored.scheme, stored.axis, entry.scale_rule)
    unfolded = StoredWeight(q._with(dtype=stored.dtype), entry)
    unfolded.trainable = stored.trainable
    return unfolded


def unfold_pickled(layer: nn.Module) -> None:
    children = children_of(layer)
    if (norm := children.pop(_NORM, None)) is not None:
        weight = slot("weight")
        children[weight] = _unfolded(children[weight], norm.gain, plans_of(layer)["weight"])


def unfold_state(layer: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Rewrites a layer's part of a state dict. One that does not fit is left to be refused."""
    gain_key, weight_prefix = f"{prefix}{_NORM}.gain", f"{prefix}{slot('weight')}."
    own = children_of(layer).get(slot("weight"))
    if gain_key not in state or not isinstance(own, StoredWeight):
        return
    given = {
        key[len(weight_prefix) :]: t for key, t in state.items() if key.startswith(weight_prefix)
    }
    folded = copy.deepcopy(own)
    try:
        folded.load_state_dict(given, assign=True)
    except RuntimeError:
        return
    unfolded = _unfolded(folded, state.pop(gain_key), plans_of(layer)["weight"])
    state.pop(f"{prefix}{_NORM}.bias", None)
    state.update(unfolded.state_dict(prefix=weight_prefix))
