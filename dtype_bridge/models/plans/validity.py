"""Whether a plan, which may be edited or another model's, can be applied to this model.

An entry is the plan's record for one weight. The survey has the model's own record for it, whose
`reason` is set if it cannot be converted.
"""

from dataclasses import replace

from dtype_bridge.dtypes.errors import ArgumentError, naming, suggest
from dtype_bridge.models.layers.kinds import Kind, has_cache, kind_of
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey, label
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.plumbing.module_names import shown


def _check_same_weight(entry: LayerPlan, actual: LayerPlan) -> None:
    """Raises unless the plan's entry has the name, shape and axes of the model's `actual` one."""
    for field in ("module", "weight", "shape", "out_axes", "in_axis"):
        in_plan = getattr(entry, field)
        in_model = getattr(actual, field)
        if in_plan != in_model:
            raise ArgumentError(
                f"Its {field} is {in_plan} in the plan, but {in_model} in the model."
            )


def _check_tied_layers(name: str, entry: LayerPlan, plan: Plan, survey: Survey) -> None:
    """Raises unless the plan gives the same scheme to all the layers that hold this weight."""
    for other in survey.tie(name):
        if other not in plan.layers or plan.layers[other].scheme != entry.scheme:
            raise ArgumentError(
                f"Its weight is tied to {shown(other)}, which needs the same scheme."
            )


def _check_whole_module_is_cast(entry: LayerPlan, plan: Plan, kind: Kind) -> None:
    """Raises unless all the module's weights get the entry's plain dtype. Experts have several."""
    for weight in kind.weights:
        sibling = plan.layers.get(label(entry.module, weight))
        if sibling is None or sibling.scheme != entry.scheme:
            raise ArgumentError("A plain dtype is for all the weights of one layer, or for none.")


def _check_inputs(entry: LayerPlan, kind: Kind, is_untied: bool) -> None:
    """Raises if the entry quantizes or rotates the inputs of a layer that does not allow it."""
    # `takes_inputs` is false for an embedding, and for a class from `register_layer`.
    if entry.activations is not None and not kind.takes_inputs:
        raise ArgumentError(f"Only the weights of a {entry.type} are quantized, not its inputs.")
    # `takes_rotation`: it is a quantized matrix, with a multiple of the rotation's size as inputs.
    can_be_rotated = entry.takes_rotation and kind.takes_inputs and is_untied
    if entry.rotate and not can_be_rotated:
        raise ArgumentError(
            f"Only an untied, quantized linear layer with a multiple of {entry.rotate} inputs "
            "can be rotated."
        )


def _check_layer(name: str, entry: LayerPlan, plan: Plan, survey: Survey) -> None:
    """Raises unless the model has this layer, and the layer can become what its entry says."""
    if name not in survey.layers:
        raise ArgumentError(f"The model has no such layer. {suggest(name, list(survey.layers))}")
    actual = survey.layers[name]
    if actual.reason:
        raise ArgumentError(f"It cannot be converted: {actual.reason}.")
    _check_same_weight(entry, actual)
    _check_tied_layers(name, entry, plan, survey)
    kind = kind_of(survey.layer(name))
    assert kind is not None
    if not entry.is_quantized:
        _check_whole_module_is_cast(entry, plan, kind)
    _check_inputs(entry, kind, is_untied=len(survey.tie(name)) == 1)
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
