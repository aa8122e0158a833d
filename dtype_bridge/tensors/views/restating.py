"""The same values and codes, in the scheme and the order that tensor cores read."""

from typing import NamedTuple

import torch

from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.tensors.base import Quantized, QuantizedBase
from dtype_bridge.tensors.casts import cast, pack, unpack
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.schemes import Scheme, with_block
from dtype_bridge.tensors.storage import as_bytes, format_of, pack_size
from dtype_bridge.tensors.views import shapes


class HardwareBlock(NamedTuple):
    family: str  # Only operands of one family are multiplied with each other.
    size: int


# The (element, scale type) that Blackwell's tensor cores take.
HARDWARE_BLOCKS = {
    (DataType.FLOAT8_E4M3FN, DataType.FLOAT8_E8M0FNU): HardwareBlock("MXFP8", 32),
    (DataType.FLOAT8_E5M2, DataType.FLOAT8_E8M0FNU): HardwareBlock("MXFP8", 32),
    (DataType.FLOAT4_E2M1FN, DataType.FLOAT8_E8M0FNU): HardwareBlock("MXFP4", 32),
    (DataType.FLOAT4_E2M1FN, DataType.FLOAT8_E4M3FN): HardwareBlock("NVFP4", 16),
}
_FLOAT32_BLOCKS = (), (-1,), (128,), (128, 128)  # The FP8 blocks that cuBLASLt takes so.


def tensor_core_scheme(scheme: Scheme, has_block_scaling: bool) -> Scheme:
    """Returns a scheme that holds all of this one's values and that a GPU multiplies, if any does.

    A power of two is a float32 too, and a large block is several small ones with one scale.
    """
    hardware = HARDWARE_BLOCKS.get((scheme.element, scheme.scale))
    if hardware is None:
        return scheme
    size = hardware.size
    can_be_cut = bool(scheme.block) and scheme.block[-1] > 0 and scheme.block[-1] % size == 0
    fits_float32 = format_of(scheme.element).bits == 8 and scheme.block in _FLOAT32_BLOCKS
    if fits_float32 and not (can_be_cut and has_block_scaling):
        return Scheme(scheme.element, scheme.block)
    return with_block(scheme, size) if can_be_cut else scheme


def along(q: Quantized, axis: int) -> Quantized:
    """Returns two-dimensional blocks with their codes packed along this one of their axes."""
    axes = axes_of(q.axis)
    if len(q.scheme.block) != 2 or 1 in q.scheme.block or axes[0] != axis or len(axes) != 2:
        return q
    data, bits = q.data, format_of(q.scheme.element).bits
    if bits < 8:
        codes = unpack(as_bytes(data).movedim(axes[1], -1), bits)[..., : q.shape[axes[1]]]
        codes = codes.movedim(-1, axes[1]).movedim(axis, -1)
        padded = torch.nn.functional.pad(codes, (0, -q.shape[axis] % pack_size(bits)))
        data = pack(padded, bits).movedim(-1, axis).view(data.dtype)
    return q._with(data=data, scheme=with_block(q.scheme, q.scheme.block[::-1]), axis=axes[::-1])


def is_cut_from(q: QuantizedBase, scheme: Scheme, axis: int) -> bool:
    """Whether each block of `q` is whole blocks of this scheme along the axis, in its types."""
    if len(scheme.block) != 1 or scheme.block == (-1,) or len(q.scheme.block) != 2:
        return False
    extent = shapes.extents_of(q)[axis]
    is_whole = extent > 1 and extent % scheme.block[0] == 0
    return is_whole and 1 not in q.scheme.block and with_block(q.scheme, scheme.block) == scheme


def restated(q: Quantized, scheme: Scheme) -> Quantized:
    """Returns a matrix in the `tensor_core_scheme` of its own. The codes may be shared."""
    if scheme == q.scheme:
        return q
    if scheme.scale == DataType.FLOAT32:
        plain = shapes.retiled(q, None)
        return plain._with(scheme=scheme, scale=cast(plain.scale, torch.float32))
    return shapes.with_row_scales(q, scheme.block[0])


def for_tensor_cores(q: Quantized, has_block_scaling: bool) -> Quantized:
    """Returns an operand [rows, K] as tensor cores take it, or else as it is."""
    if format_of(q.scheme.scale).bits > 8:
        return q
    q = along(q, q.ndim - 1)
    return restated(q, tensor_core_scheme(q.scheme, has_block_scaling))
