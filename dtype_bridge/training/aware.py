"""Quantization-aware training: the operands of the forward pass, as a converted layer has them.

Gradients pass straight through a QuantizedTensor, so the backward pass needs no code of its own.

A static scale is one that calibration fixed. To rotate is to apply a Hadamard transform of the size
`rotate` along the input features. Cuts say how a tensor is sharded among ranks, or are None. Fused
weights, such as those of q, k and v, share one tensor-level scale.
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

    # The input's static scales, as (keyword of `quantize`, value). torch.compile would compile anew
    # for each number, so they are scalar tensors. They stay on the CPU, outside the model's state.
    input_scales: tuple[tuple[str, Tensor | float], ...] = ()
    scale_rule: str | None = None
    rotate: int | None = None

    @classmethod
    def of(cls, entry: LayerPlan) -> "Details":
        """Returns a planned layer's details, with static scales if calibration found its range."""
        scales = {}
        if entry.activations is not None and entry.is_static and entry.input_range:
            # The scales for that range, by their names in `quantize`, such as {"scale": ...}.
            scales = fixed_scales(entry.activations, entry.input_range)
        scalar_scales = tuple(
            (name, torch.tensor(float(scale.item()), device="cpu"))
            for name, scale in scales.items()
        )
        return cls(scalar_scales, entry.scale_rule, entry.rotate)

    def with_unit_scales(self) -> "Details":
        """Returns a copy with every static scale 1, for a cache key that ignores their values."""
        return self._replace(input_scales=tuple((name, 1.0) for name, _ in self.input_scales))


def _rotated_weight(w: Tensor, rotate: int | None) -> Tensor:
    """Returns the weight rotated in float32, as conversion does, or as it is for `rotate=None`."""
    return w if rotate is None else rotated(w.float(), rotate)


def _range_of_fused(
    fused_weights: Sequence[Tensor], w: Tensor, cuts: Cuts | None, rotate: int | None
) -> Tensor:
    """Returns a few float32 values whose range is that of `w` and `fused_weights` together.

    `w` is this rank's shard, and `cuts` says how it was sharded. Each of `fused_weights` may be a
    DTensor or a whole tensor.
    """
    # `whole_extremes` gives a few values with the range of a tensor, over all of its shards.
    extremes = [whole_extremes(_rotated_weight(w.detach(), rotate), cuts)]
    for weight in fused_weights:
        weight = weight.detach()
        weight_cuts = None
        if is_dtensor(weight) and rotate is None:  # One that is to be rotated is gathered instead.
            weight_cuts = Cuts.of(weight.device_mesh, weight.placements)
            weight = weight.to_local()
        # Under FSDP's mixed precision, w has been cast already and this weight may not have been.
        # `gathered` makes a DTensor whole, and leaves a local shard or a plain tensor as it is.
        values = _rotated_weight(gathered(weight).to(w.dtype), rotate)
        extremes.append(whole_extremes(values, weight_cuts).to(w.device))
    return torch.cat(extremes).float()


def _shared_scales(
    w: Tensor, fused_weights: Sequence[Tensor], caster: Caster, details: Details
) -> dict[str, Any]:
    """Returns the `quantize` arguments that give `w` the scale that it shares with `fused_weights`.

    That is the tensor-level scale of their joint range, as {"scale": ...} or {"global_scale": ...},
    with a "zero_point" if the scheme has one for the tensor.
    """
    scheme = caster.recipe.weight
    extremes = _range_of_fused(fused_weights, w, caster.weight_cuts, details.rotate)
    # In a scheme with blocks, the scale rule applies to the blocks' scales, and not to this one.
    tensor_rule = None if scheme.block else details.scale_rule
    min_and_max = torch.stack(extremes.aminmax())
    return fixed_scales(scheme, min_and_max, tensor_rule)


def forward_operands(
    x: Tensor, w: Tensor, caster: Caster, details: Details, fused_weights: Sequence[Tensor] = ()
) -> tuple[Operand, Operand]:
    """Returns x [..., in] and w [out, in], rotated and quantized as in a converted layer.

    `caster` has the recipe's schemes, the GPU's abilities and how w is sharded. `details` has the
    layer's static input scales, scale rule and rotation. x stays unquantized if the recipe has no
    input scheme. `fused_weights` are the other weights that share a tensor-level scale with w in a
    checkpoint, as those of q, k and v may.
    """
    recipe, hardware, weight_cuts = caster
    # Scales are swizzled only for tensor cores that multiply two block-scaled operands.
    may_swizzle = hardware.has_block_scaling and recipe.input is not None

    shared_scales = _shared_scales(w, fused_weights, caster, details) if fused_weights else {}
    swizzle_w = may_swizzle and can_swizzle(recipe.weight)
    weight_options = ScaleOptions(scale_rule=details.scale_rule, **shared_scales)
    rotated_w = _rotated_weight(w, details.rotate)
    # `quantize_part` quantizes this rank's shard, with scales that agree among the ranks.
    quantized_w = quantize_part(rotated_w, recipe.weight, weight_cuts, weight_options, swizzle_w)

    x = rotated(x, details.rotate)
    if recipe.input is None:
        return x, quantized_w
    # The static scales are on the CPU. Multiplying a one by each gets it to the device of x as a
    # kernel's argument, whereas copying it there would wait for the GPU.
    static_scales: dict[str, Any] = {
        name: x.new_ones((), dtype=torch.float32) * scale for name, scale in details.input_scales
    }
    swizzle_x = may_swizzle and can_swizzle(recipe.input)
    # The last axis of x is sharded as the weight's axis 1 is, since both are the input features.
    input_cuts = None if weight_cuts is None else weight_cuts.moved({1: -1})
    input_options = ScaleOptions(**static_scales)
    quantized_x = quantize_part(x, recipe.input, input_cuts, input_options, swizzle_x)
    return quantized_x, quantized_w
