"""torchao's FP8, int8, MX and NVFP4 tensors, to and from ours.

Microscaled means MX or NVFP4, whose scales have 8 bits. The other tensors have a grid of float
scales, with one for each block. Swizzled scales lie in tiles of 128 x 4. `q.batch_dims` counts the
leading axes, such as that of experts, along which each tensor has its own global scale.
"""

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


def _block_sizes(theirs: Any) -> list[int]:
    """Returns how far a block of torchao's tensor reaches along each axis.

    If the tensor has no `block_size`, this infers it from the shape of the scales.
    """
    if theirs.block_size:
        return list(theirs.block_size)
    shape = theirs.qdata.shape
    if theirs.scale.dim() != len(shape):  # One scale covers the whole tensor.
        return list(shape)
    return [length // blocks for length, blocks in zip(shape, theirs.scale.shape, strict=True)]


def _block_and_axes(sizes: list[int], shape: torch.Size) -> tuple[list[int], list[int]]:
    """Turns torchao's block size, which has an entry for every axis, into our block and its axes.

    For a shape [64, 256], the sizes [1, 32] give ([32], [1]), [1, 256] gives ([-1], [1]) for whole
    rows, and [64, 256] gives ([], [-1]) for the whole tensor. Raises NoEquivalentError for a block
    along more than two axes, unless it covers them entirely.
    """
    is_spanned = [size >= length for size, length in zip(sizes, shape, strict=True)]
    if all(is_spanned):
        return [], [-1]
    axes = [axis for axis, size in enumerate(sizes) if size != 1]
    if not axes:  # A block of one value counts as lying along the last axis.
        axes = [len(shape) - 1]
    # A block that covers all of its axes is a whole row.
    if all([is_spanned[axis] for axis in axes]):
        return [-1], axes
    if len(axes) > 2:
        raise NoEquivalentError(f"A block spans at most two axes, but this one is {sizes}.")
    return [sizes[axis] for axis in axes], axes


def _zero_point_of(theirs: Any, grid_shape: list[int]) -> Tensor | None:
    """Returns the int8 zero points of torchao's tensor in this shape, or None if it has none."""
    zero_point = getattr(theirs, "zero_point", None)
    if zero_point is None:
        return None
    if not zero_point.is_meta and not zero_point.any():
        return None  # torchao stores zeros for a symmetric tensor.
    return zero_point.to(torch.int8).reshape(grid_shape)


def _from_float_scaled(theirs: Any) -> QuantizedTensor:
    """Reads a Float8Tensor or an Int8Tensor, whose `block_size` has an extent for each axis."""
    if getattr(theirs, "act_pre_scale", None) is not None:
        raise NoEquivalentError("This tensor is right only for inputs scaled by its act_pre_scale.")
    shape = theirs.qdata.shape
    sizes = _block_sizes(theirs)
    # Our scheme's block, such as [32], and its axes. The block is empty for a whole tensor.
    block, axes = _block_and_axes(sizes, shape)
    grid_shape: list[int] = []  # The shape of the scales. That of a whole tensor is a scalar.
    if block:
        grid_shape = [ceil_div(length, size) for length, size in zip(shape, sizes, strict=True)]
    zero_point = _zero_point_of(theirs, grid_shape)
    return QuantizedTensor(
        theirs.qdata,
        theirs.scale.reshape(grid_shape),
        Scheme(theirs.qdata.dtype, block, zero_point=zero_point is not None),
        zero_point=zero_point,
        axis=axes,
        dtype=theirs.dtype,
    )


def _from_microscaled(theirs: Any) -> QuantizedTensor:
    """Reads an MXTensor or an NVFP4Tensor. Their blocks run along the axis with unit stride."""
    data = theirs.qdata
    scale = theirs.scale
    global_scale = getattr(theirs, "per_tensor_scale", None)
    is_transposed = data.dim() > 1 and data.stride(-2) < data.stride(-1)
    if is_transposed:  # It is read with its blocks along the last axis, and turned back at the end.
        data = data.mT
        scale = scale.mT
    # An NVFP4Tensor has no `elem_dtype`, and only it has the `per_tensor_scale` above.
    their_element = getattr(theirs, "elem_dtype", torch.float4_e2m1fn_x2)
    element = next(name for name, dtype in _MX_ELEMENTS.items() if dtype == their_element)
    if format_of(element).bits == 6:  # torchao gives each FP6 code a byte, and we pack them.
        data = pack(data, 6)
    if theirs.is_swizzled_scales:  # We hold the tiles as one run of bytes.
        scale = scale.reshape(-1)
    q = QuantizedTensor(
        data,
        scale,
        Scheme(element, theirs.block_size, scale.dtype, global_scale=global_scale is not None),
        global_scale=global_scale,
        dtype=theirs.dtype,
        swizzled=theirs.is_swizzled_scales,
    )
    return q.mT if is_transposed else q


_READERS = {
    "Float8Tensor": _from_float_scaled,
    "Int8Tensor": _from_float_scaled,
    "MXTensor": _from_microscaled,
    "NVFP4Tensor": _from_microscaled,
}


def from_torchao(tensor: Tensor) -> QuantizedTensor:
    """Returns a torchao tensor as a QuantizedTensor with the same codes and scales.

    It shares their memory, except that FP6 codes and 16-bit scales are copied.
    """
    kind = type(tensor)
    if not kind.__module__.startswith("torchao") or kind.__name__ not in _READERS:
        raise ArgumentError(
            f"from_torchao takes torchao's {', '.join(_READERS)}, not a {kind.__name__}."
        )
    q = _READERS[kind.__name__](tensor)
    return shapes.noting_shared_scales(q)  # torchao may have sliced it from a larger tensor.


def _to_float_scaled(q: QuantizedTensor, element: str) -> Tensor:
    """Returns `q`, which has float32 scales, as torchao's Float8Tensor or Int8Tensor.

    `element` is the name of the codes' format, such as "int8".
    """
    classes = require("torchao.quantization", "torchao")
    # An extent is how many values share a scale along an axis, or -1 for all of them.
    block_sizes = [
        length if extent == -1 else min(extent, length)
        for length, extent in zip(q.shape, shapes.block_extents_of(q), strict=True)
    ]
    grid_shape = [length // size for length, size in zip(q.shape, block_sizes, strict=True)]
    scale = q.scale.reshape(grid_shape)
    if element != "int8":
        return classes.Float8Tensor(q.data, scale, block_sizes, dtype=q.dtype)
    zero_point = None if q.zero_point is None else q.zero_point.reshape(grid_shape)
    return classes.Int8Tensor(q.data, scale, block_sizes, q.dtype, zero_point)


def _microscaled_codes(q: QuantizedTensor) -> Tensor:
    """Returns the codes as torchao holds them: FP8 as it is, FP6 unpacked, and FP4 as bytes."""
    bits = format_of(q.scheme.element).bits
    if bits == 8:
        return q.data
    return unpack(q.data, 6) if bits == 6 else as_bytes(q.data)


def _microscaled_scales(q: QuantizedTensor) -> Tensor:
    """Returns the scales as torchao holds them. It views each tile of 128 x 4 scales as 32 x 16."""
    if not q.swizzled:
        return q.scale
    *batch, rows, _ = q.shape
    return q.scale.view(*batch, 32 * ceil_div(rows, 128), -1)


def _in_microscaled_layout(q: QuantizedTensor) -> QuantizedTensor:
    """Returns `q` contiguous, with its scales swizzled only where torchao can hold them so."""
    # torchao swizzles a batch as one tall matrix, and shapes the scales with the batch axes in
    # front. That works only if each matrix has whole tiles of 128 rows; otherwise it gets a grid.
    if q.swizzled and (q.ndim == 2 or q.shape[-2] % 128 == 0):
        rearranged = shapes.with_scale_tiles(q, tile_batch_dims=0)
    else:
        rearranged = shapes.with_plain_scales(q)
    # If the scales had to be copied, so are the codes. A later write cannot then change only one.
    return shapes.sharing_all_or_nothing(q, rearranged).contiguous()


def _to_microscaled(q: QuantizedTensor, element: str) -> Tensor:
    """Returns an MXTensor or an NVFP4Tensor.

    `element` is the name of the codes' format, such as "float4_e2m1fn".
    """
    # torchao has blocks along the second-last axis only as the transpose of those along the last.
    if q.axis != q.ndim - 1:
        upright = _to_microscaled(q.mT, element)
        return upright.t() if q.ndim == 2 else upright.transpose(-2, -1)
    q = _in_microscaled_layout(q)
    block_size = q.scheme.block[0]
    scale = _microscaled_scales(q)
    data = _microscaled_codes(q)
    is_nvfp4 = format_of(q.scheme.scale).has_zero  # MX scales are E8M0, which has no zero.
    activation_options = None  # torchao's tensors can carry these, and `q` has none.
    if is_nvfp4:
        nvfp4 = require("torchao.prototype.mx_formats.nvfp4_tensor", "torchao")
        global_scale = q.global_scale
        if global_scale is not None and global_scale.dim():  # A stack has one for each matrix.
            global_scale = global_scale.view(-1, 1, 1)
        return nvfp4.NVFP4Tensor(
            data, scale, block_size, q.dtype, global_scale, activation_options, q.swizzled
        )
    mx = require("torchao.prototype.mx_formats.mx_tensor", "torchao")
    their_element = _MX_ELEMENTS[element]
    preference = mx.KernelPreference.AUTO
    return mx.MXTensor(
        data, scale, their_element, block_size, q.dtype, preference, activation_options, q.swizzled
    )


def _check_shape(q: QuantizedTensor, is_microscaled: bool) -> None:
    """Raises NoEquivalentError for too few axes, no values, or a block that is cut short."""
    least_rank = 2 if is_microscaled else 1
    if q.ndim < least_rank or not math.prod(q.shape):
        raise NoEquivalentError(f"torchao has no {q.scheme} tensor of shape {tuple(q.shape)}.")
    for length, extent in zip(q.shape, shapes.block_extents_of(q), strict=True):
        is_ragged = extent != -1 and length % extent != 0  # -1 spans the whole axis.
        # With float32 scales, an axis shorter than one block is fine: the block shrinks to fit it.
        if is_ragged and (is_microscaled or length > extent):
            raise NoEquivalentError(
                f"torchao needs whole blocks of {q.scheme.block}, but the shape is "
                f"{tuple(q.shape)}."
            )


def _has_microscaled_class(q: QuantizedTensor) -> bool:
    """Returns whether MXTensor or NVFP4Tensor holds this scheme, along this axis."""
    element = format_of(q.scheme.element).name
    scale = format_of(q.scheme.scale).name
    block = q.scheme.block
    is_mx = scale == "float8_e8m0fnu" and element in _MX_ELEMENTS
    is_nvfp4 = (element, block, scale) == ("float4_e2m1fn", (16,), "float8_e4m3fn")
    # A block is a fixed number of values along one axis: no square, whole row or whole tensor.
    has_fixed_runs = len(block) == 1 and block != (-1,)
    if not (is_mx or is_nvfp4):
        return False
    if not has_fixed_runs:
        return False
    # torchao has several global scales only for [experts, rows, columns], with one for each expert.
    if q.batch_dims and (q.batch_dims, q.ndim) != (1, 3):
        return False
    # Blocks along the second-last axis are held as a transpose, which MXTensor has only in 2-D.
    most_transposable_rank = 3 if is_nvfp4 else 2
    is_transposable = q.axis == q.ndim - 2 and q.ndim <= most_transposable_rank
    return q.axis == q.ndim - 1 or is_transposable


def to_torchao(q: QuantizedTensor) -> Tensor:
    """Returns a Float8Tensor, Int8Tensor, MXTensor or NVFP4Tensor, on the same memory if it can.

    Raises NoEquivalentError if none of them holds this scheme, axis and shape.
    """
    if not isinstance(q, QuantizedTensor):
        raise ArgumentError(f"to_torchao takes a QuantizedTensor, not a {type(q).__name__}.")
    element = format_of(q.scheme.element)
    is_microscaled = format_of(q.scheme.scale).name != "float32"
    _check_shape(q, is_microscaled)
    is_torchs_fp8 = element.is_fp8 and q.data.is_floating_point()  # Other FP8 is held as uint8.
    if not is_microscaled and (element.name == "int8" or is_torchs_fp8):
        return _to_float_scaled(q, element.name)
    if _has_microscaled_class(q):
        return _to_microscaled(q, element.name)
    raise NoEquivalentError(
        f"torchao has no tensor like {q}. It holds FP8 and int8 under float32 scales, and MX and "
        "NVFP4 along one of the last two axes. Convert it with quantize(q, scheme)."
    )
