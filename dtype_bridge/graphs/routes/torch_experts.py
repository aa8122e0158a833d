"""Quantized experts through `torch.nn.functional.scaled_grouped_mm`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.ops.experts import places_on_tiles, tiled_height
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.tensors.interop.scaled_mm import Scaling, Swizzle, aligned_vector, row_major
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, format_of
from dtype_bridge.tensors.swizzle import swizzle_scales
from dtype_bridge.tensors.views import shapes

# (element, scale, block) -> torch's recipe
_BLOCK_RECIPES = {
    ("float8_e4m3fn", "float8_e8m0fnu", 32): "BlockWise1x32",
    ("float4_e2m1fn", "float8_e8m0fnu", 32): "BlockWise1x32",
    ("float4_e2m1fn", "float8_e4m3fn", 16): "BlockWise1x16",
}


def block_recipe(x: Operand) -> str | None:
    """Returns torch's name for blocks along the last axis, if its grouped product takes them."""
    if not isinstance(x, QuantizedTensor) or x.axis != x.ndim - 1:
        return None
    element, scale = format_of(x.scheme.element), format_of(x.scheme.scale)
    recipe = _BLOCK_RECIPES.get((element.name, scale.name, shapes.extents_of(x)[-1]))
    takes_global_scale = recipe == "BlockWise1x16" and (x.ndim == 3 or not x.batch_dims)
    return recipe if x.global_scale is None or takes_global_scale else None


def _scales_of_rows(x: QuantizedTensor, ends: Tensor) -> Tensor:
    """The codes stay where they are, but each expert's scales have to start a tile."""
    rows, plain = x.shape[0], shapes.retiled(x, None).scale
    _, places = places_on_tiles(ends, rows)
    height = tiled_height(rows, len(ends))
    spread = as_bytes(plain).new_zeros(height, plain.shape[1])
    spread.index_put_((places,), as_bytes(plain))
    return swizzle_scales(spread).view(height, -1).view(plain.dtype)


def _global_scales(x: QuantizedTensor, experts: int) -> Tensor:
    if x.global_scale is None:
        return x.data.new_ones(experts, dtype=torch.float32)
    return x.global_scale.reshape(-1).expand(experts)


def _block_scale_arguments(x: QuantizedTensor, w: QuantizedTensor, ends: Tensor) -> dict[str, Any]:
    experts, name = len(ends), str(block_recipe(x))
    of_experts = aligned_vector(shapes.retiled(w, 1).scale).view(experts, -1)
    keywords: dict[str, Any] = {}
    for side, operand, scale in ("a", x, _scales_of_rows(x, ends)), ("b", w, of_experts):
        scales, recipes = [scale], [getattr(Scaling, name)]
        if name == "BlockWise1x16":
            scales.append(_global_scales(operand, experts))
            recipes.append(Scaling.TensorWise)
        keywords[f"scale_{side}"] = scales
        keywords[f"scale_recipe_{side}"] = recipes
        keywords[f"swizzle_{side}"] = Swizzle.SWIZZLE_32_4_4
    return keywords


def _row_scale_arguments(x: QuantizedTensor, w: QuantizedTensor) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for side, operand in ("a", x), ("b", w):
        keywords[f"scale_{side}"] = aligned_vector(operand.scale).view(operand.shape[:-1])
        keywords[f"scale_recipe_{side}"] = Scaling.RowWise
    return keywords


def scaled_experts(x: QuantizedTensor, w: QuantizedTensor, ends: Tensor) -> Tensor:
    """Both are scaled by row, or in the same blocks. Rows past the last expert stay unwritten."""
    if block_recipe(x) is None:
        scales = _row_scale_arguments(x, w)
    else:
        scales = _block_scale_arguments(x, w, ends)
    stack = row_major(w.data.flatten(0, 1)).view(w.data.shape)
    return functional.scaled_grouped_mm(  # type: ignore[attr-defined]
        row_major(x.data), stack.mT, **scales, offs=ends
    )
