"""Observes which layers the batches reach, and the ranges that static scales have to cover.

A static scale is fixed by calibration, and not computed from each input. A range is (low, high).
An entry is a weight's LayerPlan, and `entry.weight` is that weight's attribute, such as "weight".
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.layer_inputs import inputs_of, without_padding
from dtype_bridge.models.calibration.runner import (
    FunctionCall,
    ModuleCall,
    Observer,
    Runner,
    tensors_in,
)
from dtype_bridge.models.calibration.value_range import ValueRange
from dtype_bridge.models.layers import kv_cache
from dtype_bridge.models.layers.activations import rotated
from dtype_bridge.models.layers.smoothing import Smoothing
from dtype_bridge.models.layers.storage import held
from dtype_bridge.models.plans.entries import CachePlan, LayerPlan, Range, by_module
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.plumbing.tables import titles

UNREACHED = "not reached in calibration"


class ReachObserver(Observer):
    """Notes the layers that are called, and those whose weight a parent reads."""

    watches_functions = True

    def __init__(self, runner: Runner, layers: Mapping[str, LayerPlan]) -> None:
        self._runner = runner
        self._names_in = by_module(layers)  # The names of each module's weights.
        self.modules = list(self._names_in)
        # The key is the id() of the weight's Parameter.
        self._name_of_weight = {
            id(held(runner.survey.layer(name), entry.weight)): name
            for name, entry in layers.items()
        }
        self._used: set[str] = set()

    def before_module(self, call: ModuleCall) -> None:
        """Marks all the weights of the called layer as used."""
        self._used.update(self._names_in[call.name])

    def after_function(self, call: FunctionCall, output: object) -> object:
        """Marks a layer as used if a torch function computes a tensor from its weight."""
        names = [self._name_of_weight[id(x)] for x in call.inputs if id(x) in self._name_of_weight]
        if names and tensors_in(output):  # Asking for a weight's dtype is no use of it.
            self._used.update(names)
        return output

    def unreached(self) -> list[str]:
        """Returns the layers whose weight no rank used, under any of its names."""
        used = set().union(*self._runner.batches.gathered(self._used))
        names = itertools.chain.from_iterable(self._names_in.values())
        return [name for name in names if used.isdisjoint(self._runner.survey.tie(name))]


class RangeObserver(Observer):
    """Takes the ranges of KV caches, and of layers' inputs after smoothing and rotation."""

    def __init__(
        self,
        runner: Runner,
        layers: Mapping[str, LayerPlan],
        caches: Collection[str],
        smoothing: Smoothing | None = None,
        percentile: float | None = None,
    ) -> None:
        """Watches the inputs of `layers`, and the KV caches of the attention modules in `caches`.

        With a `percentile`, the inputs' ranges are clipped there. Those of the caches never are.
        """
        self._batches = runner.batches
        self._layers = layers
        self._names_in = by_module(layers)  # The names of each module's weights.
        self._smoothing = smoothing or Smoothing()
        self.modules = [*self._names_in, *caches]
        self._inputs = defaultdict[str, ValueRange](lambda: ValueRange(percentile))
        self._keys = defaultdict[str, ValueRange](ValueRange)
        self._values = defaultdict[str, ValueRange](ValueRange)

    def before_module(self, call: ModuleCall) -> None:
        """Records the range of a layer's inputs, or prepares to record an attention's KV cache.

        An attention makes its keys and values inside its forward. So the cache among its arguments
        is swapped for a wrapper that passes them through `_observe_cache` as they are written.
        """
        is_layer = call.name in self._names_in  # Any other watched module is an attention.
        if is_layer:
            self._observe_inputs(call)
            return
        observe = functools.partial(self._observe_cache, call)
        call.args, call.kwargs = kv_cache.intercepted(call.module, call.args, call.kwargs, observe)

    def _observe_inputs(self, call: ModuleCall) -> None:
        """Widens the input range of each of the layer's weights, after smoothing and rotation."""
        inputs = inputs_of(call)  # By the weight's attribute. An input that is unknown is absent.
        for name in self._names_in[call.name]:
            entry = self._layers[name]
            if entry.weight in inputs:
                x = without_padding(inputs[entry.weight].x, call.batch)
                smoothed = self._smoothing.smoothed_input(name, x)
                self._inputs[name].observe(rotated(smoothed, entry.rotate))

    def _observe_cache(
        self, call: ModuleCall, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Widens the ranges of an attention's keys and values, and returns both unchanged."""
        for ranges, x in (self._keys, keys), (self._values, values):
            by_token = x.transpose(1, 2).flatten(2)  # [batch, tokens, heads * head size]
            ranges[call.name].observe(without_padding(by_token, call.batch))
        return keys, values

    def _over_all_ranks(self, own: Mapping[str, ValueRange], role: str) -> dict[str, Range]:
        """Returns the ranges, merged over all ranks. Raises if one is not finite.

        `own` has this rank's ranges. `role` is "input", "keys" or "values", for the error.
        """
        merged: dict[str, ValueRange] = {}
        for of_rank in self._batches.gathered(dict(own)):
            for name, seen in of_rank.items():
                merged.setdefault(name, ValueRange(seen.percentile)).merge(seen)
        for name, seen in merged.items():
            if not seen.is_finite:
                raise ArgumentError(
                    f"The {role} of {shown(name)} held NaN or infinity in calibration."
                )
        return {name: seen.range() for name, seen in merged.items()}

    def input_ranges(self) -> dict[str, Range | None]:
        """Returns each layer's range, or None if it was given no input."""
        ranges = self._over_all_ranks(self._inputs, "input")
        return {name: ranges.get(name) for name in self._layers}

    def caches(self) -> dict[str, CachePlan]:
        """Returns the largest key and value magnitudes of each attention, over all ranks.

        An attention that wrote to no cache, as one that reads another layer's does, is left out.
        """
        keys = self._over_all_ranks(self._keys, "keys")
        values = self._over_all_ranks(self._values, "values")
        return {
            name: CachePlan(key_amax=_amax(keys[name]), value_amax=_amax(values[name]))
            for name in keys
        }


def _amax(span: Range) -> float:
    low, high = span
    return max(abs(low), abs(high))


def with_input_range(entry: LayerPlan, span: Range | None) -> LayerPlan:
    """Returns the entry with this range, or with unquantized inputs if it has none.

    `span` is None where a parent module multiplies by the weight, and never calls the layer.
    """
    if span is None:
        return replace(entry, activations=None, input_range=None)
    return replace(entry, input_range=span)


def note_on_unreached(names: Iterable[str]) -> str:
    return f"No batch reached these layers, which stay unquantized: {titles(names)}."
