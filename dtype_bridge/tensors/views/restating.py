"""The same values and codes, in the scheme and the order that tensor cores read."""

from typing import NamedTuple

import torch
from torch import Tensor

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
# The blocks of FP8 that cuBLASLt takes with float32 scales.
_FLOAT32_BLOCKS = (), (-1,), (128,), (128, 128)


def tensor_core_scheme(scheme: Scheme, has_block_scaling: bool) -> Scheme:
    """Returns a scheme that tensor cores multiply and that holds the values of `scheme` exactly.

    There are two ways: E8M0 scales can be stored as float32, or a block of 128 can become four
    blocks of 32 with the same scale. If neither applies, it returns `scheme`. `has_block_scaling`
    says that the GPU takes `HARDWARE_BLOCKS`.
    """
    # The block that Blackwell's tensor cores take for these two formats, such as 32 for MXFP8.
    hardware = HARDWARE_BLOCKS.get((scheme.element, scheme.scale))
    if hardware is None:
        return scheme
    # The block () is the whole tensor, and a size of -1 is a whole row.
    has_fixed_width = bool(scheme.block) and scheme.block[-1] != -1
    splits_into_hardware_blocks = has_fixed_width and scheme.block[-1] % hardware.size == 0
    can_take_float32_scales = (
        format_of(scheme.element).bits == 8 and scheme.block in _FLOAT32_BLOCKS
    )
    # Where both ways are open, the hardware's blocks come first only on a GPU that has them.
    if splits_into_hardware_blocks and has_block_scaling:
        return with_block(scheme, hardware.size)
    if can_take_float32_scales:
        return Scheme(scheme.element, scheme.block, "float32")
    if splits_into_hardware_blocks:
        return with_block(scheme, hardware.size)
    return scheme


def _has_2d_blocks(scheme: Scheme) -> bool:
    """Returns whether the blocks reach further than one value along each of two axes."""
    return len(scheme.block) == 2 and 1 not in scheme.block


def _repacked(q: QuantizedBase, new_axis: int) -> Tensor:
    """Returns the codes of `q`, which have fewer than 8 bits, packed along `new_axis` instead.

    4-bit values [6, 8] take the bytes [6, 4] if packed along axis 1, and [3, 8] along axis 0.
    """
    bits = format_of(q.scheme.element).bits
    old_axis = shapes.packed_axis_of(q)
    unpacked = unpack(as_bytes(q.data).movedim(old_axis, -1), bits)
    # The slice drops the codes that only padded the old axis to whole bytes.
    codes = unpacked[..., : q.shape[old_axis]].movedim(-1, old_axis)
    padding = -q.shape[new_axis] % pack_size(bits)
    padded = torch.nn.functional.pad(codes.movedim(new_axis, -1), (0, padding))
    return pack(padded, bits).movedim(-1, new_axis).view(q.data.dtype)


def packed_along(q: Quantized, axis: int) -> Quantized:
    """Returns `q` with the codes of its 2-D blocks packed along `axis`, one of the blocks' two.

    It returns `q` itself if they are already, or if it has no such blocks along `axis`.
    """
    axes = axes_of(q.axis)
    if not _has_2d_blocks(q.scheme) or len(axes) != 2:  # A vector's blocks have only one axis.
        return q
    # Codes are packed along the second of the two axes, so only the first needs a change.
    if axes[0] != axis:
        return q
    data = _repacked(q, axis) if shapes.is_packed(q) else q.data
    # Swapping both the sizes and the axes describes the same blocks, with `axis` second.
    return q._with(data=data, scheme=with_block(q.scheme, q.scheme.block[::-1]), axis=axes[::-1])


def only_subdivides_blocks(q: QuantizedBase, scheme: Scheme, axis: int) -> bool:
    """Returns whether `scheme` only cuts the 2-D blocks of `q` into 1-D ones along this axis.

    That is so from (128, 128) to (32,). The codes can then stay, and the scales be repeated.
    """
    wants_fixed_1d_blocks = len(scheme.block) == 1 and scheme.block != (-1,)  # -1 is a whole row.
    if not wants_fixed_1d_blocks or not _has_2d_blocks(q.scheme):
        return False
    extent = shapes.block_extents_of(q)[axis]  # The old blocks' size along this axis, or -1.
    divides_evenly = extent > 1 and extent % scheme.block[0] == 0
    # Besides, the two schemes must differ in nothing but their blocks.
    return divides_evenly and with_block(q.scheme, scheme.block) == scheme


def restated(q: Quantized, scheme: Scheme) -> Quantized:
    """Returns the same values in `scheme`, which is `tensor_core_scheme(q.scheme)`.

    Either the scales become float32, or they are repeated for smaller blocks. The codes may be
    shared.
    """
    if scheme == q.scheme:
        return q
    if scheme.scale == DataType.FLOAT32:
        plain = shapes.with_plain_scales(q)
        return plain._with(scheme=scheme, scale=cast(plain.scale, torch.float32))
    return shapes.with_row_scales(q, scheme.block[0])


def for_tensor_cores(q: Quantized, has_block_scaling: bool) -> Quantized:
    """Returns the exact values of an operand [rows, K] in a scheme that tensor cores multiply.

    If there is no such scheme, it keeps its own. `has_block_scaling` says that the GPU takes
    `HARDWARE_BLOCKS`, as Blackwell does.
    """
    if format_of(q.scheme.scale).bits > 8:  # Float32 scales are never restated.
        return q
    q = packed_along(q, q.ndim - 1)  # The codes of 2-D blocks have to be packed along K.
    return restated(q, tensor_core_scheme(q.scheme, has_block_scaling))
