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


def _obstacle(layer: nn.Module, weight: nn.Parameter | StoredWeight | None, kind: Kind) -> str:
    """Returns why the layer cannot be converted, or "" if it can."""
    if weight is None:
        return "its weight is computed, not a parameter"
    if not isinstance(weight, StoredWeight):
        if type(weight) is not nn.Parameter and not is_dtensor(weight):
            return f"its weight is a {type(weight).__name__}"
        if weight.layout != torch.strided:
            return "its weight is sparse"
        if weight.dtype not in WIDE_FLOATS:  # The floats of 16 bits or more.
            return f"its weight is {weight.dtype}"
    rank = len(weight.shape)
    axes = (*kind.out_axes, kind.in_axis)
    # An axis that is out of range, or the same as another, makes this set smaller than `axes`.
    distinct_axes = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(distinct_axes) < len(axes):
        return f"a weight of shape {tuple(weight.shape)} has no distinct axes {axes}"
    if not reaches_own_forward(layer):
        return FORWARD_REPLACED
    prefixes = tuple(map(prefix_of, kind.weights))
    attributes = {*vars(layer), *own_tensors(layer), *children_of(layer)}
    # Converting adds attributes whose names start like "stored_weight_". One that exists already
    # would clash, unless an earlier conversion added it.
    for name in attributes - {*stored_names(layer)}:
        if name.startswith(prefixes):
            return f"it has an attribute {name} of its own"
    # An nn.Embedding with `max_norm` renormalizes the rows that it looks up, in place.
    return "max_norm rewrites its weight" if getattr(layer, "max_norm", None) else ""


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
    return sum(t.numel() * t.dtype.itemsize for t in tensors if not nn.parameter.is_lazy(t))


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
        """It is the same for tied tensors."""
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
        everywhere = model.named_modules(remove_duplicate=False)
        # The child that converting adds for a KV cache is no part of the model.
        self.modules = {name: module for name, module in everywhere if not name.endswith(KV_CACHE)}
        self.modules |= stand_ins or {}
        self.places = offloading.places_in(model)
        tie_placeholders(model, self.places)  # Restores the ties that offloading has undone.
        self.aliases: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in self.modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks and no class.
                self.aliases[module].append(name)
        self.model = model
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
        for module, (name, *_) in self.aliases.items():
            self._add_module(name, module)
        # The parameters and buffers that no layer has counted are the others.
        self.others = self._count_once(dict(model.named_parameters()))
        # The scales of operators and KV caches are counted by their own entries in a plan.
        buffers = {
            name: buffer
            for name, buffer in model.named_buffers()
            if not name.endswith(SCALES) and not parent_of(name).endswith(KV_CACHE)
        }
        other_buffers = self._count_once(buffers)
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
        return [name] if weight is None else self.holders[tie_id_of(weight)]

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
        # For "fc.lora_A", the model is paired with "fc", and the module fc with "lora_A".
        owners = [self.modules.get(above) for above in lineage(name)]
        return any(
            part in hf.adapter_children(owner)
            for owner, part in zip(owners, name.split("."), strict=False)
        )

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
        # Any module on the way down to the layer may be the router.
        for parent, child in zip(lineage(path), path.split("."), strict=False):
            is_beside_experts = child in _ROUTERS and "experts" in children_of(self.modules[parent])
            # In a Hugging Face model, the name "router" is enough.
            if is_beside_experts or (child == "router" and self._hf_models):
                return "a router"
        return "kept in high precision by the model" if self._is_kept_by_model(path) else None

    def reservations(self, embeddings: bool) -> dict[str, Reservation]:
        """Returns the layers that are converted only on request, such as routers and embeddings.

        If `embeddings` is true, the embeddings count as requested and are left out.
        """
        roles = {name: self._special_role(name) for name in self.layers}
        return {
            name: Reservation(f"{role}, converted only on request")
            for name, role in roles.items()
            if role and not (embeddings and role == "an embedding")
        }

    def _is_kept_by_model(self, module: str) -> bool:
        """Whether a Hugging Face model that holds the module lists it as sensitive.

        `module` is its path. Each such model above it has patterns for the names, relative to
        itself, of the modules that it keeps in high precision.
        """
        for owner in lineage(module)[:-1]:
            if owner not in self._hf_models:
                continue
            relative_name = module.removeprefix(f"{owner}.")
            patterns = hf.high_precision_patterns(self.modules[owner])
            if any(re.search(pattern, relative_name) for pattern in patterns):
                return True
        return False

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
        # peft's ParamWrapper adapts a bare parameter, and holds the module as its "base_layer".
        is_in_parameter_wrapper = hasattr(self.modules[parent_of(name)], "parameter_name")
        if is_in_parameter_wrapper and name.endswith("base_layer"):
            reason = "a peft adapter is added to its weight at each call"

        # The parameters of a layer that cannot be converted are counted among the others.
        biases = [] if reason else list(self._count_once(_bias_parameters(layer, kind)).values())
        weight_tensors = _stored_tensors(layer, attribute)  # Empty unless it is converted already.
        if not reason:
            # This is None if the weight is quantized already, and is then not counted.
            weight_tensors[attribute] = parameters_of(layer).get(attribute)

        # A computed weight, or a lazy one that has no shape yet, keeps these three defaults.
        shape: tuple[int, ...] = ()
        dtype = torch.float32
        tied_to = None
        is_lazy = isinstance(weight, Tensor) and nn.parameter.is_lazy(weight)
        if weight is not None and not is_lazy:
            shape = tuple(weight.shape)
            dtype = ordinary_dtype(layer, attribute)
            # `layers` has only the earlier layers so far, so the weight's first holder gets None.
            holders = self.holders[tie_id_of(weight)]
            tied_to = next((holder for holder in holders if holder in self.layers), None)

        bias_values = sum(bias.numel() for bias in biases)
        # A layer that was cast to a plain dtype has its bias counted in the original dtype.
        was_cast = any(not entry.is_quantized for entry in layer_plans_of(layer).values())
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
            bias_values=bias_values,
            bias_bytes=bias_values * dtype.itemsize if was_cast else _nbytes(biases),
            held_bytes=_nbytes([*self._count_once(weight_tensors).values(), *biases]),
        )
