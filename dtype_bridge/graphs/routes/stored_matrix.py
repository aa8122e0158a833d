"""A weight as the weight-only kernels read it: where it is, with no repacked copy.

A weight is [experts, rows, depth], or [rows, depth]. The depth is the axis of the sums. Swizzled
scales lie in tiles of 128 rows by 4 blocks, as tensor cores read them.
"""

import math
from typing import NamedTuple

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import format_of
from dtype_bridge.tensors.views import shapes


class StoredMatrix(NamedTuple):
    """Contiguous codes [experts, rows, depth], packed along the depth."""

    element: Format
    scale: Format
    experts: int
    rows: int
    depth: int
    block_rows: int  # The rows and the depth that one scale covers.
    block_depth: int
    zero_point: bool
    global_scales: int  # How many there are: none, one, or one for each expert.
    one_scale: bool  # Whether all the experts share a single scale.
    swizzled: bool


def _has_readable_scale_tiles(w: QuantizedTensor) -> bool:
    """Returns whether the blocks run along the depth, and no tile of scales mixes two experts."""
    # Swizzled scales are [experts, bytes] if each expert was swizzled alone, and else [bytes].
    is_swizzled_by_expert = w.scale.dim() == w.ndim - 1
    experts_fill_whole_tiles = w.shape[-2] % 128 == 0  # A tile has 128 rows.
    are_tiled_apart = is_swizzled_by_expert or experts_fill_whole_tiles
    is_scaled_along_depth = w.axis == w.ndim - 1
    return is_scaled_along_depth and are_tiled_apart


def _lies_along_depth(w: QuantizedTensor) -> bool:
    """Returns whether a kernel can walk the weight's stored tensors along its last axis, the depth.

    They have to be contiguous, with any codes of under 8 bits packed along the depth. Swizzled
    scales also need blocks along the depth, and tiles that do not mix experts.
    """
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors_of(w)):
        return False
    is_packed = format_of(w.scheme.element).bits < 8
    # This is 2 for 4-bit codes that share bytes along the depth, and 1 if none share them there.
    codes_per_pack_along_depth = shapes.pack_size_along(w, w.ndim - 1)
    is_packed_along_another_axis = is_packed and codes_per_pack_along_depth == 1
    if is_packed_along_another_axis:
        return False
    return not w.swizzled or _has_readable_scale_tiles(w)


def _block_shape(w: QuantizedTensor) -> list[int]:
    """Returns how many values one scale covers along each axis: [1, K] for a scale for each row."""
    # `block_extents_of` writes -1 for a whole axis, which becomes that axis's size here.
    extents = zip(w.shape, shapes.block_extents_of(w), strict=True)
    return [size if extent == -1 else extent for size, extent in extents]


def stored_matrix(w: Operand) -> StoredMatrix | None:
    """Returns a quantized weight's layout, or None if the kernels cannot read it where it is.

    Besides lying along the depth, it needs one scale for all experts or separate ones for each.
    """
    if not isinstance(w, QuantizedTensor) or not _lies_along_depth(w):
        return None
    *expert_sizes, rows, depth = w.shape  # A single matrix has no expert axis.
    # How many experts, rows and values along the depth share one scale.
    *block_experts, block_rows, block_depth = _block_shape(w)
    one_scale = not w.scheme.block and not w.batch_dims
    blocks_span_experts = math.prod(block_experts) > 1 and not one_scale
    # `batch_dims` counts the leading axes whose entries were each quantized alone. The kernels take
    # that for experts, but not for rows.
    rows_are_a_batch = w.batch_dims > len(expert_sizes)
    if blocks_span_experts or rows_are_a_batch:
        return None
    return StoredMatrix(
        element=format_of(w.scheme.element),
        scale=format_of(w.scheme.scale),
        experts=math.prod(expert_sizes),
        rows=rows,
        depth=depth,
        block_rows=block_rows,
        block_depth=block_depth,
        zero_point=w.scheme.zero_point,
        global_scales=0 if w.global_scale is None else w.global_scale.numel(),
        one_scale=one_scale,
        swizzled=w.swizzled,
    )
