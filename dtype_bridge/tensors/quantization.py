"""quantize: a tensor to the codes and scales of any scheme."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import FORMATS, Format
from dtype_bridge.tensors.casts import cast, decode, encode
from dtype_bridge.tensors.kernels import operators
from dtype_bridge.tensors.kernels.job import Buffers
from dtype_bridge.tensors.layout import as_bytes, check_swizzle, layout_of, normalize_axis
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled, check_optional
from dtype_bridge.tensors.schemes import as_scheme, scale_rule_for
from dtype_bridge.tensors.storage import (
    check_tensor,
    format_of,
    holder,
    memory_order,
    packed_bytes,
    wide_float,
)
from dtype_bridge.tensors.swizzle import swizzle_scales

_FLOAT32 = FORMATS["float32"]


def _given(value: Any, record: Format, grid: Sequence[int], x: Tensor, role: str) -> Tensor:
    """The caller's number or tensor as float32 or codes, spread over the grid."""
    if isinstance(value, Real):
        lowest = record.min if record.kind == "int" else _FLOAT32.smallest_subnormal
        highest = record.max if record.kind == "int" else _FLOAT32.max
        if not lowest <= float(value) <= highest:
            raise ArgumentError(f"{role} must be from {lowest:g} to {highest:g}, but is {value}.")
        value = x.new_full((), float(value), dtype=torch.float32)
    check_tensor(value, role)
    value = value.detach()
    coded = record.bits <= 8 and value.dtype in (torch.uint8, holder(record))
    numbers = value if coded else cast(value, torch.float32)
    value = as_bytes(numbers if coded or record.bits > 8 else encode(value, record.name))
    # On other devices, looking would mean waiting.
    if record.kind == "float" and value.is_cpu and not torch.compiler.is_compiling():
        kept = value if record.bits > 8 else decode(value, record.name)
        if ((kept <= 0) | kept.isinf() | (False if coded else numbers <= 0)).any():
            raise ArgumentError(f"{role} must be positive and finite as {record.name}.")
    lone = [size for size in grid if size != 1]
    if value.numel() == 1:
        value = value.reshape(())
    elif list(value.shape) == lone:
        value = value.reshape(grid)
    if value.dim() not in (0, len(grid)) or any(
        size not in (1, wanted) for size, wanted in zip(value.shape, grid, strict=False)
    ):
        raise ArgumentError(f"{role} must fit the grid {tuple(grid)}, not {tuple(value.shape)}.")
    return value.to(x.device).expand(grid)


def quantize(
    x: Tensor,
    scheme: object,
    axis: int | Sequence[int] = -1,
    scale_rule: str | None = None,
    scale: Tensor | float | None = None,
    swizzle: bool = False,
    *,
    global_scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
) -> QuantizedTensor:
    """Converts `x` to a scheme: a preset's name, a `Scheme`, or a narrow dtype.

    Blocks run along `axis`; for one scale on each channel of a convolution's weight, use a `_row`
    scheme with `axis=(1, 2, 3)`. `scale` fixes the scales beforehand. In a scheme with two levels,
    a single number fixes the global scale and leaves those of the blocks to be found.
    """
    check_tensor(x, "x")
    scheme = as_scheme(scheme)
    wide_float(x.dtype, "x")
    axis = normalize_axis(axis, x.dim(), scheme)
    rule = scale_rule_for(scheme, scale_rule)
    if swizzle:
        check_swizzle(scheme)
    element, record = format_of(scheme.element), format_of(scheme.scale)
    layout = layout_of(x.shape, scheme, axis, memory_order(x))
    coded = isinstance(scale, Tensor) and (scale.numel() != 1 or scale.dtype.itemsize == 1)
    if scheme.global_scale and global_scale is None and not coded:
        scale, global_scale = None, scale
    check_optional(scheme, "global_scale", global_scale, required=scale is not None)
    check_optional(scheme, "zero_point", zero_point, required=scale is not None)
    if scale is None and zero_point is not None:
        raise ArgumentError("A zero_point fixed beforehand needs its scale as well.")

    def buffer(value: Tensor | float | None, of: Format, grid: Sequence[int], role: str) -> Tensor:
        """Room for the kernels to fill, or a copy of what was given, which the caller may reuse."""
        room = x.new_empty(
            layout.arranged(grid), dtype=torch.float32 if of.bits == 32 else torch.uint8
        )
        if value is None and x.numel() == 0:
            value = 0 if of.kind == "int" else 1
        if value is not None:
            given = _given(value, of, grid, x, role)
            room.copy_(given.permute(layout.order) if grid else given)
        return room

    batch, rows, columns = layout.matrix
    if swizzle and scale is None:
        scales = x.new_zeros(layout.scale_shape(True), dtype=torch.uint8)
    else:
        scales = buffer(scale, record, layout.grid, "scale")
        scales = swizzle_scales(scales) if swizzle else scales
    buffers = Buffers(
        layout.to_kernel(x.detach().resolve_neg()).view(layout.matrix),
        x.new_empty((batch, rows, packed_bytes(columns, element.bits)), dtype=torch.uint8),
        scales,
        buffer(zero_point, element, layout.grid, "zero_point") if scheme.zero_point else None,
        buffer(global_scale, _FLOAT32, (), "global_scale") if scheme.global_scale else None,
    )
    find_global = scheme.global_scale and global_scale is None
    job = layout.job(scheme, rule if scale is None else "given", find_global, bool(swizzle))
    operators.quantize(*buffers, *job)

    zeros = buffers.zero_point
    return assembled(
        layout.from_kernel(buffers.data, layout.data).view(holder(element)),
        (scales if swizzle else layout.from_kernel(scales, layout.grid)).view(holder(record)),
        buffers.global_scale,
        None if zeros is None else layout.from_kernel(zeros, layout.grid).view(holder(element)),
        scheme,
        x.shape,
        axis,
        x.dtype,
        bool(swizzle),
    )
