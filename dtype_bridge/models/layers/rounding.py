"""From a layer's weight to what is stored for it. `rounded` is the one place that rounds one."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import suggest_memory_format
from dtype_bridge.dtypes.errors import ArgumentError, naming
from dtype_bridge.models.layers.activations import fixed_scales, rotated
from dtype_bridge.models.layers.changes import RoundedWeight
from dtype_bridge.models.layers.smoothing import Smoothing
from dtype_bridge.models.plans.entries import LayerPlan, Range, Target
from dtype_bridge.models.plans.inventory import Survey
from dtype_bridge.plumbing.module_names import joined, shown
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.gptq import HEADROOM
from dtype_bridge.tensors.schemes import Scheme, can_be_static
from dtype_bridge.tensors.views.joining import cat, stack


def extremes(values: Tensor, dtype: Target | None = None, what: str = "weights") -> Range:
    """Returns the least and the greatest value. They must be finite in `dtype`, or in float32."""
    if values.is_meta or values.numel() == 0:
        return 0.0, 0.0
    low, high = map(float, torch.aminmax(values.detach()))
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
    if not max(-low, high) <= torch.finfo(dtype).max:
        raise ArgumentError(f"Its {what} span {low:g} to {high:g}, which is not finite in {dtype}.")
    return low, high


def _as_held(values: Tensor, entry: LayerPlan) -> Tensor:
    """Returns a weight, or some of a stack's experts, as they are quantized."""
    if entry.rotate is not None:
        return rotated(values.float(), entry.rotate, entry.in_axis).contiguous()
    return values.reshape(entry.held_shape) if entry.held_groups > 1 else values


def _by_groups(values: Tensor, entry: LayerPlan, hessian: Tensor) -> QuantizedTensor:
    """Runs GPTQ on each group of a transposed convolution, with that group's inputs."""
    size = values.shape[1]
    row_axes = (0, *range(2, values.dim() - 1))
    groups = []
    for index, group in enumerate(values):
        own = slice(index * size, (index + 1) * size)
        groups.append(quantize(group, entry.scheme, row_axes, hessian=hessian[own, own]))
    return stack(groups)


class SharedRanges:
    """The range that the one tensor-level scale of each group has to cover."""

    def __init__(self, layers: Mapping[str, LayerPlan], values: Callable[[str], Tensor]) -> None:
        self._layers = layers
        self._values = values
        self._members: dict[str | None, list[str]] = {}
        self._ranges: dict[str, Range] = {}
        for name, entry in layers.items():
            self._members.setdefault(entry.group, []).append(name)

    def of(self, name: str) -> Range | None:
        entry = self._layers[name]
        has_tensor_scale = isinstance(entry.scheme, Scheme) and can_be_static(entry.scheme)
        if entry.group is None or not has_tensor_scale:
            return None
        if entry.group not in self._ranges:
            spans = []
            for member in self._members[entry.group]:
                with naming(shown(member)):
                    spans.append(extremes(_as_held(self._values(member), self._layers[member])))
            self._ranges[entry.group] = min(low for low, _ in spans), max(high for _, high in spans)
        return self._ranges[entry.group]


def rounded(
    values: Tensor,
    entry: LayerPlan,
    shared: Range | None,
    hessian: Tensor | None = None,
    headroom: bool = False,
) -> QuantizedTensor:
    """Quantizes a weight as its entry says, by GPTQ if it is given a Hessian.

    `shared` is the range of the layer's group. `headroom` raises the group's global scale, as GPTQ
    needs.
    """
    scheme, rule = entry.scheme, entry.scale_rule
    assert isinstance(scheme, Scheme)
    extremes(values)  # Refuses NaN and infinity.
    fixed: dict[str, Any] = {}
    if shared is not None:
        fixed = fixed_scales(scheme, shared, None if scheme.block else rule)
    if headroom and "global_scale" in fixed:
        fixed["global_scale"] *= HEADROOM
    held_values = _as_held(values, entry)
    if hessian is not None and entry.held_groups > 1:
        return _by_groups(held_values, entry, hessian)
    if hessian is not None:
        hessian = rotated(rotated(hessian, entry.rotate), entry.rotate, axis=-2)
    axis = entry.axis(scheme)
    q = quantize(
        held_values, scheme, axis, rule, batch_dims=entry.batch_dims, hessian=hessian, **fixed
    )
    return q._with(dtype=values.dtype)


class WeightRounder:
    """Rounds the weights of a model's layers, and changes nothing in the model."""

    def __init__(
        self,
        survey: Survey,
        layers: Mapping[str, LayerPlan],
        headroom: bool = False,
        smoothing: Smoothing | None = None,
    ) -> None:
        self._survey = survey
        self._layers = layers
        self._headroom = headroom
        self._smoothing = smoothing or Smoothing()
        self._shared = SharedRanges(layers, self._values)
        self._by_gptq: dict[str, list[QuantizedTensor]] = defaultdict(list)

    def _values(self, name: str) -> Tensor:
        entry = self._layers[name]
        values = self._survey.tensors(self._survey.layer(name)).ordinary(entry.weight)
        return self._smoothing.applied(joined(entry.module, entry.weight), values)

    def run_gptq(self, name: str, hessian: Tensor, experts: slice) -> None:
        """Quantizes a weight, or the next experts of a stack, and keeps the result."""
        shared = self._shared.of(name)
        with naming(shown(name)):
            values = self._values(name)[experts]
            q = rounded(values, self._layers[name], shared, hessian, self._headroom)
        self._by_gptq[name].append(q)

    def _quantized(self, name: str, values: Tensor) -> QuantizedTensor:
        pieces = self._by_gptq.get(name)
        if not pieces:
            return rounded(values, self._layers[name], self._shared.of(name), None, self._headroom)
        if len(pieces) > 1:
            pieces[:] = [cat(pieces)]
        return pieces[0]

    def _check_parameters_fit(self, name: str, values: Tensor) -> None:
        """A plain dtype casts all of the layer's parameters, on installation."""
        entry, layer = self._layers[name], self._survey.layer(name)
        extremes(values, entry.scheme)
        for key, other in layer.named_parameters(recurse=False):
            if other.is_floating_point() and key != entry.weight:
                extremes(self._survey.tensors(layer)[key], entry.scheme, f"{key} values")

    def __call__(self, name: str) -> RoundedWeight:
        entry = self._layers[name]
        self._shared.of(name)  # Its errors name the member of the group that is at fault.
        q = None
        with naming(shown(name)):
            values = self._values(name)
            if entry.is_quantized:
                q = self._quantized(name, values)
            else:
                self._check_parameters_fit(name, values)
        input_scales = {}
        if entry.activations and entry.is_static and entry.input_range:
            input_scales = fixed_scales(entry.activations, entry.input_range)
        return RoundedWeight(
            q,
            dtype=self._survey.layers[name].dtype,
            device=values.device,
            input_scales=input_scales,
            memory_format=suggest_memory_format(values),
        )
