"""The one function that changes a model: it installs a plan, all of it or nothing.

`survey` is the model's inventory. Its `aliases` has all the names of each module, and its `places`
says where each offloaded layer has its tensors. Such a layer's new tensors are first staged, which
may write files but changes nothing of the model, and then committed.

A change is the LayerChange of one module: the records of its converted weights, its new tensors,
and the names of the outdated ones, which it loses.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.distributed import is_managed_by_fsdp
from dtype_bridge._compat.offloading import accelerate
from dtype_bridge._compat.offloading.places import SpillFiles, StagedOffload
from dtype_bridge._compat.torch import parameters_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers import kv_cache, static_setup
from dtype_bridge.models.layers.change_maker import ChangeMaker, NewValues, WeightOf
from dtype_bridge.models.layers.changes import ChangeApplier, LayerChange
from dtype_bridge.models.layers.converted import Converted
from dtype_bridge.models.layers.model_methods import update_methods
from dtype_bridge.models.layers.storage import stored_weights
from dtype_bridge.models.plans.entries import LayerPlan, by_module
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.subclasses import (
    derived,
    original_class,
    set_class,
    shallow_copy,
    take_off_recipe,
)
from dtype_bridge.plumbing.interrupts import uninterrupted
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.plumbing.progress import progress


def _class_after(layer: nn.Module, change: LayerChange) -> type[nn.Module] | None:
    """Returns the class that the layer is to have, or None if it keeps its own."""
    if not change.weights:  # It ends up unconverted.
        was_converted = bool(stored_weights(layer))
        return original_class(layer) if was_converted else None
    # `names` are those of a weight's codes and scales. A weight that is only cast has None.
    quantized_names = sorted(name for name, stored in change.weights.items() if stored.names)
    return derived(Converted, original_class(layer), *quantized_names)


def _apply(applier: ChangeApplier, layer: nn.Module, change: LayerChange) -> None:
    """Changes a layer's tensors, and then its class."""
    cls = _class_after(layer, change)
    applier.apply(layer, change)
    if cls is not None:
        set_class(layer, cls)


def trial_layer(survey: Survey, layers: Mapping[str, LayerPlan], weight_of: WeightOf) -> nn.Module:
    """Returns a converted copy of the one ordinary layer that holds these weights.

    `layers` has the plan of each of its weights to convert, and `weight_of` makes such a weight
    from its name. The model's own layer does not change.
    """
    layer = survey.layer(next(iter(layers)))
    make_change = ChangeMaker(survey, layers, weight_of, new_values={})
    change = make_change(layer, list(layers))
    trial = shallow_copy(layer)
    vars(trial).pop("forward", None)  # One that a hook has set would call the original layer.
    # The copy gets Parameters of its own. Those that stay are read whole, even if offloaded.
    for name, parameter in parameters_of(layer).items():
        if parameter is None:
            continue
        is_replaced = name in change.tensors.outdated
        # One that the change replaces need not be read.
        values = parameter.data if is_replaced else survey.tensors(layer)[name]
        parameters_of(trial)[name] = nn.Parameter(values, requires_grad=False)
    _apply(ChangeApplier(), trial, change)
    return trial


def _converted_bytes(change: LayerChange) -> int:
    """Returns the bytes that the change's weights take once they are converted."""
    return sum(stored.entry.nbytes for stored in change.weights.values())


def _has_only_meta_parameters(layer: nn.Module) -> bool:
    return all(parameter.is_meta for parameter in layer.parameters(recurse=False))


class _Prepared(NamedTuple):
    change: LayerChange  # For an offloaded layer, with placeholders for its tensors.
    staged: StagedOffload | None


class _Installation:
    """The changes to a model's layers, first tried and then made.

    Old weights are freed as the layers change, and cannot be brought back. So each change is worked
    out once beforehand, and again when it is made, unless the first result could be kept.
    """

    def __init__(
        self,
        survey: Survey,
        make_change: ChangeMaker,
        converted_names_of: dict[nn.Module, list[str]],
    ) -> None:
        self._survey = survey
        self._make_change = make_change
        # Each module that changes -> the plan's names of its weights to convert, which may be none.
        self._converted_names_of = converted_names_of
        self._files = SpillFiles()
        self._kept: dict[nn.Module, _Prepared] = {}

    def _prepare(self, layer: nn.Module) -> _Prepared:
        """Works out a layer's change, and stages its tensors if it is offloaded."""
        change = self._make_change(layer, self._converted_names_of[layer])
        _class_after(layer, change)  # It is called only to raise now if subclassing fails.
        place = self._survey.places.get(layer)
        if place is None:
            return _Prepared(change, None)
        staged = place.stage(change.tensors, self._files)
        return _Prepared(change._replace(tensors=staged.placeholders), staged)

    def _try_layers(self, advance: Callable[[], None]) -> None:
        """Does a dry run of each change that can fail, so that it raises before the model changes.

        To keep every result would hold a second copy of the model. So `change_layers` computes them
        again, except for these, which go into `_kept`:
        - Layers that are offloaded to disk, whose results take no memory.
        - Meta layers, which have no old weight to free first.
        - The first of the others, as many as fit in the bytes of the model's largest weight.

        `advance` moves the progress bar on by one layer.
        """
        places = self._survey.places  # Each offloaded layer -> where its tensors are.
        spare_bytes = max((entry.held_bytes for entry in self._survey.layers.values()), default=0)
        for layer, converted_names in self._converted_names_of.items():
            is_offloaded = layer in places
            if is_offloaded and places[layer].is_on_disk:
                self._kept[layer] = self._prepare(layer)
            elif converted_names:  # A layer in memory is tried only if it has weights to convert.
                prepared = self._prepare(layer)
                spare_bytes -= _converted_bytes(prepared.change)
                is_meta_layer = _has_only_meta_parameters(layer) and not is_offloaded
                if spare_bytes >= 0 or is_meta_layer:
                    self._kept[layer] = prepared
                del prepared  # Its memory is free before the next layer is tried.
            advance()
        # diffusers offloads a group of layers to one file, which can be written only now.
        for place in places.values():
            place.finish_staging(self._files)

    def try_out(self, advance: Callable[[], None]) -> None:
        """Raises, and leaves no file behind, if any change would fail."""
        try:
            self._try_layers(advance)
        except BaseException:
            self._files.discard()
            raise

    def change_layers(self, advance: Callable[[], None]) -> None:
        """Makes the changes one by one, which frees each old weight before the next is made."""
        applier = ChangeApplier()
        for layer in self._converted_names_of:
            if layer in self._kept:
                change, staged = self._kept.pop(layer)
            else:
                change, staged = self._prepare(layer)
            _apply(applier, layer, change)
            # An offloaded layer got only placeholders. The offloader gets the real tensors.
            if staged is not None:
                self._survey.places[layer].commit(staged)
            del change, staged  # They must not hold memory while the next layer is prepared.
            advance()


def refuse_fsdp(survey: Survey, changed: Collection[nn.Module]) -> None:
    """Raises if FSDP has sharded one of the modules that would change."""
    for name, module in survey.modules.items():
        if module in changed and is_managed_by_fsdp(module):
            raise ArgumentError(
                f"{shown(name)} is sharded by FSDP, which fixes the Parameters that it has. "
                "Convert, load and restore a model before you call fully_shard."
            )


def _modules_to_change(
    survey: Survey,
    layers: Mapping[str, LayerPlan],
    restored: Collection[nn.Module],
    new_values: NewValues,
) -> dict[nn.Module, list[str]]:
    """Returns each module that changes, with the plan's names of its weights to convert.

    A module that is only restored, or that only gets new values, has no such names.
    """
    converted_names_of = {
        survey.modules[module_name]: names for module_name, names in by_module(layers).items()
    }
    to_restore = [module for module in restored if stored_weights(module)]  # Converted ones only.
    for module in [*to_restore, *new_values]:
        converted_names_of.setdefault(module, [])
    return converted_names_of


def _replace_cache_scales(
    survey: Survey, restored: Collection[nn.Module], cache_scales: Mapping[str, dict[str, Tensor]]
) -> None:
    """Takes the KV-cache scales off the restored modules, and gives attentions their new ones."""
    rescaled = [survey.modules[name] for name in cache_scales]
    for module in [*restored, *rescaled]:
        kv_cache.detach(module)  # It does nothing to a module with no quantized cache.
    for name, scales in cache_scales.items():
        kv_cache.attach(survey.modules[name], scales, survey.device_of(name))


def install(
    survey: Survey,
    plan: Plan,
    layers: Mapping[str, LayerPlan],
    weight_of: WeightOf,
    *,
    restored: Collection[nn.Module],
    new_values: NewValues,
    cache_scales: Mapping[str, dict[str, Tensor]],
) -> None:
    """Converts `layers`, and makes the `restored` modules ordinary.

    `weight_of` makes a converted weight from its name. It may raise, and may be called twice for
    one weight. `new_values` has new values for unquantized tensors, and `cache_scales` the KV-cache
    scales of each attention module. `plan` is read only for its functional operators.

    It first tries every change, so a failure leaves the model as it was. It then changes the
    layers, and sets up the operators, the KV caches and the model's methods.
    """
    # A script says which functional calls in one module's forward are quantized, and how.
    scripts = static_setup.scripts(plan, survey)
    converted_names_of = _modules_to_change(survey, layers, restored, new_values)
    refuse_fsdp(survey, converted_names_of)
    make_change = ChangeMaker(survey, layers, weight_of, new_values)
    installation = _Installation(survey, make_change, converted_names_of)
    step_count = 2 * len(converted_names_of)  # Each module is tried, and then changed.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        progress("Converting", step_count) as advance,
    ):
        installation.try_out(advance)
        # From here on the model changes. Ctrl-C waits, and accelerate's maps of offloaded tensors
        # are brought up to date at the end.
        with uninterrupted(), accelerate.committing(survey.model):
            static_setup.take_down(survey)  # Removes the scripts of an earlier conversion.
            for layer in survey.aliases:
                take_off_recipe(layer)  # Undoes any `training.convert`.
            installation.change_layers(advance)
            static_setup.set_up(survey, scripts)
            _replace_cache_scales(survey, restored, cache_scales)
            update_methods(survey.model)  # Such as `save_pretrained` and `num_parameters`.
