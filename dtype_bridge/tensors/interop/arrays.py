"""Tensors to and from NumPy arrays, bit for bit."""

from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.dtypes.registry import info, library_type
from dtype_bridge.tensors.casts import pack, unpack
from dtype_bridge.tensors.storage import FP4_PAIRS, check_tensor, paired_axis

# Types that torch and NumPy share, by size in bytes.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


def to_numpy(tensor: Tensor, *, packed_axis: int | None = None) -> Any:
    """Returns the array with the same bits, in ml_dtypes' types where NumPy has none.

    It shares memory, unless FP4 has to be unpacked or the tensor is not on the CPU. `packed_axis`
    names the axis of FP4 pairs, where several axes have unit stride.
    """
    check_tensor(tensor, "tensor")
    if tensor.is_meta:
        raise ArgumentError("A meta tensor has no values to put in an array.")
    dtype = library_type(tensor.dtype, "numpy")
    # The bits cross over in a type of the same size that both libraries have.
    carrier_dtype = getattr(torch, _CARRIERS[dtype.itemsize])
    carrier = tensor.detach().resolve_conj().resolve_neg().view(carrier_dtype)
    if tensor.dtype == FP4_PAIRS:
        axis = paired_axis(tensor, packed_axis)
        # NumPy gives each 4-bit code a byte, and `unpack` works along the last axis.
        carrier = unpack(carrier.movedim(axis, -1), 4).movedim(-1, axis)
    return carrier.cpu().numpy().view(dtype)


def from_numpy(array: Any) -> Tensor:
    """Returns the tensor with the same bits as a NumPy or JAX array.

    It shares memory, unless FP4 has to be packed, or the array is read-only or has strides that
    torch cannot express.
    """
    numpy = require("numpy", "numpy")
    if not hasattr(array, "__array__") or isinstance(array, Tensor | numpy.ma.MaskedArray):
        raise ArgumentError(f"from_numpy takes a plain array, not a {type(array).__name__}.")
    array = numpy.asarray(array)
    # torch has only the machine's own byte order, so another one is converted in a copy.
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    dtype = library_type(info(array.dtype), "torch")
    has_odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if has_odd_strides or not (array.flags.writeable and array.flags.aligned):
        array = array.copy()
    # The bits cross over in a type of the same size that both libraries have.
    carrier = torch.from_numpy(array.view(_CARRIERS[array.itemsize]))
    if dtype == FP4_PAIRS:
        carrier = pack(carrier, 4)  # NumPy gives each 4-bit code a byte, and torch packs two.
    return carrier.view(dtype)
