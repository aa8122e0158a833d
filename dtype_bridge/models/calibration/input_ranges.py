"""Watches a model's runs for the ranges that static input scales and KV caches have to cover."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, inputs_of, without_padding
from dtype_bridge.models.calibration.value_range import ValueRange
from dtype_bridge.models.layers import kv_cache
from dtype_bridge.models.layers.activations import rotated
from dtype_bridge.models.layers.installation import by_module
from dtype_bridge.models.layers.smoothing import Smoothing
from dtype_bridge.models.plans.entries import CachePlan, LayerPlan, Range
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.module_names import shown


class RangeWatcher:
    """Takes the extremes of these layers' inputs as they will be after smoothing and rotation."""

    def __init__(
        self,
        survey: Survey,
        batches: Batches,
        layers: Mapping[str, LayerPlan],
        caches: Collection[str],
        smoothing: Smoothing | None = None,
    ) -> None:
        self._survey = survey
        self._batches = batches
        self._layers = layers
        self._caches = caches
        self._smoothing = smoothing or Smoothing()
        # By the name of a layer or an attention, and "input", "keys" or "values".
        self._observers: dict[tuple[str, str], ValueRange] = defaultdict(lambda: ValueRange(None))

    def _before_layer(
        self, names: list[str], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        batch = self._batches.current
        inputs = inputs_of(layer, args, kwargs, batch)
        for name in names:
            entry = self._layers[name]
            if entry.weight in inputs:
                x = self._smoothing.smoothed_input(
                    name, without_padding(inputs[entry.weight].x, batch)
                )
                self._observers[name, "input"].observe(rotated(x, entry.rotate))

    def _observe_cache(self, name: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        for role, x in ("keys", keys), ("values", values):
            by_token = x.transpose(1, 2).flatten(2)
            self._observers[name, role].observe(without_padding(by_token, self._batches.current))
        return keys, values

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hooks: list[tuple[str, Any]] = []
        for module, names in by_module(self._layers).items():
            hooks.append((module, functools.partial(self._before_layer, names)))
        for name in self._caches:
            observe = functools.partial(self._observe_cache, name)
            hooks.append((name, functools.partial(kv_cache.intercepted, intercept=observe)))
        with contextlib.ExitStack() as stack:
            for name, hook in hooks:
                module = self._survey.modules[name]
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _ranges(self, role: str) -> dict[str, Range]:
        merged: dict[str, ValueRange] = defaultdict(lambda: ValueRange(None))
        for observers in self._batches.gathered(dict(self._observers)):
            for (name, own_role), observer in observers.items():
                if own_role == role:
                    merged[name].merge(observer)
        for name, observer in merged.items():
            if not observer.is_finite:
                raise ArgumentError(
                    f"The {role} of {shown(name)} held NaN or infinity in calibration."
                )
        return {name: observer.range() for name, observer in merged.items()}

    def layers(self) -> dict[str, LayerPlan]:
        """Returns the entries of the layers that were reached, with their ranges."""
        ranges = self._ranges("input")
        return {
            name: replace(self._layers[name], input_range=span) for name, span in ranges.items()
        }

    def caches(self) -> dict[str, CachePlan]:
        """Returns the caches that were written to. Some layers read another layer's."""
        keys, values = self._ranges("keys"), self._ranges("values")
        return {
            name: CachePlan(
                key_amax=max(map(abs, keys[name])), value_amax=max(map(abs, values[name]))
            )
            for name in keys
        }
