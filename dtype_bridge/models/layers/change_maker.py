"""Works out the new tensors of each layer of a model, for this rank, and changes nothing."""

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
    identity_of,
    is_trainable,
    stored_names,
    stored_weights,
)
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.tensors.casts import cast

WeightOf = Callable[[str], RoundedWeight]  # From a weight's name in the plan.
NewValues = Mapping[nn.Module, Mapping[str, Tensor]]  # Whole, for tensors that are not quantized.
_Shared = TypeVar("_Shared")


class ChangeMaker:
    """Tied layers get the same tensors, which are kept until this is dropped. No others are."""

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
        self._ties = {
            entry.tied_to: Tie(is_shared=True) for entry in layers.values()
        }  # By the first.
        self._shared: dict[Hashable, object] = {}

    def _once(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[return-value]

    def _ordinary(self, layer: nn.Module, name: str, dtype: torch.dtype | None) -> Tensor:
        """Returns the new value of a tensor that is not quantized. `dtype` is one to cast it to."""
        given = self._new_values.get(layer, {}).get(name)
        layout = sharding.layout_of_weight(layer, name)

        def make() -> Tensor:
            values = self._survey.tensors(layer).ordinary(name) if given is None else given
            if dtype is not None:
                values = cast(values, dtype)
            return values if layout is None else distributed(values, *layout)

        identity = identity_of(held(layer, name))
        if len(self._survey.holders.get(identity, ())) < 2:
            return make()
        return self._once((identity if given is None else id(given), dtype, layout), make)

    def _converted(self, layer: nn.Module, name: str) -> tuple[StoredWeight, dict[str, Tensor]]:
        entry = self._layers[name]
        layout = sharding.layout_of_weight(layer, entry.weight)
        cut = None if layout is None else sharding.sharding_for(entry, *layout)
        weight = self._weight_of(name)
        current = held(layer, entry.weight)
        assert current is not None, "A computed weight is never converted."
        stored = replace(record_for(entry, weight), trainable=is_trainable(current), sharding=cut)
        tensors = sharding.cut(stored, side_tensors(stored, weight))
        q = weight.quantized
        if q is None:
            return stored, tensors

        first_name = name if entry.tied_to is None else entry.tied_to
        stored = replace(stored, tie=self._ties.get(first_name, stored.tie))

        def make() -> tuple[StoredWeight, dict[str, Tensor]]:
            return stored, sharding.cut(stored, stored.held_tensors(q))

        first, codes = self._once((first_name, layout), make) if stored.tie.is_shared else make()
        return stored.tied_to(first), tensors | codes

    def __call__(self, layer: nn.Module, names: list[str]) -> LayerChange:
        """Converts the layer's weights that have these names in the plan. The rest is ordinary."""
        weights: dict[str, StoredWeight] = {}
        values: dict[str, Tensor] = {}
        for name in names:
            stored, tensors = self._converted(layer, name)
            weights[stored.entry.weight] = stored
            values |= tensors

        schemes = [stored.entry.scheme for stored in weights.values()]
        cast_to = next((scheme for scheme in schemes if isinstance(scheme, torch.dtype)), None)
        before = stored_weights(layer)
        was_cast = any(not stored.entry.is_quantized for stored in before.values())
        floating = [
            name
            for name, parameter in parameters_of(layer).items()
            if parameter is not None and parameter.is_floating_point()
            if name not in stored_names(layer)
        ]
        changed = [*before, *self._new_values.get(layer, ())]
        if cast_to is not None or was_cast:
            changed += floating
        for name in dict.fromkeys(changed):
            if name not in weights or not weights[name].entry.is_quantized:
                is_cast = name in floating or name in before
                values[name] = self._ordinary(layer, name, cast_to if is_cast else None)
        return change_of(layer, weights, values)
