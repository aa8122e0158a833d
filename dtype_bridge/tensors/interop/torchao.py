"""torchao's FP8, int8, MX and NVFP4 tensors, to and from ours."""

import math
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError, NoEquivalentError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.tensors.casts import pack, unpack
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme
from dtype_bridge.tensors.storage import as_bytes, ceil_div, format_of
from dtype_bridge.tensors.views import shapes

# torchao's name for each MX element. It gives FP6 a byte for each value.
_MX_ELEMENTS: dict[str, object] = {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "float6_e2m3fn": "fp6_e2m3",
    "float6_e3m2fn": "fp6_e3m2",
    "float4_e2m1fn": torch.float4_e2m1fn_x2,
}


def _from_grid(t: Any) -> QuantizedTensor:
    """Float8Tensor and Int8Tensor, whose `block_size` has an extent for each axis."""
    if getattr(t, "act_pre_scale", None) is not None:
        raise NoEquivalentError("This tensor is right only for inputs scaled by its act_pre_scale.")
    shape = t.qdata.shape
    cells = t.scale.shape if t.scale.dim() == len(shape) else [1] * len(shape)
    sizes = t.block_size or [n // count for n, count in zip(shape, cells, strict=True)]
    extents = [-1 if size >= n else size for size, n in zip(sizes, shape, strict=True)]
    axes = [axis for axis, size in enumerate(sizes) if size != 1] or [len(shape) - 1]
    block: Any = [extents[axis] for axis in axes]
    if all(extent == -1 for extent in extents):
        block, axes = (), [-1]
    elif set(block) == {-1}:
        block = -1
    elif len(axes) > 2:
        raise NoEquivalentError(f"A block spans at most two axes, but this one is {list(sizes)}.")
    else:
        block = [sizes[axis] for axis in axes]
    zero_point = getattr(t, "zero_point", None)
    if zero_point is not None and not zero_point.is_meta and not zero_point.any():
        zero_point = None  # torchao stores zeros for a symmetric tensor.
    grid = [ceil_div(n, size) for n, size in zip(shape, sizes, strict=True)] if block else []
    return QuantizedTensor(
        t.qdata,
        t.scale.reshape(grid),
        Scheme(t.qdata.dtype, block, zero_point=zero_point is not None),
        zero_point=None if zero_point is None else zero_point.to(torch.int8).reshape(grid),
        axis=axes,
        dtype=t.dtype,
    )


def _from_microscaled(t: Any) -> QuantizedTensor:
    """MXTensor and NVFP4Tensor. Their blocks run along the axis with unit stride."""
    data, scale, global_scale = t.qdata, t.scale, getattr(t, "per_tensor_scale", None)
    transposed = data.dim() > 1 and data.stride(-2) < data.stride(-1)
    data, scale = (data.mT, scale.mT) if transposed else (data, scale)
    theirs = getattr(t, "elem_dtype", torch.float4_e2m1fn_x2)
    element = next(name for name, dtype in _MX_ELEMENTS.items() if dtype == theirs)
    q = QuantizedTensor(
        pack(data, 6) if format_of(element).bits == 6 else data,
        scale.reshape(-1) if t.is_swizzled_scales else scale,
        Scheme(element, t.block_size, scale.dtype, global_scale=global_scale is not None),
        global_scale=global_scale,
        dtype=t.dtype,
        swizzled=t.is_swizzled_scales,
    )
    return q.mT if transposed else q


_READERS = {
    "Float8Tensor": _from_grid,
    "Int8Tensor": _from_grid,
    "MXTensor": _from_microscaled,
    "NVFP4Tensor": _from_microscaled,
}


def from_torchao(tensor: Tensor) -> QuantizedTensor:
    """The same codes and scales, in the same memory but for FP6 codes and 16-bit scales."""
    kind = type(tensor)
    if not kind.__module__.startswith("torchao") or kind.__name__ not in _READERS:
        raise ArgumentError(
            f"from_torchao takes torchao's {', '.join(_READERS)}, not a {kind.__name__}."
        )
    return shapes.noting_shared_scales(_READERS[kind.__name__](tensor))


def _to_grid(q: QuantizedTensor, element: str) -> Tensor:
    classes = require("torchao.quantization", "torchao")
    sizes = [
        n if e == -1 else min(e, n) for n, e in zip(q.shape, shapes.extents_of(q), strict=True)
    ]
    grid = [n // size for n, size in zip(q.shape, sizes, strict=True)]
    if element != "int8":
        return classes.Float8Tensor(q.data, q.scale.reshape(grid), sizes, dtype=q.dtype)
    zero_point = None if q.zero_point is None else q.zero_point.reshape(grid)
    return classes.Int8Tensor(q.data, q.scale.reshape(grid), sizes, q.dtype, zero_point)


def _to_microscaled(q: QuantizedTensor, element: str) -> Tensor:
    if q.axis != q.ndim - 1:
        upright = _to_microscaled(q.mT, element)
        return upright.t() if q.ndim == 2 else upright.transpose(-2, -1)
    # torchao tiles all the rows together, and can show only whole tiles under leading axes.
    keeps_tiles = q.swizzled and (q.ndim == 2 or q.shape[-2] % 128 == 0)
    q = shapes.separated(q, shapes.retiled(q, 0 if keeps_tiles else None)).contiguous()
    bits, block, scale = format_of(element).bits, q.scheme.block[0], q.scale
    if keeps_tiles:
        scale = scale.view(*q.shape[:-2], 32 * ceil_div(q.shape[-2], 128), -1)
    data = q.data if bits == 8 else unpack(q.data, 6) if bits == 6 else as_bytes(q.data)
    if format_of(q.scheme.scale).has_zero:
        nvfp4 = require("torchao.prototype.mx_formats.nvfp4_tensor", "torchao")
        global_scale = q.global_scale
        global_scale = (
            global_scale.view(-1, 1, 1)
            if global_scale is not None and global_scale.dim()
            else global_scale
        )
        return nvfp4.NVFP4Tensor(data, scale, block, q.dtype, global_scale, None, keeps_tiles)
    mx = require("torchao.prototype.mx_formats.mx_tensor", "torchao")
    preference = mx.KernelPreference.AUTO
    return mx.MXTensor(
        data, scale, _MX_ELEMENTS[element], block, q.dtype, preference, None, keeps_tiles
    )


def to_torchao(q: QuantizedTensor) -> Tensor:
    """A Float8Tensor, Int8Tensor, MXTensor or NVFP4Tensor, on the same memory where it can be."""
    if not isinstance(q, QuantizedTensor):
        raise ArgumentError(f"to_torchao takes a QuantizedTensor, not a {type(q).__name__}.")
    element, scale, block = (
        format_of(q.scheme.element),
        format_of(q.scheme.scale).name,
        q.scheme.block,
    )
    microscaled = scale != "float32"
    extents = zip(q.shape, shapes.extents_of(q), strict=False)
    if q.ndim < 1 + microscaled or not math.prod(q.shape):
        raise NoEquivalentError(f"torchao has no {q.scheme} tensor of shape {tuple(q.shape)}.")
    if any(e > 0 and n % e and (microscaled or n > e) for n, e in extents):
        raise NoEquivalentError(
            f"torchao needs whole blocks of {block}, but the shape is {tuple(q.shape)}."
        )
    if not microscaled and (
        element.name == "int8" or (element.is_fp8 and q.data.is_floating_point())
    ):
        return _to_grid(q, element.name)
    is_mx = scale == "float8_e8m0fnu" and element.name in _MX_ELEMENTS
    is_nvfp4 = (element.name, block, scale) == ("float4_e2m1fn", (16,), "float8_e4m3fn")
    fits = len(block) == 1 and block != (-1,) and q.axis in (q.ndim - 2, q.ndim - 1)
    fits &= q.axis == q.ndim - 1 or q.ndim <= 2 + is_nvfp4  # It transposes no others.
    if (is_mx or is_nvfp4) and fits and (not q.batch_dims or (q.batch_dims, q.ndim) == (1, 3)):
        return _to_microscaled(q, element.name)
    raise NoEquivalentError(
        f"torchao has no tensor like {q}. It holds FP8 and int8 under float32 scales, and MX and "
        "NVFP4 along one of the last two axes. Convert it with quantize(q, scheme)."
    )
