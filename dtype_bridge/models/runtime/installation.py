"""The one function that changes a model: it installs a plan, all of it or nothing."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from dtype_bridge._compat.torch import children_of, parameters_of
from dtype_bridge.models.interrupts import uninterrupted
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.progress import progress
from dtype_bridge.models.runtime import static_setup
from dtype_bridge.models.runtime.layers import Converted
from dtype_bridge.models.runtime.weight_parts import Parts, values_of
from dtype_bridge.models.stored import PLANS, Stored, held, plans_of, slot
from dtype_bridge.models.subclasses import derived, original_class, revert, shallow_copy
from dtype_bridge.tensors.casts import cast

_Changes = list[tuple[LayerPlan, Parts]]  # For each weight of one layer.


def by_module(layers: Mapping[str, LayerPlan]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name, entry in layers.items():
        found[entry.module].append(name)
    return dict(found)


def _class_for(layer: nn.Module, entries: list[LayerPlan]) -> Any:
    quantized = sorted(entry.weight for entry in entries if entry.is_quantized)
    return derived(Converted, original_class(layer), *quantized)


def _cast_parameters(layer: nn.Module, dtype: torch.dtype) -> None:
    for parameter in layer.parameters(recurse=False):
        if parameter.is_floating_point():
            with torch.inference_mode(parameter.is_inference()):
                parameter.grad = None
                parameter.data = cast(parameter.data, dtype)


def _make_converted(layer: nn.Module, changes: _Changes) -> None:
    for entry, parts in changes:
        if isinstance(entry.scheme, torch.dtype):
            _cast_parameters(layer, entry.scheme)
        else:  # The name keeps its place, so that `restore` gives the parameters in their order.
            parameters_of(layer)[entry.weight] = None
        children_of(layer).update({slot(name): part for name, part in parts.items()})
    vars(layer)[PLANS] = {entry.weight: entry for entry, _ in changes}
    layer.__class__ = _class_for(layer, [entry for entry, _ in changes])


def _make_ordinary(layer: Any, decoded: dict[Stored, nn.Parameter] | None) -> None:
    """`decoded` keeps ties. If it is None, the quantized weights are about to be replaced."""
    if not (plans := plans_of(layer)):
        return
    for weight, entry in plans.items():
        stored = children_of(layer)[slot(weight)]
        if not entry.is_quantized:
            _cast_parameters(layer, stored.dtype)
        elif decoded is not None:
            if stored not in decoded:
                values = values_of(layer, weight).contiguous()
                decoded[stored] = nn.Parameter(values, stored.trainable)
            parameters_of(layer)[weight] = decoded[stored]
    for name in [name for name, child in children_of(layer).items() if isinstance(child, Stored)]:
        del children_of(layer)[name]
    del vars(layer)[PLANS]
    revert(layer)


def trial_layer(
    survey: Survey, layers: Mapping[str, LayerPlan], parts_of: Callable[[str], Parts]
) -> nn.Module:
    """A converted copy of the one ordinary layer that holds these weights."""
    trial = shallow_copy(survey.layer(next(iter(layers))))
    for key, parameter in parameters_of(trial).items():
        parameters_of(trial)[key] = (
            None if parameter is None else nn.Parameter(parameter.data, False)
        )
    _make_converted(trial, [(entry, parts_of(name)) for name, entry in layers.items()])
    return trial


def install(
    survey: Survey,
    plan: Plan,
    layers: Mapping[str, LayerPlan],
    parts_of: Callable[[str], Parts],
    *,
    restored: Collection[nn.Module] = (),
    fill: Callable[[], None] | None = None,
) -> None:
    """Converts `layers`, which are the plan's, and makes the `restored` modules ordinary.

    `parts_of` may fail, and is called twice for a layer if its result cannot be kept. `fill` must
    not fail: it gives the restored modules new weights, in place of their decoded ones.
    """
    found, modules = static_setup.scripts(plan, survey), by_module(layers)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        progress("Converting", 2 * len(layers)) as advance,
    ):
        # Old weights are freed as we go and cannot be brought back, so every layer is tried first.
        # The results are kept while they take no more room than the largest weight does.
        kept: dict[str, Parts] = {}
        room = max((entry.held_bytes for entry in survey.layers.values()), default=0)
        for module, names in modules.items():
            _class_for(survey.modules[module], [layers[name] for name in names])
            for name in names:
                parts, room = parts_of(name), room - layers[name].nbytes
                kept |= {name: parts} if room >= 0 else {}
                advance()
        decoded: dict[Stored, nn.Parameter] = {}
        ties: dict[str, Stored] = {}
        with uninterrupted():
            static_setup.take_down(survey)
            for module, names in modules.items():
                layer, changes = survey.modules[module], []
                for name in names:
                    entry, parts = layers[name], kept.pop(name, {}) or parts_of(name)
                    first = name if entry.tied_to is None else entry.tied_to
                    parts[entry.weight] = ties.setdefault(first, parts[entry.weight])
                    parts[entry.weight].trainable = is_trainable(held(layer, entry.weight))
                    changes.append((entry, parts))
                    advance()
                _make_ordinary(layer, None if changes[0][0].is_quantized else decoded)
                _make_converted(layer, changes)
            for layer in restored:
                _make_ordinary(layer, None if fill else decoded)
            if fill is not None:
                fill()
            static_setup.set_up(plan, survey, found)


def is_trainable(weight: Any) -> bool:
    return bool(weight.trainable if isinstance(weight, Stored) else weight.requires_grad)
