"""A weight as the weight-only kernels read it: where it is, with no repacked copy."""

import math
from typing import NamedTuple

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.graphs.ops.operator import Operand
from dtype_bridge.tensors.quantized import QuantizedTensor, tensors_of
from dtype_bridge.tensors.storage import format_of
from dtype_bridge.tensors.views import shapes


class StoredMatrix(NamedTuple):
    """Contiguous codes [experts, rows, depth], packed along the depth."""

    element: Format
    scale: Format
    experts: int
    rows: int
    depth: int
    block: tuple[int, int]
    zero_point: bool
    levels: int  # How many global scales there are: none, one, or one for each expert.
    one_scale: bool  # All the experts share it.
    swizzled: bool


def stored_matrix(w: Operand) -> StoredMatrix | None:
    """None for a weight in any other layout."""
    if not isinstance(w, QuantizedTensor):
        return None
    *experts, rows, depth = w.shape
    *outer, height, width = [
        n if e == -1 else e for n, e in zip(w.shape, shapes.extents_of(w), strict=True)
    ]
    element, one_scale = format_of(w.scheme.element), not (w.scheme.block or w.batch_dims)
    tiled_apart = w.scale.dim() == w.ndim - 1 or rows % 128 == 0
    if (
        not all(tensor is None or tensor.is_contiguous() for tensor in tensors_of(w))
        or (element.bits < 8 and shapes.pack_along(w, w.ndim - 1) == 1)
        or (w.swizzled and not (w.axis == w.ndim - 1 and tiled_apart))
        or (math.prod(outer) > 1 and not one_scale)
        or w.batch_dims > len(experts)
    ):
        return None
    levels = 0 if w.global_scale is None else w.global_scale.numel()
    sizes = math.prod(experts), rows, depth, (height, width)
    return StoredMatrix(
        element,
        format_of(w.scheme.scale),
        *sizes,
        w.scheme.zero_point,
        levels,
        one_scale,
        w.swizzled,
    )
