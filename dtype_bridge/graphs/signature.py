"""All that a plan depends on in an operand, as a key, and a meta operand made from that key."""

from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.routes.cudnn.staging import ALIGNMENT
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled

Signature = tuple[Any, ...] | None


def signature(x: Tensor | QuantizedTensor | None) -> Signature:
    """On the path of every call."""
    if x is None:
        return None
    if isinstance(x, QuantizedTensor):
        tensors = signature(x.data), signature(x.scale)
        rest = signature(x.global_scale), signature(x.zero_point)
        return *tensors, *rest, x.scheme, x.shape, x.axis, x.dtype, x.swizzled
    if x.is_neg():
        raise ArgumentError("This view's memory does not hold its values. Call resolve_neg().")
    return x.dtype, x.shape, x.stride(), x.data_ptr() % ALIGNMENT != 0, x.get_device()


def sample(key: Signature) -> Any:
    """A meta operand with this signature."""
    if key is None:
        return None
    if not isinstance(key[0], torch.dtype):
        return assembled(*map(sample, key[:4]), *key[4:])
    dtype, shape, strides, misaligned, _ = key
    span = 2 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    room = torch.empty(span, dtype=dtype, device="meta")
    return room.as_strided(shape, strides, int(misaligned))
