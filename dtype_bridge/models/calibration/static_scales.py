"""calibrate: from real runs to static scales and each layer's SQNR.

A static scale is fixed here, and not computed from each input. An operator is a functional call,
such as an add or a matmul, and a Trace records those that the runs made. An entry is the plan's
record for one weight or one operator.
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, Run, call
from dtype_bridge.models.calibration.input_ranges import (
    UNREACHED,
    RangeObserver,
    ReachObserver,
    note_on_unreached,
    with_input_range,
)
from dtype_bridge.models.calibration.meter import Meter, with_sqnr
from dtype_bridge.models.calibration.runner import Runner, require_ordinary, require_weights
from dtype_bridge.models.plans.entries import SKIPPED, LayerPlan, OperatorPlan, caller_and_kind
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.plans.validity import check_fit
from dtype_bridge.models.static.functions import TABLE
from dtype_bridge.models.static.tracer import Trace, Tracer
from dtype_bridge.plumbing.module_names import lineage
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.tensors.schemes import Scheme, can_be_static

_OPERATOR_OF_KIND = {row.kind: row for row in TABLE}


def _follower(trace: Trace, name: str, kind: str) -> str | None:
    """Returns the name of the "batch_norm" or "relu" that took a layer's or operator's output.

    It is None if none of that `kind` did, or if several did.
    """
    followers = trace.followers.get((name, kind), set())
    return next(iter(followers)) if len(followers) == 1 else None


def _with_what_follows(name: str, entry: LayerPlan, trace: Trace, fuse: bool) -> LayerPlan:
    """Returns the entry with its convolution's sizes, and the norm and relu to fuse with it."""
    is_fused = entry.is_quantized and fuse
    return replace(
        entry,
        fuse=fuse,
        convolution=trace.convolutions.get(name),
        norm=_follower(trace, name, "batch_norm") if is_fused else None,
        relu=_follower(trace, name, "relu") if is_fused else None,
    )


def _reason_to_leave(name: str, entry: OperatorPlan, plan: Plan, trace: Trace) -> str:
    """Returns why an operator with finite inputs stays unquantized, or "" if it need not."""
    module, _kind = caller_and_kind(name)
    # The lineage is the module and all those above it.
    if any(enclosing in plan.skipped for enclosing in lineage(module)):
        return SKIPPED
    # Quantizing most operators pays only if their inputs are 8-bit data already.
    is_worthwhile_in_every_call = all(trace.worthwhile[name])
    if not is_worthwhile_in_every_call:
        return "its inputs do not come from quantized operators"
    if name in trace.masks:
        return "its sum goes into a softmax, so it may add a mask"
    if entry.has_constant_input:
        return "an input held a single value, which gives no range"
    return ""


def _operator_plan(name: str, plan: Plan, trace: Trace, fuse: bool) -> OperatorPlan:
    """Returns the entry of a functional operator: its schemes, or why it stays unquantized.

    `name` is like "block:add#0".
    """
    ranges = trace.inputs[name]  # One for each input.
    if not all(seen.is_finite for seen in ranges):
        return OperatorPlan(reason="an input held NaN or infinity")
    entry = OperatorPlan(input_ranges=tuple(seen.range() for seen in ranges))
    reason = _reason_to_leave(name, entry, plan, trace)
    if reason:
        return replace(entry, reason=reason)
    _module, kind = caller_and_kind(name)
    takes_a_weight = _OPERATOR_OF_KIND[kind].weight  # As a functional linear does.
    return replace(
        entry,
        activations=plan.activations,
        scheme=plan.scheme if takes_a_weight and isinstance(plan.scheme, Scheme) else None,
        relu=_follower(trace, name, "relu") if fuse else None,
    )


def _with_operators(plan: Plan, trace: Trace, operators: bool, fuse: bool) -> Plan:
    """Returns the plan with its functional operators, and with what follows each layer.

    What follows a layer is the batch norm and relu that take its output, which are noted only with
    `fuse`. Without `operators`, no functional call is planned.
    """
    layers = {
        name: _with_what_follows(name, entry, trace, fuse) for name, entry in plan.layers.items()
    }
    operator_plans = {}
    has_per_tensor_activations = plan.activations is not None and not plan.activations.block
    if operators and has_per_tensor_activations:  # Operators are quantized in no other way.
        for name in trace.worthwhile:  # It has a key for each operator that ran.
            operator_plans[name] = _operator_plan(name, plan, trace, fuse)
    # For each module that calls an operator, the plan keeps each sequence of calls that its forward
    # made, with steps such as "add()". An operator's name depends on its place in that sequence.
    callers = {caller_and_kind(name)[0] for name in operator_plans}
    paths = {
        module: tuple(sorted(seen)) for module, seen in trace.paths.items() if module in callers
    }
    return replace(plan, layers=layers, operators=operator_plans, paths=paths)


def _with_ranges(plan: Plan, survey: Survey, ranges: RangeObserver, reach: ReachObserver) -> Plan:
    """Returns the plan with the observed ranges of its inputs and KV caches.

    A layer that needs a range and was not reached stays unconverted, with a warning and a note.

    `ranges` watched the layers whose input has a static scale, and `reach` all converted ones. Any
    range from an earlier calibration is dropped.
    """
    layers = {name: replace(entry, input_range=None) for name, entry in plan.layers.items()}
    input_ranges = ranges.input_ranges()
    for name, span in input_ranges.items():
        layers[name] = with_input_range(layers[name], span)
    notes = plan.notes
    if unreached := [name for name in reach.unreached() if name in input_ranges]:
        # The survey's entry of a layer is the one that leaves it unconverted.
        layers |= {name: replace(survey.layers[name], reason=UNREACHED) for name in unreached}
        notes += (note_on_unreached(unreached),)
        warnings.warn(notes[-1], stacklevel=3)
    return replace(plan, layers=layers, caches=ranges.caches(), notes=notes)


def _clipping_percentile(observer: str, percentile: float) -> float | None:
    """Returns the percentile at which ranges are clipped, or None for "minmax". Checks both."""
    # Case and punctuation do not count, so "min_max" is "minmax".
    observer_name = "".join(filter(str.isalpha, str(observer).lower()))
    if observer_name not in ("minmax", "percentile"):
        raise ArgumentError(f"observer is 'minmax' or 'percentile', not {observer!r}.")
    if not 50 < percentile <= 100:
        raise ArgumentError(f"percentile is above 50 and at most 100, not {percentile}.")
    return percentile if observer_name == "percentile" else None


def _trace_of_all_ranks(tracer: Tracer, batches: Batches) -> Trace:
    trace = Trace()
    for of_rank in batches.gathered(tracer.trace):
        trace.merge(of_rank)
    return trace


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
    require_ordinary(survey)  # Raises if the model is converted already.
    require_weights(survey)  # Raises if a weight is meta, on disk or cut by tensor parallelism.
    replayable = Batches(model, batches, run, across_ranks)
    clipped_at = _clipping_percentile(observer, percentile)
    converted_layers = check_fit(plan, survey)  # Raises unless the plan matches the model.
    # The layers whose input has a scale for the whole tensor, which the first pass fixes.
    static_layers = {
        name: entry for name, entry in converted_layers.items() if can_be_static(entry.activations)
    }
    runner = Runner(survey, replayable)
    with progress("Calibrating", replayable.steps(passes=2)) as advance:
        # The first pass finds the operators, the inputs' ranges, and the layers that are reached.
        tracer = Tracer(survey, converted_layers, clipped_at)
        ranges = RangeObserver(runner, static_layers, plan.caches, percentile=clipped_at)
        reach = ReachObserver(runner, converted_layers)
        runner.run([tracer, ranges, reach], advance)
        trace = _trace_of_all_ranks(tracer, replayable)
        plan = _with_ranges(plan, survey, ranges, reach)
        plan = _with_operators(plan, trace, bool(operators), bool(fuse))
        # The second pass measures each SQNR, with the scales that the first pass found.
        still_converted = check_fit(plan, survey)  # Some unreached layers may have dropped out.
        meter = Meter(survey, still_converted, plan)
        runner.run([meter], advance)
    return with_sqnr(plan, replayable.gathered(dict(meter.energies)))
