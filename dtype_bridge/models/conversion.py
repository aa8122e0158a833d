"""Converts a model's layers in place, and restores them."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models import pipelines
from dtype_bridge.models.calibration.batches import Batches, Run, call, evaluating, require_weights
from dtype_bridge.models.calibration.hessians import each_hessian
from dtype_bridge.models.calibration.input_ranges import RangeWatcher
from dtype_bridge.models.calibration.smoothing_scales import find_smoothing
from dtype_bridge.models.calibration.static_scales import require_ordinary
from dtype_bridge.models.layers.installation import install
from dtype_bridge.models.layers.rounding import WeightRounder
from dtype_bridge.models.layers.smoothing import Smoothing
from dtype_bridge.models.plans.choices import LEFT_UNQUANTIZED, SKIPPED
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.plans.plan import plan as make_plan
from dtype_bridge.models.plans.validity import check_fit
from dtype_bridge.plumbing.module_names import joined
from dtype_bridge.plumbing.tables import titles

Model = TypeVar("Model", bound=nn.Module)
ModelOrPipeline = TypeVar("ModelOrPipeline")
NOTHING_TO_SMOOTH = "Nothing was smoothed: no norm or layer feeds only linear layers."


def _remeasured(
    survey: Survey, plan: Plan, layers: dict[str, LayerPlan], batches: Batches, smoothing: Smoothing
) -> tuple[Plan, dict[str, LayerPlan]]:
    """Finds the static scales that smoothing changes, and those that the KV caches still lack."""
    stale = {
        name: entry
        for name, entry in layers.items()
        if entry.is_static and name in smoothing.input_scales
    }
    caches = [name for name, cache in plan.caches.items() if cache.key_amax is None]
    if not stale and not caches:
        return plan, layers
    watcher = RangeWatcher(survey, batches, stale, caches, smoothing)
    with evaluating(survey.model), watcher.watching():
        for batch in batches:
            batches.run(survey.model, batch)
    calibrated = {name: cache for name, cache in plan.caches.items() if name not in caches}
    return replace(plan, caches=calibrated | watcher.caches()), layers | watcher.layers()


def _smoothed_values(
    survey: Survey, layers: dict[str, LayerPlan], smoothing: Smoothing
) -> dict[nn.Module, dict[str, Tensor]]:
    """Returns the new values of the parameters that are smoothed and not quantized."""
    quantized = {
        joined(entry.module, entry.weight) for entry in layers.values() if entry.is_quantized
    }
    new_values: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
    for name in smoothing.parameter_names:
        if name not in quantized:
            path, _, leaf = name.rpartition(".")
            module = survey.modules[path]
            values = survey.tensors(module)[leaf]
            new_values[module][leaf] = smoothing.applied(name, values).to(values.dtype)
    return new_values


def _convert_by_gptq(survey: Survey, plan: Plan, batches: Batches, smooth: bool) -> None:
    """The model is not changed until the end, so each layer sees the unquantized model's inputs."""
    layers, smoothing = check_fit(plan, survey), Smoothing()
    if smooth:
        require_ordinary(survey)
        # A product that is quantized itself has static scales, which smoothing would not keep.
        has_operators = any(entry.activations for entry in plan.operators.values())
        smoothing = find_smoothing(survey, layers, batches, through_products=not has_operators)
        if not smoothing.input_scales:
            warnings.warn(NOTHING_TO_SMOOTH, stacklevel=3)
    plan, layers = _remeasured(survey, plan, layers, batches, smoothing)
    rounder = WeightRounder(survey, layers, headroom=True, smoothing=smoothing)

    def run_gptq(name: str, hessian: Tensor, experts: slice) -> None:
        rounder.run_gptq(name, smoothing.smoothed_hessian(name, hessian), experts)

    if unreached := each_hessian(survey, layers, batches, run_gptq):
        message = f"No batch reached {titles(unreached)}, so rounding there is to nearest."
        warnings.warn(message, stacklevel=3)
    install(survey, plan, layers, rounder, new_values=_smoothed_values(survey, layers, smoothing))


def _require_a_change(plan: Plan, is_users_own: bool) -> None:
    """Raises if the plan converts nothing, unless it is a Plan that chooses to."""
    converts_layers = any(entry.scheme for entry in plan.layers.values())
    converts_operators = any(entry.activations for entry in plan.operators.values())
    if converts_layers or converts_operators or plan.caches:
        return
    names_by_reason = defaultdict(list)
    for name, entry in plan.layers.items():
        names_by_reason[entry.reason].append(name)
    if is_users_own and plan.layers and names_by_reason.keys() <= {"", SKIPPED, LEFT_UNQUANTIZED}:
        return
    causes = [f"{titles(names)}: {reason}." for reason, names in names_by_reason.items()]
    no_layers = "The model has no linear layer, convolution, embedding or experts."
    raise ArgumentError(f"Nothing would be converted. {' '.join(causes) or no_layers}")


def convert(
    model: ModelOrPipeline,
    plan: Plan | object,
    *,
    batches: Iterable[Any] | None = None,
    smooth: bool = False,
    parts: Iterable[str] | str | None = None,
    run: Run = call,
    across_ranks: bool = True,
    **options: Any,
) -> ModelOrPipeline:
    """Converts the model in place, and returns it.

    In place of a plan, give a scheme or a dtype, and any options of `models.plan`. With `batches`,
    which are as in `calibrate`, the weights are quantized by GPTQ, and `smooth` first moves the
    inputs' outliers into the weights. Of a diffusers pipeline, the denoisers are converted, or
    else the `parts` that are named.
    """
    module = pipelines.as_module(model, parts)
    if smooth and batches is None:
        raise ArgumentError("smooth=True measures the layers' inputs, so it needs batches=.")
    is_users_plan = isinstance(plan, Plan)
    if not isinstance(plan, Plan):
        plan = make_plan(module, plan, **options)
    elif options:
        raise ArgumentError(f"Give {', '.join(options)} to models.plan: a Plan is already decided.")
    _require_a_change(plan, is_users_plan)
    survey = Survey(module)
    if batches is None:
        layers = check_fit(plan, survey)
        install(survey, plan, layers, WeightRounder(survey, layers))
        return model
    require_weights(module)
    run_module = run if module is model else lambda _, batch: pipelines.run(model, run, batch)
    _convert_by_gptq(survey, plan, Batches(module, batches, run_module, across_ranks), bool(smooth))
    return model


def restore(model: ModelOrPipeline) -> ModelOrPipeline:
    """Makes the layers ordinary again, holding the dequantized weights, and returns the model."""
    module = pipelines.as_module(model, parts=pipelines.modules_of(model) or None)
    survey = Survey(module)
    install(survey, Plan(layers={}), {}, WeightRounder(survey, {}), restored=survey.aliases)
    return model
