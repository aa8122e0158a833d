"""fit: the plan with the least damage within a number of bytes."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.calibration.batches import Batches, Run, call, evaluating
from dtype_bridge.models.calibration.ranges import require_ordinary
from dtype_bridge.models.calibration.sensitivity import damages
from dtype_bridge.models.plans.fused import fused_sets
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan, plan
from dtype_bridge.models.runtime.installation import by_module, trial_layer
from dtype_bridge.models.runtime.weight_parts import PartMaker


class _Option(NamedTuple):
    nbytes: int
    damage: float
    plan: int


def _units(survey: Survey, plans: Sequence[Plan]) -> list[list[str]]:
    """The sets of weights that take one scheme: of one layer, tied, fused or grouped."""
    groups = defaultdict(list)
    for number, one in enumerate(plans):
        for name, entry in one.layers.items():
            if entry.group is not None:
                groups[number, entry.group].append(name)
    ties = [[other for other in survey.tie(n) if other in survey.layers] for n in survey.layers]
    unit_of = {name: [name] for name in survey.layers}
    for names in (
        *by_module(survey.layers).values(),
        *ties,
        *fused_sets(unit_of).values(),
        *groups.values(),
    ):
        merged = list(dict.fromkeys(other for name in names for other in unit_of[name]))
        unit_of |= dict.fromkeys(merged, merged)
    return [unit for name, unit in unit_of.items() if name == unit[0]]


def _harm(survey: Survey, candidate: Plan, batches: Batches) -> dict[str, float]:
    chosen = {name: entry for name, entry in candidate.layers.items() if entry.scheme is not None}
    make = PartMaker(survey, chosen)
    with evaluating(survey.model):
        rivals = {
            module: [trial_layer(survey, {name: chosen[name] for name in names}, make).forward]
            for module, names in by_module(chosen).items()
        }
    return (
        {module: one for module, (one,) in damages(survey, rivals, batches).items()}
        if rivals
        else {}
    )


def _chosen(options: list[list[_Option]], spare: float) -> list[_Option]:
    """From the smallest options, takes the step that gains most for each byte, while any fits."""
    chosen = [min(of_unit) for of_unit in options]

    def steps(unit: int) -> list[tuple[float, int, _Option, _Option]]:
        old = chosen[unit]
        return [
            ((new.damage - old.damage) / (new.nbytes - old.nbytes), unit, old, new)
            for new in options[unit]
            if new.nbytes > old.nbytes and new.damage <= old.damage
        ]

    queue = sorted(step for unit in range(len(options)) for step in steps(unit))
    while queue:
        _, unit, old, new = heapq.heappop(queue)
        if old == chosen[unit] and new.nbytes - old.nbytes <= spare:
            chosen[unit], spare = new, spare - (new.nbytes - old.nbytes)
            for step in steps(unit):
                heapq.heappush(queue, step)
    return chosen


def fit(
    model: nn.Module,
    batches: Iterable[Any],
    max_bytes: float,
    schemes: Sequence[object] = ("nvfp4", "fp8_row"),
    *,
    run: Run = call,
    across_ranks: bool = True,
    **options: Any,
) -> Plan:
    """Gives each layer one of `schemes`, for the least damage with `plan.nbytes <= max_bytes`.

    None among the schemes leaves a layer as it is. The batches are as in `calibrate`, and the
    options are those of `models.plan`. The model is not changed.
    """
    survey = Survey(model)
    require_ordinary(survey)
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, Real) or not float(max_bytes) >= 0:
        raise ArgumentError(f"max_bytes is a number of bytes, not {max_bytes!r}.")
    wanted = list(schemes) if isinstance(schemes, list | tuple) else [schemes]
    plans = [plan(model, scheme, **options) for scheme in wanted if scheme is not None]
    if not plans:
        raise ArgumentError(f"schemes needs at least one scheme, but is {schemes!r}.")
    if any(scheme is None for scheme in wanted):
        left = {n: replace(e, reason=e.reason or "left wide") for n, e in survey.layers.items()}
        plans.append(replace(plans[0], layers=left))
    units = _units(survey, plans)
    sizes = [[sum(one.layers[name].nbytes for name in unit) for one in plans] for unit in units]
    least = survey.other_bytes + sum(map(min, sizes))
    if least > float(max_bytes):
        raise ArgumentError(
            f"With these schemes the model takes at least {least} bytes, "
            f"and max_bytes is {max_bytes}."
        )
    given = Batches(model, batches, run, across_ranks)
    harms = [_harm(survey, one, given) for one in plans]
    table = []
    for unit, of_unit in zip(units, sizes, strict=True):
        modules = sorted({survey.layers[name].module for name in unit})
        sums = [sum(harm.get(module, 0.0) for module in modules) for harm in harms]
        table.append(list(map(_Option, of_unit, sums, range(len(plans)))))
    picks = zip(units, _chosen(table, float(max_bytes) - least), strict=True)
    layers = {name: plans[option.plan].layers[name] for unit, option in picks for name in unit}
    return replace(plans[0], layers={name: layers[name] for name in survey.layers})
