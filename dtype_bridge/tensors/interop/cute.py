"""Tensors as CuTe tensors, for kernels in CUTLASS's Python DSL."""

from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import storage_at_address
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.tensors.interop.tensor_spec import describe
from dtype_bridge.tensors.quantized import QuantizedTensor

_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def cute_tensor(
    tensor: Tensor | QuantizedTensor,
    *,
    assumed_align: int | None = None,
    interpret_uint8_as_fp4x2: bool = False,
) -> Any:
    """A CuTe tensor on the same memory, in logical elements. For a meta tensor, a fake one.

    A QuantizedTensor gives its codes; pass `q.scale` for its scales. The alignment is the true one,
    up to the 16 bytes that a load can use, unless `assumed_align` asks for another that holds.
    """
    spec = describe(tensor, interpret_uint8_as_fp4x2=interpret_uint8_as_fp4x2)
    element = library_type(spec.dtype, "cutlass")
    runtime = require("cutlass.cute.runtime", "nvidia-cutlass-dsl")
    data = tensor.data if isinstance(tensor, QuantizedTensor) else tensor.detach()
    align = min(spec.alignment, 16) if assumed_align is None else assumed_align
    if align < 1 or spec.alignment % align:
        raise ArgumentError(f"The tensor is aligned to {spec.alignment} bytes, not to {align}.")
    if 0 in spec.shape:
        raise ArgumentError(f"CuTe has no empty layout, and the shape is {spec.shape}.")
    shape, strides = spec.shape or (1,), spec.strides or (1,)
    if data.is_meta:
        return runtime.make_fake_tensor(element, shape, strides, assumed_align=align)
    # from_dlpack misjudges packed shapes, and a new element type does not rescale them. So it gets
    # integers in the logical layout, which may reach past the memory and are never read as such.
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    alias = storage_at_address(data.data_ptr(), data.device, span * data.dtype.itemsize)
    integers = data.new_empty(0, dtype=_CARRIERS[data.dtype.itemsize]).set_(
        alias, 0, shape, strides
    )
    result = runtime.from_dlpack(integers, assumed_align=align)
    result.element_type = element
    result._dtype_bridge_owner = data  # The alias does not keep the memory alive.
    return result
