"""Sets up, and takes down, what a calibrated model needs beyond its layers."""

import itertools
from collections import defaultdict

import torch
from torch import nn

from dtype_bridge._compat.torch import buffers_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.plans.entries import OperatorPlan, naming, operator_place, shown
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.runtime.layers import STEP, Converted, Folded
from dtype_bridge.models.static.functions import TABLE, scale_rows
from dtype_bridge.models.static.replay import SCRIPT, Script, Scripted, Step, scripted
from dtype_bridge.models.stored import SCALES
from dtype_bridge.models.subclasses import derived, revert

_INPUTS = {
    row.kind: int(bool(row.graph)) if row.weight else len(row.operands)
    for row in TABLE
    if row.needs
}


def _check_operator(name: str, entry: OperatorPlan, plan: Plan) -> None:
    module, kind = operator_place(name)
    if module not in plan.paths or _INPUTS.get(kind) != len(list(filter(None, entry.input_ranges))):
        raise ArgumentError("Calibration gave it no ranges to be quantized with.")
    if entry.activations is None or entry.activations.block:
        raise ArgumentError(f"Operators take one scale for the tensor, not {entry.activations}.")


def scripts(plan: Plan, survey: Survey) -> list[Script]:
    """One for each module that has a quantized operator or a fusion."""
    operators: dict[str, dict[str, OperatorPlan]] = defaultdict(dict)
    for name, entry in plan.operators.items():
        if entry.activations is not None:
            with naming(name):
                _check_operator(name, entry, plan)
            operators[operator_place(name)[0]][name] = entry
    all_fused = {entry.module: entry for entry in plan.layers.values() if entry.is_fused}
    found = []
    for module, paths in plan.paths.items():
        if module not in survey.modules:
            raise ArgumentError(f"The plan has {shown(module)}, but the model does not.")
        own = operators[module]
        fused = [all_fused[step] for step in sorted(set().union(*paths)) if step in all_fused]
        named = [step for entry in fused for step in (entry.module, entry.norm, entry.relu)]
        named += [s for name, e in own.items() for s in (f"{operator_place(name)[1]}()", e.relu)]
        steps = tuple(sorted(set(filter(None, named))))
        kept = {tuple(step for step in path if step in steps) for path in paths}
        rows = itertools.accumulate((len(entry.input_ranges) for entry in own.values()), initial=0)
        placed = {name: (entry, next(rows)) for name, entry in own.items()}
        rectifying = tuple(entry.module for entry in fused if entry.relu)
        if steps:
            found.append(Script(module, tuple(sorted(kept)), steps, placed, rectifying))
    return found


def set_up(plan: Plan, survey: Survey, found: list[Script]) -> None:
    for entry in plan.layers.values():
        if entry.is_fused and entry.norm is not None:
            norm = survey.modules[entry.norm]
            norm.__class__ = derived(Folded, type(norm))
            vars(norm)[STEP] = entry.norm
    for script in found:
        module = survey.modules[script.module]
        rows = [scale_rows(entry) for entry, _ in script.operators.values()]
        tensors = itertools.chain(module.parameters(), module.buffers(), rows)
        scripted(module, script, torch.cat(rows).to(next(tensors).device) if rows else None)
    for module, (name, *_) in survey.aliases.items():
        # With no hook to keep it, nn.TransformerEncoderLayer reads the weights and runs no layer.
        parent = survey.modules[name.rpartition(".")[0]]
        bypassed = isinstance(module, Converted) and isinstance(parent, nn.TransformerEncoderLayer)
        if found or bypassed:
            Step(name).attach(module)


def take_down(survey: Survey) -> None:
    for module in survey.aliases:
        Step.detach(module)
        if isinstance(module, Scripted | Folded):
            revert(module)
            vars(module).pop(SCRIPT if SCRIPT in vars(module) else STEP, None)
            buffers_of(module).pop(SCALES, None)
