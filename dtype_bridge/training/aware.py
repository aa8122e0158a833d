"""Quantization-aware training: the operands of the forward pass, as a converted layer has them.

Gradients pass straight through a QuantizedTensor, so the backward pass needs no code of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.layers.activations import fixed_scales, rotated
from dtype_bridge.models.plans.entries import LayerPlan
from dtype_bridge.tensors.layout import can_swizzle
from dtype_bridge.tensors.quantization import quantize
from dtype_bridge.training.casts import Hardware
from dtype_bridge.training.recipes import Recipe


class Details(NamedTuple):
    """What a plan says of a layer besides its schemes."""

    input_scales: tuple[tuple[str, float], ...] = ()  # Static ones, as arguments of `quantize`.
    scale_rule: str | None = None
    rotate: int | None = None

    @classmethod
    def of(cls, entry: LayerPlan) -> "Details":
        fixed = {}
        if entry.activations is not None and entry.is_static and entry.input_range:
            fixed = fixed_scales(entry.activations, entry.input_range)
        numbers = tuple((name, scale.item()) for name, scale in fixed.items())
        return cls(numbers, entry.scale_rule, entry.rotate)


def _as_held(w: Tensor, rotate: int | None) -> Tensor:
    return w if rotate is None else rotated(w.float(), rotate)


def forward_operands(
    x: Tensor,
    w: Tensor,
    recipe: Recipe,
    hardware: Hardware,
    details: Details,
    fused_weights: Sequence[Tensor] = (),
) -> tuple[Operand, Operand]:
    """`fused_weights` share their tensor-level scale in a checkpoint. `w` is among them."""
    scheme, rule = recipe.weight, details.scale_rule
    shared: dict[str, Any] = {}
    if fused_weights:
        held = [_as_held(weight.detach(), details.rotate) for weight in fused_weights]
        extremes = torch.stack([end.float() for weight in held for end in weight.aminmax()])
        span = torch.stack([extremes.amin(), extremes.amax()])
        shared = fixed_scales(scheme, span, None if scheme.block else rule)

    are_block_scaled = hardware.has_block_scaling and recipe.input is not None
    swizzle = are_block_scaled and can_swizzle(scheme)
    weight = quantize(_as_held(w, details.rotate), scheme, -1, rule, swizzle=swizzle, **shared)
    x = rotated(x, details.rotate)
    if recipe.input is None:
        return x, weight
    static: dict[str, Any] = dict(details.input_scales)
    swizzle = are_block_scaled and can_swizzle(recipe.input)
    return quantize(x, recipe.input, swizzle=swizzle, **static), weight
