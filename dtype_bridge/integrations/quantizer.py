"""What the quantizers for transformers and diffusers share.

Before the library loads a model, we fill the layers that are quantized straight from the
checkpoint's files, one at a time. Those layers are then hidden from the library, which loads the
rest. What could not be done early, such as a new head, is converted once the library has finished.

`drive` converts the layers of a plan. It reads their weights from a source, which is the files or
the model, and a `ModelSink` puts the results in the model. A survey lists the model's layers.
"""

import contextlib
import enum
import warnings
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.offloading import accelerate
from dtype_bridge.checkpoints.files.shards import shard_files
from dtype_bridge.checkpoints.files.source_files import fetch_notes
from dtype_bridge.checkpoints.loading import load_quantized
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.source import FolderSource, source_for
from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError
from dtype_bridge.layouts.stored import Value, dequantized
from dtype_bridge.models.conversion import require_a_change
from dtype_bridge.models.driver import drive
from dtype_bridge.models.layers.storage import stored_weights
from dtype_bridge.models.model_sink import ModelSink
from dtype_bridge.models.model_source import ModelSource
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.plans.plan import Plan, PlanOptions, plan_for
from dtype_bridge.models.sources import ALL_EXPERTS
from dtype_bridge.plumbing.module_names import parent_of


class QuantizationMethod(enum.StrEnum):
    DTYPE_BRIDGE = "dtype_bridge"


class ConfigFields:
    """A scheme with the options of `models.plan`, or a Plan. With neither, it only loads."""

    def __init__(self, scheme: Plan | object = None, *args: Any, **options: Any) -> None:
        """Raises for options that do not go with the scheme or the Plan."""
        self.quant_method: Any = QuantizationMethod.DTYPE_BRIDGE
        self.scheme = scheme
        self.options = PlanOptions(*args, **options)
        only_loads = scheme is None and not self.options.overrides
        if isinstance(scheme, Plan):
            self.options.check_unused()  # A Plan is already decided, so it takes no options.
        elif only_loads and self.options != PlanOptions():
            raise ArgumentError("The options of DTypeBridgeConfig need a scheme or overrides.")
        elif self.options.kv_cache is not None:
            raise ArgumentError(
                "kv_cache needs data. Give DTypeBridgeConfig a Plan from models.calibrate."
            )
        else:
            # This parses the schemes, so that a mistake shows before anything is downloaded.
            self.options.default_choice(scheme)

    @property
    def converts(self) -> bool:
        """Whether it asks for a conversion, and not only for loading a quantized folder."""
        return self.scheme is not None or bool(self.options.overrides)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings as strings, for display. They are not saved with a model."""
        scheme = "a Plan" if isinstance(self.scheme, Plan) else self.scheme
        settings = {"scheme": scheme, **self.options._asdict()}
        described = {key: str(value) for key, value in settings.items() if value}
        return {"quant_method": self.quant_method.value, **described}

    to_diff_dict = to_dict

    def plan_for(self, survey: Survey) -> Plan:
        """Returns the user's Plan, or one for the scheme.

        Raises if it converts nothing, unless the user's Plan chooses that. `survey` is the
        inventory of the model's layers.
        """
        plan = (
            self.scheme
            if isinstance(self.scheme, Plan)
            else plan_for(survey, self.scheme, self.options)
        )
        require_a_change(plan, is_users_own=plan is self.scheme)
        return plan


class _InModelsDtype:
    """A source for `drive` that reads each weight as transformers or diffusers would load it."""

    def __init__(self, source: FolderSource) -> None:
        self.survey = source.survey
        self._source = source

    def read(self, name: str, experts: slice = ALL_EXPERTS) -> Value:
        """Reads a weight, or some of its experts, and casts it to the dtype that the model has."""
        values = dequantized(self._source.read(name, experts))
        return values.to(self._source.targets[name].dtype)


def _checkpoint_of(files: Sequence[str]) -> Checkpoint | None:
    """Opens the files as a checkpoint.

    Returns None unless they are safetensors: one alone, or several with an index that lists them.
    """
    paths = sorted(map(Path, files))
    if not paths or any(path.suffix != ".safetensors" for path in paths):
        return None
    if len(paths) == 1:
        entry_files = paths
    else:  # A folder may have several indexes, one for each variant, such as fp16.
        entry_files = sorted(paths[0].parent.glob("*.safetensors.index*.json"))
    # `shard_files` gives the files that an index lists, or a single file itself.
    for entry_file in entry_files:
        if shard_files(entry_file) == paths:
            return Checkpoint(entry_file)
    return None


def _early_layers(plan: Plan, source: FolderSource, tied: Container[str]) -> set[str]:
    """Returns the names of the layers that can be quantized before the library loads the model.

    A layer has to wait if the library may still change its weight: if that is tied (`tied` has
    such weights' names), may be kept in float32, or is missing or has another shape in the files.
    """
    # Layers that are converted only on request, such as routers and those kept in float32. With
    # `embeddings=True`, the embeddings are not among them.
    reserved = source.survey.reservations(embeddings=True)

    def is_ready(name: str, entry: LayerPlan) -> bool:
        # This says which of the files' tensors make the weight, and is None if they lack it.
        stored = source.sources.get(entry.tensor_name)
        if stored is None:
            return False
        if name in reserved or entry.tensor_name in tied:
            return False
        shares_its_weight = len(source.survey.tie(name)) > 1  # `tie` lists all that hold it.
        if shares_its_weight:
            return False
        stored_shape = stored.assemble(source.checkpoint.describe).shape  # No values are read.
        return tuple(stored_shape) == entry.shape

    quantized = {name: entry for name, entry in plan.layers.items() if entry.is_quantized}
    ready = {name for name, entry in quantized.items() if is_ready(name, entry)}
    # The layers of a group share a scale, so they all wait if one does. None is no group.
    waiting_groups = {entry.group for name, entry in quantized.items() if name not in ready}
    waiting_groups.discard(None)
    return {name for name in ready if quantized[name].group not in waiting_groups}


def _tied_names(model: nn.Module) -> dict[str, str]:
    """Returns the model's own dict of ties, not a copy: {"lm_head.weight": "embed.weight"}."""
    return vars(model).get("all_tied_weights_keys", {})


class Loading:
    """Our work in one `from_pretrained`, before and after the library loads the model's weights."""

    def __init__(self, config: ConfigFields, is_quantized: bool) -> None:
        """`is_quantized` says that the model's files come with a quantization config."""
        self._config = config
        self._is_quantized = is_quantized
        self._converted_early: set[str] = set()  # Names of layers.
        # The tensors that we have filled, by module and attribute. `after_library` hands them to
        # accelerate's hooks, if the model is offloaded.
        self._filled: dict[nn.Module, dict[str, Tensor]] = {}
        self._hiding = contextlib.ExitStack()  # Closing it removes the hook that hides them.

    def _convert_early(self, model: nn.Module, source: FolderSource) -> set[str]:
        """Quantizes the layers that need not wait, from the files straight into the model.

        Returns the names of the files' other tensors, which are left for the library to load.
        """
        # The names of the weights on both sides of every tie.
        tied = {*_tied_names(model), *_tied_names(model).values()}
        with warnings.catch_warnings(action="ignore"):  # The final plan gives the warnings.
            plan = self._config.plan_for(source.survey)
        self._converted_early = _early_layers(plan, source, tied)
        chosen = {
            name: entry for name, entry in plan.layers.items() if name in self._converted_early
        }
        drive(_InModelsDtype(source), Plan(layers=chosen), ModelSink(source.survey))
        # `source.sources` says which of the files' tensors make each weight. There may be several,
        # as for a stack of experts.
        consumed_names = {
            name
            for entry in chosen.values()
            for name in source.sources[entry.tensor_name].stored_names
        }
        return set(source.checkpoint) - consumed_names

    def _hide_what_is_filled(self, model: nn.Module, real_before: Container[str]) -> None:
        """Hides the tensors that we have filled from the state dict, until `after_library`.

        The library then does not report them as missing, load them or initialize them.
        `real_before` names the tensors that were not on the meta device before we filled any.

        It also removes each converted layer's weights from the model's table of tied weights, for
        good.
        """
        hidden_names = []
        for name, tensor in model.state_dict().items():
            was_filled_by_us = not tensor.is_meta and name not in real_before
            if was_filled_by_us:
                module_name, _, attribute = name.rpartition(".")
                module = model.get_submodule(module_name)
                vars(getattr(module, attribute))[hf.INITIALIZED_FLAG] = True
                # accelerate will not see it either, so `after_library` hands it over from here.
                self._filled.setdefault(module, {})[attribute] = tensor
                hidden_names.append(name)
        # The library would overwrite a converted weight to tie it. This dict is the model's own and
        # not a copy, so deleting an entry drops the tie.
        models_own_ties = _tied_names(model)
        for name in list(models_own_ties):
            is_converted = bool(stored_weights(model.get_submodule(parent_of(name))))
            if is_converted:
                del models_own_ties[name]

        def hide(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
            for name in hidden_names:
                state.pop(prefix + name, None)

        self._hiding.enter_context(model.register_state_dict_post_hook(hide))

    def before_library(self, model: nn.Module, files: Sequence[str]) -> list[str]:
        """Fills the quantized layers of a model on the meta device, and hides them.

        Returns the names of the files' tensors that the library need not load. Raises if the files
        cannot be read quantized, or if there is nothing quantized and no scheme.
        """
        if self._is_quantized and files:
            # The library downloads the weights and the config, but not the file that we add.
            fetch_notes(Path(files[0]).parent)
        checkpoint = _checkpoint_of(files)
        if checkpoint is None and self._is_quantized:
            raise CheckpointError("A quantized model is read only from safetensors files.")
        has_quantized_tensors = checkpoint is not None and bool(checkpoint._quantized)
        if not has_quantized_tensors and not self._config.converts:
            raise ArgumentError(
                'The model is not quantized. Give a scheme, as in DTypeBridgeConfig("fp8_row").'
            )
        if checkpoint is None:  # We cannot read these files, so all is converted after loading.
            return []
        # Whatever leaves the meta device from here on has been filled by us.
        real_before = {name for name, tensor in model.state_dict().items() if not tensor.is_meta}
        with torch.device("cpu"), checkpoint:
            source = source_for(model, checkpoint)
            # Both branches fill the layers, and return the names of the tensors that they leave.
            if has_quantized_tensors:
                left_to_library = load_quantized(source)
            else:
                left_to_library = self._convert_early(model, source)
        self._hide_what_is_filled(model, real_before)
        names_in_files = checkpoint._shards.headers  # Every tensor's, those of scales included.
        return [name for name in names_in_files if name not in left_to_library]

    def after_library(self, model: nn.Module, device_map: Mapping[str, Any] | None) -> None:
        """Places the filled tensors and converts the remaining layers.

        `device_map` is the library's, from a module's name to its device or "disk". This leaves a
        model that is just like one from `models.convert`.
        """
        # The filled tensors show in the state dict again, and the marks of a quantizer go.
        self._hiding.close()
        hf.forget_quantizer(model)
        devices = set((device_map or {}).values())
        is_dispatched = "disk" in devices or len(devices) > 1
        if is_dispatched:
            # accelerate's hooks load offloaded tensors from a store that lacks the hidden ones.
            accelerate.hand_to_hooks(model, self._filled)
        elif devices:
            model.to(devices.pop())
        self._filled = {}
        if self._config.converts:
            self._convert_remaining(model)

    def _convert_remaining(self, model: nn.Module) -> None:
        """Converts, in the loaded model, the layers that `_convert_early` has not converted."""
        survey = Survey(model)
        plan = self._config.plan_for(survey)
        # An entry with no scheme leaves its layer as it is.
        skipped = {name: replace(plan.layers[name], scheme=None) for name in self._converted_early}
        drive(ModelSource(survey), replace(plan, layers=plan.layers | skipped), ModelSink(survey))
