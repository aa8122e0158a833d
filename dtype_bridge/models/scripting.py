"""Sets up, and takes down, what a calibrated model needs beyond its layers."""

from collections import defaultdict

from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.activations import fixed_scales
from dtype_bridge.models.derived import derived
from dtype_bridge.models.entries import OperatorPlan, naming, operator_place, shown
from dtype_bridge.models.installing import revert
from dtype_bridge.models.layers import Converted, Folded
from dtype_bridge.models.operators import TABLE
from dtype_bridge.models.planning import Plan
from dtype_bridge.models.replay import Script, Scripted, Step
from dtype_bridge.models.survey import Survey
from dtype_bridge.tensors.casts import cast

_INPUTS = {
    row.kind: int(bool(row.graph)) if row.weight else len(row.operands)
    for row in TABLE
    if row.needs
}


def scales_of(entry: OperatorPlan) -> list[dict[str, float]]:
    """As numbers, which suit any device."""
    assert entry.activations is not None
    fixed = [fixed_scales(entry.activations, span) for span in entry.input_ranges]
    return [{key: cast(t, "float32").item() for key, t in one.items()} for one in fixed]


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
    converted = {entry.module: entry for entry in plan.layers.values() if entry.scheme}
    found = []
    for module, paths in plan.paths.items():
        if module not in survey.modules:
            raise ArgumentError(f"The plan has {shown(module)}, but the model does not.")
        own = operators[module]
        layers = [
            converted[s] for s in sorted({s for path in paths for s in path} & set(converted))
        ]
        fused = [entry for entry in layers if entry.is_fused]
        steps = {entry.module for entry in layers} | {entry.norm for entry in fused}
        steps |= {entry.relu for entry in fused} | {entry.relu for entry in own.values()}
        steps |= {f"{operator_place(name)[1]}()" for name in own}
        if own or fused:
            found.append(
                Script(
                    module,
                    tuple(
                        sorted({tuple(step for step in path if step in steps) for path in paths})
                    ),
                    tuple(sorted(filter(None, steps))),
                    {name: (entry, scales_of(entry)) for name, entry in own.items()},
                    tuple(entry.module for entry in fused if entry.relu),
                )
            )
    return found


def set_up(plan: Plan, survey: Survey, found: list[Script]) -> None:
    for entry in plan.layers.values():
        if entry.is_fused and entry.norm is not None:
            norm = survey.modules[entry.norm]
            norm.__class__ = derived(Folded, type(norm))
    for script in found:
        module = survey.modules[script.module]
        module.__class__ = derived(Scripted, type(module))
        vars(module)["_script"] = script
    for module, (name, *_) in survey.aliases.items():
        # With no hook to keep it, nn.TransformerEncoderLayer reads the weights and runs no layer.
        parent = survey.modules[name.rpartition(".")[0]]
        bypassed = isinstance(module, Converted) and isinstance(parent, nn.TransformerEncoderLayer)
        if found or bypassed:
            Step(name).attach(module)


def take_down(model: nn.Module) -> None:
    for module in model.modules():
        Step.detach(module)
        if isinstance(module, Scripted | Folded):
            revert(module, "_script")
