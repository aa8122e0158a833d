"""Any library's array as a torch tensor on the same memory."""

import re
from typing import Any

import numpy
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.registry import info, library_type

_SUB_BYTE_DTYPE = re.compile(r"float[46]_e\dm\dfn|u?int[124]")  # Such as float4_e2m1fn or int4.


def _from_numpy(array: Any) -> Tensor:
    """Returns a tensor on a NumPy array's memory. Raises ArgumentError for a type under 8 bits.

    NumPy cannot export ml_dtypes' types through DLPack, so the array goes as integers of its size.
    """
    record = info(array.dtype)
    if record.bits < 8:
        raise ArgumentError(
            f"NumPy gives each {record.name} a byte, where kernels pack them. "
            "from_numpy() makes a packed copy."
        )
    if array.dtype.kind == "c":  # NumPy exports complex types, and no integer has 16 bytes.
        return from_dlpack(array)
    integers = array.view(f"i{array.itemsize}")
    return from_dlpack(integers).view(library_type(record, "torch"))


def _sub_byte_error(role: str, dtype_name: str) -> ArgumentError:
    """Returns the error for an array, other than NumPy's, whose type has fewer than 8 bits."""
    if dtype_name == "float4_e2m1fn":
        remedy = "from_numpy(array) makes a packed copy"
    else:
        remedy = f'Pack a copy with pack(encode(values, "{dtype_name}"), bits)'
    return ArgumentError(
        f"{role} holds {dtype_name}, which torch cannot borrow through DLPack. {remedy}."
    )


def borrowed(array: Any, role: str) -> Tensor:
    """Returns a tensor on the memory of an array that speaks DLPack. Nothing is copied.

    Raises ArgumentError, which calls the array `role`, if torch cannot borrow it.
    """
    if not hasattr(array, "__dlpack__"):
        raise ArgumentError(
            f"{role} must be a tensor or an array with __dlpack__, not a {type(array).__name__}."
        )
    strides = getattr(array, "strides", None)
    if isinstance(strides, tuple) and any(stride < 0 for stride in strides):  # torch would abort.
        raise ArgumentError(f"{role} has a negative stride, {strides}. Pass a copy.")
    dtype_name = str(getattr(array, "dtype", ""))
    # `_from_numpy` has its own error for these types.
    if _SUB_BYTE_DTYPE.fullmatch(dtype_name) and not isinstance(array, numpy.ndarray):
        raise _sub_byte_error(role, dtype_name)
    try:
        return _from_numpy(array) if isinstance(array, numpy.ndarray) else from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise ArgumentError(f"{role} could not be read through DLPack: {error}") from error
