"""Quantization-aware training: the operands of the forward pass, as a converted layer has them.

Gradients pass straight through a QuantizedTensor, so the backward pass needs no code of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge._compat.distributed import gathered, is_dtensor
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.layers.activations import fixed_scales, rotated
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.scaling import ScaleOptions
from dtype_bridge.tensors.shards import Cuts, quantize_part, whole_extremes
from dtype_bridge.training.casts import Caster


class Details(NamedTuple):
    """What a plan says of a layer besides its schemes."""

    # Static ones, as arguments of `quantize`. torch.compile would compile anew for each number, so
    # they are scalar tensors. They stay on the CPU, and are no part of the model's state.
    input_scales: tuple[tuple[str, Tensor | float], ...] = ()
    scale_rule: str | None = None
    rotate: int | None = None

    @classmethod
    def of(cls, entry: LayerPlan) -> "Details":
        """Returns a planned layer's details, with static scales if calibration found its range."""
        scales = {}
        if entry.activations is not None and entry.is_static and entry.input_range:
            scales = fixed_scales(entry.activations, entry.input_range)
        scalar_scales = tuple(
            (name, torch.tensor(float(scale.item()), device="cpu"))
            for name, scale in scales.items()
        )
        return cls(scalar_scales, entry.scale_rule, entry.rotate)

    def with_unit_scales(self) -> "Details":
        """Returns details that are equal for all layers that run alike."""
        return self._replace(input_scales=tuple((name, 1.0) for name, _ in self.input_scales))


def _as_held(w: Tensor, rotate: int | None) -> Tensor:
    """Returns the weight as a converted layer quantizes it: rotated, in float32, if it is to be."""
    return w if rotate is None else rotated(w.float(), rotate)


def _range_of_fused(
    fused_weights: Sequence[Tensor], w: Tensor, cuts: Cuts | None, rotate: int | None
) -> Tensor:
    """Returns a few float32 values whose range is that of `w` and `fused_weights` together.

    `w` is this rank's part under `cuts`. Each of the others may be sharded or whole just now.
    """
    extremes = [whole_extremes(_as_held(w.detach(), rotate), cuts)]
    for weight in fused_weights:
        weight = weight.detach()
        weight_cuts = None
        if is_dtensor(weight) and rotate is None:  # One that is to be rotated is gathered instead.
            weight_cuts = Cuts.of(weight.device_mesh, weight.placements)
            weight = weight.to_local()
        # FSDP's mixed precision casts only the weights that it has gathered.
        values = _as_held(gathered(weight).to(w.dtype), rotate)
        extremes.append(whole_extremes(values, weight_cuts).to(w.device))
    return torch.cat(extremes).float()


def forward_operands(
    x: Tensor, w: Tensor, caster: Caster, details: Details, fused_weights: Sequence[Tensor] = ()
) -> tuple[Operand, Operand]:
    """Returns x and w, rotated and quantized as a converted layer would have them.

    `fused_weights` are the others that have the same tensor-level scale in a checkpoint.
    """
    recipe, hardware, cuts = caster
    weight_scheme = recipe.weight
    rule = details.scale_rule
    shared_scales: dict[str, Any] = {}
    if fused_weights:
        extremes = _range_of_fused(fused_weights, w, cuts, details.rotate)
        # With blocks, the rule is for their scales.
        tensor_rule = None if weight_scheme.block else rule
        min_and_max = torch.stack(extremes.aminmax())
        shared_scales = fixed_scales(weight_scheme, min_and_max, tensor_rule)

    are_block_scaled = hardware.has_block_scaling and recipe.input is not None
    swizzle = are_block_scaled and can_swizzle(weight_scheme)
    weight_options = ScaleOptions(scale_rule=rule, **shared_scales)
    quantized_w = quantize_part(
        _as_held(w, details.rotate), weight_scheme, cuts, weight_options, swizzle
    )
    x = rotated(x, details.rotate)
    if recipe.input is None:
        return x, quantized_w
    # Multiplying hands a scalar to the GPU as an argument, where a copy would wait for it.
    static_scales: dict[str, Any] = {
        name: x.new_ones((), dtype=torch.float32) * scale for name, scale in details.input_scales
    }
    swizzle = are_block_scaled and can_swizzle(recipe.input)
    # x is cut along its last axis wherever the weight is along its axis 1, that of the inputs.
    input_cuts = None if cuts is None else cuts.moved({1: -1})
    return quantize_part(
        x, recipe.input, input_cuts, ScaleOptions(**static_scales), swizzle
    ), quantized_w
