"""The buffers that a user's graph declares: how each is checked, and how an output is made.

A ragged tensor is declared as [batch, heads, longest sequence, size], but holds its sequences end
to end, each from its own offset.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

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
_REDUCTION_IDENTITIES = {"MIN": math.inf, "MAX": -math.inf, "MUL": 1, "MUL_NO_ZEROS": 1}


class _BufferGeometry(NamedTuple):
    """The shape and strides of a buffer."""

    shape: list[int]
    strides: list[int]


def _sizes_and_strides(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the size and stride of each axis whose stride matters: all but those of size 1."""
    return [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]


def packed_axis(tensor: GraphTensor) -> int:
    """Returns the axis along which 4-bit values share bytes, in a tensor with these strides.

    That is the longest axis with unit stride, or if there is none, the longest of all.
    """
    axes = range(len(tensor.shape))
    return max(axes, key=lambda axis: (tensor.strides[axis] == 1, tensor.shape[axis]))


def overlaps_itself(tensor: GraphTensor) -> bool:
    """Returns whether the strides may put several values at one address, as a stride of 0 does.

    They count as such if an axis's stride is less than the span of the axes with smaller strides.
    """
    # In a ragged tensor, the offsets take the place of the first axis's stride.
    first_axis = 0 if tensor.ragged_offsets is None else 1
    layout = _sizes_and_strides(tensor.shape[first_axis:], tensor.strides[first_axis:])
    span = 1  # In elements, of the axes seen so far.
    innermost_first = sorted(layout, key=operator.itemgetter(1))  # By stride.
    for size, stride in innermost_first:
        if stride < span:
            return True
        span += (size - 1) * stride
    return False


def _as_tokens(tensor: GraphTensor, token_count: int) -> _BufferGeometry | None:
    """Returns the shape and strides of a ragged tensor, seen as [tokens, heads, size].

    Returns None unless it is ragged, has four axes, and keeps the values of each token together.
    """
    if tensor.ragged_offsets is None or len(tensor.shape) != 4:
        return None
    _, heads, _, size = tensor.shape
    _, head_stride, token_stride, value_stride = tensor.strides
    last_place_in_token = (heads - 1) * head_stride + (size - 1) * value_stride
    if token_stride <= last_place_in_token:
        return None
    return _BufferGeometry(
        shape=[token_count, heads, size], strides=[token_stride, head_stride, value_stride]
    )


def _matches_declaration(tensor: GraphTensor, spec: TensorSpec, data: Tensor) -> bool:
    """Returns whether `data`, which `spec` describes, has the declared type and layout.

    A ragged tensor may also come as [tokens, heads, size].
    """
    # Booleans are packed eight to a byte, so any contiguous uint8 with enough bits will do.
    if tensor.has_packed_bits:
        has_every_bit = 8 * data.numel() >= math.prod(tensor.shape)
        return data.dtype == torch.uint8 and data.is_contiguous() and has_every_bit
    if spec.dtype != tensor.format.data_type:
        return False
    given_layout = _sizes_and_strides(spec.shape, spec.strides)
    is_as_declared = given_layout == _sizes_and_strides(tensor.shape, tensor.strides)
    if tensor.reordering:  # Swizzled scales are bytes in a fixed order, so any shape will do.
        return (is_as_declared or data.is_contiguous()) and data.numel() == math.prod(tensor.shape)
    if is_as_declared:
        return True
    if not spec.shape:  # A scalar has no axis that could count tokens.
        return False
    as_tokens = _as_tokens(tensor, token_count=spec.shape[0])
    if as_tokens is None:
        return False
    return given_layout == _sizes_and_strides(as_tokens.shape, as_tokens.strides)


def checked(tensor: GraphTensor, given: Operand) -> Tensor:
    """Returns the buffer to bind, or raises unless it has the declared type and layout.

    It has to be aligned too, unless it is passed by value. cuDNN takes only its address, and checks
    none of this. For a QuantizedTensor, the buffer is its codes.

    `tensor` is the graph's declaration, and `given` is what a call passes for it.
    """
    data = data_of(given).detach()
    # FP4 pairs lie along the declared axis. At another rank, `describe` finds that axis itself.
    axis = packed_axis(tensor) if data.dim() == len(tensor.shape) else None
    # The given type, shape and strides as cuDNN counts them, in values and not in bytes.
    spec = describe(given, packed_axis=axis)
    if not _matches_declaration(tensor, spec, data):
        hint = " Its booleans come as uint8, eight to a byte." if tensor.has_packed_bits else ""
        raise ArgumentError(
            f"{tensor.name} was declared as {tensor.format.name}{list(tensor.shape)} with strides "
            f"{list(tensor.strides)}, but is {info(spec.dtype).name}{list(spec.shape)} with "
            f"strides {list(spec.strides)}.{hint}"
        )
    if spec.alignment < ALIGNMENT and not tensor.by_value:
        raise ArgumentError(f"{tensor.name} is not aligned to {ALIGNMENT} bytes. Pass a clone().")
    return data


def allocated(tensor: GraphTensor, device: torch.device, tokens: int | None = None) -> Tensor:
    """Returns an empty buffer with the declared type and layout.

    A ragged tensor is made as [tokens, heads, size] if its strides allow that. `tokens` is then its
    number of rows, by default the batch size times the longest sequence.
    """
    if tensor.has_packed_bits:
        # The allocation has a whole byte for each boolean, in case an engine does not pack them.
        boolean_count = math.prod(tensor.shape)
        allocation = torch.empty(boolean_count, dtype=torch.uint8, device=device)
        return allocation[: ceil_div(boolean_count, 8)]

    shape = list(tensor.shape)
    strides = list(tensor.strides)
    if tensor.ragged_offsets is not None and len(shape) == 4:
        batch, _, longest_sequence, _ = shape
        token_count = tokens or batch * longest_sequence
        as_tokens = _as_tokens(tensor, token_count)
        if as_tokens is not None:
            shape = as_tokens.shape
            strides = as_tokens.strides

    values_per_byte = 8 // tensor.format.bits
    if values_per_byte > 1:  # cuDNN counts 4-bit values where torch counts bytes.
        axis = packed_axis(tensor)
        shape[axis] = ceil_div(shape[axis], values_per_byte)
        strides = [stride // values_per_byte for stride in strides]
        strides[axis] = 1
    # `holder` gives torch's dtype for the format, or uint8 if torch has no packed one.
    return torch.empty_strided(shape, strides, dtype=holder(tensor.format), device=device)


def prepare_output(buffer: Tensor, tensor: GraphTensor, maker: GraphNode) -> None:
    """Gives an output's buffer its initial values, if it needs any. `maker` is the output's node.

    cuDNN accumulates a reduction or an amax into the buffer, so that starts at the identity.
    Swizzled scales start at zero, because cuDNN does not write their padding.
    """
    is_reduction = maker.kind == "REDUCTION"
    mode = maker.attributes.get("mode", "")
    if is_reduction and mode in _REDUCTION_IDENTITIES:
        identity = _REDUCTION_IDENTITIES[mode]
        if tensor.format.kind != "float":  # It has no infinity.
            identity = min(max(identity, tensor.format.min), tensor.format.max)
        buffer.fill_(identity)
    # These start at zero: other reductions, an output that cuDNN names "Amax_O" or the like, and
    # swizzled scales, which are the tensors that have a `reordering`.
    elif is_reduction or maker.port_of(tensor).lower().startswith("amax") or tensor.reordering:
        as_bytes(buffer).zero_()
