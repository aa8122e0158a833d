"""From a layer's weight to what is stored for it. `rounded` is the one place that rounds one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, naming
from dtype_bridge.models.layers.activations import fixed_scales, rotated
from dtype_bridge.models.plans.entries import LayerPlan, Range, Target
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.rounding.gptq import HEADROOM
from dtype_bridge.tensors.schemes import Scheme, can_be_static
from dtype_bridge.tensors.views.joining import stack


def extremes(values: Tensor, dtype: Target | None = None, what: str = "weights") -> Range:
    """Returns the least and the greatest value, or zeros for a meta or an empty tensor.

    Raises unless they are finite in `dtype`, or in float32 if that is no plain dtype. The error
    calls them `what`.
    """
    if values.is_meta or values.numel() == 0:
        return 0.0, 0.0
    low, high = map(float, torch.aminmax(values.detach()))
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
    if not max(-low, high) <= torch.finfo(dtype).max:  # Written so that NaN fails too.
        raise ArgumentError(f"Its {what} span {low:g} to {high:g}, which is not finite in {dtype}.")
    return low, high


def _rotated_or_grouped(values: Tensor, entry: LayerPlan) -> Tensor:
    """Returns a weight, or some experts, in the form that is quantized. Most are unchanged.

    A rotated layer's gets its Hadamard transform. A grouped transposed convolution with a scale for
    each row gets its groups split off as a first axis.
    """
    if entry.rotate is not None:
        return rotated(values.float(), entry.rotate, entry.in_axis).contiguous()
    return values.reshape(entry.held_shape) if entry.held_groups > 1 else values


def _gptq_by_group(values: Tensor, entry: LayerPlan, hessian: Tensor) -> QuantizedTensor:
    """Runs GPTQ on each group of a transposed convolution, with that group's inputs.

    `values` is [groups, inputs per group, outputs per group, *kernel].
    """
    inputs_per_group = values.shape[1]
    # A group is [inputs, outputs, *kernel], and a row is all of it but the outputs' axis.
    row_axes = (0, *range(2, values.dim() - 1))
    groups = []
    for index, group in enumerate(values):
        own_inputs = slice(index * inputs_per_group, (index + 1) * inputs_per_group)
        own_hessian = hessian[own_inputs, own_inputs]
        groups.append(quantize(group, entry.scheme, row_axes, hessian=own_hessian))
    return stack(groups)


class SharedRanges:
    """The range of the weights in each group of layers that share one tensor-level scale.

    `values` reads a layer's weight, given its name in the plan.
    """

    def __init__(self, layers: Mapping[str, LayerPlan], values: Callable[[str], Tensor]) -> None:
        self._layers = layers
        self._values = values
        self._members: dict[str | None, list[str]] = {}
        self._ranges: dict[str, Range] = {}
        for name, entry in layers.items():
            self._members.setdefault(entry.group, []).append(name)

    def members(self, name: str) -> list[str]:
        """Returns the layers of this layer's group. Those with no group count as one."""
        return self._members[self._layers[name].group]

    def _measure(self, group: str) -> Range:
        """Reads the group's weights one by one, and returns their least and greatest value."""
        spans = []
        for member in self._members[group]:
            with naming(shown(member)):  # An error then starts with the layer's name.
                entry = self._layers[member]
                # The weight is given no name, so that it is freed before the next is read.
                spans.append(extremes(_rotated_or_grouped(self._values(member), entry)))
        lows, highs = zip(*spans, strict=True)
        return min(lows), max(highs)

    def of(self, name: str) -> Range | None:
        """Returns the range of a layer's group, or None if it shares no scale.

        The range is the least and the greatest of all the group's weights, after any rotation. It
        is computed once for each group.
        """
        entry = self._layers[name]
        # `can_be_static` says that a scheme has a scale for the whole tensor, as FP8 and NVFP4 do.
        has_tensor_scale = isinstance(entry.scheme, Scheme) and can_be_static(entry.scheme)
        if entry.group is None or not has_tensor_scale:
            return None
        if entry.group not in self._ranges:
            self._ranges[entry.group] = self._measure(entry.group)
        return self._ranges[entry.group]


def _shared_scale_arguments(
    scheme: Scheme, rule: str | None, shared: Range | None, headroom: bool
) -> dict[str, Any]:
    """Returns the keywords of `quantize` that fix a shared scale, such as NVFP4's `global_scale`.

    `shared` is the least and the greatest weight of the layers that share it. If that is None,
    there are no keywords. `rule` is the weight's scale rule. `headroom` enlarges a global scale, so
    that GPTQ can raise the block scales under it.
    """
    if shared is None:
        return {}
    # With blocks, the scale rule is for the block scales and not for the shared one.
    shared_scale_rule = None if scheme.block else rule
    scale_arguments = fixed_scales(scheme, shared, shared_scale_rule)
    if headroom and "global_scale" in scale_arguments:
        scale_arguments["global_scale"] *= HEADROOM
    return scale_arguments


def rounded(
    values: Tensor,
    entry: LayerPlan,
    shared: Range | None,
    hessian: Tensor | None = None,
    headroom: bool = False,
) -> QuantizedTensor:
    """Quantizes a weight as its entry says, by GPTQ if it is given a Hessian.

    `shared` is the least and the greatest weight of the layers that share this one's tensor-level
    scale, or None if it has its own. `headroom` makes a shared global scale larger, so that GPTQ
    can raise the block scales under it. `hessian` is X^T X for the layer's inputs X, before any
    rotation.
    """
    scheme = entry.scheme
    rule = entry.scale_rule
    assert isinstance(scheme, Scheme)
    extremes(values)  # Refuses NaN and infinity.
    scale_arguments = _shared_scale_arguments(scheme, rule, shared, headroom)
    held_values = _rotated_or_grouped(values, entry)  # Unchanged unless the entry asks for either.
    if hessian is not None:
        if entry.held_groups > 1:  # A grouped transposed convolution.
            return _gptq_by_group(held_values, entry, hessian)
        # Both its axes are inputs. `rotated` does nothing if the entry has no rotation.
        hessian = rotated(hessian, entry.rotate, axis=-1)
        hessian = rotated(hessian, entry.rotate, axis=-2)
    axis = entry.axis(scheme)
    q = quantize(
        held_values,
        scheme,
        axis,
        rule,
        batch_dims=entry.batch_dims,
        hessian=hessian,
        **scale_arguments,
    )
    return q._with(dtype=values.dtype)  # A rotation has made the values float32.
