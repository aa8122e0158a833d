"""The buffers that a user's graph declares: how each is checked, and how an output is made."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.registry import info
from dtype_bridge.graphs.custom.reference.graph import GraphNode, GraphTensor
from dtype_bridge.graphs.ops.operands import Operand, data_of
from dtype_bridge.graphs.runtime.problem import ALIGNMENT
from dtype_bridge.tensors.interop.tensor_spec import TensorSpec, describe
from dtype_bridge.tensors.storage import as_bytes, ceil_div, holder

# What a reduction's output starts as, as cuDNN combines its result with that. Others start at 0.
_STARTS = {"MIN": math.inf, "MAX": -math.inf, "MUL": 1, "MUL_NO_ZEROS": 1}


def _layout(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]


def packed_axis(tensor: GraphTensor) -> int:
    """Returns the longest axis with unit stride."""
    axes = range(len(tensor.shape))
    return max(axes, key=lambda axis: (tensor.strides[axis] == 1, tensor.shape[axis]))


def overlaps_itself(tensor: GraphTensor) -> bool:
    is_ragged = tensor.ragged_offsets is not None  # Its first stride is not used.
    layout = _layout(tensor.shape[is_ragged:], tensor.strides[is_ragged:])
    reach = 1
    for size, stride in sorted(layout, key=operator.itemgetter(1)):
        if stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _as_tokens(tensor: GraphTensor, tokens: int) -> tuple[list[int], list[int]] | None:
    """Returns the shape and strides of a ragged tensor as [tokens, heads, size], if it is so."""
    if tensor.ragged_offsets is None or len(tensor.shape) != 4:
        return None
    (_, heads, _, size), (_, by_head, by_token, by_value) = tensor.shape, tensor.strides
    if by_token <= (heads - 1) * by_head + (size - 1) * by_value:
        return None
    return [tokens, heads, size], [by_token, by_head, by_value]


def _fits(tensor: GraphTensor, spec: TensorSpec, data: Tensor) -> bool:
    given = _layout(spec.shape, spec.strides)
    if tensor.has_packed_bits:
        is_whole = data.is_contiguous() and 8 * data.numel() >= math.prod(tensor.shape)
        return is_whole and data.dtype == torch.uint8
    if spec.dtype != tensor.format.data_type:
        return False
    has_layout = given == _layout(tensor.shape, tensor.strides)
    if tensor.reordering:
        return (has_layout or data.is_contiguous()) and data.numel() == math.prod(tensor.shape)
    as_tokens = _as_tokens(tensor, spec.shape[0]) if spec.shape else None
    return has_layout or (as_tokens is not None and given == _layout(*as_tokens))


def checked(tensor: GraphTensor, given: Operand) -> Tensor:
    """Returns the buffer to bind. cuDNN takes its address, and looks at nothing else."""
    data = data_of(given).detach()
    axis = packed_axis(tensor) if data.dim() == len(tensor.shape) else None
    spec = describe(given, packed_axis=axis)
    if not _fits(tensor, spec, data):
        bits = " Its booleans come as uint8, eight to a byte." if tensor.has_packed_bits else ""
        raise ArgumentError(
            f"{tensor.name} was declared as {tensor.format.name}{list(tensor.shape)} with strides "
            f"{list(tensor.strides)}, but is {info(spec.dtype).name}{list(spec.shape)} with "
            f"strides {list(spec.strides)}.{bits}"
        )
    if spec.alignment < ALIGNMENT and not tensor.by_value:
        raise ArgumentError(f"{tensor.name} is not aligned to {ALIGNMENT} bytes. Pass a clone().")
    return data


def allocated(tensor: GraphTensor, device: torch.device, tokens: int | None = None) -> Tensor:
    """A ragged tensor is made with so many tokens, or else with room for the most."""
    if tensor.has_packed_bits:  # With room for a byte each, should some engine write that.
        values = math.prod(tensor.shape)
        return torch.empty(values, dtype=torch.uint8, device=device)[: ceil_div(values, 8)]
    shape, strides = list(tensor.shape), list(tensor.strides)
    if tensor.ragged_offsets is not None and len(shape) == 4:
        shape, strides = _as_tokens(tensor, tokens or shape[0] * shape[2]) or (shape, strides)
    per_byte = max(8 // tensor.format.bits, 1)
    if per_byte > 1:  # cuDNN counts 4-bit values where torch counts bytes.
        axis = packed_axis(tensor)
        shape[axis] = ceil_div(shape[axis], per_byte)
        strides = [1 if n == axis else stride // per_byte for n, stride in enumerate(strides)]
    return torch.empty_strided(shape, strides, dtype=holder(tensor.format), device=device)


def prepare_output(buffer: Tensor, tensor: GraphTensor, maker: GraphNode) -> None:
    """cuDNN combines a reduction with what is there, and does not write the padding of scales."""
    port = next(port for port, output in maker.outputs.items() if output is tensor)
    start = _STARTS.get(maker.attributes.get("mode", "")) if maker.kind == "REDUCTION" else None
    if start is not None:
        record = tensor.format
        buffer.fill_(start if record.kind == "float" else min(max(start, record.min), record.max))
    elif maker.kind == "REDUCTION" or port.lower().startswith("amax") or tensor.reordering:
        as_bytes(buffer).zero_()
