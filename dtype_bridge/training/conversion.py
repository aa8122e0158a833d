"""Puts a model's linear layers on a recipe, and takes them off.

A recipe says how a layer's input, weight and output gradient are quantized. A plan has an entry for
each layer, with its weight's `scheme`, or None to leave it alone, and its input's as `activations`.
A survey lists a model's modules, and the layers that a plan could convert. An obstacle is a reason
why a layer cannot be on a recipe.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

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
    """Returns why the layer `name` cannot be on a recipe, given its `entry` in the plan.

    The result is "" if it can be, and also if it is merely this plan that leaves it unquantized.
    """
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
    is_linear = kind_of(layer) in (LINEAR, TRANSPOSED_LINEAR)
    if not (is_linear and entry.is_quantized):
        return "only quantized linear layers are trained in low precision"
    # `original_class` is the layer's class before any earlier recipe replaced it.
    has_known_forward = is_known_class(original_class(layer))
    if not has_known_forward:
        return "it has a forward of its own"
    parent = survey.modules[parent_of(entry.module)]
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads its weight, and does not call it"
    return ""


class _LayerChoice(NamedTuple):
    """Which of a plan's layers go on a recipe. Each field is keyed by the layers' names."""

    chosen: dict[str, LayerPlan]
    reasons_left_out: dict[str, str]
    obstacles: dict[str, str]  # Of every layer, with "" if it has none.


def _select_layers(survey: Survey, chosen_plan: Plan) -> _LayerChoice:
    """Sorts the plan's layers into those to put on a recipe, and those to leave out, with reasons.

    A layer is chosen if the plan quantizes it and nothing prevents training it so. Raises if none
    is.
    """
    chosen = {}
    reasons_left_out = {}
    obstacles = {}
    for name, entry in chosen_plan.layers.items():
        if name not in survey.layers:
            continue
        obstacles[name] = _obstacle(survey, name, entry)
        if obstacles[name]:
            reasons_left_out[name] = obstacles[name]
        elif entry.scheme:
            chosen[name] = entry
        else:  # The plan left it out, and has its own reason.
            reasons_left_out[name] = entry.reason
    if not chosen:
        first_reasons = list(reasons_left_out.items())[:3]
        causes = "".join(f" {shown(name)}: {why}." for name, why in first_reasons)
        raise ArgumentError(f"The model has no linear layer that can be put on a recipe.{causes}")
    return _LayerChoice(chosen, reasons_left_out, obstacles)


def _warn_of_omissions(obstacles: Mapping[str, str], chosen_plan: Plan) -> None:
    """Warns of all that training has to leave unquantized, with one warning for each reason.

    `obstacles` maps a layer's name to why it cannot be on a recipe, or to "" for no warning.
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


def _layers_by_group(
    survey: Survey, entries: Mapping[str, LayerPlan]
) -> dict[str, list[nn.Module]]:
    """Returns each group's layers, such as q, k and v, which share a tensor-level scale."""
    layers_by_group = defaultdict(list)
    for name, entry in entries.items():
        if entry.group is not None:
            layers_by_group[entry.group].append(survey.layer(name))
    return layers_by_group


def _settings_of_layers(
    survey: Survey, entries: Mapping[str, LayerPlan], recipe: Recipe | None
) -> Iterator[tuple[str, LayerSettings]]:
    """Yields the name of each layer in `entries`, and the settings that its `forward` will read.

    If `recipe` is None, each layer gets a quantization-aware recipe from the schemes of its entry.
    Raises ArgumentError if tensor parallelism has cut a layer inside a block.
    """
    # Layers that share a scale in a checkpoint do so in training only if it is quantization-aware.
    is_quantization_aware = recipe is None or recipe.gradient is None
    layers_by_group = _layers_by_group(survey, entries) if is_quantization_aware else {}
    for name, entry in entries.items():
        layer = survey.layer(name)
        is_transposed = kind_of(layer) is TRANSPOSED_LINEAR
        fused_layers = layers_by_group.get(entry.group or "", [])  # Empty if it is in no group.
        settings = LayerSettings(
            recipe=recipe or Recipe(entry.activations, entry.scheme, gradient=None),
            is_transposed=is_transposed,
            details=Details.of(entry),
            fused=tuple(fused_layers),
            cut=cut_of(layer, is_transposed),
        )
        if settings.cut is not None:
            with naming(shown(name)):  # Puts the layer's name in front of any error.
                check_cut(settings.cut, settings.recipe, entry.rotate)
        yield name, settings


def _put_on_recipe(layer: nn.Module, parent: nn.Module, settings: LayerSettings) -> None:
    """Puts a layer on a recipe in place: stores its settings, and gives it a Trained class."""
    vars(layer)[RECIPE_SETTINGS] = settings
    if not isinstance(layer, Trained):
        set_class(layer, derived(Trained, type(layer)))
    if isinstance(parent, nn.TransformerEncoderLayer):
        # The parent's fast path reads the weight and never calls the layer, unless the layer has a
        # hook. Any hook will do, and those of a Step leave the layer's input and output alone.
        Step().attach(layer)


def _check_not_converted(survey: Survey) -> None:
    """Refuses a model with a layer that is converted for inference."""
    for name, module in survey.modules.items():
        if layer_plans_of(module):  # Only such a layer keeps plans.
            raise ArgumentError(f"{shown(name)} is converted for inference. Call models.restore.")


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
    _check_not_converted(survey)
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

    selection = _select_layers(survey, chosen_plan)
    _warn_of_omissions(selection.obstacles, chosen_plan)

    # The settings are made first, since that may raise. Only then does the model change.
    settings_by_name = dict(_settings_of_layers(survey, selection.chosen, common_recipe))
    with uninterrupted():  # Holds Ctrl-C back, so that it cannot leave the model half converted.
        restore(model)  # Takes off any earlier recipe.
        for name, reason in selection.reasons_left_out.items():
            vars(survey.layer(name))[LEFT_OUT] = reason  # `training.check` reports it.
        for name, layer_settings in settings_by_name.items():
            _put_on_recipe(survey.layer(name), survey.modules[parent_of(name)], layer_settings)
    return model


def restore(model: Model) -> Model:
    """Makes the layers ordinary again, with the same parameters, and returns the model."""
    check_model(model)
    for layer in model.modules():
        was_on_recipe = take_off_recipe(layer)
        if was_on_recipe:
            Step.detach(layer)  # The hooks that `_put_on_recipe` may have added.
    return model
