"""From a layer's weight to what is stored for it. `rounded` is the one place that rounds one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge._compat.torch import children_of
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.plans.entries import LayerPlan, Range, can_be_static, naming, shown
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.models.runtime.activations import fixed_scales
from dtype_bridge.models.stored import Stored, StoredWeight, held, input_slot, plans_of, slot
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.gptq import HEADROOM
from dtype_bridge.tensors.schemes import Scheme

Parts = dict[str, Stored]  # A layer's new children, by the names that `slot` takes.


def extremes(values: Tensor, dtype: Any = None, what: str = "weights") -> Range:
    """The least and the greatest value, which must be finite in a plain dtype or in float32."""
    if values.is_meta or values.numel() == 0:
        return 0.0, 0.0
    low, high = map(float, torch.aminmax(values.detach()))
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
    if not max(-low, high) <= torch.finfo(dtype).max:
        raise ArgumentError(f"Its {what} span {low:g} to {high:g}, which is not finite in {dtype}.")
    return low, high


class SharedRanges:
    """The range that the one tensor-level scale of each group has to cover."""

    def __init__(self, layers: Mapping[str, LayerPlan], values: Callable[[str], Tensor]) -> None:
        self._layers, self._values = layers, values
        self._members: dict[str | None, list[str]] = {}
        self._found: dict[str, Range] = {}
        for name, entry in layers.items():
            self._members.setdefault(entry.group, []).append(name)

    def of(self, name: str) -> Range | None:
        entry = self._layers[name]
        if entry.group is None or not (
            isinstance(entry.scheme, Scheme) and can_be_static(entry.scheme)
        ):
            return None
        if entry.group not in self._found:
            spans = []
            for member in self._members[entry.group]:
                with naming(shown(member)):
                    spans.append(extremes(self._values(member)))
            self._found[entry.group] = min(low for low, _ in spans), max(high for _, high in spans)
        return self._found[entry.group]


def rounded(
    values: Tensor, entry: LayerPlan, shared: Range | None, hessian: Tensor | None = None,
    headroom: bool = False,
) -> QuantizedTensor:  # fmt: skip
    """`shared` is the range of the layer's group. `headroom` is for groups that have Hessians."""
    scheme, rule = entry.scheme, entry.scale_rule
    assert isinstance(scheme, Scheme)
    extremes(values)
    fixed: Any = (
        {} if shared is None else fixed_scales(scheme, shared, None if scheme.block else rule)
    )
    if headroom and "global_scale" in fixed:
        fixed["global_scale"] *= HEADROOM
    axis = entry.axis(scheme)
    return quantize(
        values, scheme, axis, rule, batch_dims=entry.batch_dims, hessian=hessian, **fixed
    )


def _per_channel(values: Tensor, entry: LayerPlan) -> Tensor:
    return values.view([-1 if n == entry.out_axes[0] else 1 for n in range(len(entry.shape))])


def values_of(layer: nn.Module, weight: str) -> Tensor:
    """The weight that the ordinary layer would hold."""
    found, norm = held(layer, weight), children_of(layer).get(slot("norm"))
    if not isinstance(found, StoredWeight):
        stored = children_of(layer).get(slot(weight))
        return found.detach().to(stored.dtype if isinstance(stored, Stored) else found.dtype)
    if not isinstance(norm, Stored):
        return found.forward().dequantize()
    gain = _per_channel(norm.forward()["gain"], plans_of(layer)[weight])
    return torch.where(gain == 0, 0, found.forward().dequantize(torch.float32) / gain).to(
        found.dtype
    )


def _folded(layer: Any, entry: LayerPlan, norm: Any) -> tuple[Tensor, Parts]:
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


class PartMaker:
    """Makes the parts of a model's layers, and changes nothing in the model."""

    def __init__(
        self, survey: Survey, layers: Mapping[str, LayerPlan], headroom: bool = False
    ) -> None:
        self._survey, self._layers, self._headroom = survey, layers, headroom
        self._shared = SharedRanges(layers, lambda name: self._values(name)[0])

    def _values(self, name: str) -> tuple[Tensor, Parts]:
        entry = self._layers[name]
        norm = None if entry.norm is None else self._survey.modules.get(entry.norm)
        return _folded(self._survey.layer(name), entry, norm)

    def __call__(self, name: str, hessian: Tensor | None = None) -> Parts:
        entry, dtype, shared = (
            self._layers[name],
            self._survey.layers[name].dtype,
            self._shared.of(name),
        )
        with naming(shown(name)):
            values, parts = self._values(name)
            if entry.is_quantized:
                q = rounded(values, entry, shared, hessian, self._headroom)
                parts[entry.weight] = StoredWeight(q._with(dtype=dtype), entry.is_swizzled)
            else:
                extremes(values, entry.scheme)
                for key, other in self._survey.layer(name).named_parameters(recurse=False):
                    if other.is_floating_point() and key != entry.weight:
                        extremes(other, entry.scheme, f"{key} values")
                parts[entry.weight] = Stored(dtype)
        if entry.activations and entry.is_static and entry.input_range:
            fixed = fixed_scales(entry.activations, entry.input_range)
            part = Stored(values.dtype, entry.activations, **fixed)
            parts[input_slot(entry.weight)] = part.to(values.device)
        return parts
