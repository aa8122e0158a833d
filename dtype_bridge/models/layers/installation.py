"""The one function that changes a model: it installs a plan, all of it or nothing."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import children_of, parameters_of
from dtype_bridge.models.interrupts import uninterrupted
from dtype_bridge.models.layers import kv_cache, static_setup
from dtype_bridge.models.layers.converted import Converted
from dtype_bridge.models.layers.rounding import Parts, values_of
from dtype_bridge.models.layers.save_guard import guard_saving
from dtype_bridge.models.layers.storage import PLANS, Stored, StoredWeight, held, plans_of, slot
from dtype_bridge.models.layers.weight_lookup import offer_weights
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.progress import progress
from dtype_bridge.models.subclasses import (
    Derived,
    derived,
    original_class,
    revert,
    shallow_copy,
    take_off_recipe,
)
from dtype_bridge.tensors.casts import cast


class _WeightChange(NamedTuple):
    entry: LayerPlan
    parts: Parts


def by_module(layers: Mapping[str, LayerPlan]) -> dict[str, list[str]]:
    """Returns the names of each module's weights."""
    names = defaultdict(list)
    for name, entry in layers.items():
        names[entry.module].append(name)
    return dict(names)


def _class_for(layer: nn.Module, entries: list[LayerPlan]) -> type[nn.Module]:
    quantized = sorted(entry.weight for entry in entries if entry.is_quantized)
    return derived(Converted, original_class(layer), *quantized)


def _cast_parameters(layer: nn.Module, dtype: torch.dtype) -> None:
    for parameter in layer.parameters(recurse=False):
        if parameter.is_floating_point():
            with torch.inference_mode(parameter.is_inference()):
                parameter.grad = None
                parameter.data = cast(parameter.data, dtype)


def _make_converted(layer: nn.Module, changes: list[_WeightChange]) -> None:
    for entry, parts in changes:
        if isinstance(entry.scheme, torch.dtype):
            _cast_parameters(layer, entry.scheme)
        else:  # The name keeps its place, so that `restore` gives the parameters in their order.
            parameters_of(layer)[entry.weight] = None
        children_of(layer).update({slot(name): part for name, part in parts.items()})
    vars(layer)[PLANS] = {entry.weight: entry for entry, _ in changes}
    layer.__class__ = _class_for(layer, [entry for entry, _ in changes])


def _make_ordinary(layer: nn.Module, dequantized: dict[Stored, nn.Parameter] | None) -> None:
    """Undoes a layer's conversion, if it has one.

    `dequantized` has the parameters made so far, so that tied layers get the same one. If it is
    None, the quantized weights are about to be replaced, and are not dequantized.
    """
    if not (plans := plans_of(layer)):
        return
    for weight, entry in plans.items():
        stored = children_of(layer)[slot(weight)]
        if not entry.is_quantized:
            _cast_parameters(layer, stored.dtype)
        elif dequantized is not None:
            if stored not in dequantized:
                values = values_of(layer, weight)
                dequantized[stored] = nn.Parameter(values, stored.trainable)
            parameters_of(layer)[weight] = dequantized[stored]
    for name in [name for name, child in children_of(layer).items() if isinstance(child, Stored)]:
        del children_of(layer)[name]
    del vars(layer)[PLANS]
    assert isinstance(layer, Derived)
    revert(layer)


def trial_layer(
    survey: Survey, layers: Mapping[str, LayerPlan], parts_of: Callable[[str], Parts]
) -> nn.Module:
    """Returns a converted copy of the one ordinary layer that holds these weights."""
    trial = shallow_copy(survey.layer(next(iter(layers))))
    for key, parameter in parameters_of(trial).items():
        if parameter is not None:
            parameters_of(trial)[key] = nn.Parameter(parameter.data, requires_grad=False)
    _make_converted(trial, [_WeightChange(entry, parts_of(name)) for name, entry in layers.items()])
    return trial


def _try_every_layer(
    survey: Survey,
    layers: Mapping[str, LayerPlan],
    parts_of: Callable[[str], Parts],
    advance: Callable[[], None],
) -> dict[str, Parts]:
    """Makes every class and part once, so that any error comes before the model is changed.

    Returns the first parts that it made, as many as fit in the bytes of the largest weight.
    """
    kept = {}
    free_bytes = max((entry.held_bytes for entry in survey.layers.values()), default=0)
    for module, names in by_module(layers).items():
        _class_for(survey.modules[module], [layers[name] for name in names])
        for name in names:
            parts = parts_of(name)
            free_bytes -= layers[name].nbytes
            if free_bytes >= 0:
                kept[name] = parts
            advance()
    return kept


def install(
    survey: Survey,
    plan: Plan,
    layers: Mapping[str, LayerPlan],
    parts_of: Callable[[str], Parts],
    *,
    restored: Collection[nn.Module] = (),
    fill: Callable[[], None] | None = None,
    cache_scales: Mapping[str, dict[str, Tensor]] | None = None,
) -> None:
    """Converts `layers`, which are the plan's, and makes the `restored` modules ordinary.

    `parts_of` may fail, and is called twice for a layer if its result cannot be kept. `fill` must
    not fail: it gives the restored modules new weights, in place of their dequantized ones.
    `cache_scales` stands for the plan's KV caches, if it is given.
    """
    if cache_scales is None:
        cache_scales = {
            name: kv_cache.scales_for(name, cache) for name, cache in plan.caches.items()
        }
    scripts = static_setup.scripts(plan, survey)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        progress("Converting", 2 * len(layers)) as advance,
    ):
        # Old weights are freed as we go and cannot be brought back, so every layer is tried first.
        kept = _try_every_layer(survey, layers, parts_of, advance)
        dequantized: dict[Stored, nn.Parameter] = {}
        ties: dict[str, Stored] = {}
        with uninterrupted():
            static_setup.take_down(survey)
            for layer in survey.aliases:
                take_off_recipe(layer)
            for module, names in by_module(layers).items():
                layer = survey.modules[module]
                changes = []
                for name in names:
                    entry = layers[name]
                    parts = kept.pop(name, None) or parts_of(name)
                    first = name if entry.tied_to is None else entry.tied_to
                    parts[entry.weight] = ties.setdefault(first, parts[entry.weight])
                    parts[entry.weight].trainable = is_trainable(held(layer, entry.weight))
                    changes.append(_WeightChange(entry, parts))
                    advance()
                _make_ordinary(layer, None if changes[0].entry.is_quantized else dequantized)
                _make_converted(layer, changes)
            for layer in restored:
                _make_ordinary(layer, None if fill else dequantized)
            if fill is not None:
                fill()
            static_setup.set_up(survey, scripts)
            for attention in [*restored, *[survey.modules[name] for name in cache_scales]]:
                kv_cache.detach(attention)
            for name, scales in cache_scales.items():
                kv_cache.attach(survey.modules[name], scales)
            guard_saving(survey.model)
            offer_weights(survey.model)


def is_trainable(weight: Tensor | StoredWeight | None) -> bool:
    assert weight is not None, "A computed weight is never converted."
    return bool(weight.trainable if isinstance(weight, Stored) else weight.requires_grad)
