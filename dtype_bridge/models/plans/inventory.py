"""What a model holds: the layers that can be converted, their ties, and everything else.

The model may be converted already. A quantized weight is then a StoredWeight: a record of the
tensors with its codes and scales, whose attributes are the layer's `stored_names`. `held` gives a
weight as its Parameter or its StoredWeight, or None if the layer computes it.

A Kind says which attributes of a class of layer are weights, and what their axes are. An entry is
a weight's LayerPlan. A path is a module's dotted name, and its lineage is the paths from the root,
"", down to it. The holders of a tensor are all the names under which the model has it.
"""

import re
import typing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge._compat import offloading
from dtype_bridge._compat import transformers as hf
from dtype_bridge._compat.distributed import is_dtensor
from dtype_bridge._compat.forward_wrappers import reaches_own_forward
from dtype_bridge._compat.offloading.accelerate import tie_placeholders
from dtype_bridge._compat.torch import (
    buffers_of,
    children_of,
    own_tensors,
    parameters_of,
    unsaved_buffer_names,
)
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layers.kinds import CONV_TRANSPOSE, EMBEDDING, Kind, kind_of
from dtype_bridge.models.layers.storage import (
    KV_CACHE,
    SCALES,
    StoredWeight,
    held,
    layer_plans_of,
    ordinary_dtype,
    prefix_of,
    stored_names,
    stored_weights,
    tie_id_of,
)
from dtype_bridge.models.layers.whole_tensors import WholeTensors
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.models.subclasses import original_class
from dtype_bridge.plumbing.module_names import joined, lineage, parent_of, shown
from dtype_bridge.tensors.storage import WIDE_FLOATS

FORWARD_REPLACED = "its forward was replaced"
_ROUTERS = "router", "gate", "shared_expert_gate"  # As siblings of a module called "experts".


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model must be an nn.Module, but is a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("A TorchScript module cannot be converted. Use the original model.")


def label(module: str, weight: str) -> str:
    """Returns a weight's name in a plan: "fc" for fc.weight, and otherwise its full name."""
    return module if weight == "weight" else joined(module, weight)


def _parameter_obstacle(weight: nn.Parameter) -> str:
    """Returns why a weight that is not yet quantized cannot be converted, or "" if it can."""
    if type(weight) is not nn.Parameter and not is_dtensor(weight):
        return f"its weight is a {type(weight).__name__}"
    if weight.layout != torch.strided:
        return "its weight is sparse"
    if weight.dtype not in WIDE_FLOATS:  # The floats of 16 bits or more.
        return f"its weight is {weight.dtype}"
    return ""


def _are_distinct_axes(axes: tuple[int, ...], rank: int) -> bool:
    """Returns whether a tensor of this rank has all the axes, and no two of them are the same."""
    if not all(-rank <= axis < rank for axis in axes):
        return False
    return len({axis % rank for axis in axes}) == len(axes)


def _clashing_attribute(layer: nn.Module, kind: Kind) -> str | None:
    """Returns an attribute of the layer that converting could overwrite, or None.

    Converting adds attributes whose names start like "stored_weight_". Those that an earlier
    conversion added do not clash.
    """
    prefixes = tuple(prefix_of(weight) for weight in kind.weights)
    attributes = {*vars(layer), *own_tensors(layer), *children_of(layer)}
    for name in attributes - set(stored_names(layer)):
        if name.startswith(prefixes):
            return name
    return None


def _obstacle(layer: nn.Module, weight: nn.Parameter | StoredWeight | None, kind: Kind) -> str:
    """Returns why the layer cannot be converted, or "" if it can."""
    if weight is None:
        return "its weight is computed, not a parameter"
    if not isinstance(weight, StoredWeight) and (obstacle := _parameter_obstacle(weight)):
        return obstacle
    axes = (*kind.out_axes, kind.in_axis)
    if not _are_distinct_axes(axes, rank=len(weight.shape)):
        return f"a weight of shape {tuple(weight.shape)} has no distinct axes {axes}"
    if not reaches_own_forward(layer):
        return FORWARD_REPLACED
    if attribute := _clashing_attribute(layer, kind):
        return f"it has an attribute {attribute} of its own"
    # An nn.Embedding with `max_norm` renormalizes the rows that it looks up, in place.
    if getattr(layer, "max_norm", None):
        return "max_norm rewrites its weight"
    return ""


def _bias_parameters(layer: nn.Module, kind: Kind) -> dict[str, nn.Parameter]:
    """Returns the layer's floating parameters other than its weights."""
    return {
        name: parameter
        for name, parameter in parameters_of(layer).items()
        if name not in (*kind.weights, *stored_names(layer))
        if parameter is not None and parameter.is_floating_point()
    }


def _stored_tensors(layer: nn.Module, weight: str) -> dict[str, Tensor | None]:
    """Returns the codes and scales of a quantized weight, or nothing for any other."""
    if weight not in stored_weights(layer):
        return {}
    tensors = own_tensors(layer)
    return {key: tensors[key] for key in stored_weights(layer)[weight].tensor_names}


def _nbytes(tensors: Iterable[Tensor]) -> int:
    """Returns the bytes of the tensors, without the lazy ones, which have no size yet."""
    sized = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in sized)


def _bias_bytes(layer: nn.Module, biases: list[Tensor], original_dtype: torch.dtype) -> int:
    """Returns the bytes that the biases take in the layer as it was before any conversion."""
    # Quantizing leaves the biases as they are, but converting to a plain dtype casts them.
    was_cast_to_plain_dtype = any(
        not entry.is_quantized for entry in layer_plans_of(layer).values()
    )
    if was_cast_to_plain_dtype:
        return sum(bias.numel() for bias in biases) * original_dtype.itemsize
    return _nbytes(biases)


def _aliases(modules: Mapping[str, nn.Module]) -> dict[nn.Module, list[str]]:
    """Returns all the names of each module that is not TorchScript."""
    aliases = defaultdict(list)
    for name, module in modules.items():
        if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks and no class.
            aliases[module].append(name)
    return aliases


def _buffers_without_scales(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers, but for the scales of operators and KV caches.

    Those are counted by their own entries in a plan.
    """
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if not name.endswith(SCALES) and not parent_of(name).endswith(KV_CACHE)
    }


class Reservation(NamedTuple):
    """Why a layer is converted only if an override asks for it."""

    reason: str
    must_be_named: bool = True  # Or else an override for a module above it is enough.


class ModelTensor(NamedTuple):
    """A tensor that the unconverted model would have."""

    path: str
    module: nn.Module
    attribute: str
    current: Tensor | StoredWeight  # What the model holds there now.

    @property
    def name(self) -> str:
        return joined(self.path, self.attribute)

    @property
    def label(self) -> str:
        """Its name in a plan, if it is a layer's weight."""
        return label(self.path, self.attribute)

    @property
    def identity(self) -> int:
        """A number that is the same for tied tensors, and differs for all others."""
        return tie_id_of(self.current)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that it has in the ordinary model."""
        return ordinary_dtype(self.module, self.attribute)

    @property
    def is_parameter(self) -> bool:
        return self.attribute not in buffers_of(self.module)


class Survey:
    """An inventory of a model's modules and tensors, in which each tensor is counted once.

    `layers` starts with every weight unconverted. A weight that cannot be converted carries the
    reason. `others` has the parameters that belong to no such layer, and `other_bytes` counts
    those and the buffers. `aliases` has all the names of each module, and `places` says where
    the offloaded ones have their tensors. `stand_ins` count as further modules of the model.
    """

    def __init__(self, model: nn.Module, stand_ins: Mapping[str, nn.Module] | None = None) -> None:
        check_model(model)
        self.model = model
        self.modules = {
            name: module
            for name, module in model.named_modules(remove_duplicate=False)
            if not name.endswith(KV_CACHE)  # Converting adds this child. It is not the model's.
        }
        self.modules |= stand_ins or {}
        self.places = offloading.places_in(model)
        tie_placeholders(model, self.places)  # Restores the ties that offloading has undone.
        self.aliases = _aliases(self.modules)
        # The paths of the Hugging Face models in it, which may include the root.
        self._hf_models = {
            name
            for name, module in self.modules.items()
            if hasattr(type(module), "save_pretrained")
        }

        self.layers: dict[str, LayerPlan] = {}
        self.holders: dict[int, list[str]] = defaultdict(list)  # By each weight's identity.
        self._counted: set[int] = set()  # The ids of the tensors whose bytes are counted already.
        # This fills `layers` and `holders`. A module that has several names goes by the first.
        for module, names in self.aliases.items():
            self._add_module(names[0], module)

        # The parameters and buffers that no layer has counted are the others.
        self.others = self._count_once(dict(model.named_parameters()))
        other_buffers = self._count_once(_buffers_without_scales(model))
        self.other_bytes = _nbytes([*self.others.values(), *other_buffers.values()])

    def _add_module(self, name: str, module: nn.Module) -> None:
        """Notes the module as a holder of its parameters, and adds its weights to `layers`."""
        # The names of its parameters and of its converted weights, such as "weight", without those
        # of the codes and scales that a converted weight is stored in.
        attributes = {*parameters_of(module), *layer_plans_of(module)} - {*stored_names(module)}
        # Tied weights have one id, even once quantized. A label is the weight's name in a plan.
        for attribute in attributes:
            self.holders[tie_id_of(held(module, attribute))].append(label(name, attribute))
        if kind := kind_of(module):
            for weight in kind.weights:
                self.layers[label(name, weight)] = self._entry(name, weight, kind)

    def _count_once(self, tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
        """Returns the tensors that were not counted before, and marks them as counted."""
        uncounted = {
            name: tensor
            for name, tensor in tensors.items()
            if tensor is not None and id(tensor) not in self._counted
        }
        self._counted.update(id(tensor) for tensor in uncounted.values())
        return uncounted

    def tensors(self, module: nn.Module) -> WholeTensors:
        """Returns the module's own tensors, which are read from disk or gathered on demand."""
        return WholeTensors(module, self.places.get(module))

    def device_of(self, name: str) -> torch.device:
        """Returns the device on which a module computes: that of the first tensor at or below it.

        An offloaded module gives the device that it runs on, and one with no tensors the CPU.
        """
        for module in self.modules[name].modules():
            if module in self.places:
                return self.places[module].device
            for tensor in own_tensors(module).values():
                return tensor.device
        return torch.device("cpu")

    def tie(self, name: str) -> list[str]:
        """Returns the names of all that hold this layer's weight, its own included."""
        entry = self.layers[name]
        weight = held(self.modules[entry.module], entry.weight)
        if weight is None:  # The layer computes its weight, so nothing is tied to it.
            return [name]
        return self.holders[tie_id_of(weight)]

    def saved_tensors(self) -> Iterator[ModelTensor]:
        """Yields the parameters, quantized weights and buffers that belong in a checkpoint."""
        for path, module in self.modules.items():
            tensors: dict[str, Tensor | StoredWeight | None] = dict(parameters_of(module).items())
            tensors.update(buffers_of(module).items())
            # A quantized weight is no Parameter any more, and is added as its StoredWeight.
            tensors.update({name: held(module, name) for name in stored_weights(module)})
            # Left out are the operators' scales, the non-persistent buffers, and the codes and
            # scales for which a StoredWeight stands.
            left_out = {SCALES, *unsaved_buffer_names(module), *stored_names(module)}
            for attribute, current in tensors.items():
                if current is not None and attribute not in left_out:
                    yield ModelTensor(path, module, attribute, current)

    def layer(self, name: str) -> nn.Module:
        """Returns the module that holds this weight. `layers[name]` is the weight's entry."""
        return self.modules[self.layers[name].module]

    def in_adapter(self, name: str) -> bool:
        """Whether a module or tensor belongs to one of peft's adapters."""
        # For "fc.lora_A", the pairs are ("", "fc") and ("fc", "lora_A").
        for parent, child in zip(lineage(name), name.split("."), strict=False):
            if child in hf.adapter_children(self.modules.get(parent)):
                return True
        return False

    def _is_in_router(self, path: str) -> bool:
        """Returns whether the module, or one above it, is the router of a mixture of experts."""
        # For "mlp.gate", the pairs are ("", "mlp") and ("mlp", "gate").
        for parent, child in zip(lineage(path), path.split("."), strict=False):
            if child in _ROUTERS and "experts" in children_of(self.modules[parent]):
                return True
            # In a Hugging Face model, the name "router" is enough.
            if child == "router" and self._hf_models:
                return True
        return False

    def _special_role(self, name: str) -> str | None:
        """Returns why a layer is converted only on request, such as "a router", or else None."""
        path = self.layers[name].module
        # For modules_to_save, peft trains a full copy of a module, and keeps the first one as
        # "original_module". Neither of the two is quantized.
        if self.in_adapter(path) or "original_module" in path.split("."):
            return "an adapter"
        if kind_of(self.modules[path]) is EMBEDDING:
            return "an embedding"
        parent_class = type(self.modules[parent_of(path)])
        if parent_class.__module__.startswith("sentence_transformers."):
            return "saved only unquantized by sentence-transformers"
        if self._is_in_router(path):
            return "a router"
        if self._is_kept_by_model(path):
            return "kept in high precision by the model"
        return None

    def reservations(self, embeddings: bool) -> dict[str, Reservation]:
        """Returns the layers that are converted only on request, such as routers and embeddings.

        If `embeddings` is true, the embeddings count as requested and are left out.
        """
        reserved = {}
        for name in self.layers:
            role = self._special_role(name)
            is_requested = embeddings and role == "an embedding"
            if role and not is_requested:
                reserved[name] = Reservation(f"{role}, converted only on request")
        return reserved

    def _is_kept_by_model(self, module: str) -> bool:
        """Whether a Hugging Face model that holds the module lists it as sensitive.

        `module` is its path. Each such model above it has patterns for the names, relative to
        itself, of the modules that it keeps in high precision.
        """
        for owner in lineage(module)[:-1]:  # The modules above it, from the root down.
            if owner not in self._hf_models:
                continue
            relative_name = module.removeprefix(f"{owner}.")
            patterns = hf.high_precision_patterns(self.modules[owner])
            if any(re.search(pattern, relative_name) for pattern in patterns):
                return True
        return False

    def _is_in_parameter_wrapper(self, path: str) -> bool:
        """Returns whether peft's ParamWrapper, which adapts a bare parameter, holds the module."""
        parent = self.modules[parent_of(path)]
        return hasattr(parent, "parameter_name") and path.endswith("base_layer")

    def _earlier_holder(self, weight: nn.Parameter | StoredWeight) -> str | None:
        """Returns the first layer in `layers` so far that holds this weight, or None."""
        for holder in self.holders[tie_id_of(weight)]:
            if holder in self.layers:
                return holder
        return None

    def _entry(self, name: str, attribute: str, kind: Kind) -> LayerPlan:
        """Returns the entry that leaves the weight `attribute` of the module `name` unconverted.

        The tensors in its `held_bytes` are marked as counted, so that no other entry counts them.
        Raises if the module has no such attribute.
        """
        layer = self.modules[name]
        if attribute not in dir(layer):
            raise ArgumentError(
                f"{shown(name)} has no {attribute!r}, the weight that register_layer was given."
            )
        weight = held(layer, attribute)
        reason = _obstacle(layer, weight, kind)  # It is "" if the weight can be converted.
        if self._is_in_parameter_wrapper(name):
            reason = "a peft adapter is added to its weight at each call"

        biases: list[Tensor] = []
        weight_tensors = _stored_tensors(layer, attribute)  # Empty unless it is quantized already.
        # The parameters of a layer that cannot be converted are counted among the others.
        if not reason:
            biases += self._count_once(_bias_parameters(layer, kind)).values()
            # This is None if the weight is quantized already, and is then not counted.
            weight_tensors[attribute] = parameters_of(layer).get(attribute)
        weight_bytes = _nbytes(self._count_once(weight_tensors).values())

        # A computed weight, or a lazy one that has no shape yet, keeps these three defaults.
        shape: tuple[int, ...] = ()
        dtype = torch.float32
        tied_to = None
        is_lazy = isinstance(weight, Tensor) and nn.parameter.is_lazy(weight)
        if weight is not None and not is_lazy:
            shape = tuple(weight.shape)
            dtype = ordinary_dtype(layer, attribute)
            tied_to = self._earlier_holder(weight)

        return LayerPlan(
            reason=reason,
            module=name,
            weight=attribute,
            type=original_class(layer).__name__,
            shape=shape,
            dtype=dtype,
            out_axes=kind.out_axes,
            in_axis=kind.in_axis,
            batch_dims=kind.batch_dims,
            transposed_groups=typing.cast(int, layer.groups) if kind is CONV_TRANSPOSE else 1,
            tied_to=tied_to,
            bias_values=sum(bias.numel() for bias in biases),
            bias_bytes=_bias_bytes(layer, biases, original_dtype=dtype),
            held_bytes=weight_bytes + _nbytes(biases),
        )
