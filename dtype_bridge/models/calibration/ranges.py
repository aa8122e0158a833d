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
from dtype_bridge.models.static.tracer import Findings, Tracer
from dtype_bridge.models.subclasses import Derived
from dtype_bridge.tensors.schemes import Scheme

_ROWS = {row.kind: row for row in TABLE}


def _sole_use(findings: Findings, name: str, kind: str) -> str | None:
    """The step that alone took this result, every time."""
    uses = list(findings.uses.get(name, ()))
    return uses[0][1] if len(uses) == 1 and uses[0] and uses[0][0] == kind else None


def _fusions(name: str, entry: LayerPlan, survey: Survey, findings: Findings) -> dict[str, Any]:
    layer = survey.modules[entry.module]
    if not (entry.is_quantized and entry.activations and is_stock(type(layer))):
        return {}
    kind, norm = kind_of(layer), _sole_use(findings, name, "batch_norm")
    if norm is None:
        return {"relu": _sole_use(findings, name, "relu")}
    foldable = (
        (kind is CONV or (kind is CONV_TRANSPOSE and layer.groups == 1))
        and len(survey.tie(name)) == 1
        and findings.sources[norm] == {name}
        and survey.modules[norm].running_var is not None
    )
    return {"norm": norm, "relu": _sole_use(findings, norm, "relu")} if foldable else {}


def _layer(name: str, entry: LayerPlan, findings: Findings) -> LayerPlan:
    entry = replace(entry, input_range=None, norm=None, relu=None)
    if entry.scheme is None or not can_be_static(entry.activations):
        return entry
    if name not in findings.inputs:
        return replace(entry, input_range=())
    (observer,) = findings.inputs[name]
    if not observer.is_finite:
        raise ArgumentError(f"The input of {shown(name)} held NaN or infinity in calibration.")
    return replace(entry, input_range=observer.range())


def _operator(name: str, plan: Plan, findings: Findings, fuse: bool) -> OperatorPlan:
    module, kind = operator_place(name)
    observers, row = findings.inputs[name], _ROWS[kind]
    if not all(observer.is_finite for observer in observers):
        return OperatorPlan(reason="an input held NaN or infinity")
    entry = OperatorPlan(input_ranges=tuple(observer.range() for observer in observers))
    if not set(plan.skipped).isdisjoint(lineage(module)):
        return replace(entry, reason=SKIPPED)
    if False in findings.worthwhile[name]:
        return replace(entry, reason="its inputs do not come from quantized operators")
    return replace(
        entry,
        activations=plan.activations,
        scheme=plan.scheme if row.weight and isinstance(plan.scheme, Scheme) else None,
        relu=_sole_use(findings, name, "relu") if fuse and (row.graph or kind == "add") else None,
    )


def _concluded(plan: Plan, survey: Survey, findings: Findings, operators: bool, fuse: bool) -> Plan:
    layers = {name: _layer(name, entry, findings) for name, entry in plan.layers.items()}
    if fuse:
        layers = {n: replace(e, **_fusions(n, e, survey, findings)) for n, e in layers.items()}
    operators &= plan.activations is not None and not plan.activations.block
    found = {
        name: _operator(name, plan, findings, fuse) for name in findings.worthwhile if operators
    }
    fused = {entry.module for entry in layers.values() if entry.is_fused}
    owners = {operator_place(name)[0] for name in found}
    paths = {
        module: tuple(sorted(seen))
        for module, seen in findings.paths.items()
        if module in owners or any(not fused.isdisjoint(path) for path in seen)
    }
    return replace(plan, layers=layers, operators=found, paths=paths)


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
    word = "".join(filter(str.isalpha, str(observer).lower()))
    if word not in ("minmax", "percentile"):
        raise ArgumentError(f"observer is 'minmax' or 'percentile', not {observer!r}.")
    if not 50 < percentile <= 100:
        raise ArgumentError(f"percentile is above 50 and at most 100, not {percentile}.")
    chosen = check_fit(plan, survey)
    with evaluating(model), progress("Calibrating", given.steps(2)) as advance:
        tracer = Tracer(survey, chosen, percentile if word == "percentile" else None)
        for batch in given:
            with tracer.watching():
                output = run(model, batch)
            tracer.end_batch()
            del output
            advance()
        findings = Findings()
        for theirs in given.gathered(tracer.findings):
            findings.merge(theirs)
        given.require_some(findings.batches)
        plan = _concluded(plan, survey, findings, bool(operators), fuse)
        meter = Meter(survey, {name: plan.layers[name] for name in chosen}, plan)
        for batch in given:
            with meter.watching():
                run(model, batch)
            advance()
    return with_sqnr(plan, given.gathered(dict(meter.energies)))
