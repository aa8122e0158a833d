"""Finds a tensor's scales and rounds each value alone: the usual path of `quantize`.

A grid has one scale for each block: values [N, 64] in blocks of 32 have the grid [N, 2]. A layout
says how the kernels see a tensor, which is with the quantized axes last, and a job describes one
call of a kernel. A scheme with two levels, such as NVFP4, has a global scale above its block
scales. Swizzled scales are stored in 128 x 4 tiles.
"""

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import FORMATS, Format
from dtype_bridge.tensors.base import Links, Quantized, image_formats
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
    tile_batch_dims_for,
)
from dtype_bridge.tensors.schemes import Scheme, as_scheme, scale_rule_for
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import (
    as_bytes,
    check_tensor,
    format_of,
    high_precision_dtype,
    holder,
    memory_order,
)
from dtype_bridge.tensors.swizzle import swizzle_scales

_FLOAT32 = FORMATS["float32"]


class ScaleOptions(NamedTuple):
    """The arguments of `quantize` that say how the scales are found and the values rounded."""

    scale_rule: str | None = None
    scale: Tensor | float | None = None
    global_scale: Tensor | float | None = None
    zero_point: Tensor | int | None = None
    rounding: str = "nearest"
    generator: torch.Generator | None = None
    seed: Tensor | None = None  # For stochastic rounding, if it is drawn already.

    @property
    def fixes_scales(self) -> bool:
        """Whether the caller gave a scale, a global scale or a zero point."""
        return not (self.scale is None and self.global_scale is None and self.zero_point is None)

    @property
    def is_stochastic(self) -> bool:
        """Whether `rounding` or `generator` asks for anything but rounding to nearest.

        An unknown `rounding` or a needless generator counts too, so that `seed_for` refuses it.
        """
        if self.generator is not None:
            return True
        # The first comparison settles the usual case, on a hot path.
        return self.rounding != "nearest" and str(self.rounding).strip().lower() != "nearest"


class Request(NamedTuple):
    """All that follows from the arguments of a call, whatever the values are."""

    spec: QuantizedSpec
    layout: Layout
    job: Job
    data_shape: Sequence[int]  # Both shapes are in the kernels' order.
    data_dtype: torch.dtype
    scale_shape: Sequence[int]
    scale_dtype: torch.dtype


def _tile_batch_dims(
    swizzle: object, shape: torch.Size, scheme: Scheme, axis: Axis, batch_dims: int
) -> int:
    """Returns how many leading axes hold matrices whose scales are swizzled one by one.

    That is what the user's `swizzle`, True or "rows", gives for this shape, or more if the
    first `batch_dims` axes hold tensors that would otherwise share tiles.
    """
    # Each tensor of a batch gets its own tiles, but the last two axes always form a matrix.
    least_rank = min(batch_dims, len(shape) - 2)
    return max(tile_batch_dims_for(swizzle, shape, scheme, axis), least_rank)


def request_for(
    shape: torch.Size,
    dtype: torch.dtype,
    memory: tuple[int, ...] | None,
    scheme: object,
    axis: int | Sequence[int],
    scale_rule: str | None,
    swizzle: object,
    batch_dims: int,
    stochastic: bool,
) -> Request:
    """Checks the arguments of a call, and returns its layout, job and outputs' types.

    `shape` and `dtype` are the input's, and `memory` is the order of its axes in memory, or None if
    it is contiguous. `stochastic` says how it is rounded. The rest are the arguments of `quantize`.
    """
    scheme = as_scheme(scheme)
    high_precision_dtype(dtype, "x")  # It raises unless x is a float of 16 bits or more.
    axis = normalize_axis(axis, len(shape), scheme)
    check_batch_dims(batch_dims, axis)
    rule = scale_rule_for(scheme, scale_rule, stochastic)
    tile_batch_dims = None
    if swizzle:
        tile_batch_dims = _tile_batch_dims(swizzle, shape, scheme, axis, batch_dims)
    # `batch_dims` gives each tensor of a batch its own scale, so block scales alone ignore it.
    has_tensor_level_scale = scheme.global_scale or not scheme.block
    layout = layout_of(
        shape,
        scheme,
        axis,
        batch_dims=batch_dims if has_tensor_level_scale else 0,
        tile_batch_dims=tile_batch_dims,
        memory=None if stochastic else memory,  # The noise follows the index, not the address.
    )
    job = layout.job(scheme, rule, find_global=scheme.global_scale, swizzled=bool(swizzle))
    # `grid` and `data` are the shapes of the scales and of the packed codes. `arranged` puts a
    # shape in the kernels' order of axes.
    scale_shape = layout.scale_shape(swizzled=True) if swizzle else layout.arranged(layout.grid)
    spec = QuantizedSpec(scheme, shape, axis, dtype, job.swizzled)
    return Request(
        spec,
        layout,
        job,
        data_shape=layout.arranged(layout.data),
        # `holder` gives the torch dtype that a format is stored in.
        data_dtype=holder(format_of(scheme.element)),
        scale_shape=scale_shape,
        scale_dtype=holder(format_of(scheme.scale)),
    )


_cached_request = functools.lru_cache(maxsize=4096, typed=True)(request_for)


def _number_as_tensor(number: SupportsFloat, record: Format, like: Tensor, role: str) -> Tensor:
    """Returns a caller's scale or zero point as float32, after checking its range.

    The format `record` is an integer for a zero point, which has to fit it. A scale only has to be
    a positive float32. The result is on the device of `like`.
    """
    if record.kind == "int":
        lowest = record.min
        highest = record.max
    else:
        lowest = _FLOAT32.smallest_subnormal
        highest = _FLOAT32.max
    if not lowest <= float(number) <= highest:
        raise ArgumentError(f"{role} must be from {lowest:g} to {highest:g}, but is {number}.")
    return like.new_full((), float(number), dtype=torch.float32)


def _as_stored(given: Tensor, record: Format, role: str) -> Tensor:
    """Returns a caller's scales or zero points as the kernels read them: float32 or uint8 codes.

    `record` is their format, and `role` names them in errors. For a format of 8 bits or fewer, a
    tensor of uint8 or of the format's own dtype is taken as codes, and any other as values. On the
    CPU, a scale that is not positive, or is infinite, is refused.
    """
    is_stored_as_codes = record.bits <= 8
    is_given_as_codes = is_stored_as_codes and given.dtype in (torch.uint8, holder(record))
    if is_given_as_codes:
        unrounded = None
        stored = as_bytes(given)
    else:
        unrounded = cast(given, torch.float32)
        stored = encode(given, record.name) if is_stored_as_codes else unrounded
    if record.kind != "float":  # Zero points are integers, and need not be positive.
        return stored
    can_read_without_sync = stored.is_cpu and backends.is_eager(stored)
    if not can_read_without_sync:
        return stored

    rounded = decode(stored, record.name) if is_stored_as_codes else stored
    is_invalid = (rounded <= 0) | rounded.isinf()
    if unrounded is not None:  # E8M0 has no sign and no zero, so rounding hides these.
        is_invalid |= unrounded <= 0
    if is_invalid.any():
        raise ArgumentError(f"{role} must be positive and finite as {record.name}.")
    return stored


def _broadcastable(given: Tensor, grid: Sequence[int], role: str) -> Tensor:
    """Returns a caller's tensor in a shape that expands to `grid`, or raises. `role` names it.

    It may be one number, or the grid without its axes of size 1, as [N] is for [N, 1]. Otherwise it
    needs every axis of the grid, each with that size or with 1.
    """
    if given.numel() == 1:
        return given.reshape(())
    if list(given.shape) == [size for size in grid if size != 1]:
        return given.reshape(grid)
    sizes = zip(given.shape, grid, strict=False)
    if given.dim() != len(grid) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ArgumentError(f"{role} must fit the grid {tuple(grid)}, not {tuple(given.shape)}.")
    return given


def _given_on_grid(
    value: Tensor | float, record: Format, grid: Sequence[int], x: Tensor, role: str
) -> Tensor:
    """Returns the caller's number or tensor as float32 or codes, broadcast to the grid.

    `grid` is the shape of the scales. `x` gives the device, and `role` names the value in errors.
    """
    if isinstance(value, Real):
        value = _number_as_tensor(value, record, x, role)
    check_tensor(value, role)
    assert isinstance(value, Tensor)
    stored = _as_stored(value.detach(), record, role)
    return _broadcastable(stored, grid, role).to(x.device).expand(grid)


def _scale_buffer(
    value: Tensor | float | None,
    record: Format,
    grid: Sequence[int],
    x: Tensor,
    layout: Layout,
    role: str,
) -> Tensor:
    """Returns a buffer for the kernels to fill, or a copy of `value` if one was given.

    It holds scales or zero points in the format `record`, for the values `x`. Its shape is `grid`,
    with the axes in the kernels' order.
    """
    dtype = torch.float32 if record.bits == 32 else torch.uint8
    buffer = x.new_empty(layout.arranged(grid), dtype=dtype)
    if value is None and x.numel() == 0:  # No kernel will run: zero points are 0, scales 1.
        value = 0 if record.kind == "int" else 1
    if value is not None:
        layout.from_kernel(buffer).copy_(_given_on_grid(value, record, grid, x, role))
    return buffer


def _checked_given_scales(scheme: Scheme, options: ScaleOptions) -> ScaleOptions:
    """Returns options with only the scales and zero point that were given, after checking them.

    In a scheme with two levels, a `scale` that is one number is returned as the global scale.
    """
    scale = options.scale
    # A global scale is one float32. Several values, or a one-byte code, are block scales.
    is_for_blocks = isinstance(scale, Tensor) and (scale.numel() != 1 or scale.dtype.itemsize == 1)
    global_scale = options.global_scale
    if scheme.global_scale and global_scale is None and not is_for_blocks:
        global_scale = scale
        scale = None
    # With `scale` given, so must be the global scale or zero point of a scheme that has one.
    check_optional(scheme, "global_scale", global_scale, required=scale is not None)
    check_optional(scheme, "zero_point", options.zero_point, required=scale is not None)
    if scale is None and options.zero_point is not None:
        raise ArgumentError("A zero_point fixed beforehand needs its scale as well.")
    return ScaleOptions(scale=scale, global_scale=global_scale, zero_point=options.zero_point)


def _buffers_with_given_scales(
    x: Tensor, request: Request, batch_dims: int, options: ScaleOptions
) -> tuple[Buffers, Job]:
    """Returns the kernels' buffers for `x`, with the scales of `options` filled in, and their job.

    The job finds only the scales that were not given. A global scale has the first `batch_dims`
    axes of `x`. Codes of every kind are held as uint8.
    """
    scheme = request.spec.scheme
    layout = request.layout
    job = request.job
    given = _checked_given_scales(scheme, options)
    kernel_finds_scales = given.scale is None

    if job.swizzled and kernel_finds_scales:  # It writes the tiles itself.
        scales = x.new_empty(request.scale_shape, dtype=torch.uint8)
    else:
        scales = _scale_buffer(given.scale, FORMATS[job.scale], layout.grid, x, layout, "scale")
        if job.swizzled:
            scale_matrices = scales.view(layout.tiled_grid)  # [*matrices, rows, blocks]
            scales = swizzle_scales(scale_matrices)
    zero_points = None
    if scheme.zero_point:
        element = FORMATS[job.element]
        zero_points = _scale_buffer(given.zero_point, element, layout.grid, x, layout, "zero_point")
    global_scales = None
    if scheme.global_scale:
        batch_shape = x.shape[:batch_dims]
        global_scales = _scale_buffer(
            given.global_scale, _FLOAT32, batch_shape, x, layout, "global_scale"
        )
    data = x.new_empty(request.data_shape, dtype=torch.uint8)

    # Under the rule "given", the kernel reads the scales instead of computing them.
    rule = job.rule if kernel_finds_scales else "given"
    kernel_finds_global_scale = job.find_global and given.global_scale is None
    job = job._replace(rule=rule, find_global=kernel_finds_global_scale)
    return Buffers(x, data, scales, zero_points, global_scales), job


def _new_buffers(values: Tensor, request: Request, seed: Tensor | None) -> Buffers:
    """Allocates the outputs in their final dtypes, which saves views on a hot path."""
    device = values.device
    zero_points = global_scale = None
    data = torch.empty(size=request.data_shape, dtype=request.data_dtype, device=device)
    scales = torch.empty(size=request.scale_shape, dtype=request.scale_dtype, device=device)
    if request.job.find_global:
        global_scale = torch.empty(size=(), dtype=torch.float32, device=device)
    if request.spec.scheme.zero_point:
        zero_points = torch.empty(size=request.scale_shape, dtype=request.data_dtype, device=device)
    return Buffers(values, data, scales, zero_points, global_scale, seed)


def scaled_and_rounded(
    cls: type[Quantized],
    x: Tensor,
    scheme: object,
    axis: int | Sequence[int],
    batch_dims: int,
    options: ScaleOptions,
    swizzle: bool | str = False,
) -> Quantized:
    """Quantizes `x`, and returns a `cls`. The other arguments are those of `quantize`.

    It works out the layout, puts `x` in the kernels' order of axes, runs the kernel, and puts the
    results back in the order of `x`. Every layer with dynamic activations calls this, so it makes
    few calls.
    """
    check_tensor(x, "x")
    seed = options.seed
    if options.is_stochastic:
        seed = seed_for(x, options.rounding, options.generator)
    # It is eager if it has real memory and is not being traced.
    is_eager = backends.is_eager(x)
    is_contiguous = x.is_contiguous()
    rule = options.scale_rule
    axes_by_stride = None if is_contiguous else tuple(memory_order(x))
    # The request holds the layout, job and output shapes. It is cached only for the usual
    # arguments, whose types are known to be hashable.
    is_cacheable = is_eager and type(axis) is int and type(scheme) in (str, Scheme) and not rule
    is_stochastic = seed is not None
    make_request: Callable[..., Request] = _cached_request if is_cacheable else request_for
    request = make_request(
        x.shape, x.dtype, axes_by_stride, scheme, axis, rule, swizzle, batch_dims, is_stochastic
    )
    layout = request.layout
    proxy = proxy_for(x)  # It carries the gradient to x, or is None if x needs none.
    if x.requires_grad or proxy is not None:
        x = x.detach()
    # torch negates some views lazily, by a flag that the kernels would not see.
    if not is_eager or x.is_neg():
        x = x.resolve_neg()
    is_in_kernel_order = is_contiguous and layout.is_plain
    kernel_input = x if is_in_kernel_order else layout.to_kernel(x)

    needs_general_path = (
        not is_eager or swizzle or batch_dims or options.fixes_scales or x.numel() == 0
    )
    if needs_general_path:
        # The general path's buffers hold bytes, which are then viewed in their own dtypes.
        buffers, job = _buffers_with_given_scales(x, request, batch_dims, options)
        backends.quantize(buffers._replace(values=kernel_input, seed=seed), job)
        assert buffers.scale is not None
        data = buffers.data.view(request.data_dtype)
        scales = buffers.scale.view(request.scale_dtype)
        zero_points = None
        if buffers.zero_point is not None:
            zero_points = buffers.zero_point.view(request.data_dtype)
    else:
        # The quick path, which runs the kernel with no operator in between.
        buffers = _new_buffers(kernel_input, request, seed)
        backends.run("quantize", buffers, request.job)
        assert buffers.scale is not None
        data = buffers.data
        scales = buffers.scale
        zero_points = buffers.zero_point

    if not layout.is_plain:  # The kernels reordered the axes, so they are put back.
        data = layout.from_kernel(data)
        if not swizzle:
            scales = layout.from_kernel(scales)
        if zero_points is not None:
            zero_points = layout.from_kernel(zero_points)
    # Links tie the result to x: by the gradient, and by the memory format.
    links = None if proxy is None else Links(proxy)
    if x.dim() > 2 and not is_in_kernel_order:
        # The codes may lie in another order than x did, so its memory format is noted.
        links = Links(proxy, source_formats=image_formats(x))
    return cls._assemble(request.spec, data, scales, buffers.global_scale, zero_points, links)
