"""Puts a model's linear layers on a recipe, and takes them off.

A recipe says how a layer's input, weight and output gradient are quantized. A plan has an entry for
each layer, with its weight's `scheme`, or None to leave it alone, and its input's as `activations`.
A survey lists a model's modules, and the layers that a plan could convert. An obstacle is a reason
why a layer cannot be on a recipe.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import nn

from dtype_bridge._compat.distributed import is_managed_by_fsdp
from dtype_bridge.dtypes.errors import ArgumentError, naming
from dtype_bridge.models.layers.kinds import LINEAR, TRANSPOSED_LINEAR, is_known_class, kind_of
from dtype_bridge.models.layers.storage import layer_plans_of
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey, check_model
from dtype_bridge.models.plans.plan import Plan, plan
from dtype_bridge.models.plans.validity import check_fit
from dtype_bridge.models.static.replay import Step
from dtype_bridge.models.subclasses import (
    LEFT_OUT,
    RECIPE_SETTINGS,
    derived,
    original_class,
    set_class,
    take_off_recipe,
)
from dtype_bridge.plumbing.interrupts import uninterrupted
from dtype_bridge.plumbing.module_names import parent_of, shown
from dtype_bridge.plumbing.tables import titles
from dtype_bridge.training.aware import Details
from dtype_bridge.training.layers import LayerSettings, Trained, check_cut, cut_of
from dtype_bridge.training.recipes import Recipe, as_recipe

Model = TypeVar("Model", bound=nn.Module)


def _obstacle(survey: Survey, name: str, entry: LayerPlan) -> str:
    """Returns why a layer cannot be on a recipe, or "" if it can or was only skipped."""
    layer = survey.layer(name)
    if entry.scheme is None:
        # This plan leaves the layer unquantized. `survey.layers` has its entry from before any
        # planning, whose reason is "" unless no plan at all could convert the layer.
        unplanned_entry = survey.layers[name]
        return unplanned_entry.reason
    if is_managed_by_fsdp(layer):
        return "FSDP has sharded it: convert before sharding"
    is_stack_of_experts = bool(entry.batch_dims)
    if is_stack_of_experts:
        return "experts are not trained in low precision"
    if kind_of(layer) not in (LINEAR, TRANSPOSED_LINEAR) or not entry.is_quantized:
        return "only quantized linear layers are trained in low precision"
    # `original_class` is the layer's class before any earlier recipe replaced it.
    has_known_forward = is_known_class(original_class(layer))
    if not has_known_forward:
        return "it has a forward of its own"
    parent = survey.modules[parent_of(entry.module)]
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads its weight, and does not call it"
    return ""


def _warn_of_omissions(obstacles: Mapping[str, str], chosen_plan: Plan) -> None:
    """Warns once for each obstacle, and of the plan's operators and caches, which stay as is.

    `obstacles` maps a layer's name to its obstacle, or to "" if it has none.
    """
    names_by_obstacle = defaultdict(list)
    for name, obstacle in obstacles.items():
        names_by_obstacle[obstacle].append(name)
    # A plan can also quantize operations outside layers, and KV caches. Training does neither.
    operators = [name for name, entry in chosen_plan.operators.items() if entry.activations]
    names_by_obstacle["they are not layers"] = [*operators, *chosen_plan.caches]
    for obstacle, names in names_by_obstacle.items():
        if obstacle and names:
            # `titles` lists names that differ only in numbers as one.
            warnings.warn(f"Not quantized, since {obstacle}: {titles(names)}.", stacklevel=3)


def _settings(
    survey: Survey, entries: Mapping[str, LayerPlan], recipe: Recipe | None
) -> Iterator[tuple[str, LayerSettings]]:
    """Yields the name of each layer in `entries`, and the settings that its `forward` will read.

    If `recipe` is None, each layer gets a quantization-aware recipe from the schemes of its entry.
    Raises ArgumentError if tensor parallelism has cut a layer inside a block.
    """
    # A group is layers, such as q, k and v, that share a tensor-level scale in a checkpoint. In
    # training they do so only if it is quantization-aware.
    is_quantization_aware = recipe is None or recipe.gradient is None
    layers_by_group = defaultdict(list)
    for name, entry in entries.items():
        if entry.group is not None and is_quantization_aware:
            layers_by_group[entry.group].append(survey.layer(name))
    for name, entry in entries.items():
        is_transposed = kind_of(survey.layer(name)) is TRANSPOSED_LINEAR
        settings = LayerSettings(
            recipe=recipe or Recipe(entry.activations, entry.scheme, gradient=None),
            is_transposed=is_transposed,
            # Its static input scales, scale rule and rotation.
            details=Details.of(entry),
            fused=tuple(layers_by_group.get(entry.group or "", ())),  # Empty if it has no group.
            # How tensor parallelism shards its weight, or None.
            cut=cut_of(survey.layer(name), is_transposed),
        )
        if settings.cut is not None:
            with naming(shown(name)):  # Puts the layer's name in front of any error.
                check_cut(settings.cut, settings.recipe, entry.rotate)
        yield name, settings


def _put_on(layer: nn.Module, parent: nn.Module, settings: LayerSettings) -> None:
    """Puts a layer on a recipe in place: stores its settings, and gives it a Trained class."""
    vars(layer)[RECIPE_SETTINGS] = settings
    if not isinstance(layer, Trained):
        set_class(layer, derived(Trained, type(layer)))
    if isinstance(parent, nn.TransformerEncoderLayer):
        # The parent's fast path reads the weight and never calls the layer, unless the layer has a
        # hook. Any hook will do, and those of a Step leave the layer's input and output alone.
        Step().attach(layer)


def convert(
    model: Model, recipe: Recipe | str | Plan, skip: Iterable[str | type] | str | type | None = ()
) -> Model:
    """Puts the linear layers on a recipe, in place, and returns the model.

    The parameters stay the same objects. `skip` is as in `models.plan`, and the layers that a plan
    leaves alone by default are left alone here too. A Plan in place of the recipe means
    quantization-aware training for that plan, with its static scales.

    It warns of layers that cannot be on a recipe, and raises ArgumentError if none can.
    """
    survey = Survey(model)
    for name, module in survey.modules.items():
        # Only a layer that was converted for inference keeps plans.
        is_converted = bool(layer_plans_of(module))
        if is_converted:
            raise ArgumentError(f"{shown(name)} is converted for inference. Call models.restore.")
    # Either way, a plan says which layers are wanted.
    if isinstance(recipe, Plan):
        if skip:
            raise ArgumentError("Give skip to models.plan: a Plan is already decided.")
        check_fit(recipe, survey)  # It raises unless the plan fits this model.
        chosen_plan = recipe
        common_recipe = None  # Each layer's entry gives it a recipe of its own.
    else:
        common_recipe = as_recipe(recipe)
        chosen_plan = plan(model, common_recipe.weight, skip)

    # Of those, the layers with no obstacle are chosen.
    entries = {name: entry for name, entry in chosen_plan.layers.items() if name in survey.layers}
    obstacles = {name: _obstacle(survey, name, entry) for name, entry in entries.items()}
    chosen_entries = {
        name: entry for name, entry in entries.items() if entry.scheme and not obstacles[name]
    }
    # A layer with no obstacle was left out by the plan, which has its own reason.
    reasons_left_out = {
        name: obstacles[name] or entry.reason
        for name, entry in entries.items()
        if name not in chosen_entries
    }
    if not chosen_entries:
        first_reasons = list(reasons_left_out.items())[:3]
        causes = "".join(f" {shown(name)}: {why}." for name, why in first_reasons)
        raise ArgumentError(f"The model has no linear layer that can be put on a recipe.{causes}")
    _warn_of_omissions(obstacles, chosen_plan)

    # The settings are made first, since that may raise. Only then does the model change.
    settings_by_name = dict(_settings(survey, chosen_entries, common_recipe))
    with uninterrupted():  # Holds Ctrl-C back, so that it cannot leave the model half converted.
        restore(model)  # Takes off any earlier recipe.
        for name, reason in reasons_left_out.items():
            vars(survey.layer(name))[LEFT_OUT] = reason  # `training.check` reports it.
        for name, layer_settings in settings_by_name.items():
            _put_on(survey.layer(name), survey.modules[parent_of(name)], layer_settings)
    return model


def restore(model: Model) -> Model:
    """Makes the layers ordinary again, with the same parameters, and returns the model."""
    check_model(model)
    for layer in model.modules():
        was_on_recipe = take_off_recipe(layer)
        if was_on_recipe:
            Step.detach(layer)  # The hooks that `_put_on` may have added.
    return model
