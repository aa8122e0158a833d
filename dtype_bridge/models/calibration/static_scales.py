"""calibrate: from real runs to static scales and each layer's SQNR."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, Run, call, evaluating, require_weights
from dtype_bridge.models.calibration.input_ranges import RangeWatcher
from dtype_bridge.models.calibration.meter import Meter, with_sqnr
from dtype_bridge.models.plans.choices import SKIPPED
from dtype_bridge.models.plans.entries import LayerPlan, OperatorPlan, operator_place
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.plans.validity import check_fit
from dtype_bridge.models.static.functions import TABLE
from dtype_bridge.models.static.tracer import Trace, Tracer
from dtype_bridge.models.subclasses import Derived
from dtype_bridge.plumbing.module_names import lineage, shown
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.plumbing.tables import titles
from dtype_bridge.tensors.schemes import Scheme, can_be_static

_OPERATOR_OF_KIND = {row.kind: row for row in TABLE}


_UNREACHED = "not reached in calibration"


def _follower(trace: Trace, name: str, kind: str) -> str | None:
    """Returns the norm or relu that took this result, if it was always the same one."""
    followers = trace.followers.get((name, kind), set())
    return next(iter(followers)) if len(followers) == 1 else None


def _layer_plan(name: str, entry: LayerPlan, trace: Trace, fuse: bool) -> LayerPlan:
    entry = replace(entry, input_range=None, norm=None, relu=None, fuse=fuse)
    entry = replace(entry, convolution=trace.convolutions.get(name))
    if entry.is_quantized and fuse:
        norm = _follower(trace, name, "batch_norm")
        entry = replace(entry, norm=norm, relu=_follower(trace, name, "relu"))
    if entry.scheme is None or not can_be_static(entry.activations):
        return entry
    if name not in trace.inputs:  # A parent may multiply by its weight, and never call it.
        return replace(entry, activations=None)
    (observer,) = trace.inputs[name]
    if not observer.is_finite:
        raise ArgumentError(f"The input of {shown(name)} held NaN or infinity in calibration.")
    return replace(entry, input_range=observer.range())


def _unreached(plan: Plan, survey: Survey, trace: Trace) -> list[str]:
    """Returns the layers that need a static scale, and whose weight nothing used."""
    used = trace.inputs.keys() | trace.read_weights
    return [
        name
        for name, entry in plan.layers.items()
        if entry.scheme is not None and can_be_static(entry.activations)
        if used.isdisjoint(survey.tie(name))
    ]


def _operator_plan(name: str, plan: Plan, trace: Trace, fuse: bool) -> OperatorPlan:
    module, kind = operator_place(name)
    observers = trace.inputs[name]
    if not all(observer.is_finite for observer in observers):
        return OperatorPlan(reason="an input held NaN or infinity")
    entry = OperatorPlan(input_ranges=tuple(observer.range() for observer in observers))
    if not set(plan.skipped).isdisjoint(lineage(module)):
        return replace(entry, reason=SKIPPED)
    if False in trace.worthwhile[name]:
        return replace(entry, reason="its inputs do not come from quantized operators")
    if name in trace.masks:
        return replace(entry, reason="its sum goes into a softmax, so it may add a mask")
    if entry.has_constant_input:
        return replace(entry, reason="an input held a single value, which gives no range")
    operator = _OPERATOR_OF_KIND[kind]
    return replace(
        entry,
        activations=plan.activations,
        scheme=plan.scheme if operator.weight and isinstance(plan.scheme, Scheme) else None,
        relu=_follower(trace, name, "relu") if fuse else None,
    )


def _calibrated_plan(plan: Plan, survey: Survey, trace: Trace, operators: bool, fuse: bool) -> Plan:
    layers = {name: _layer_plan(name, entry, trace, fuse) for name, entry in plan.layers.items()}
    notes = plan.notes
    if unreached := _unreached(plan, survey, trace):
        layers |= {name: replace(survey.layers[name], reason=_UNREACHED) for name in unreached}
        notes += (f"No batch reached these layers, which stay unquantized: {titles(unreached)}.",)
        warnings.warn(notes[-1], stacklevel=3)

    operator_plans = {}
    if operators and plan.activations is not None and not plan.activations.block:
        for name in trace.worthwhile:
            operator_plans[name] = _operator_plan(name, plan, trace, fuse)
    callers = {operator_place(name)[0] for name in operator_plans}
    paths = {
        module: tuple(sorted(seen)) for module, seen in trace.paths.items() if module in callers
    }
    return replace(plan, layers=layers, operators=operator_plans, paths=paths, notes=notes)


def require_ordinary(survey: Survey) -> None:
    if any(isinstance(module, Derived) for module in survey.aliases):
        raise ArgumentError("The model is converted. Calibrate the original, or restore it first.")


def calibrate(
    model: nn.Module,
    plan: Plan,
    batches: Iterable[Any],
    *,
    observer: str = "minmax",
    percentile: float = 99.99,
    operators: bool = True,
    fuse: bool = True,
    run: Run = call,
    across_ranks: bool = True,
) -> Plan:
    """Runs the model twice over the batches, in eval mode, and returns a calibrated plan.

    A batch is a tensor, a tuple of arguments or a dict of them; for anything else pass
    `run(model, batch)`, which returns the output. `observer` is "minmax" or "percentile".
    `operators=False` leaves functional calls alone, and `fuse=False` keeps norms and relus apart
    from their layers in a compiled graph too.
    """
    survey = Survey(model)
    if not isinstance(plan, Plan):
        raise ArgumentError(f"calibrate takes what models.plan returns, not {plan!r}.")
    require_ordinary(survey)
    require_weights(model)
    given = Batches(model, batches, run, across_ranks)
    observer_name = "".join(filter(str.isalpha, str(observer).lower()))
    if observer_name not in ("minmax", "percentile"):
        raise ArgumentError(f"observer is 'minmax' or 'percentile', not {observer!r}.")
    if not 50 < percentile <= 100:
        raise ArgumentError(f"percentile is above 50 and at most 100, not {percentile}.")
    chosen = check_fit(plan, survey)
    with evaluating(model), progress("Calibrating", given.steps(2)) as advance:
        tracer = Tracer(survey, chosen, percentile if observer_name == "percentile" else None)
        cache_watcher = RangeWatcher(survey, given, layers={}, caches=plan.caches)
        for batch in given:
            with tracer.watching(batch), cache_watcher.watching():
                run(model, batch)
            tracer.trace.batches += 1
            advance()
        trace = Trace()
        for of_rank in given.gathered(tracer.trace):
            trace.merge(of_rank)
        given.require_some(trace.batches)
        plan = _calibrated_plan(plan, survey, trace, bool(operators), bool(fuse))
        plan = replace(plan, caches=cache_watcher.caches())
        meter = Meter(survey, check_fit(plan, survey), plan)
        for batch in given:
            with meter.watching(batch):
                run(model, batch)
            advance()
    return with_sqnr(plan, given.gathered(dict(meter.energies)))
