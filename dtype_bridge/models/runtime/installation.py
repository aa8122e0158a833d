"""Turns one layer into its converted form, and back."""

from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.derived import Derived, derived, original_class
from dtype_bridge.models.plans.entries import LayerPlan, Range
from dtype_bridge.models.plans.survey import held
from dtype_bridge.models.runtime.activations import fixed_scales
from dtype_bridge.models.runtime.layers import Converted, slot
from dtype_bridge.models.stored import Stored, StoredWeight
from dtype_bridge.tensors.casts import cast
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.schemes import Scheme

Parts = dict[str, Stored]  # A layer's new children, by the names that `slot` takes.


def _per_channel(values: Tensor, entry: LayerPlan) -> Tensor:
    return values.view([-1 if n == entry.out_axes[0] else 1 for n in range(len(entry.shape))])


def values_of(layer: nn.Module, weight: str) -> Tensor:
    """The weight that the ordinary layer would hold."""
    found, norm = held(layer, weight), layer._modules.get(slot("norm"))
    if not isinstance(found, StoredWeight):
        stored = layer._modules.get(slot(weight))
        return found.detach().to(stored.dtype if isinstance(stored, Stored) else found.dtype)
    if not isinstance(norm, Stored) or not isinstance(layer, Converted):
        return found.quantized().dequantize()
    gain = _per_channel(norm.tensors()["gain"], layer.planned)
    folded = found.quantized().dequantize(torch.float32)
    return torch.where(gain == 0, 0, folded / gain).to(found.dtype)


def folded(layer: Any, entry: LayerPlan, norm: Any) -> tuple[Tensor, Parts]:
    """The values to store, and if a batch norm is folded in, its gain and the new bias."""
    values = values_of(layer, entry.weight)
    if norm is None or not entry.is_quantized:
        return values, {}
    mean, variance, scale, shift, bias = [
        default if tensor is None else tensor.detach().float()
        for tensor, default in [
            (norm.running_mean, 0), (norm.running_var, 1), (norm.weight, 1), (norm.bias, 0),
            (layer.bias, 0),
        ]
    ]  # fmt: skip
    gain = scale / (variance + norm.eps).sqrt()
    part = Stored(values.dtype, gain=gain, bias=(bias - mean) * gain + shift)
    return values * _per_channel(gain, entry), {"norm": part}


def extremes(values: Tensor, entry: LayerPlan) -> Range:
    """The least and greatest weight, checked against what the target holds."""
    if values.is_meta or values.numel() == 0:
        return 0.0, 0.0
    low, high = map(float, torch.aminmax(values))
    dtype = entry.scheme if isinstance(entry.scheme, torch.dtype) else torch.float32
    if not max(-low, high) <= torch.finfo(dtype).max:
        raise ArgumentError(
            f"Its weights span {low:g} to {high:g}, which is not finite in {dtype}."
        )
    return low, high


def weight_part(
    values: Tensor, entry: LayerPlan, dtype: torch.dtype, shared: Range | None
) -> Stored:
    """`shared` is the range of the layer's group, if it has one."""
    scheme, rule = entry.scheme, entry.scale_rule
    if not isinstance(scheme, Scheme):
        return Stored(dtype)
    fixed = {} if shared is None else fixed_scales(scheme, shared, None if scheme.block else rule)
    part = StoredWeight(quantize(values, scheme, entry.axis(scheme), rule, **fixed))  # type: ignore[arg-type]
    part.dtype = dtype
    return part


def input_part(entry: LayerPlan, like: Tensor) -> Parts:
    if not (entry.activations and entry.is_static and entry.input_range):
        return {}
    fixed = fixed_scales(entry.activations, entry.input_range)
    return {"input": Stored(like.dtype, **fixed).to(like.device)}


def _cast_parameters(layer: nn.Module, dtype: torch.dtype) -> None:
    for parameter in layer.parameters(recurse=False):
        if parameter.is_floating_point():
            parameter.grad = None
            parameter.data = cast(parameter.data, dtype)


def install(layer: nn.Module, entry: LayerPlan, parts: Parts) -> None:
    """The layer is ordinary, or this is another of its weights."""
    quantized = set(getattr(layer, "quantized_weights", ()))
    if isinstance(entry.scheme, torch.dtype):
        _cast_parameters(layer, entry.scheme)
    else:
        # The name keeps its place, so that `restore` gives the parameters in their old order.
        old, layer._parameters[entry.weight] = layer._parameters.get(entry.weight), None
        if old is not None:
            parts[entry.weight].trainable = old.requires_grad
        quantized.add(entry.weight)
    layer._modules.update({slot(name): part for name, part in parts.items()})
    vars(layer)["planned"] = entry
    layer.__class__ = derived(Converted, original_class(layer), *sorted(quantized))


def uninstall(layer: Converted, weights: dict[str, nn.Parameter | None]) -> None:
    """`weights` replaces the quantized ones."""
    if not layer.planned.is_quantized:
        _cast_parameters(layer, layer._part(layer.planned.weight).dtype)
    layer._parameters.update(weights)
    for name, child in list(layer._modules.items()):
        if isinstance(child, Stored):
            del layer._modules[name]
    revert(layer, "planned")


def revert(module: Derived, *attributes: str) -> None:
    module.__class__ = original_class(module)  # type: ignore[assignment]
    for name in attributes:
        vars(module).pop(name, None)
