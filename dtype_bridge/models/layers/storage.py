"""The modules that hold a converted layer's codes and scales, and where the layer keeps them."""

import json
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import (
    ModuleWithStorageHooks,
    buffers_of,
    children_of,
    is_exporting,
    parameters_of,
    suggest_memory_format,
)
from dtype_bridge.models.plans.entries import LayerPlan, grouped_shape
from dtype_bridge.tensors.base import TENSORS, Links, tensors_of
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.rounding.hadamard import hadamard
from dtype_bridge.tensors.schemes import Scheme, to_fields
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import as_bytes, format_of, holder
from dtype_bridge.tensors.views.shapes import retiled, tiling_of

PLANS = "_dtype_bridge_plans"  # The attribute of a converted layer: weight -> LayerPlan.
SCALES = "stored_operator_scales"  # The buffer of a module that has quantized operators.
KV_CACHE = "stored_kv_cache"  # The child of an attention module that has its cache's scales.
_TILES = "_128x4"  # Ends the name of a buffer of swizzled scales.
_SCHEME = "scheme"  # The key in a state dict of the scheme's fields, as the bytes of their JSON.
# Of the state dict. Version 2 added the scheme, 3 swizzled scales, and 4 rotations and KV caches.
_STATE_VERSION = 4


def slot(name: str) -> str:
    """Returns the name of the child that stores a weight, or its `input_slot`."""
    return f"stored_{name}"


def input_slot(weight: str) -> str:
    """Returns the name under which the static scales of this weight's input are stored."""
    return "input" if weight == "weight" else f"{weight}_input"


def plans_of(layer: nn.Module) -> dict[str, LayerPlan]:
    return vars(layer).get(PLANS, {})


def held(layer: nn.Module, weight: str) -> "nn.Parameter | StoredWeight | None":
    """Returns the weight as the layer holds it, or None if the layer computes it."""
    stored = children_of(layer).get(slot(weight))
    return stored if isinstance(stored, StoredWeight) else parameters_of(layer).get(weight)


class Stored(ModuleWithStorageHooks, state_version=_STATE_VERSION):
    """Buffers whose bits `.half()` and its kin leave alone. Those change `dtype` instead."""

    scheme: Scheme | None = None

    def __init__(self, dtype: torch.dtype, scheme: Scheme | None = None, **buffers: Tensor) -> None:
        super().__init__()
        self.dtype = dtype
        self.scheme = scheme
        self.trainable = True  # Whether the weight that `restore` makes requires a gradient.
        for name, tensor in buffers.items():
            self.register_buffer(name, as_bytes(tensor))

    def tensors(self) -> dict[str, Any]:
        return dict(buffers_of(self))

    def forward(self, *unused: Any) -> Any:
        """Layers read their tensors through this, which is when an offloading hook brings them."""
        return self.tensors()

    # accelerate offloads what a module itself lists as parameters. To the model they stay buffers,
    # which optimizers and requires_grad_() pass over.
    def named_parameters(self, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[Any]:
        return super().named_buffers(prefix, *args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return iter(())

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self

    def transform_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        device = next((t.device for t in buffers_of(self).values() if t is not None), "cpu")
        probe = function(torch.empty(0, dtype=self.dtype, device=device))
        self.dtype = probe.dtype

        def moved(tensor: Tensor) -> Tensor:
            result = function(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(probe.device)

        super().transform_tensors(moved)

    def _scheme_text(self) -> str:
        return json.dumps(self.scheme and to_fields(self.scheme))

    def save_tensors(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super().save_tensors(state, prefix, keep_vars)
        if self.scheme is not None and not is_exporting():
            text = list(self._scheme_text().encode())
            state[prefix + _SCHEME] = torch.tensor(text, dtype=torch.uint8, device="cpu")

    def load_tensors(self, state: dict[str, Any], prefix: str, *report: Any) -> None:
        """Loads all of the tensors or none, since half of another scheme's would fit."""
        given = {key[len(prefix) :]: t for key, t in state.items() if key.startswith(prefix)}
        metadata, *_, errors = report
        given_scheme = given.pop(_SCHEME, None)
        theirs = _summary(given)
        ours = _summary(self.tensors())
        if theirs == ours and given_scheme is not None and self.scheme is not None:
            theirs = bytes(given_scheme.tolist()).decode(errors="replace")
            ours = self._scheme_text()
        if metadata.get("version", 1) > _STATE_VERSION:
            errors.append(f"{prefix[:-1]} was stored by a later dtype_bridge. Upgrade it.")
        elif given and theirs != ours:
            errors.append(
                f"{prefix[:-1]} holds {ours}, but the state dict has {theirs}. "
                "Convert the model with the plan that the state dict was made with."
            )
        else:
            tensors = {prefix + name: tensor for name, tensor in given.items()}
            super().load_tensors(tensors, prefix, *report)


def _summary(tensors: dict[str, Tensor]) -> str:
    return ", ".join(f"{name} ({t.dtype}, {list(t.shape)})" for name, t in sorted(tensors.items()))


class StoredWeight(Stored):
    """One quantized weight. Tied layers share this module, so that moving them keeps the tie."""

    scheme: Scheme

    rotate: int | None = None  # The codes are of the weight after this rotation.
    rotated_axis = -1
    groups = 1  # As `LayerPlan.held_groups`.
    memory_format = "contiguous_format"  # The name of the original's. The codes have their own.

    def __init__(self, q: QuantizedTensor, entry: LayerPlan) -> None:
        """It holds the layout that the layer's kernel reads, so no second copy can go stale."""
        swizzled = entry.is_swizzled
        q = retiled(q, q.ndim - 2 if swizzled else None)
        # Low-precision tensors are kept as bytes, so their names say what they hold.
        element = format_of(q.scheme.element)
        scale = format_of(q.scheme.scale)
        scale_name = f"scale_{scale.name}{_TILES if swizzled else ''}"
        names = f"data_{element.name}", scale_name, *TENSORS[2:]
        pairs = zip(names, tensors_of(q), strict=True)
        super().__init__(q.dtype, q.scheme, **{name: t for name, t in pairs if t is not None})
        self.names = names
        self.shape = entry.shape
        self.axis = q.axis
        self.rotate, self.rotated_axis, self.groups = entry.rotate, entry.in_axis, entry.held_groups

    def note_memory_format(self, memory_format: torch.memory_format) -> None:
        self.memory_format = str(memory_format).removeprefix("torch.")  # pickle takes no format.

    def transform_tensors(self, function: Callable[[Tensor], Tensor]) -> None:
        """`to(memory_format=...)` shows in what it does to a sample."""
        super().transform_tensors(function)
        if len(self.shape) in (4, 5):
            sample = torch.empty(
                [2] * len(self.shape), memory_format=getattr(torch, self.memory_format)
            )
            self.note_memory_format(suggest_memory_format(function(sample)))

    def _scheme_text(self) -> str:
        rotation = {} if self.rotate is None else {"rotate": self.rotate}
        return json.dumps(to_fields(self.scheme) | rotation)

    @property
    def _scale_name(self) -> str:
        return self.names[1]

    @property
    def swizzled(self) -> bool:
        return self._scale_name.endswith(_TILES)

    def load_tensors(self, state: dict[str, Any], prefix: str, *report: Any) -> None:
        """The scales may come in the other layout: from an earlier version, or another plan."""
        own_name = prefix + self._scale_name
        other_name = own_name.removesuffix(_TILES) if self.swizzled else own_name + _TILES
        if other_name in state and can_swizzle(self.scheme):
            own, scale = self.quantized(), state[other_name]
            other_shape = own._layout().scale_shape(not self.swizzled)
            if scale.dtype == torch.uint8 and scale.shape == other_shape:
                given = own._with(scale=state.pop(other_name), swizzled=not self.swizzled)
                state[own_name] = retiled(given, tiling_of(own)).scale
        super().load_tensors(state, prefix, *report)

    def quantized(self, dtype: torch.dtype | None = None) -> QuantizedTensor:
        buffers = buffers_of(self)
        data, scale, global_scale, zero_point = [buffers.get(name) for name in self.names]
        assert data is not None and scale is not None
        element = holder(format_of(self.scheme.element))
        shape = torch.Size(grouped_shape(self.shape, self.groups))
        spec = QuantizedSpec(self.scheme, shape, self.axis, dtype or self.dtype, self.swizzled)
        formats = getattr(torch, self.memory_format), torch.contiguous_format
        links = Links(source_formats=formats) if len(shape) > 3 else None
        scale = scale.view(holder(format_of(self.scheme.scale)))
        zero_point = None if zero_point is None else zero_point.view(element)
        return assembled(spec, data.view(element), scale, global_scale, zero_point, links)

    def forward(self, dtype: torch.dtype | None = None) -> QuantizedTensor:
        return self.quantized(dtype)

    def values(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the dequantized weight as the ordinary layer would hold it."""
        dtype = dtype or self.dtype
        if self.rotate is not None:
            rotated = self.forward().dequantize(torch.promote_types(dtype, torch.float32))
            return hadamard(rotated, self.rotate, self.rotated_axis).to(dtype).contiguous()
        values = self.forward().dequantize(dtype).reshape(self.shape)
        return values.contiguous(memory_format=getattr(torch, self.memory_format))

    def extra_repr(self) -> str:
        return f"{self.scheme}, shape={self.shape}"
