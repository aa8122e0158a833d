"""What a kernel needs to know about a tensor, counted in elements rather than in bytes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.dtypes.registry import library_type, padded_message
from dtype_bridge.tensors.interop.dlpack import borrowed
from dtype_bridge.tensors.layout import axes_of
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import FP4_PAIRS, check_tensor, format_of, paired_axis

_MOST_ALIGNMENT = 256  # What CUDA's allocator promises.
_FIRST_BYTE_BOOLEAN_VERSION = 92500  # cuDNN 9.25.


@dataclass(frozen=True)
class TensorSpec:
    """Shape and strides count logical elements: two for each byte of FP4."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int  # Of the first element, in bytes, up to 256.


def has_memory(tensor: Tensor) -> bool:
    """Returns False for a meta tensor, and for the fake ones that torch.compile traces with."""
    if type(tensor) is Tensor:
        return not tensor.is_meta
    # A fake tensor claims a real device, but its storage is on the meta device.
    return tensor.untyped_storage().device.type != "meta"


def alignment(tensor: Tensor) -> int:
    """Returns the largest power of two, up to 256, that divides the first element's address.

    For a tensor with no memory, its offset in the storage stands in for the address.
    """
    if has_memory(tensor):
        address = tensor.data_ptr()
    else:
        address = int(tensor.storage_offset()) * tensor.dtype.itemsize
    return math.gcd(address, _MOST_ALIGNMENT)


def _describe_packed(data: Tensor, dtype: DataType, bits: int, axis: int, size: int) -> TensorSpec:
    """Returns the spec of bytes that hold `size` codes of `bits` bits each along `axis`.

    Raises ArgumentError if the strides cannot be counted in whole codes.

    4-bit codes in bytes [8, 16] with strides (16, 1), and a `size` of 32 along axis 1, give the
    shape (8, 32) and the strides (32, 1).
    """
    shape = list(data.shape)
    byte_strides = data.stride()
    strides = [8 * stride // bits for stride in byte_strides]
    for data_axis, stride in enumerate(byte_strides):
        starts_on_a_code = 8 * stride % bits == 0
        is_adjacent = stride == 1
        is_valid = is_adjacent if data_axis == axis else starts_on_a_code
        stride_matters = shape[data_axis] > 1 and data.numel() > 0
        if stride_matters and not is_valid:
            raise ArgumentError(
                f"{bits}-bit codes must be adjacent along axis {axis}, and each row must start on "
                f"a whole code, but the strides are {byte_strides} bytes."
            )
    shape[axis] = size
    strides[axis] = 1
    return TensorSpec(dtype, tuple(shape), tuple(strides), alignment(data))


def as_operand(array: object) -> Tensor | QuantizedTensor:
    """Returns a tensor as it is, and another library's array as a tensor on its memory."""
    if isinstance(array, (Tensor, QuantizedTensor)):
        return array
    return borrowed(array, "tensor")


def _describe_codes(q: QuantizedTensor) -> TensorSpec:
    """Returns the spec of the codes. Under 8 bits, they are packed on the last quantized axis."""
    element = q.scheme.element
    bits = format_of(element).bits
    if bits == 8:
        return TensorSpec(element, tuple(q.data.shape), q.data.stride(), alignment(q.data))
    axis = axes_of(q.axis)[-1]
    size = q.shape[axis] if q.shape else 1
    return _describe_packed(q.data, element, bits, axis, size)


def describe(
    tensor: object, *, interpret_uint8_as_fp4x2: bool = False, packed_axis: int | None = None
) -> TensorSpec:
    """Returns the type, shape, strides and alignment of a tensor, or a QuantizedTensor's codes.

    Any array that speaks DLPack will do. `packed_axis` names the axis of FP4 pairs, where several
    axes have unit stride.

    With `interpret_uint8_as_fp4x2`, each byte of a uint8 tensor counts as two FP4 values.
    """
    tensor = as_operand(tensor)
    if isinstance(tensor, QuantizedTensor):
        return _describe_codes(tensor)
    check_tensor(tensor, "tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise ArgumentError(
            "This view's memory does not hold its values. Call resolve_conj() or resolve_neg()."
        )
    dtype = tensor.dtype
    if dtype == FP4_PAIRS or (interpret_uint8_as_fp4x2 and dtype == torch.uint8):
        axis = paired_axis(tensor, packed_axis)
        code_count = 2 * tensor.shape[axis]  # Each byte along that axis holds two codes.
        return _describe_packed(tensor, DataType.FLOAT4_E2M1FN, bits=4, axis=axis, size=code_count)
    record = format_of(dtype)
    if record.bits < 8:  # torch gives each such value a byte, where kernels pack them.
        raise NoEquivalentError(padded_message(record))
    return TensorSpec(record.data_type, tuple(tensor.shape), tensor.stride(), alignment(tensor))


def cudnn_tensor(
    graph: Any,
    tensor: Tensor | QuantizedTensor,
    name: str = "",
    *,
    interpret_uint8_as_fp4x2: bool = False,
    packed_axis: int | None = None,
    **options: Any,
) -> Any:
    """Declares a tensor, or a QuantizedTensor's codes, in your own `cudnn.pygraph`.

    `options`, such as `uid` or `reordering_type`, go to `graph.tensor`, whose result is returned.
    """
    spec = describe(
        tensor, interpret_uint8_as_fp4x2=interpret_uint8_as_fp4x2, packed_axis=packed_axis
    )
    if 0 in spec.shape:
        raise ArgumentError(f"cuDNN takes no empty tensor, and the shape is {spec.shape}.")
    data_type = library_type(spec.dtype)  # By default, this is cuDNN's type.
    if spec.dtype == DataType.BOOL:  # cuDNN's BOOLEAN takes a bit for each value, torch's a byte.
        cudnn = require("cudnn", "nvidia-cudnn-frontend")
        data_type = getattr(cudnn.data_type, "BYTE_BOOLEAN", None)
        if data_type is None or cudnn.backend_version() < _FIRST_BYTE_BOOLEAN_VERSION:
            raise NoEquivalentError(
                "A torch.bool tensor takes a byte for each value, which cuDNN reads from 9.25 on. "
                "View it as int8."
            )
    shape = list(spec.shape or [1])  # cuDNN has no tensor without axes.
    strides = list(spec.strides or [1])
    return graph.tensor(dim=shape, stride=strides, data_type=data_type, name=name, **options)
