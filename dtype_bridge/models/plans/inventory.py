"""What a model holds: the layers that can be converted, their ties, and everything else."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import children_of, parameters_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.layer_kinds import EMBEDDING, Kind, kind_of
from dtype_bridge.models.plans.entries import LayerPlan, shown
from dtype_bridge.models.plans.patterns import joined, lineage
from dtype_bridge.models.stored import (
    SCALES,
    Stored,
    StoredWeight,
    held,
    input_slot,
    plans_of,
    slot,
)
from dtype_bridge.models.subclasses import original_class
from dtype_bridge.tensors.storage import WIDE_FLOATS

_ROUTERS = "router", "gate", "shared_expert_gate"  # As siblings of a module called "experts".


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model must be an nn.Module, but is a {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("A TorchScript module cannot be converted. Use the original model.")


def label(module: str, weight: str) -> str:
    return module if weight == "weight" else joined(module, weight)


def _obstacle(layer: nn.Module, weight: Any, kind: Kind) -> str:
    """Why the layer cannot be converted, if it cannot."""
    if weight is None:
        return "its weight is computed, not a parameter"
    if not isinstance(weight, StoredWeight):
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in WIDE_FLOATS or weight.layout != torch.strided:
            return f"its weight is {weight.dtype if weight.layout == torch.strided else 'sparse'}"
    rank, axes = len(weight.shape), (*kind.out_axes, kind.in_axis)
    if len({axis % rank for axis in axes if -rank <= axis < rank}) < len(axes):
        return f"a weight of shape {tuple(weight.shape)} has no distinct axes {axes}"
    if "forward" in vars(layer):
        return "its forward was replaced"
    for name in (*kind.weights, *map(input_slot, kind.weights), "norm"):
        if hasattr(layer, slot(name)) and not isinstance(getattr(layer, slot(name)), Stored):
            return f"it has an attribute {slot(name)} of its own"
    return "max_norm rewrites its weight" if getattr(layer, "max_norm", None) else ""


def _nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(t.numel() * t.dtype.itemsize for t in tensors if not nn.parameter.is_lazy(t))


class Survey:
    """`layers` has an entry for each weight that leaves it alone, with a reason if it must."""

    def __init__(self, model: nn.Module) -> None:
        check_model(model)
        everywhere = model.named_modules(remove_duplicate=False)
        self.modules = {
            name: module for name, module in everywhere if not isinstance(module, Stored)
        }
        self.aliases: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in self.modules.items():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks and no class.
                self.aliases[module].append(name)
        self.model = model
        self.layers: dict[str, LayerPlan] = {}
        self.holders: dict[int, list[str]] = defaultdict(list)  # Of each weight, by its id.
        self._counted: set[int] = set()
        for module, (name, *_) in self.aliases.items():
            for weight in {*parameters_of(module), *plans_of(module)}:
                self.holders[id(held(module, weight))].append(label(name, weight))
            if kind := kind_of(module):
                for weight in kind.weights:
                    self.layers[label(name, weight)] = self._entry(name, weight, kind)
        self.others = self._new(dict(model.named_parameters()))
        buffers = {k: t for k, t in model.named_buffers() if not k.endswith(SCALES)}
        self.other_bytes = _nbytes([*self.others.values(), *self._new(buffers).values()])

    def _new(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        """Those not counted yet."""
        found = {k: t for k, t in tensors.items() if t is not None and id(t) not in self._counted}
        self._counted.update(map(id, found.values()))
        return found

    def tie(self, name: str) -> list[str]:
        """All that hold this layer's weight, itself included."""
        entry = self.layers[name]
        weight = held(self.modules[entry.module], entry.weight)
        return [name] if weight is None else self.holders[id(weight)]

    def layer(self, name: str) -> Any:
        return self.modules[self.layers[name].module]

    def in_adapter(self, name: str) -> bool:
        """Whether a module or tensor belongs to one of peft's adapters."""
        owners = [self.modules.get(above) for above in lineage(name)]
        return any(
            part in (*getattr(owner, "adapter_layer_names", ()), "prompt_encoder")
            for owner, part in zip(owners, name.split("."), strict=False)
        )

    def special_role(self, name: str) -> str | None:
        """What a layer is, if it is one that is converted only on request."""
        module = self.layers[name].module
        # peft copies a module that an adapter trains whole from its original, so both stay wide.
        if self.in_adapter(module) or "original_module" in module.split("."):
            return "an adapter"
        if kind_of(self.modules[module]) is EMBEDDING:
            return "an embedding"
        path = zip(lineage(module), module.split("."), strict=False)
        routes = any(p in _ROUTERS and "experts" in children_of(self.modules[up]) for up, p in path)
        return "a router" if routes else None

    def _entry(self, name: str, attribute: str, kind: Kind) -> LayerPlan:
        layer = self.modules[name]
        if attribute not in dir(layer):
            raise ArgumentError(
                f"{shown(name)} has no {attribute!r}, the weight that register_layer was given."
            )
        weight, parts = held(layer, attribute), (attribute, input_slot(attribute), "norm")
        stored = [part for key in parts if (part := children_of(layer).get(slot(key))) is not None]
        reason = _obstacle(layer, weight, kind)
        floats = {
            key: p for key, p in parameters_of(layer).items()
            if key not in kind.weights and p is not None and p.is_floating_point()
        }  # fmt: skip
        biases = [] if reason else list(self._new(floats).values())
        own = {} if reason else {attribute: parameters_of(layer).get(attribute)}
        own |= {f"{n}.{k}": t for n, part in enumerate(stored) for k, t in part.tensors().items()}
        known = weight is not None and not nn.parameter.is_lazy(weight)
        dtype = stored[0].dtype if stored else weight.dtype if known else torch.float32
        values = sum(bias.numel() for bias in biases)
        was_cast = any(not entry.is_quantized for entry in plans_of(layer).values())
        first = next((other for other in self.holders[id(weight)] if other in self.layers), None)
        return LayerPlan(
            reason=reason,
            module=name,
            weight=attribute,
            type=original_class(layer).__name__,
            shape=tuple(weight.shape) if known else (),
            dtype=dtype,
            out_axes=kind.out_axes,
            in_axis=kind.in_axis,
            batch_dims=kind.batch_dims,
            tied_to=first if known else None,
            bias_values=values,
            bias_bytes=values * dtype.itemsize if was_cast else _nbytes(biases),
            held_bytes=_nbytes([*self._new(own).values(), *biases]),
        )
