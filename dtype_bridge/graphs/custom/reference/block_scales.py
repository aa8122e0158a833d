"""Block-scale quantize and dequantize."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.custom.reference.graph import NodeCall
from dtype_bridge.graphs.custom.reference.memory import rounded


def descaled(codes: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """Returns each code times the scale of its block.

    `block` has the sizes along the last axes. Any scales past the codes are padding.
    """
    sizes = [1] * (codes.dim() - len(block)) + list(block)
    for axis, size in enumerate(sizes):
        is_broadcast = scales.shape[axis] == 1 and size == 1
        if not is_broadcast:
            repeated = scales.repeat_interleave(size, axis)
            scales = repeated.narrow(axis, 0, codes.shape[axis])
    return codes * scales


def block_sizes(
    block_size: int | Sequence[int], codes_shape: Sequence[int], scales_shape: Sequence[int]
) -> list[int]:
    """Returns a dequantize node's block, with a size for every axis.

    A list of several sizes applies to the last axes: [1, 32] at rank 3 gives [1, 1, 32]. A single
    size applies to the last axis that has fewer scales than codes: 32, with codes [1, 64, 8] and
    scales [1, 2, 8], gives [1, 32, 1].
    """
    given = [block_size] if isinstance(block_size, int) else list(block_size)
    rank = len(codes_shape)
    if len(given) > 1:
        return [1] * (rank - len(given)) + given
    with_fewer_scales = [axis for axis in range(rank) if scales_shape[axis] < codes_shape[axis]]
    sizes = [1] * rank
    # If no axis has fewer scales, as when they are padded, the size goes to the last axis.
    block_axis = max(with_fewer_scales, default=-1)
    sizes[block_axis] = given[0]
    return sizes


def dequantize(call: NodeCall) -> dict[str, Tensor]:
    """Returns each code times the scale of its block."""
    codes = call.tensor("input")
    scales = call.tensor("descale")
    block = block_sizes(call.attribute("block_size"), codes.shape, scales.shape)
    return {"OUT_0": descaled(codes, scales, block)}


def quantize(call: NodeCall) -> dict[str, Tensor]:
    """Returns each block's scale, and its values over that scale, which are not yet rounded.

    A scale is the block's amax divided by the element format's largest value. It is rounded up if
    the scale format has only powers of two, as E8M0 does, and otherwise to the nearest.
    """
    x = call.tensor("input")
    block_size = call.attribute("block_size")
    axis = call.attribute("axis", default=-1)
    call.attribute("transpose")  # It only chooses the result's strides.
    element_format = call.node.outputs["Y"].format
    scale_format = call.node.outputs["scale"].format

    length = x.shape[axis]
    # The axis goes last, is padded with zeros to whole blocks, and becomes [blocks, block size].
    padding = -length % block_size
    padded_rows = functional.pad(x.movedim(axis, -1), (0, padding))
    blocks = padded_rows.unflatten(-1, (-1, block_size))
    scales = blocks.abs().amax(-1) / element_format.max
    if scale_format.mantissa_bits == 0:  # Up to a power of two.
        scales = scales.log2().ceil().exp2()
    scales = rounded(scales, scale_format)
    divisors = scales[..., None]
    # A block whose scale is 0 gives zeros, where dividing would give NaN or infinity.
    scaled_blocks = torch.where(divisors == 0, 0, blocks / divisors)
    scaled_rows = scaled_blocks.flatten(-2)[..., :length]
    return {"Y": scaled_rows.movedim(-1, axis), "scale": scales.movedim(-1, axis)}
