"""A weight as the weight-only kernels read it: where it is, with no repacked copy."""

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
    block_rows: int
    block_depth: int
    zero_point: bool
    global_scales: int  # None, one, or one for each expert.
    one_scale: bool  # All the experts share it.
    swizzled: bool


def _tiles_follow_rows(w: QuantizedTensor) -> bool:
    """Returns whether each expert's swizzled scales are tiles of their own, along the depth."""
    are_tiled_apart = w.scale.dim() == w.ndim - 1 or w.shape[-2] % 128 == 0
    return w.axis == w.ndim - 1 and are_tiled_apart


def stored_matrix(w: Operand) -> StoredMatrix | None:
    """Returns None for a weight in any other layout."""
    if not isinstance(w, QuantizedTensor):
        return None
    *experts, rows, depth = w.shape
    extents = zip(w.shape, shapes.extents_of(w), strict=True)
    *block_experts, block_rows, block_depth = [
        size if extent == -1 else extent for size, extent in extents
    ]
    element = format_of(w.scheme.element)
    one_scale = not w.scheme.block and not w.batch_dims
    if (
        not all(tensor is None or tensor.is_contiguous() for tensor in tensors_of(w))
        or (element.bits < 8 and shapes.pack_along(w, w.ndim - 1) == 1)
        or (w.swizzled and not _tiles_follow_rows(w))
        or (math.prod(block_experts) > 1 and not one_scale)
        or w.batch_dims > len(experts)
    ):
        return None
    return StoredMatrix(
        element=element,
        scale=format_of(w.scheme.scale),
        experts=math.prod(experts),
        rows=rows,
        depth=depth,
        block_rows=block_rows,
        block_depth=block_depth,
        zero_point=w.scheme.zero_point,
        global_scales=0 if w.global_scale is None else w.global_scale.numel(),
        one_scale=one_scale,
        swizzled=w.swizzled,
    )
