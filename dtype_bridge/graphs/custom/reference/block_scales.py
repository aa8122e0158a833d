"""Block-scale quantize and dequantize."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from dtype_bridge.graphs.custom.reference.graph import NodeCall
from dtype_bridge.graphs.custom.reference.memory import rounded


def descaled(codes: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    """`block` has the sizes along the last axes. Any scales past the codes are padding."""
    sizes = [1] * (codes.dim() - len(block)) + list(block)
    for axis, size in enumerate(sizes):
        if scales.shape[axis] > 1 or size > 1:
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, codes.shape[axis])
    return codes * scales


def dequantize(call: NodeCall) -> dict[str, Tensor]:
    codes, scales, block = (
        call.tensor("input"),
        call.tensor("descale"),
        call.attribute("block_size"),
    )
    sizes = [block] if isinstance(block, int) else list(block)
    if len(sizes) == 1:  # It runs along the axis that has fewer scales than codes.
        fewer = [axis for axis, size in enumerate(codes.shape) if scales.shape[axis] < size]
        sizes += [1] * (codes.dim() - 1 - max(fewer, default=codes.dim() - 1))
    return {"OUT_0": descaled(codes, scales, sizes)}


def quantize(call: NodeCall) -> dict[str, Tensor]:
    """A scale is the largest magnitude over the element's, rounded up if it is a power of two."""
    x, size = call.tensor("input"), call.attribute("block_size")
    axis = call.attribute("axis", default=-1) % x.dim()
    call.attribute("transpose")  # It only chooses the result's strides.
    element, scale_format = (call.node.outputs[port].format for port in ("Y", "scale"))
    rows = functional.pad(x.movedim(axis, -1), (0, -x.shape[axis] % size))
    blocks = rows.unflatten(-1, (-1, size))
    scales = blocks.abs().amax(-1) / element.max
    if scale_format.mantissa_bits == 0:
        scales = scales.log2().ceil().exp2()
    scales = rounded(scales, scale_format)
    codes = torch.where(scales[..., None] == 0, 0, blocks / scales[..., None])
    codes = codes.flatten(-2)[..., : x.shape[axis]]
    return {"Y": codes.movedim(-1, axis), "scale": scales.movedim(-1, axis)}
