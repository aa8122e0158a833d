"""An operand as block-scaled tensor cores read it through TMA, for CuTe and Triton alike.

TMA is the GPU's unit for copying tiles. K is the axis that a product sums over.
"""

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.tensors.interop.tensor_spec import alignment
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of
from dtype_bridge.tensors.views import shapes

TMA_ALIGNMENT = 16  # In bytes, of the first element and of every stride but the unit one.
# scale type -> the sizes of block that tensor cores take with it
_BLOCKS = {DataType.FLOAT8_E8M0FNU: (16, 32), DataType.FLOAT8_E4M3FN: (16,)}


def is_tma_aligned(matrices: Tensor, unit_axis: int) -> bool:
    """Returns whether TMA can read [batch, rows, columns], with unit stride along `unit_axis`.

    `unit_axis` is 2 for row-major matrices, and 1 for column-major ones.
    """
    other_axis = 1 if unit_axis == 2 else 2
    # The strides from one row or column to the next, and in a batch from one matrix to the next.
    strides = [matrices.stride(other_axis)]
    if matrices.shape[0] > 1:
        strides.append(matrices.stride(0))
    are_aligned = all(stride * matrices.itemsize % TMA_ALIGNMENT == 0 for stride in strides)
    are_apart = min(strides) >= matrices.shape[unit_axis]  # A broadcast's rows would overlap.
    has_unit_stride = matrices.stride(unit_axis) == 1
    return has_unit_stride and are_aligned and are_apart and alignment(matrices) >= TMA_ALIGNMENT


def with_aligned_rows(codes: Tensor) -> Tensor:
    """Returns a row-major copy of the same shape, whose rows each start at a multiple of 16 bytes.

    It is a slice of a wider buffer: the bytes [8, 20] get the strides (32, 1).
    """
    *leading, width = codes.shape
    padded_width = ceil_div(width, TMA_ALIGNMENT) * TMA_ALIGNMENT
    memory = codes.new_zeros(*leading, padded_width, dtype=torch.uint8)
    return memory[..., :width].copy_(as_bytes(codes)).view(codes.dtype)


def with_tiled_scales(q: QuantizedTensor, role: str) -> QuantizedTensor:
    """Returns [rows, K] or [batch, rows, K] with each matrix's scales in its own 128 x 4 tiles.

    The scales are contiguous and aligned for TMA, and the codes are shared. If tensor cores cannot
    take `q`, this raises an error that calls it `role`.
    """
    scheme = q.scheme
    is_float = format_of(scheme.element).kind == "float"
    has_known_block = bool(scheme.block) and scheme.block[-1] in _BLOCKS.get(scheme.scale, ())
    if not (is_float and has_known_block):
        raise NoEquivalentError(
            f"{role} is {scheme}, and block-scaled tensor cores take MXFP8, MXFP6, MXFP4 and NVFP4."
        )
    if axes_of(q.axis)[-1] != q.ndim - 1:
        raise ArgumentError(
            f"The blocks of {role} must run along K. Quantize a weight [N, K], and pass w.mT."
        )
    if 0 in q.shape:
        raise ArgumentError(f"{role} has shape {tuple(q.shape)}, and TMA takes no empty tensor.")
    batch_axes = q.ndim - 2
    q = shapes.with_row_scales(q)  # A square block's scale is repeated for each of its rows.
    q = shapes.with_scale_tiles(q, batch_axes)  # This swizzles the scales, one matrix at a time.
    if q.scale.is_contiguous() and alignment(q.scale) >= TMA_ALIGNMENT:
        return q
    dense = torch.contiguous_format
    return q._with(scale=shapes.map_as_bytes(q.scale, lambda t: t.clone(memory_format=dense)))
