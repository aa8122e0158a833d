"""The plan for a checkpoint, under the names that its tensors have on disk."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from dtype_bridge.checkpoints.source import SourceCheckpoint
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.models.plans import caches
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import patterns
from dtype_bridge.models.plans.plan import Plan, plan
from dtype_bridge.models.plans.shared_scales import sharing_scales
from dtype_bridge.plumbing.module_names import joined

_CHOSEN = "scheme", "activations", "scale_rule", "rotate", "group", "input_range"


def _translated(source: SourceCheckpoint, given: Plan) -> Plan:
    """Returns a plan that was made for the model as one for the checkpoint's own tensors."""
    outline = source.outline(overrides=patterns(nn.Module))
    stored_names = {source.outline_name(name): name for name in source.checkpoint}
    chosen = {name: entry for name, entry in given.layers.items() if entry.scheme is not None}
    layers: dict[str, LayerPlan] = {}
    used = set()
    for name, own in Survey(outline).layers.items():
        stored_name = stored_names[joined(own.module, own.weight)]
        layer = source.layer_of(stored_name)
        layers[name] = own
        if (entry := chosen.get(layer)) is None:
            continue
        used.add(layer)
        is_one_expert = entry.batch_dims and not own.batch_dims
        if not is_one_expert and entry.shape != own.shape:
            raise CheckpointError(
                f"{stored_name} has shape {own.shape}, and the plan's {entry.shape}."
            )
        layers[name] = replace(own, **{field: getattr(entry, field) for field in _CHOSEN})
    for name, entry in chosen.items():
        if name not in used and entry.tied_to is None:
            raise CheckpointError(
                f"The plan converts {name}, and the checkpoint has no such weight."
            )
    # An expert's gate and up are one matrix in the model, and so have one global scale.
    experts = {name: entry for name, entry in layers.items() if ".experts." in name}
    return Plan(layers=layers | sharing_scales(experts), caches=given.caches)


def stored_plan(
    source: SourceCheckpoint, scheme: Plan | object, kv_cache: object, options: Mapping[str, Any]
) -> Plan:
    """Takes a plan for the model, or else a scheme and the options of `models.plan`."""
    if isinstance(scheme, Plan):
        unless_default = {
            **options,
            "kv_cache": kv_cache,
            "share_fused": not options["share_fused"],
        }
        if given := [name for name, value in unless_default.items() if value]:
            raise CheckpointError(
                f"Give {', '.join(given)} to models.plan: a Plan is already decided."
            )
        return _translated(source, scheme)
    overrides = options.get("overrides")
    outline = source.outline(patterns(overrides if isinstance(overrides, Mapping) else ()))
    planned_caches = caches.planned(source.survey or Survey(outline), kv_cache)
    return replace(plan(outline, scheme, **options), caches=planned_caches)
