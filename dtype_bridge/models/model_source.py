"""A model in memory as the source of a conversion, which is where its weights are read.

A path is a module's name in the model. `held` gives a StoredWeight for a quantized weight: the
record that makes a QuantizedTensor of the layer's codes and scales.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import own_tensors, unsaved_buffer_names
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.stored import Value
from dtype_bridge.models.layers.kv_cache import scales_of
from dtype_bridge.models.layers.storage import StoredWeight, held, layer_plans_of
from dtype_bridge.models.layers.whole_tensors import WholeTensors
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.plans.inventory import ModelTensor, Survey
from dtype_bridge.models.sources import ALL_EXPERTS
from dtype_bridge.models.static.replay import SCRIPT
from dtype_bridge.models.subclasses import RECIPE_SETTINGS
from dtype_bridge.plumbing.module_names import joined, shown
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.views.shapes import with_plain_scales


class HeldTensor(NamedTuple):
    """A tensor as the model holds it. All after `read_unquantized` is for a quantized weight."""

    like: Value  # What `read` returns, on the meta device.
    read: Callable[[], Value]
    read_unquantized: Callable[[], Tensor]
    activations: Scheme | None = None
    input_scales: Mapping[str, Tensor] = {}
    rotate: int | None = None
    has_grouped_rows: bool = False  # As a grouped transposed convolution may.


def _meta_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """Returns meta tensors with the whole shapes of the layer's own."""
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in own_tensors(layer).items()
    }


def converted_weights(module: nn.Module) -> list[str]:
    """Returns the attribute names of the module's own converted weights, such as ["weight"]."""
    return list(layer_plans_of(module))


def _has_ordinary_layout(entry: LayerPlan) -> bool:
    """Whether the codes are of the weight itself, neither rotated nor reshaped into groups."""
    return not entry.rotate and entry.held_groups == 1


class ModelSource:
    """A model in memory, which may be converted, offloaded or sharded."""

    def __init__(self, survey: Survey, state: Mapping[str, Tensor] | None = None) -> None:
        """`state` is a state dict whose tensors are saved in place of the model's own."""
        self.survey = survey
        self._state = state or {}

    def _tensors_to_save(self, module: nn.Module) -> WholeTensors:
        """Returns a module's tensors, with those of the given state dict in their place."""
        given = {}
        for path in self.survey.aliases.get(module, ()):
            for name in own_tensors(module):
                tensor = self._state.get(joined(path, name))
                if tensor is not None and not tensor.is_meta:
                    given[name] = tensor
        return self.survey.tensors(module).with_values(given)

    def read(self, name: str, experts: slice = ALL_EXPERTS) -> Value:
        """Returns a tensor, or some experts of it. A rotated or grouped weight is dequantized.

        `name` is as in a state dict of the unconverted model, such as "fc.weight". Any other
        quantized weight comes as a QuantizedTensor. `experts` slices the first axis.
        """
        path, _, attribute = name.rpartition(".")
        module = self.survey.modules[path]
        tensors = self.survey.tensors(module)
        weight = held(module, attribute)
        value: Value
        if isinstance(weight, StoredWeight) and _has_ordinary_layout(weight.entry):
            value = with_plain_scales(weight.quantized(tensors))  # Plain is not swizzled.
        else:
            value = tensors.ordinary(attribute)  # What the unconverted module would hold.
        return value if experts == ALL_EXPERTS else value[experts]

    @property
    def is_sharded(self) -> bool:
        return any(self._tensors_to_save(module).is_sharded for module in self.survey.aliases)

    @functools.cached_property
    def readers(self) -> Mapping[nn.Module, WholeTensors]:
        """Each module's tensors with their shards gathered, so that one rank can save them.

        Gathering is collective, so every rank has to read this property. It raises if a tensor
        that is to be saved is on the meta device and not offloaded.
        """
        survey = self.survey
        readers = {}
        for path, module in survey.modules.items():
            readers[module] = self._tensors_to_save(module).with_shards_gathered()
            for name, tensor in own_tensors(module).items():
                is_saved = name not in unsaved_buffer_names(module)
                is_offloaded = module in survey.places
                if is_saved and tensor.is_meta and not is_offloaded:
                    raise CheckpointError(f"{joined(path, name)} holds no values to save.")
        return readers

    def held(self, tensor: ModelTensor) -> HeldTensor:
        """Returns how to read a tensor for saving it, and what else a checkpoint says of it."""
        whole = self.readers[tensor.module]  # The module's tensors, gathered from all ranks.
        stored = tensor.current  # A Parameter, a buffer, or the record of a quantized weight.
        if not isinstance(stored, StoredWeight):  # It is unquantized, so both ways to read are one.
            read = functools.partial(whole.__getitem__, tensor.attribute)
            return HeldTensor(_meta_tensors(tensor.module)[tensor.attribute], read, read)
        entry = stored.entry
        # An earlier version's plan may ask for static input scales in a layer that calibration
        # never called. That layer has none, so it is saved with unquantized inputs.
        is_unreached = entry.is_static and not stored.input_names
        return HeldTensor(
            like=stored.quantized(_meta_tensors(tensor.module)).unswizzle(),
            read=lambda: with_plain_scales(stored.quantized(whole)),  # Plain is not swizzled.
            read_unquantized=functools.partial(whole.ordinary, tensor.attribute),
            activations=None if is_unreached else entry.activations,
            input_scales=stored.input_scales(whole),
            rotate=entry.rotate,
            has_grouped_rows=entry.held_groups > 1,
        )

    def cache_scales(self) -> dict[str, Tensor]:
        """Returns the KV caches' scales, by names such as "layers.0.self_attn.k_scale"."""
        return {
            joined(first_path, key): scale.detach()
            for module, (first_path, *_) in self.survey.aliases.items()
            for key, scale in scales_of(module).items()
        }

    def compute_dtypes(self) -> dict[str, torch.dtype]:
        """Returns the `compute` dtype of each weight that has one, by names such as "fc.weight"."""
        return {
            joined(path, weight): entry.compute
            for path, module in self.survey.modules.items()
            for weight, entry in layer_plans_of(module).items()
            if entry.compute
        }

    def unsaved_features(self) -> list[str]:
        """Returns a warning for each kind of thing that a checkpoint cannot express."""
        # A warning, with {} for a module's name -> the first module that it applies to.
        first_modules: dict[str, str] = {}
        for name, module in self.survey.modules.items():
            for warning in _unsaved_in(module):
                first_modules.setdefault(warning, name)
        return [warning.format(shown(name)) for warning, name in first_modules.items()]


def _unsaved_in(module: nn.Module) -> Iterator[str]:
    """Yields the warnings for one module, with {} in place of its name."""
    # A module has a script if calibration quantized functional calls in its forward, such as `add`.
    if SCRIPT in vars(module) and vars(module)[SCRIPT].operators:
        yield "Quantized functional operators, as in {}, are not written."
    # `training.convert` sets these. A recipe that leaves gradients unquantized is for QAT.
    settings = vars(module).get(RECIPE_SETTINGS)
    if settings is not None and settings.recipe.gradient is None:
        yield (
            "Layers in quantization-aware training, such as {}, are written unquantized. "
            "To quantize them, call models.convert first."
        )
    entries = layer_plans_of(module).values()
    if any(entry.activations and not entry.is_quantized for entry in entries):
        yield "Quantized inputs on a plain weight, as in {}, are not written."
