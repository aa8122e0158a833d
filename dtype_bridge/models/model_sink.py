"""A model in memory as the sink of a conversion, which is where its result goes.

A target is a tensor of the model that a checkpoint fills. `survey` is the model's inventory: its
`aliases` has all the names of each module, and its `places` the modules that are offloaded.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import own_tensors
from dtype_bridge.layouts.stored import Value, check_fits, dequantized
from dtype_bridge.models.buffers import rebuilt_buffers
from dtype_bridge.models.layers.changes import RoundedWeight
from dtype_bridge.models.layers.installation import install, refuse_fsdp
from dtype_bridge.models.layers.storage import StoredWeight, held, stored_weights
from dtype_bridge.models.plans.entries import LayerPlan, by_module
from dtype_bridge.models.plans.inventory import ModelTensor, Survey, label
from dtype_bridge.models.plans.plan import Plan
from dtype_bridge.models.sources import Conversion, cache_scales_of, memory_format_of
from dtype_bridge.models.subclasses import original_class
from dtype_bridge.plumbing.interrupts import uninterrupted
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes


class LoadedTensor(NamedTuple):
    """A tensor that a checkpoint has for the model. All but `read` is for a quantized weight."""

    stored_name: str
    read: Callable[[], Value]
    identity: int  # It is the same for tensors that are read from the same place.
    activations: Scheme | None = None
    input_scales: Mapping[str, Tensor] = {}
    rotate: int | None = None
    compute: torch.dtype | None = None


class Loaded(NamedTuple):
    """All that a checkpoint has for the model."""

    tensors: Mapping[str, LoadedTensor]  # By their names in the model.
    cache_scales: Mapping[str, dict[str, Tensor]]  # By attention.
    finish: Callable[[], None]  # What else changes with the model, once all has been read.
    is_whole: bool = True  # Or else the rest, unsaved buffers included, is loaded by others.
    device: torch.device | None = None  # By default each tensor goes where the model has it.


def _device_for(target: ModelTensor, survey: Survey) -> torch.device:
    """Returns the device of the model's tensor, or the CPU if that is meta or offloaded."""
    current = target.current
    if isinstance(current, StoredWeight):
        # The weight is quantized. The empty tensor that holds its dtype is on its device.
        current = own_tensors(target.module)[current.dtype_name]
    stays_on_host = current.is_meta or target.module in survey.places
    return torch.device("cpu") if stays_on_host else current.device


def _are_equal(a: Value | None, b: Value | None) -> bool:
    """Whether two tensors, quantized or not, have the same bits."""
    if isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor):
        return a.scheme == b.scheme and all(map(_are_equal, tensors_of(a), tensors_of(b)))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.device == b.device and torch.equal(as_bytes(a), as_bytes(b)))
    return a is None and b is None


def _layer_plan(target: ModelTensor, q: QuantizedTensor, survey: Survey) -> LayerPlan:
    """Returns the plan of a quantized parameter, which may be in a layer of an unknown kind."""
    known = survey.layers.get(target.label)  # The label of "fc.weight" is "fc".
    if known is not None:
        # `q` has the weight's own shape, with no axis split off for a convolution's groups.
        return replace(known, scheme=q.scheme, reason="", transposed_groups=1)
    # A weight of an unknown kind is taken to be [outputs, ..., inputs].
    return LayerPlan(
        scheme=q.scheme,
        module=target.path,
        weight=target.attribute,
        shape=tuple(q.shape),
        type=original_class(target.module).__name__,
        dtype=q.dtype,
        out_axes=(0,),
        in_axis=-1,
    )


def _read_for_target(target: ModelTensor, tensor: LoadedTensor, device: torch.device) -> Value:
    """Reads a tensor onto the device, in the target's dtype, or raises if it overflows that.

    A quantized one stays so if the target is a parameter, and is dequantized for a buffer.
    """
    value = tensor.read()
    check_fits(tensor.stored_name, value, target.dtype)
    if isinstance(value, QuantizedTensor) and target.is_parameter:
        return value.to(device)._with(dtype=target.dtype)
    return dequantized(value, torch.float32).to(device, target.dtype).contiguous()


def _read_values(survey: Survey, targets: list[ModelTensor], loaded: Loaded) -> dict[str, Value]:
    """Returns each target's value. Tied targets get one object, unless their values differ.

    A tensor of the checkpoint that fills several targets is read once.
    """
    values: dict[str, Value] = {}
    first_of_tie: dict[int, Value] = {}  # By the identity of the model's tensor.
    already_read: dict[int, Value] = {}  # By the identity of the checkpoint's tensor.
    with progress("Loading", len(targets)) as advance:
        for target in targets:
            tensor = loaded.tensors[target.name]
            if tensor.identity not in already_read:
                device = loaded.device or _device_for(target, survey)
                value = _read_for_target(target, tensor, device)
                # A checkpoint may have two copies of a tied weight. If equal, the first is kept.
                first = first_of_tie.setdefault(target.identity, value)
                is_same = first is value or _are_equal(first, value)
                already_read[tensor.identity] = first if is_same else value
            values[target.name] = already_read[tensor.identity]
            advance()
    return values


class _Changes:
    """Collects what `install` is to put into the model: converted layers, and new tensor values."""

    def __init__(self, survey: Survey, conversion: Conversion) -> None:
        self._survey = survey
        self._conversion = conversion
        self._ready: dict[str, RoundedWeight] = {}  # The weights that come quantized already.
        self.layers = dict(conversion.layers)
        self.new_values: dict[nn.Module, dict[str, Tensor]] = defaultdict(dict)

    def weight_of(self, name: str) -> RoundedWeight:
        """Returns the weight of this name in the plan: as it was added, or else converted now."""
        return self._ready[name] if name in self._ready else self._conversion.for_layer(name)

    def add_value(self, name: str, values: Tensor) -> None:
        """Adds new values for an unquantized tensor, by its full name such as "norm.weight"."""
        path, _, leaf = name.rpartition(".")
        self.new_values[self._survey.modules[path]][leaf] = values

    def _add_quantized(
        self, entry: LayerPlan, q: QuantizedTensor, input_scales: Mapping[str, Tensor]
    ) -> None:
        """Adds a weight that is quantized already."""
        name = label(entry.module, entry.weight)
        memory_format = memory_format_of(held(self._survey.modules[entry.module], entry.weight))
        self.layers[name] = entry
        self._ready[name] = RoundedWeight(q, q.dtype, q.device, input_scales, memory_format)

    def keep_unplanned_weights(self) -> None:
        """Keeps the quantized weights that the plan leaves out of a layer that it changes.

        If a plan names only `down_proj` of some experts, say, their quantized `gate_up_proj` is
        added as it is. `install` would otherwise dequantize it.
        """
        for path in by_module(self.layers):
            layer = self._survey.modules[path]
            for weight_name, stored in stored_weights(layer).items():
                if stored.entry.is_quantized and label(path, weight_name) not in self.layers:
                    tensors = self._survey.tensors(layer)
                    entry = replace(stored.entry, module=path)
                    q = stored.quantized(tensors)
                    self._add_quantized(entry, q, stored.input_scales(tensors))

    def _add_loaded_weight(
        self, target: ModelTensor, q: QuantizedTensor, tensor: LoadedTensor, tied_to: str | None
    ) -> None:
        """Adds a checkpoint's quantized weight, with the settings that it has for the input."""
        entry = replace(
            _layer_plan(target, q, self._survey),
            activations=tensor.activations,
            rotate=tensor.rotate,
            compute=tensor.compute,
            tied_to=tied_to,
        )
        self._add_quantized(entry, q, tensor.input_scales)

    def add_loaded(self, loaded: Loaded) -> None:
        """Reads a checkpoint's tensors, and adds each as a new value or a quantized weight."""
        survey = self._survey
        if loaded.is_whole:  # No one else will fill the unsaved buffers, such as rotary tables.
            for name, buffer in rebuilt_buffers(survey).items():
                self.add_value(name, buffer)
        targets = [target for target in survey.saved_tensors() if target.name in loaded.tensors]
        values = _read_values(survey, targets, loaded)
        # Tied weights were read as one object. Each later layer is planned as tied to the first.
        first_holders: dict[int, str] = {}  # A value's id -> the plan's name of its first layer.
        for target in targets:
            value = values[target.name]
            if not isinstance(value, QuantizedTensor):
                self.add_value(target.name, value)
                continue
            first_path = survey.aliases[target.module][0]
            if target.path == first_path:  # A module with several names is converted once.
                plan_name = target.label  # "fc" for the tensor "fc.weight".
                first_holder = first_holders.setdefault(id(value), plan_name)
                tied_to = None if first_holder == plan_name else first_holder
                self._add_loaded_weight(target, value, loaded.tensors[target.name], tied_to)


class ModelSink:
    """Changes the model in place.

    With `restores`, converted layers that this conversion does not name become ordinary again.
    `loaded` has a checkpoint's tensors, which replace the model's, and it implies `restores`.
    """

    def __init__(
        self, survey: Survey, loaded: Loaded | None = None, restores: bool = False
    ) -> None:
        self._survey = survey
        self._loaded = loaded
        self._restores = restores or loaded is not None

    def unwritable(self, plan: Plan, conversion: Conversion) -> Collection[str]:
        """Returns no layer, as a model can hold any. Raises if FSDP has sharded one of them."""
        refuse_fsdp(self._survey, set(map(self._survey.layer, conversion.layers)))
        return ()

    def write(self, plan: Plan, conversion: Conversion) -> None:
        """Installs the converted layers, the calibrated tensors and all that is loaded.

        It first collects the new weights and values, and `install` then changes the model.
        """
        changes = _Changes(self._survey, conversion)
        # The calibrated scales of each attention's KV cache. A checkpoint's replace them below.
        cache_scales = cache_scales_of(plan.caches)
        with torch.inference_mode(False), torch.no_grad():
            changes.keep_unplanned_weights()
            for name, value in conversion.calibrated.items():
                if isinstance(value, Tensor):  # `weight_of` gives the quantized ones.
                    changes.add_value(name, value)
            if self._loaded is not None:
                changes.add_loaded(self._loaded)
                cache_scales |= self._loaded.cache_scales
        # Either every module is restored or none is. The keys of `aliases` are all the modules.
        restored: Collection[nn.Module] = self._survey.aliases if self._restores else ()
        # Loading does all its reading above, so Ctrl-C can wait for the rest.
        with uninterrupted() if self._loaded else contextlib.nullcontext():
            install(
                self._survey,
                plan,
                changes.layers,
                changes.weight_of,
                restored=restored,
                new_values=changes.new_values,
                cache_scales=cache_scales,
            )
            if self._loaded is not None:
                self._loaded.finish()
