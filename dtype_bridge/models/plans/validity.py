"""Whether a plan, which may be edited or another model's, can be applied to this model.

An entry is the plan's record for one weight. The survey has the model's own record for it, whose
`reason` is set if it cannot be converted.
"""

from dataclasses import replace

from dtype_bridge.dtypes.errors import ArgumentError, naming, suggest
from dtype_bridge.models.layers.kinds import has_cache, kind_of
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey, label
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.plumbing.module_names import shown


def _check_layer(name: str, entry: LayerPlan, plan: Plan, survey: Survey) -> None:
    """Raises unless the model's layer can become what its entry says.

    The layer has to exist, be convertible and have the entry's shape and axes. Layers that are tied
    to it need the same scheme. It also has to be able to take the entry's plain dtype, input
    scheme, rotation and convolution groups.
    """
    if name not in survey.layers:
        raise ArgumentError(f"The model has no such layer. {suggest(name, list(survey.layers))}")
    actual = survey.layers[name]
    if actual.reason:
        raise ArgumentError(f"It cannot be converted: {actual.reason}.")
    for field in ("module", "weight", "shape", "out_axes", "in_axis"):
        in_plan = getattr(entry, field)
        in_model = getattr(actual, field)
        if in_plan != in_model:
            raise ArgumentError(
                f"Its {field} is {in_plan} in the plan, but {in_model} in the model."
            )
    for other in survey.tie(name):  # All that hold this weight, this layer included.
        if other not in plan.layers or plan.layers[other].scheme != entry.scheme:
            raise ArgumentError(
                f"Its weight is tied to {shown(other)}, which needs the same scheme."
            )
    kind = kind_of(survey.layer(name))  # It names the module's weights.
    assert kind is not None
    # The entries of all the module's weights. A module of experts has more than one.
    siblings = [plan.layers.get(label(entry.module, weight)) for weight in kind.weights]
    are_alike = all(sibling is not None and sibling.scheme == entry.scheme for sibling in siblings)
    if not entry.is_quantized and not are_alike:
        raise ArgumentError("A plain dtype is for all the weights of one layer, or for none.")
    # `takes_inputs` is false for an embedding, and for a class from `register_layer`.
    if entry.activations is not None and not kind.takes_inputs:
        raise ArgumentError(f"Only the weights of a {entry.type} are quantized, not its inputs.")
    is_untied = len(survey.tie(name)) == 1
    # `takes_rotation`: it is a quantized matrix, with a multiple of the rotation's size as inputs.
    can_be_rotated = entry.takes_rotation and kind.takes_inputs and is_untied
    if entry.rotate and not can_be_rotated:
        raise ArgumentError(
            f"Only an untied, quantized linear layer with a multiple of {entry.rotate} inputs "
            "can be rotated."
        )
    # 1 is always accepted, since a plan file from before version 3 lacks the field and gets 1.
    if entry.transposed_groups not in (1, actual.transposed_groups):
        raise ArgumentError(f"It does not have the plan's {entry.transposed_groups} groups.")


def check_fit(plan: Plan, survey: Survey) -> dict[str, LayerPlan]:
    """Returns the entries that convert something. Raises unless the plan fits this model.

    Each entry's `tied_to` is taken from the model.
    """
    chosen = {name: entry for name, entry in plan.layers.items() if entry.scheme is not None}
    for name, entry in chosen.items():
        with naming(shown(name)):
            _check_layer(name, entry, plan, survey)
    for name in plan.caches:
        if name not in survey.modules or not has_cache(survey.modules[name]):
            raise ArgumentError(
                f"The plan has a KV cache in {shown(name)}, but the model does not."
            )
    return {
        name: replace(entry, tied_to=survey.layers[name].tied_to) for name, entry in chosen.items()
    }
