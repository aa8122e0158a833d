"""A block-scaled operand as `tl.dot_scaled` takes it.

TMA is the GPU's unit for copying tiles, and a box is the shape of what it copies in one load.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.tensors.interop.block_scaled import (
    is_tma_aligned,
    with_aligned_rows,
    with_tiled_scales,
)
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of

DOT_SCALED_FORMATS = {
    DataType.FLOAT4_E2M1FN: "e2m1",
    DataType.FLOAT8_E4M3FN: "e4m3",
    DataType.FLOAT8_E5M2: "e5m2",
}
_DOT_SCALED_BLOCKS = {DataType.FLOAT8_E8M0FNU: 32, DataType.FLOAT8_E4M3FN: 16}
_LARGEST_TMA_BOX = 256


class TritonOperand(NamedTuple):
    codes: Any  # A TensorDescriptor of [rows, bytes], or of [batch, rows, bytes].
    scales: Any  # One of the 128 x 4 tiles, as [batch, rows / 128, blocks / 4, 2, 256].
    format: str  # Such as "e2m1".
    global_scale: Tensor | None  # The kernel has to multiply its sums by this.


def _check_block(block: Sequence[int], q: QuantizedTensor) -> None:
    """Raises ArgumentError unless a kernel can load parts of `q` that have the shape `block`.

    `block` is the rows and the K of one load, and not the scheme's block of values with one scale.
    A load has to cover whole tiles of scales, and be small enough for one TMA copy.
    """
    least_depth = 4 * q.scheme.block[0]  # A tile of scales is 128 rows by 4 blocks.
    # TMA loads at most 256 bytes of a row of codes, which is 512 values of FP4.
    most_depth = _LARGEST_TMA_BOX * 8 // format_of(q.element_type).bits
    depths = [depth for depth in (64, 128, 256, 512) if least_depth <= depth <= most_depth]
    is_pair = isinstance(block, Sequence) and len(block) == 2
    if not is_pair or block[0] not in (128, 256) or block[1] not in depths:
        raise ArgumentError(
            f"block is the rows and the K of one load, in whole tiles of scales: for {q.scheme}, "
            f"128 or 256 rows and a K of {depths}, not {block!r}."
        )


def _codes_and_box(q: QuantizedTensor, block: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Returns the codes as TMA can read them, and the shape of one load of them.

    `q` is [rows, K] or [batch, rows, K], and `block` is the rows and the K of a load, in values.
    The box counts bytes, so (128, 128) in FP4 gives [128, 64]. A batch loads one matrix at a time.
    The codes are copied only if TMA cannot read them as they are.
    """
    block_rows, block_depth = block
    bits = format_of(q.element_type).bits
    codes = q.data if bits == 8 else as_bytes(q.data)  # Triton has no FP4 type.
    matrices = codes if q.ndim == 3 else codes[None]
    if not is_tma_aligned(matrices, unit_axis=2):
        codes = with_aligned_rows(codes)
    box = [block_rows, block_depth * bits // 8]
    if q.ndim == 3:
        box = [1, *box]
    return codes, box


def _tiles_and_box(q: QuantizedTensor, block: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Returns swizzled scales as [batch, tiles down, tiles across, 2, 256], and a load's shape.

    A tile of 128 x 4 scales has 512 bytes. It is viewed as 2 x 256, because TMA loads at most 256
    elements along an axis. `block` is the rows and the K that one load covers.
    """
    block_rows, block_depth = block
    is_e8m0 = q.scheme.scale == DataType.FLOAT8_E8M0FNU
    scales = as_bytes(q.scale) if is_e8m0 else q.scale  # Triton has no E8M0 type.
    tile_depth = 4 * q.scheme.block[0]
    tiles_down = ceil_div(q.shape[-2], 128)
    tiles_across = ceil_div(q.shape[-1], tile_depth)
    tiles = scales.view(-1, tiles_down, tiles_across, 2, 256)
    return tiles, [1, block_rows // 128, block_depth // tile_depth, 2, 256]


def triton_operand(q: QuantizedTensor, block: Sequence[int] = (128, 128)) -> TritonOperand:
    """Returns TMA descriptors of the codes and swizzled scales, and `tl.dot_scaled`'s format.

    `block` is the rows and the K that one load covers, counted in values. Both sides of a product
    come as [rows, K], so the right one may be given as `w` or as `w.mT`.
    """
    if not isinstance(q, QuantizedTensor) or q.ndim not in (2, 3):
        raise ArgumentError(
            f"triton_operand takes a QuantizedTensor with 2 or 3 axes, not {q!r:.80}."
        )
    is_transposed = axes_of(q.axis)[-1] == q.ndim - 2  # It came as [K, rows].
    if is_transposed:
        q = q.mT
    q = with_tiled_scales(q, role="q")
    scheme = q.scheme
    has_known_block = scheme.block[0] == _DOT_SCALED_BLOCKS[scheme.scale]
    if scheme.element not in DOT_SCALED_FORMATS or not has_known_block:
        raise NoEquivalentError(f"tl.dot_scaled takes MXFP8, MXFP4 and NVFP4, and not {scheme}.")
    _check_block(block, q)
    descriptor = require("triton.tools.tensor_descriptor", "triton").TensorDescriptor
    return TritonOperand(
        codes=descriptor.from_tensor(*_codes_and_box(q, block)),
        scales=descriptor.from_tensor(*_tiles_and_box(q, block)),
        format=DOT_SCALED_FORMATS[scheme.element],
        global_scale=q.global_scale,
    )
