"""Works out the new tensors of each layer of a model, for this rank, and changes nothing.

An ordinary layer is an unconverted one. A layer in a plain dtype, such as float16, is cast and not
quantized. A weight's record is its StoredWeight, and a tie is the layers that share one weight.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from dtype_bridge._compat.distributed import distributed
from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.models.layers import sharding
from dtype_bridge.models.layers.changes import (
    LayerChange,
    RoundedWeight,
    change_of,
    record_for,
    side_tensors,
)
from dtype_bridge.models.layers.storage import (
    StoredWeight,
    Tie,
    held,
    is_trainable,
    stored_names,
    stored_weights,
    tie_id_of,
)
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantized import QuantizedTensor

WeightOf = Callable[[str], RoundedWeight]  # From a weight's name in the plan.
NewValues = Mapping[nn.Module, Mapping[str, Tensor]]  # Whole, for tensors that are not quantized.
_Shared = TypeVar("_Shared")


def _floating_parameters(layer: nn.Module) -> list[str]:
    """Returns the names of the floating parameters that the ordinary layer has too."""
    added_by_converting = stored_names(layer)
    return [
        name
        for name, parameter in parameters_of(layer).items()
        if parameter is not None and parameter.is_floating_point()
        if name not in added_by_converting
    ]


def _plain_dtype_of(weights: Mapping[str, StoredWeight]) -> torch.dtype | None:
    """Returns the plain dtype that one of these weights is cast to, or None if none is cast."""
    for stored in weights.values():
        if isinstance(stored.entry.scheme, torch.dtype):
            return stored.entry.scheme
    return None


class ChangeMaker:
    """Makes each layer's change. It keeps only the tensors that tied layers are to share."""

    def __init__(
        self,
        survey: Survey,
        layers: Mapping[str, LayerPlan],
        weight_of: WeightOf,
        new_values: NewValues,
    ) -> None:
        self._survey = survey
        self._layers = layers
        self._weight_of = weight_of
        self._new_values = new_values
        # One Tie for each set of layers that share a weight, by the plan's name of the first.
        self._ties = {entry.tied_to: Tie(is_shared=True) for entry in layers.values()}
        self._shared: dict[Hashable, object] = {}  # The results of `_made_once`.

    def _made_once(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        """Returns what `make` gave the first time that this key was asked for."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[return-value]

    def _unquantized_value(self, layer: nn.Module, name: str, dtype: torch.dtype | None) -> Tensor:
        """Returns the new value of the layer's unquantized tensor `name`, such as "bias".

        The values are those in `_new_values`, such as a smoothed norm's, or else what the layer
        would hold unconverted. They are cast to `dtype` unless that is None, and sharded as the old
        tensor is. Layers that share the old tensor get the same new one.
        """
        given = self._new_values.get(layer, {}).get(name)
        mesh_and_placements = sharding.layout_of_weight(layer, name)

        def make() -> Tensor:
            values = given
            if values is None:
                values = self._survey.tensors(layer).ordinary(name)
            if dtype is not None:
                values = cast(values, dtype)
            if mesh_and_placements is None:
                return values
            return distributed(values, *mesh_and_placements)  # A DTensor, cut as the old one is.

        identity = tie_id_of(held(layer, name))  # It is equal for all layers that hold the tensor.
        is_tied = len(self._survey.holders.get(identity, ())) > 1
        if not is_tied:
            return make()
        # Tied layers that are given different new values do not share the result.
        source_id = identity if given is None else id(given)
        return self._made_once((source_id, dtype, mesh_and_placements), make)

    def _codes_and_scales(
        self,
        name: str,
        stored: StoredWeight,
        quantized: QuantizedTensor,
        mesh_and_placements: Hashable,
    ) -> tuple[StoredWeight, dict[str, Tensor]]:
        """Takes `quantized` apart into the codes and scales that this rank is to hold, by name.

        It returns them after the weight's record, updated for any layers that share the weight.
        Those all get the tensors that are made for the first of them, if they are sharded alike.
        `name` is the weight's name in the plan.
        """
        first_name = name if stored.entry.tied_to is None else stored.entry.tied_to
        # A weight that no other layer holds is not in `_ties`, and keeps its own, unshared Tie.
        stored = replace(stored, tie=self._ties.get(first_name, stored.tie))

        def record_and_codes() -> tuple[StoredWeight, dict[str, Tensor]]:
            return stored, sharding.cut(stored, stored.held_tensors(quantized))

        if not stored.tie.is_shared:
            return record_and_codes()
        tie_key = first_name, mesh_and_placements
        first_stored, codes_and_scales = self._made_once(tie_key, record_and_codes)
        # The record has to describe the shared codes, so it takes their names and axis order.
        return stored.tied_to(first_stored), codes_and_scales

    def _converted_weight(
        self, layer: nn.Module, name: str
    ) -> tuple[StoredWeight, dict[str, Tensor]]:
        """Returns the record of a converted weight, and this rank's part of its tensors.

        `name` is the weight's name in the plan. The tensors go by their attributes in the layer: an
        empty one that holds the original dtype, the input's static scales, and the codes and
        scales.
        """
        entry = self._layers[name]
        mesh_and_placements = sharding.layout_of_weight(layer, entry.weight)
        weight_sharding = None
        if mesh_and_placements is not None:
            weight_sharding = sharding.sharding_for(entry, *mesh_and_placements)
        rounded = self._weight_of(name)  # The whole weight once converted, and its input's scales.
        current = held(layer, entry.weight)  # A Parameter, or the record of a quantized weight.
        assert current is not None, "A computed weight is never converted."
        stored = record_for(entry, rounded)
        stored = replace(stored, trainable=is_trainable(current), sharding=weight_sharding)

        # `cut` gives this rank's part of each tensor, which is all of it for an unsharded weight.
        dtype_and_input_scales = sharding.cut(stored, side_tensors(stored, rounded))
        if rounded.quantized is None:  # A weight in a plain dtype has no codes.
            return stored, dtype_and_input_scales
        stored, codes_and_scales = self._codes_and_scales(
            name, stored, rounded.quantized, mesh_and_placements
        )
        return stored, dtype_and_input_scales | codes_and_scales

    def _ordinary_values(
        self, layer: nn.Module, weights: Mapping[str, StoredWeight]
    ) -> dict[str, Tensor]:
        """Returns the layer's unquantized tensors that change when it gets these weights.

        They are the weights that are restored, the tensors with new values, and every floating
        parameter of a layer that is, or was, in a plain dtype. `weights` has the new records, by
        attribute, and the result goes by attribute too.
        """
        plain_dtype = _plain_dtype_of(weights)
        old_weights = stored_weights(layer)  # The records from an earlier conversion, if any.
        was_cast = any(not stored.entry.is_quantized for stored in old_weights.values())
        floating_names = _floating_parameters(layer)
        changed_names = [*old_weights, *self._new_values.get(layer, ())]
        if plain_dtype is not None or was_cast:
            changed_names += floating_names

        values = {}
        for name in dict.fromkeys(changed_names):  # Each name once, in order.
            if name in weights and weights[name].entry.is_quantized:  # It gets codes instead.
                continue
            takes_plain_dtype = name in floating_names or name in old_weights
            new_dtype = plain_dtype if takes_plain_dtype else None
            values[name] = self._unquantized_value(layer, name, new_dtype)
        return values

    def __call__(self, layer: nn.Module, names: list[str]) -> LayerChange:
        """Returns the change that converts the weights with these names in the plan.

        Any other converted weight of the layer is restored by it.
        """
        weights: dict[str, StoredWeight] = {}
        values: dict[str, Tensor] = {}
        for name in names:
            stored, tensors = self._converted_weight(layer, name)
            weights[stored.entry.weight] = stored
            values |= tensors
        values |= self._ordinary_values(layer, weights)
        return change_of(layer, weights, values)
