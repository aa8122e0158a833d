"""What a kernel needs to know about a tensor, counted in elements rather than in bytes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.dtypes.registry import library_type, padded_message
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import FP4_PAIRS, check_tensor, format_of, paired_axis

_MOST_ALIGNMENT = 256  # What CUDA's allocator promises.


@dataclass(frozen=True)
class TensorSpec:
    """Shape and strides count logical elements: two for each byte of FP4."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int  # Of the first element, in bytes, up to 256.


def alignment(tensor: Tensor) -> int:
    offset = tensor.storage_offset() * tensor.dtype.itemsize
    address = int(tensor.data_ptr() if tensor.untyped_storage().device.type != "meta" else offset)
    return min(address & -address or _MOST_ALIGNMENT, _MOST_ALIGNMENT)


def _packed(data: Tensor, dtype: DataType, axis: int, size: int) -> TensorSpec:
    bits = format_of(dtype).bits
    others = [s for n, s in enumerate(data.stride()) if n != axis and data.shape[n] > 1]
    if (data.stride(axis) != 1 and data.shape[axis] > 1) or any(8 * s % bits for s in others):
        raise ArgumentError(
            f"{bits}-bit codes must be adjacent along axis {axis}, and each row must start on a "
            f"whole code, but the strides are {data.stride()} bytes."
        )
    shape = [size if n == axis else old for n, old in enumerate(data.shape)]
    strides = [1 if n == axis else 8 * old // bits for n, old in enumerate(data.stride())]
    return TensorSpec(dtype, tuple(shape), tuple(strides), alignment(data))


def describe(
    tensor: Tensor | QuantizedTensor, *, interpret_uint8_as_fp4x2: bool = False
) -> TensorSpec:
    """The type, shape, strides and alignment of a tensor, or of a QuantizedTensor's codes."""
    if isinstance(tensor, QuantizedTensor):
        data, element, axis = tensor.data, tensor.scheme.element, axes_of(tensor.axis)[-1]
        if format_of(element).bits < 8:
            return _packed(data, element, axis, (*tensor.shape, 1)[axis])
        return TensorSpec(element, tuple(data.shape), data.stride(), alignment(data))
    check_tensor(tensor, "tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise ArgumentError(
            "This view's memory does not hold its values. Call resolve_conj() or resolve_neg()."
        )
    record = format_of(tensor.dtype)
    if tensor.dtype == FP4_PAIRS or (interpret_uint8_as_fp4x2 and tensor.dtype == torch.uint8):
        axis = paired_axis(tensor)
        return _packed(tensor, DataType.FLOAT4_E2M1FN, axis, 2 * tensor.shape[axis])
    if record.bits < 8:
        raise NoEquivalentError(padded_message(record))
    return TensorSpec(record.data_type, tuple(tensor.shape), tensor.stride(), alignment(tensor))


def cudnn_tensor(
    graph: Any,
    tensor: Tensor | QuantizedTensor,
    name: str = "",
    *,
    interpret_uint8_as_fp4x2: bool = False,
    **options: Any,
) -> Any:
    """Declares a tensor, or a QuantizedTensor's codes, in your own `cudnn.pygraph`.

    `options`, such as `uid` or `reordering_type`, go to `graph.tensor`.
    """
    spec = describe(tensor, interpret_uint8_as_fp4x2=interpret_uint8_as_fp4x2)
    if 0 in spec.shape:
        raise ArgumentError(f"cuDNN takes no empty tensor, and the shape is {spec.shape}.")
    data_type = library_type(spec.dtype)
    if spec.dtype == DataType.BOOL:  # cuDNN's BOOLEAN takes a bit for each value, torch's a byte.
        cudnn = require("cudnn", "nvidia-cudnn-frontend")
        data_type = getattr(cudnn.data_type, "BYTE_BOOLEAN", None)
        if data_type is None or cudnn.backend_version() < 92500:
            raise NoEquivalentError(
                "A torch.bool tensor takes a byte for each value, which cuDNN reads from 9.25 on. "
                "View it as int8."
            )
    shape, strides = list(spec.shape or [1]), list(spec.strides or [1])
    return graph.tensor(dim=shape, stride=strides, data_type=data_type, name=name, **options)
