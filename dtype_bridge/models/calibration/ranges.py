"""calibrate: from real runs to static scales, fusions and each layer's SQNR."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, Run, call, evaluating
from dtype_bridge.models.calibration.meter import Meter, with_sqnr
from dtype_bridge.models.layer_kinds import CONV, CONV_TRANSPOSE, is_stock, kind_of
from dtype_bridge.models.plans.choices import SKIPPED
from dtype_bridge.models.plans.entries import (
    LayerPlan,
    OperatorPlan,
    can_be_static,
    operator_place,
    shown,
)
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.patterns import lineage
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.plans.validity import check_fit
from dtype_bridge.models.progress import progress
from dtype_bridge.models.static.functions import TABLE
from dtype_bridge.models.static.tracer import Trace, Tracer
from dtype_bridge.models.subclasses import Derived
from dtype_bridge.tensors.schemes import Scheme

_OPERATOR_OF_KIND = {row.kind: row for row in TABLE}


def _sole_use(trace: Trace, name: str, kind: str) -> str | None:
    """Returns the step of this kind that was the result's only use in every run, if any was."""
    uses = trace.uses.get(name, set())
    if len(uses) != 1:
        return None
    (use,) = uses
    return use.step if use is not None and use.kind == kind else None


def _with_fusions(name: str, entry: LayerPlan, survey: Survey, trace: Trace) -> LayerPlan:
    """Returns the entry with the batch norm and the relu that can be fused into the layer."""
    layer = survey.modules[entry.module]
    if not (entry.is_quantized and entry.activations and is_stock(type(layer))):
        return entry
    norm = _sole_use(trace, name, "batch_norm")
    if norm is None:
        return replace(entry, relu=_sole_use(trace, name, "relu"))
    kind = kind_of(layer)
    can_fold = (
        (kind is CONV or (kind is CONV_TRANSPOSE and layer.groups == 1))
        and len(survey.tie(name)) == 1
        and trace.sources[norm] == {name}
        and survey.modules[norm].running_var is not None
    )
    if not can_fold:
        return entry
    return replace(entry, norm=norm, relu=_sole_use(trace, norm, "relu"))


def _with_input_range(name: str, entry: LayerPlan, trace: Trace) -> LayerPlan:
    entry = replace(entry, input_range=None, norm=None, relu=None)
    if entry.scheme is None or not can_be_static(entry.activations):
        return entry
    if name not in trace.inputs:
        return replace(entry, input_range=())
    (observer,) = trace.inputs[name]
    if not observer.is_finite:
        raise ArgumentError(f"The input of {shown(name)} held NaN or infinity in calibration.")
    return replace(entry, input_range=observer.range())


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
    operator = _OPERATOR_OF_KIND[kind]
    can_fuse_relu = operator.graph is not None or kind == "add"
    return replace(
        entry,
        activations=plan.activations,
        scheme=plan.scheme if operator.weight and isinstance(plan.scheme, Scheme) else None,
        relu=_sole_use(trace, name, "relu") if fuse and can_fuse_relu else None,
    )


def _calibrated_plan(plan: Plan, survey: Survey, trace: Trace, operators: bool, fuse: bool) -> Plan:
    layers = {name: _with_input_range(name, entry, trace) for name, entry in plan.layers.items()}
    if fuse:
        layers = {name: _with_fusions(name, entry, survey, trace) for name, entry in layers.items()}

    operator_plans = {}
    if operators and plan.activations is not None and not plan.activations.block:
        for name in trace.worthwhile:
            operator_plans[name] = _operator_plan(name, plan, trace, fuse)

    # A module's paths are kept if it calls a functional operator or a fused layer.
    fused = {entry.module for entry in layers.values() if entry.is_fused}
    callers = {operator_place(name)[0] for name in operator_plans}
    paths = {
        module: tuple(sorted(seen))
        for module, seen in trace.paths.items()
        if module in callers or any(not fused.isdisjoint(path) for path in seen)
    }
    return replace(plan, layers=layers, operators=operator_plans, paths=paths)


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
    `operators=False` leaves functional calls alone, and `fuse=False` norms and relus.
    """
    survey = Survey(model)
    if not isinstance(plan, Plan):
        raise ArgumentError(f"calibrate takes what models.plan returns, not {plan!r}.")
    require_ordinary(survey)
    given = Batches(model, batches, run, across_ranks)
    observer_name = "".join(filter(str.isalpha, str(observer).lower()))
    if observer_name not in ("minmax", "percentile"):
        raise ArgumentError(f"observer is 'minmax' or 'percentile', not {observer!r}.")
    if not 50 < percentile <= 100:
        raise ArgumentError(f"percentile is above 50 and at most 100, not {percentile}.")
    chosen = check_fit(plan, survey)
    with evaluating(model), progress("Calibrating", given.steps(2)) as advance:
        tracer = Tracer(survey, chosen, percentile if observer_name == "percentile" else None)
        for batch in given:
            with tracer.watching():
                output = run(model, batch)
            tracer.end_batch()
            del output
            advance()
        trace = Trace()
        for of_rank in given.gathered(tracer.trace):
            trace.merge(of_rank)
        given.require_some(trace.batches)
        plan = _calibrated_plan(plan, survey, trace, bool(operators), fuse)
        meter = Meter(survey, {name: plan.layers[name] for name in chosen}, plan)
        for batch in given:
            with meter.watching():
                run(model, batch)
            advance()
    return with_sqnr(plan, given.gathered(dict(meter.energies)))
