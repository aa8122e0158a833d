"""Whether a plan, which may be edited or another model's, can be applied to this model."""

from dataclasses import replace

from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.models.layer_kinds import kind_of
from dtype_bridge.models.plans.entries import LayerPlan, naming, shown
from dtype_bridge.models.plans.inventory import Survey, label
from dtype_bridge.models.plans.plan import Plan


def _check_layer(name: str, entry: LayerPlan, plan: Plan, survey: Survey) -> None:
    if name not in survey.layers:
        raise ArgumentError(f"The model has no such layer. {suggest(name, list(survey.layers))}")
    actual, fields = survey.layers[name], ("module", "weight", "shape", "out_axes", "in_axis")
    if actual.reason:
        raise ArgumentError(f"It cannot be converted: {actual.reason}.")
    for field in fields:
        if (planned := getattr(entry, field)) != (real := getattr(actual, field)):
            raise ArgumentError(f"Its {field} is {planned} in the plan, but {real} in the model.")
    for other in survey.tie(name):
        if other not in plan.layers or plan.layers[other].scheme != entry.scheme:
            raise ArgumentError(
                f"Its weight is tied to {shown(other)}, which needs the same scheme."
            )
    kind = kind_of(survey.layer(name))
    assert kind is not None
    siblings = [plan.layers.get(label(entry.module, weight)) for weight in kind.weights]
    if len({e and (e.is_quantized or e.scheme) for e in siblings}) > 1:
        raise ArgumentError("The weights of one layer are all quantized, or all of one dtype.")
    if entry.activations is not None and not kind.takes_inputs:
        raise ArgumentError(f"Only the weights of a {entry.type} are quantized, not its inputs.")
    if entry.is_fused and not any(
        entry.module in p for paths in plan.paths.values() for p in paths
    ):
        raise ArgumentError("Only calibration can tell that its norm or relu may be fused.")
    if entry.is_fused and entry.norm is not None:
        variance = getattr(survey.modules.get(entry.norm), "running_var", None)
        if variance is None or len(variance) != entry.shape[entry.out_axes[0]]:
            raise ArgumentError(f"{entry.norm} is no batch norm that can be folded into it.")


def check_fit(plan: Plan, survey: Survey) -> dict[str, LayerPlan]:
    """The entries that convert something, once it is clear that they are this model's."""
    chosen = {name: entry for name, entry in plan.layers.items() if entry.scheme is not None}
    for name, entry in chosen.items():
        with naming(shown(name)):
            _check_layer(name, entry, plan, survey)
    return {n: replace(entry, tied_to=survey.layers[n].tied_to) for n, entry in chosen.items()}
