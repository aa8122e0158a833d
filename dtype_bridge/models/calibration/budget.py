"""fit: the plan with the least KL divergence within a number of bytes.

A unit is a set of weights that must get the same scheme. Each candidate plan gives a unit one
option: the bytes and the KL divergence that it would have under that plan. The survey lists the
model's weights, and a plan has an entry for each.
"""

import heapq
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.layouts.config import is_expert
from dtype_bridge.layouts.fused import fused_sets
from dtype_bridge.models.calibration.batches import Batches, Run, call, evaluating
from dtype_bridge.models.calibration.outputs import ClassAxis, checked_class_axis
from dtype_bridge.models.calibration.runner import Runner, require_ordinary, require_weights
from dtype_bridge.models.calibration.sensitivity import kl_by_module
from dtype_bridge.models.layers.installation import trial_layer
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.choices import LEFT_UNQUANTIZED
from dtype_bridge.models.plans.entries import by_module
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan, plan
from dtype_bridge.models.sources import Conversion
from dtype_bridge.plumbing.linked_sets import linked_sets
from dtype_bridge.plumbing.tables import titles
from dtype_bridge.tensors.schemes import PRESETS, Scheme

_UNKNOWN_KL = 1e30  # Divided by its bytes, it stands for the KL of a layer that was not reached.
_MIN_EXPERT_GROUP = 32  # The values that share a scale in an int8 expert.
_MAX_EXPERT_GROUP = 128


class _Option(NamedTuple):
    """One scheme for one unit of weights."""

    nbytes: int
    kl: float
    plan_index: int


class _Upgrade(NamedTuple):
    """A step to a larger option. The best upgrade sorts first."""

    kl_change_per_byte: float
    unit: int
    old: _Option
    new: _Option


def _scale_sharing_sets(candidate: Plan) -> list[list[str]]:
    """Returns each set of weights that share a scale in this plan."""
    by_group = defaultdict(list)
    for name, entry in candidate.layers.items():
        if entry.group is not None:
            by_group[entry.group].append(name)
    return list(by_group.values())


def _tied_weights(survey: Survey, name: str) -> list[str]:
    """Returns the names of all the weights that are the same tensor as this one."""
    return [holder for holder in survey.tie(name) if holder in survey.layers]


def _units(survey: Survey, plans: Sequence[Plan]) -> list[list[str]]:
    """Splits the weights into units, each of which has to get one scheme.

    Two weights are in the same unit if one module holds both, if they are tied, if vLLM fuses them
    (as q_proj, k_proj and v_proj), or if they share a scale in any of the plans.
    """
    links = [[name] for name in survey.layers]  # Listed first, these set the units' order.
    links += by_module(survey.layers).values()
    links += [_tied_weights(survey, name) for name in survey.layers]
    links += fused_sets(survey.layers).values()
    for candidate in plans:
        links += _scale_sharing_sets(candidate)
    return linked_sets(links)  # It merges the lists that share a name.


def _kl_under_plan(
    runner: Runner, candidate: Plan, class_axis: ClassAxis
) -> dict[str, float | None]:
    """Returns, for each module that the plan converts, the KL divergence of converting it alone.

    That is None for a module that no batch reached.
    """
    survey = runner.survey
    chosen = {name: entry for name, entry in candidate.layers.items() if entry.scheme is not None}
    conversion = Conversion(ModelSource(survey), chosen)  # Rounds the model's weights on demand.
    replacements = {}  # A converted copy of each module. The model keeps the original.
    with evaluating(survey.model):
        for module, names in by_module(chosen).items():
            entries = {name: chosen[name] for name in names}
            replacements[module] = trial_layer(survey, entries, conversion.for_layer)
    measured = kl_by_module(runner, replacements, class_axis)
    return {module: measured.get(module) for module in replacements}


def _choose_greedily(options: list[list[_Option]], spare_bytes: float) -> list[_Option]:
    """Returns one option for each unit, given each unit's options.

    It starts from the smallest ones, and takes the best upgrades while any fits in `spare_bytes`.
    An upgrade is a step to a larger option, and the best lowers the KL most for each added byte.
    """
    chosen = [min(of_unit) for of_unit in options]  # An option sorts by its bytes first.
    queue: list[_Upgrade] = []

    def queue_upgrades(unit: int) -> None:
        old = chosen[unit]
        for new in options[unit]:
            if new.nbytes > old.nbytes and new.kl <= old.kl:
                kl_change_per_byte = (new.kl - old.kl) / (new.nbytes - old.nbytes)
                heapq.heappush(queue, _Upgrade(kl_change_per_byte, unit, old, new))

    for unit in range(len(options)):
        queue_upgrades(unit)
    while queue:
        upgrade = heapq.heappop(queue)
        extra_bytes = upgrade.new.nbytes - upgrade.old.nbytes
        # An upgrade is stale if its unit has taken another one since it was queued.
        is_current = upgrade.old == chosen[upgrade.unit]
        if is_current and extra_bytes <= spare_bytes:
            chosen[upgrade.unit] = upgrade.new
            spare_bytes -= extra_bytes
            queue_upgrades(upgrade.unit)
    return chosen


def _with_int8_experts(candidate: Plan) -> Plan:
    """Returns the plan with int8 in groups for the experts that had fp8_row and no input scheme.

    With unquantized inputs, vLLM takes 8-bit experts on every GPU only in that form. A group has
    128, 64 or 32 values: the most that divides every expert's rows. Failing that, it is a row.
    """
    experts = {
        name: entry
        for name, entry in candidate.layers.items()
        if entry.scheme == PRESETS["fp8_row"] and entry.activations is None
        if entry.batch_dims or is_expert(name)  # A stack of experts, or one expert's Linear.
    }
    in_features = [entry.shape[entry.in_axis] for entry in experts.values()]
    group_size = math.gcd(_MAX_EXPERT_GROUP, *in_features)
    whole_row = -1
    scheme = Scheme("int8", group_size if group_size >= _MIN_EXPERT_GROUP else whole_row)
    in_groups = {name: replace(entry, scheme=scheme) for name, entry in experts.items()}
    return replace(candidate, layers=candidate.layers | in_groups)


def _converting_nothing(candidate: Plan, survey: Survey) -> Plan:
    """Returns the plan with every weight unconverted, which is the candidate for a None scheme."""
    # The survey's entries convert nothing, and have a reason only if they cannot be converted.
    unconverted = {
        name: replace(entry, reason=entry.reason or LEFT_UNQUANTIZED)
        for name, entry in survey.layers.items()
    }
    return replace(candidate, layers=unconverted)


def _candidate_plans(
    survey: Survey, schemes: Sequence[object] | None, options: Mapping[str, Any]
) -> list[Plan]:
    """Returns a plan for each scheme, or the two default plans if `schemes` is None.

    A None among the schemes gives a plan that converts nothing, which comes last. Raises if there
    is no other scheme.
    """
    if schemes is None:
        small = plan(survey.model, "nvfp4", **options)
        large = plan(survey.model, "fp8_row", **options)
        return [small, _with_int8_experts(large)]
    wanted = list(schemes) if isinstance(schemes, list | tuple) else [schemes]
    plans = [plan(survey.model, scheme, **options) for scheme in wanted if scheme is not None]
    if not plans:
        raise ArgumentError(f"schemes needs at least one scheme, but is {schemes!r}.")
    if any(scheme is None for scheme in wanted):
        plans.append(_converting_nothing(plans[0], survey))
    return plans


def _unit_bytes(unit: list[str], candidate: Plan) -> int:
    return sum(candidate.layers[name].nbytes for name in unit)


def _summed_kl(modules: list[str], module_kl: Mapping[str, float | None]) -> float | None:
    """Returns the KL divergence of these modules, or None if no converted one was reached.

    `module_kl` has only the converted modules, with None for one that no batch reached. If none of
    `modules` is converted, the result is 0.
    """
    estimates = [module_kl[module] for module in modules if module in module_kl]
    if estimates and all(estimate is None for estimate in estimates):
        return None
    return sum(estimate or 0.0 for estimate in estimates)


def _measured_options(
    runner: Runner, units: list[list[str]], plans: list[Plan], class_axis: ClassAxis
) -> list[list[_Option]]:
    """Returns, for each unit, its bytes and its KL divergence under each plan.

    Warns of the units that no batch reached. Their KL is set so high that they are upgraded first.
    """
    options_by_unit: list[list[_Option]] = [[] for _ in units]
    unmeasured: dict[str, None] = {}  # An ordered set of modules.
    for plan_index, candidate in enumerate(plans):
        module_kl = _kl_under_plan(runner, candidate, class_axis)
        for unit, unit_options in zip(units, options_by_unit, strict=True):
            nbytes = _unit_bytes(unit, candidate)
            modules = sorted({runner.survey.layers[name].module for name in unit})
            kl = _summed_kl(modules, module_kl)
            if kl is None:
                unmeasured |= dict.fromkeys(modules)
                # It falls as the bytes grow, so a larger option always looks far better.
                kl = _UNKNOWN_KL / max(nbytes, 1)
            unit_options.append(_Option(nbytes, kl, plan_index))
    if unmeasured:
        warnings.warn(
            f"No batch reached these layers, so they are the first to get more bytes: "
            f"{titles(unmeasured)}.",
            stacklevel=3,
        )
    return options_by_unit


def _min_bytes(survey: Survey, units: list[list[str]], plans: list[Plan]) -> int:
    """Returns the model's size if each unit takes its smallest option."""
    nbytes = survey.other_bytes  # Of the tensors that no plan converts, such as norms' weights.
    for unit in units:
        nbytes += min(_unit_bytes(unit, candidate) for candidate in plans)
    return nbytes


def _mixed_plan(
    survey: Survey, units: list[list[str]], plans: list[Plan], chosen: list[_Option]
) -> Plan:
    """Returns a plan in which each unit has its entries from the plan of its chosen option."""
    layers = {}
    for unit, option in zip(units, chosen, strict=True):
        for name in unit:
            layers[name] = plans[option.plan_index].layers[name]
    in_model_order = {name: layers[name] for name in survey.layers}
    return replace(plans[0], layers=in_model_order)


def fit(
    model: nn.Module,
    batches: Iterable[Any],
    max_bytes: float,
    schemes: Sequence[object] | None = None,
    *,
    class_axis: ClassAxis = "auto",
    run: Run = call,
    across_ranks: bool = True,
    **options: Any,
) -> Plan:
    """Gives each layer one of `schemes`, for the least KL divergence within `max_bytes`.

    By default they are nvfp4 and fp8_row, and int8 in groups for experts with unquantized inputs.
    The limit applies to `plan.nbytes`. None among the schemes leaves a layer as it is. The batches
    are as in `calibrate`, and the options are those of `models.plan`. The model is not changed.
    `class_axis` is as in `compare`. An output with no classes is kept close in squared error.
    """
    survey = Survey(model)
    require_ordinary(survey)  # Raises if the model is converted already.
    is_number = isinstance(max_bytes, Real) and not isinstance(max_bytes, bool)
    if not is_number or not float(max_bytes) >= 0:  # "not >= 0" refuses NaN too.
        raise ArgumentError(f"max_bytes is a number of bytes, not {max_bytes!r}.")
    # Check that the smallest option of each unit fits, before anything is run.
    plans = _candidate_plans(survey, schemes, options)
    units = _units(survey, plans)
    min_bytes = _min_bytes(survey, units, plans)
    if min_bytes > float(max_bytes):
        raise ArgumentError(
            f"With these schemes the model takes at least {min_bytes} bytes, "
            f"and max_bytes is {max_bytes}."
        )
    # Measure every option, spend the spare bytes, and take each unit's entries from its plan.
    require_weights(survey)  # Raises if a weight is meta, on disk or cut by tensor parallelism.
    runner = Runner(survey, Batches(model, batches, run, across_ranks))
    options_by_unit = _measured_options(runner, units, plans, checked_class_axis(class_axis))
    chosen = _choose_greedily(options_by_unit, spare_bytes=float(max_bytes) - min_bytes)
    return _mixed_plan(survey, units, plans, chosen)
