"""Quantized experts through `torch.nn.functional.scaled_grouped_mm`.

A recipe is torch's name for how an operand is scaled. Swizzled scales lie in tiles of 128 rows by
4 blocks, as tensor cores read them. torch's keywords end in "a" for x, and in "b" for w.
"""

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
    """Returns torch's name for the operand's scaled blocks, which run along the last axis.

    It returns None if torch's grouped product does not take such blocks.
    """
    if not isinstance(x, QuantizedTensor) or x.axis != x.ndim - 1:
        return None
    element = format_of(x.scheme.element)
    scale = format_of(x.scheme.scale)
    block = shapes.block_extents_of(x)[-1]  # How many values of a row share a scale.
    recipe = _BLOCK_RECIPES.get((element.name, scale.name, block))
    if x.global_scale is None:
        return recipe
    # Only NVFP4 takes a global scale, and torch wants one for each expert. That suits a weight
    # [experts, N, K]. It suits the input if it has one in all, but not if `batch_dims` gives each
    # row its own.
    is_nvfp4 = recipe == "BlockWise1x16"
    is_stack_of_experts = x.ndim == 3
    is_one_for_each_expert = is_stack_of_experts or not x.batch_dims
    return recipe if is_nvfp4 and is_one_for_each_expert else None


def _input_scales_tiled_by_expert(x: QuantizedTensor, ends: Tensor) -> Tensor:
    """Returns the input's scales, swizzled, with each expert's starting a new tile of 128 rows.

    `ends` has the row at which each expert ends. For ends [3, 5], the scales of rows 0 to 2 stay,
    those of rows 3 and 4 move to 128 and 129, and the gaps are zeros. The codes are not moved.
    """
    rows = x.shape[0]
    plain_scales = shapes.with_plain_scales(x).scale  # [rows, blocks]
    _expert_starts, new_row_numbers = places_on_tiles(ends, rows)
    padded_rows = tiled_height(rows, len(ends))
    # The scales are moved as bytes, since torch has few operators for their own dtypes.
    scale_bytes = as_bytes(plain_scales)
    spread_bytes = scale_bytes.new_zeros(padded_rows, plain_scales.shape[1])
    spread_bytes.index_put_((new_row_numbers,), scale_bytes)
    swizzled_bytes = swizzle_scales(spread_bytes).view(padded_rows, -1)
    return swizzled_bytes.view(plain_scales.dtype)


def _global_scales(x: QuantizedTensor, experts: int) -> Tensor:
    """Returns a global scale for each expert, which is 1 if the operand has none."""
    if x.global_scale is None:
        return x.data.new_ones(experts, dtype=torch.float32)
    return x.global_scale.reshape(-1).expand(experts)


def _block_scale_arguments(x: QuantizedTensor, w: QuantizedTensor, ends: Tensor) -> dict[str, Any]:
    """Returns the keywords of `scaled_grouped_mm` for operands that are scaled in blocks.

    x is [rows, K], w is [experts, N, K], and `ends` has the row of x at which each expert ends.
    """
    experts = len(ends)
    recipe_name = str(block_recipe(x))
    # With `tile_batch_dims=1`, each expert's scales are swizzled into tiles of their own.
    swizzled_by_expert = shapes.with_scale_tiles(w, tile_batch_dims=1).scale
    w_scales = aligned_vector(swizzled_by_expert).view(experts, -1)
    x_scales = _input_scales_tiled_by_expert(x, ends)
    keywords: dict[str, Any] = {}
    for side, operand, block_scales in ("a", x, x_scales), ("b", w, w_scales):
        scales = [block_scales]
        recipes = [getattr(Scaling, recipe_name)]
        if recipe_name == "BlockWise1x16":  # NVFP4 has a global scale as its second level.
            scales.append(_global_scales(operand, experts))
            recipes.append(Scaling.TensorWise)
        keywords[f"scale_{side}"] = scales
        keywords[f"scale_recipe_{side}"] = recipes
        keywords[f"swizzle_{side}"] = Swizzle.SWIZZLE_32_4_4
    return keywords


def _row_scale_arguments(x: QuantizedTensor, w: QuantizedTensor) -> dict[str, Any]:
    """Returns the keywords of `scaled_grouped_mm` for operands that are scaled by row."""
    keywords: dict[str, Any] = {}
    for side, operand in ("a", x), ("b", w):
        keywords[f"scale_{side}"] = aligned_vector(operand.scale).view(operand.shape[:-1])
        keywords[f"scale_recipe_{side}"] = Scaling.RowWise
    return keywords


def scaled_experts(x: QuantizedTensor, w: QuantizedTensor, ends: Tensor) -> Tensor:
    """Returns each expert's rows of x times its weight. Rows past the last one stay unwritten.

    Both operands are scaled by row, or in the same blocks.
    """
    if block_recipe(x) is None:
        scale_arguments = _row_scale_arguments(x, w)
    else:
        scale_arguments = _block_scale_arguments(x, w, ends)
    weight_codes = row_major(w.data.flatten(0, 1)).view(w.data.shape)
    return functional.scaled_grouped_mm(  # type: ignore[attr-defined]
        row_major(x.data), weight_codes.mT, **scale_arguments, offs=ends
    )
