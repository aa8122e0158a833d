"""quantize: a tensor to the codes and scales of any scheme."""

import functools
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import FORMATS, Format
from dtype_bridge.tensors.casts import cast, decode, encode, seed_for
from dtype_bridge.tensors.constructor_checks import check_optional
from dtype_bridge.tensors.gradients import proxy_for
from dtype_bridge.tensors.kernels import backends
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.layout import (
    Axis,
    Layout,
    check_batch_dims,
    layout_of,
    normalize_axis,
    tiled_apart,
)
from dtype_bridge.tensors.quantized import Links, QuantizedTensor, assembled
from dtype_bridge.tensors.schemes import Scheme, as_scheme, scale_rule_for
from dtype_bridge.tensors.storage import (
    as_bytes,
    check_tensor,
    format_of,
    holder,
    memory_order,
    wide_float,
)
from dtype_bridge.tensors.swizzle import swizzle_scales

_FLOAT32 = FORMATS["float32"]


class _Request(NamedTuple):
    """All that follows from the arguments of a call, whatever the values are."""

    scheme: Scheme
    axis: Axis
    layout: Layout
    job: Job
    data: tuple[Sequence[int], torch.dtype]  # The shape in the kernels' order, and the dtype.
    scale: tuple[Sequence[int], torch.dtype]


def _request(
    shape: Sequence[int], dtype: torch.dtype, memory: tuple[int, ...] | None, scheme: Any,
    axis: Any, scale_rule: str | None, swizzle: object, batch_dims: int, stochastic: bool,
) -> _Request:  # fmt: skip
    scheme = as_scheme(scheme)
    wide_float(dtype, "x")
    axis = normalize_axis(axis, len(shape), scheme)
    check_batch_dims(batch_dims, axis)
    element, record = format_of(scheme.element), format_of(scheme.scale)
    rule = scale_rule_for(scheme, scale_rule)
    if stochastic and scale_rule is None and (record.bits == 8 or scheme.zero_point):
        rule = "up"  # The nearest scale may clip a block's largest value, which would bias it.
    apart = None
    if swizzle:
        apart = max(tiled_apart(swizzle, shape, scheme, axis), min(batch_dims, len(shape) - 2))
    levels = batch_dims if scheme.global_scale or not scheme.block else 0
    layout = layout_of(shape, scheme, axis, levels, apart, None if stochastic else memory)
    job = layout.job(scheme, rule, scheme.global_scale, bool(swizzle))
    scales = layout.scale_shape(True) if swizzle else layout.arranged(layout.grid)
    data = layout.arranged(layout.data), holder(element)
    return _Request(scheme, axis, layout, job, data, (scales, holder(record)))


_remembered_request = functools.lru_cache(maxsize=4096, typed=True)(_request)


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
    if record.kind == "float" and value.is_cpu and backends.is_eager(value):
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


def _buffer(
    value: Any, record: Format, grid: Sequence[int], x: Tensor, layout: Layout, role: str
) -> Tensor:
    """Room for the kernels to fill, or a copy of what was given, which the caller may reuse."""
    dtype = torch.float32 if record.bits == 32 else torch.uint8
    room = x.new_empty(layout.arranged(grid), dtype=dtype)
    if value is None and x.numel() == 0:
        value = 0 if record.kind == "int" else 1
    if value is not None:
        layout.from_kernel(room).copy_(_given(value, record, grid, x, role))
    return room


def _fixed_buffers(
    x: Tensor, request: _Request, batch_dims: int, scale: Any, global_scale: Any, zero_point: Any
) -> tuple[Buffers, Job]:
    """The buffers as bytes, with any scales that were fixed beforehand, and the job for them."""
    scheme, _, layout, job, _, _ = request
    coded = isinstance(scale, Tensor) and (scale.numel() != 1 or scale.dtype.itemsize == 1)
    if scheme.global_scale and global_scale is None and not coded:
        scale, global_scale = None, scale
    check_optional(scheme, "global_scale", global_scale, required=scale is not None)
    check_optional(scheme, "zero_point", zero_point, required=scale is not None)
    if scale is None and zero_point is not None:
        raise ArgumentError("A zero_point fixed beforehand needs its scale as well.")
    if job.swizzled and scale is None:
        scales = x.new_zeros(request.scale[0], dtype=torch.uint8)
    else:
        scales = _buffer(scale, FORMATS[job.scale], layout.grid, x, layout, "scale")
        scales = swizzle_scales(scales.view(layout.tiled_grid)) if job.swizzled else scales
    zeros = second = None
    if scheme.zero_point:
        zeros = _buffer(zero_point, FORMATS[job.element], layout.grid, x, layout, "zero_point")
    if scheme.global_scale:
        second = _buffer(global_scale, _FLOAT32, x.shape[:batch_dims], x, layout, "global_scale")
    data = x.new_empty(request.data[0], dtype=torch.uint8)
    rule = job.rule if scale is None else "given"
    job = job._replace(rule=rule, find_global=job.find_global and global_scale is None)
    return Buffers(x, data, scales, zeros, second), job


def quantize(
    x: Tensor | QuantizedTensor,
    scheme: object,
    axis: int | Sequence[int] = -1,
    scale_rule: str | None = None,
    scale: Tensor | float | None = None,
    swizzle: bool | str = False,
    *,
    global_scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    batch_dims: int = 0,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
    hessian: Tensor | None = None,
) -> QuantizedTensor:
    """Converts `x` to a scheme: a preset's name, a `Scheme`, or a narrow dtype.

    Blocks run along `axis`; for one scale on each channel of a convolution's weight, use a `_row`
    scheme with `axis=(1, 2, 3)`. `scale` fixes the scales beforehand. In a scheme with two levels,
    a single number fixes the global scale and leaves those of the blocks to be found.

    The first `batch_dims` axes are a batch of tensors, each with a tensor-level scale of its own.
    `hessian` is X^T X for the inputs X of this weight, which is then rounded for the least error
    in X @ x^T. A QuantizedTensor keeps its values exactly wherever the scheme can hold them.
    """
    if hessian is not None or isinstance(x, QuantizedTensor):
        from dtype_bridge.tensors.rounding import (
            gptq,
            transcoding,  # These call this function.
        )

        given = {"scale_rule": scale_rule, "scale": scale, "global_scale": global_scale}
        given |= {"zero_point": zero_point, "generator": generator}  # type: ignore[dict-item]
        options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        options |= {"rounding": rounding} if rounding != "nearest" else {}
        if hessian is not None:
            q = gptq.quantize_for(hessian, x, as_scheme(scheme), axis, batch_dims, options)
        else:
            q = transcoding.transcode(x, as_scheme(scheme), axis, batch_dims, options)  # type: ignore[arg-type]
        return q.swizzle(swizzle) if swizzle else q

    check_tensor(x, "x")
    seed = None if rounding == "nearest" and generator is None else seed_for(x, rounding, generator)
    eager, dense, shape = backends.is_eager(x), x.is_contiguous(), x.shape
    memory = None if dense else tuple(memory_order(x))
    hashable = eager and type(axis) is int and type(scheme) in (str, Scheme)
    request = (_remembered_request if hashable and not scale_rule else _request)(
        shape, x.dtype, memory, scheme, axis, scale_rule, swizzle, batch_dims, seed is not None
    )
    scheme, axis, layout, job, (data_shape, data_dtype), (scale_shape, scale_dtype) = request
    proxy = proxy_for(x)
    x = x.detach() if x.requires_grad else x
    x = x if eager and not x.is_neg() else x.resolve_neg()
    unusual = swizzle or batch_dims or not (eager and x.numel())
    values = x if dense and layout.is_plain else layout.to_kernel(x)
    zeros = None
    if unusual or scale is not None or global_scale is not None or zero_point is not None:
        buffers, job = _fixed_buffers(x, request, batch_dims, scale, global_scale, zero_point)
        backends.quantize(Buffers(values, *buffers[1:5], seed), job)
        _, data, scales, zeros, second, _ = buffers
        data, scales = data.view(data_dtype), scales.view(scale_dtype)  # type: ignore[union-attr]
        zeros = None if zeros is None else zeros.view(data_dtype)
    else:  # Every layer with dynamic activations comes this way, so nothing is viewed twice.
        device = x.device
        data = torch.empty(size=data_shape, dtype=data_dtype, device=device)
        scales = torch.empty(size=scale_shape, dtype=scale_dtype, device=device)
        second = (
            torch.empty(size=(), dtype=torch.float32, device=device) if job.find_global else None
        )
        if scheme.zero_point:
            zeros = torch.empty(size=scale_shape, dtype=data_dtype, device=device)
        backends.run("quantize", Buffers(values, data, scales, zeros, second, seed), job)
    if not layout.is_plain:
        data, scales = layout.from_kernel(data), scales if swizzle else layout.from_kernel(scales)
        zeros = None if zeros is None else layout.from_kernel(zeros)
    facts = scheme, shape, axis, x.dtype, job.swizzled
    return assembled(data, scales, second, zeros, *facts, None if proxy is None else Links(proxy))
