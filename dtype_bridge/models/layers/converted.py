"""The classes of converted layers, and what their forward passes do."""

import functools
import typing
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from dtype_bridge._compat.torch import (
    CHILDREN,
    PARAMETERS,
    before_loading_state,
    children_of,
    is_jit_tracing,
    is_read_by_a_forward,
    parameters_of,
)
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.layers import experts, migrations
from dtype_bridge.models.layers.activations import autocast_dtype, dequantized, input_axis, rotated
from dtype_bridge.models.layers.kinds import EMBEDDING, Bind, is_stock, listed_kind
from dtype_bridge.models.layers.lazy_weight import guarded
from dtype_bridge.models.layers.storage import PLANS, input_slot, slot
from dtype_bridge.models.plans.entries import LayerPlan, shown, target_name
from dtype_bridge.models.static.replay import PathError
from dtype_bridge.models.subclasses import Derived
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.views.slicing import gathered


def _input(layer: "Converted", entry: LayerPlan, x: Tensor) -> Operand:
    """Returns the input, rotated and quantized if the plan says so."""
    if entry.rotate is not None:
        x = rotated(x, entry.rotate)
    if entry.activations is None:
        return x
    fixed = children_of(layer).get(slot(input_slot(entry.weight)))
    if fixed is None and entry.is_static:
        raise PathError(
            f"{shown(entry.module)} was called, but calibration never reached it, so its input "
            "has no scale. Calibrate on batches that take this path, or skip the layer."
        )
    spatial_axes = len(entry.shape) - entry.batch_dims - 2
    axis = input_axis(entry.activations, spatial_axes)
    static_scales = {} if fixed is None else fixed.forward()
    return quantize(x, entry.activations, axis, **static_scales)


def _weight(layer: "Converted", entry: LayerPlan, dtype: torch.dtype) -> Operand:
    if not entry.is_quantized:
        return typing.cast(Tensor, parameters_of(layer)[entry.weight]).to(dtype)
    stored = children_of(layer)[slot(entry.weight)]
    return stored.forward(dtype) if stored.groups == 1 else stored.values(dtype)


def _dtypes(entry: LayerPlan, x: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """Returns the dtype to compute in, and that of the output."""
    if not x.is_floating_point():
        raise ArgumentError(f"{shown(entry.module)} takes floating inputs, not {x.dtype}.")
    autocast = autocast_dtype(x)
    return autocast or entry.compute or x.dtype, autocast or x.dtype


def _product(bind: Bind, layer: "Converted", x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The forward pass of a linear layer or a convolution."""
    entry = layer._dtype_bridge_plans["weight"]
    dtype, out_dtype = _dtypes(entry, x)
    if x.dtype != dtype:  # Comparing costs less than a call of `to` that does nothing.
        x = x.to(dtype)
    x, operator = bind(layer, x, *args, **kwargs)
    operand = _input(layer, entry, x)
    w = _weight(layer, entry, dtype)
    y = operator(operand, w, layer.bias)
    assert isinstance(y, Tensor)
    if not entry.fuse and torch.compiler.is_compiling():
        y = y.view_as(y)  # No pattern of fusion.py matches across this.
    return y if y.dtype == out_dtype else y.to(out_dtype)


def _expert_product(layer: "Converted", name: str, x: Tensor, offsets: Tensor) -> Tensor:
    entry = layer._dtype_bridge_plans.get(name)
    if entry is None:  # A checkpoint may hold one of the two stacks unquantized.
        (other,) = layer._dtype_bridge_plans.values()
        entry = replace(other, weight=name, scheme=None, activations=None)
    dtype, out_dtype = _dtypes(entry, x)
    operand = _input(layer, entry, x.to(dtype))
    w = _weight(layer, entry, dtype)
    return experts.product(layer, name, entry.in_axis, operand, w, offsets).to(out_dtype)


def _experts(layer: "Converted", *args: Any, **kwargs: Any) -> Tensor:
    multiply = functools.partial(_expert_product, layer)
    return experts.run_experts(typing.cast(experts.Experts, layer), multiply, *args, **kwargs)


def _look_up(layer: "Converted", indices: Tensor) -> Tensor:
    """The forward pass of an embedding. Where it can, it dequantizes only the rows asked for."""
    stored = children_of(layer)[slot("weight")]
    if not layer._dtype_bridge_plans["weight"].is_quantized:
        table = typing.cast(nn.Embedding, layer)
        weight = typing.cast(Tensor, parameters_of(layer)["weight"])
        options = {"scale_grad_by_freq": table.scale_grad_by_freq, "sparse": table.sparse}
        return functional.embedding(indices, weight, table.padding_idx, **options).to(stored.dtype)
    q = stored.forward()
    if axes_of(q.axis)[-1] != 1:
        return functional.embedding(indices, q.dequantize())
    rows = gathered(q, 0, indices.reshape(-1)).dequantize()
    return rows.view(*indices.shape, q.shape[1])


def _own_forward(layer: "Converted", *args: Any, **kwargs: Any) -> Any:
    """Runs the forward of the layer's own class, which reads weights as the original held them."""
    entry = next(iter(layer._dtype_bridge_plans.values()))
    if args and isinstance(args[0], Tensor):
        x = rotated(dequantized(_input(layer, entry, args[0])), entry.rotate)
        args = (x, *args[1:])
    return super(Converted, layer).forward(*args, **kwargs)


def _attribute_of_cast_layer(layer: "Converted", name: str) -> Any:
    """Gives a forward pass the parameters of a layer in a plain dtype in the dtype that they had.

    A parent may multiply by them, or cast its activations to their dtype. Outside a forward pass
    they are the Parameters themselves, which optimizers and loaders need.
    """
    value = super(Converted, layer).__getattr__(name)
    if not (
        isinstance(value, nn.Parameter) and value.is_floating_point() and is_read_by_a_forward()
    ):
        return value
    weight = next(iter(layer._dtype_bridge_plans))
    dtype = children_of(layer)[slot(weight)].dtype
    return value if value.dtype == dtype else guarded(value.to(dtype))


def _stand_in(base: type[nn.Module]) -> Callable[..., Tensor] | None:
    """Returns what runs in place of the class's own forward, if we know what that computes."""
    kind = listed_kind(base)
    if not is_stock(base):
        return None
    if kind is None or kind.batch_dims:
        return _experts
    if kind is EMBEDDING:
        return _look_up
    assert kind.bind is not None
    return functools.partial(_product, kind.bind)


class Converted(Derived):
    """A layer with low-precision weights. Reading a quantized weight dequantizes it."""

    _dtype_bridge_forward: ClassVar[tuple[Callable[..., Tensor] | None]]  # A tuple is not bound.
    _dtype_bridge_plans: dict[str, LayerPlan]

    @classmethod
    def _dtype_bridge_members(cls, base: type[nn.Module], *quantized: str) -> dict[str, Any]:
        def reader(name: str) -> property:
            def read(layer: Converted) -> Tensor:
                return guarded(children_of(layer)[slot(name)].values())

            return property(read)

        members: dict[str, Any] = {
            "__name__": f"Converted{base.__name__}",
            "_dtype_bridge_forward": (_stand_in(base),),
        }
        if not quantized:
            members["__getattr__"] = _attribute_of_cast_layer
        members |= before_loading_state(base, migrations.unfold_state)
        return members | {name: reader(name) for name in quantized}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get(PLANS, ()) and self._dtype_bridge_plans[name].is_quantized:
            raise ArgumentError(
                f"{name} is quantized and cannot be set. Call models.restore first."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if PLANS not in state:  # Version 1 kept one entry for all of a layer's weights.
            entry, children = state.pop("planned"), state[CHILDREN]
            weights = [name for name in state[PARAMETERS] if slot(name) in children]
            state[PLANS] = {name: replace(entry, weight=name) for name in weights}
        super().__setstate__(state)
        migrations.unfold_pickled(self)

    def extra_repr(self) -> str:
        entry = next(iter(self._dtype_bridge_plans.values()))
        parts = [super().extra_repr(), f"scheme={entry.scheme and target_name(entry.scheme)}"]
        if entry.activations:
            parts.append(f"activations={entry.activations}")
        return ", ".join(filter(None, parts))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and is_jit_tracing():
            raise ArgumentError(
                "torch.jit.trace cannot record a converted layer. Use torch.export."
            )
        (stand_in,) = self._dtype_bridge_forward
        if stand_in is not None and not args:
            keyword = "input" if "input" in kwargs else "x"
            if keyword in kwargs:
                args = (kwargs.pop(keyword),)
        if stand_in is None or not (args and isinstance(args[0], Tensor)):
            return _own_forward(self, *args, **kwargs)
        if args[0].is_nested:  # nn.TransformerEncoder makes these from padded batches.
            return torch.nested.as_nested_tensor([self.forward(x) for x in args[0].unbind()])
        return stand_in(self, *args, **kwargs)
