"""Block quantization in torch operations: for any device, and the standard for the fast kernels.

The order of operations decides the last bit. docs/schemes.md states it.

The element is the format of the quantized values, and a code is the bits of one of them. A job's
`rule` is "none" for a plain cast and "given" to read the scales. The others say how a scale is
found. The ideal one is a block's largest magnitude over the largest element: "nearest" and "up"
round that, and "search" also tries its neighbours. "floor" and "even" use only exponents.

A job gives the formats and the sizes. `blocks` are values as
[batch, grid rows, block rows, grid columns, block columns], where the grid has one scale for each
block. Swizzled scales are stored in 128 x 4 tiles.
"""

import math

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import FORMATS, Format
from dtype_bridge.tensors.kernels import codec
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.storage import ceil_div
from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales

_FLOAT32_MAX = FORMATS["float32"].max
_FLOAT32_MIN_SUBNORMAL = FORMATS["float32"].smallest_subnormal
_BLOCK_AXES = (2, 4)  # The axes of one block in `in_blocks`.


def in_blocks(x: Tensor, job: Job) -> Tensor:
    """Returns x as [batch, grid rows, block rows, grid columns, block columns], zero-padded.

    For example, x [1, 4, 70] in blocks of 1 x 32 gives [1, 4, 1, 3, 32].
    """
    batch, rows, columns = x.shape
    height = min(job.block_rows, rows)
    width = min(job.block_columns, columns)
    missing_columns = -columns % width
    missing_rows = -rows % height
    padded = torch.nn.functional.pad(x, (0, missing_columns, 0, missing_rows))
    return padded.reshape(batch, ceil_div(rows, height), height, ceil_div(columns, width), width)


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    """Joins blocks into matrices of `shape` [batch, rows, columns], and drops the padding."""
    _, rows, columns = shape
    padded = blocks.flatten(3).flatten(1, 2)  # [batch, padded rows, padded columns]
    return padded[:, :rows, :columns]


def _divide(x: Tensor, by: float) -> Tensor:
    """Divides with correct rounding. CUDA would multiply by the reciprocal of a Python number."""
    return x / x.new_full((), by)


def find_global_scale(x: Tensor, job: Job) -> Tensor:
    """Returns x's largest finite magnitude over (largest element * largest block scale).

    If x has no finite value but zero, the scale is 1.
    """
    largest = x.abs().nan_to_num(nan=0, posinf=0).amax()
    scale = _divide(largest, FORMATS[job.element].max * FORMATS[job.scale].max)
    return scale.clamp(min=_FLOAT32_MIN_SUBNORMAL).masked_fill(largest == 0, 1)


def spare_steps(element: Format, rule: str) -> int:
    """Returns how many of an integer format's steps a scale with a zero point leaves unused.

    Rounding the zero point shifts the range by up to half a step. So that nothing clips, the rule
    "up" maps a block onto one step fewer: 14 of uint4's 15. A format of one step has none to spare.
    """
    return 1 if rule == "up" and element.max - element.min > 1 else 0


def wide_scale(
    low: Tensor, high: Tensor, element: Format, affine: bool, rule: str
) -> tuple[Tensor, Tensor]:
    """Returns the float32 scale and the zero point's code of each block, given its range.

    `low` is a block's least value or 0, and `high` its largest or 0. `affine` means that the scheme
    has zero points; otherwise ignore the second result. A block of zeros gets the scale 1, and one
    with NaN or infinity gets NaN.
    """
    spare = spare_steps(element, rule)  # 1 if a step is kept free so that nothing clips, else 0.
    # `step_count` is the length, in units of the scale, onto which `low` to `high` is mapped.
    if affine:
        step_count = element.max - element.min - spare
    else:
        step_count = element.max
        high = torch.maximum(-low, high)
        low = torch.zeros_like(low)
    span = high - low
    # This is span / step_count too, but it stays finite where `span` overflows float32.
    divided_first = _divide(high, step_count) - _divide(low, step_count)
    scale = torch.where(span.isinf(), divided_first, _divide(span, step_count))
    scale = scale.clamp(min=_FLOAT32_MIN_SUBNORMAL)
    scale = scale.masked_fill(span == 0, 1)
    has_nan_or_infinity = ~divided_first.isfinite()
    scale = scale.masked_fill(has_nan_or_infinity, math.nan)
    # Half of any spare step goes below the block's range, and half above it.
    steps_below_zero = -low / scale + 0.5 * spare
    # The zero point is round(steps_below_zero) + element.min, which is what `encode` computes.
    zero_point = codec.encode(steps_below_zero, element, zero_point=element.min)
    return scale, zero_point


def _float_scale_codes(largest: Tensor, global_scale: Tensor, job: Job) -> Tensor:
    """Returns the codes of scales that have a mantissa, such as NVFP4's E4M3 ones.

    `largest` is each block's largest magnitude. A block of zeros gets the smallest normal scale.
    """
    scale_format = FORMATS[job.scale]
    ideal_scale = _divide(largest, FORMATS[job.element].max) / global_scale
    codes = codec.encode(ideal_scale, scale_format).clamp(min=1)  # Code 0 would divide by zero.
    if job.rule == "up":
        is_too_small = codec.decode(codes, scale_format) < ideal_scale
        codes = (codes + is_too_small.int()).clamp(max=codec.max_code(scale_format))
    smallest_normal_code = 1 << scale_format.mantissa_bits
    return codes.masked_fill(largest == 0, smallest_normal_code)


def _e8m0_scale_codes(largest: Tensor, job: Job) -> Tensor:
    """Returns the codes of power-of-two scales, given each block's largest magnitude.

    The code c stands for 2 ** (c - 127). In FP4, whose largest value is 6, a `largest` of 6.5 gets
    the scale 2 by the rule "up", so that nothing clips, and the scale 1 by "floor" and "even".
    """
    element = FORMATS[job.element]
    scale_format = FORMATS[job.scale]
    if job.rule not in ("floor", "even"):
        # Encoding to E8M0 rounds up to a power of two.
        return codec.encode(_divide(largest, element.max), scale_format)
    # The scale is 2 ** (the exponent of `largest` - the exponent of the largest element).
    # "even" first rounds `largest` to the element's precision, by adding half of its last place.
    half_step = 1 << (22 - element.mantissa_bits) if job.rule == "even" else 0
    # float32's exponent lies above 23 mantissa bits, and has the same bias as E8M0.
    biased_exponent = (largest.nan_to_num(0).view(torch.int32) + half_step) >> 23
    element_exponent = math.floor(math.log2(element.max))
    return (biased_exponent - element_exponent).clamp(0, codec.max_code(scale_format))


def _scale_codes(largest: Tensor, global_scale: Tensor, job: Job) -> Tensor:
    """Returns the codes of 8-bit scales, given the largest magnitude in each block.

    A block with NaN or infinity gets the code of NaN.
    """
    scale_format = FORMATS[job.scale]
    if scale_format.has_zero:  # E8M0 is the only format of scales without a zero.
        codes = _float_scale_codes(largest, global_scale, job)
    else:
        codes = _e8m0_scale_codes(largest, job)
    return codes.masked_fill(~largest.isfinite(), codec.nan_code(scale_format))


def _scale_down(x: Tensor, scale: Tensor, global_scale: Tensor, job: Job) -> Tensor:
    """Divides by the values of the scales, and by the global scale if they are 8-bit ones."""
    if job.scale == "float32":
        return x / scale
    # The reciprocal of a tiny global scale would overflow, so it and the values are raised first.
    lift = torch.where(global_scale < 2.0**-64, 2.0**64, 1.0).float()
    reciprocal = torch.ones_like(lift) / (global_scale * lift) / scale
    return x * lift * reciprocal


def _squared_error(blocks: Tensor, scale_codes: Tensor, global_scale: Tensor, job: Job) -> Tensor:
    """Returns each block's float64 squared error, once quantized and dequantized under its scale.

    `scale_codes` and the result have the axes of `blocks`, with size 1 within a block.
    """
    element = FORMATS[job.element]
    scale = codec.decode(scale_codes, FORMATS[job.scale])
    element_codes = codec.encode(_scale_down(blocks, scale, global_scale, job), element)
    # Rounding keeps the sign, so magnitudes are compared. A product that overflows saturates.
    restored = codec.decode(element_codes, element).abs() * scale * global_scale
    difference = restored.clamp(max=_FLOAT32_MAX) - blocks.abs()
    return difference.double().square().sum(_BLOCK_AXES, keepdim=True)


def _search_scale_codes(
    blocks: Tensor, default_codes: Tensor, global_scale: Tensor, job: Job
) -> Tensor:
    """Tries the scale codes around `default_codes`, and returns the best for each block.

    The codes have the axes of `blocks`, with size 1 within a block. The best is that with the least
    squared error after quantizing and dequantizing the block.
    """
    scale_format = FORMATS[job.scale]
    # E8M0, which has no zero, tries only the code below. No format tries a scale of zero.
    code_offsets = (-2, -1, 1, 2, 3, 4, 5, 6) if scale_format.has_zero else (-1,)
    lowest_code = 1 if scale_format.has_zero else 0
    best_codes = default_codes
    best_error = _squared_error(blocks, default_codes, global_scale, job)
    for offset in code_offsets:
        codes = (default_codes + offset).clamp(lowest_code, codec.max_code(scale_format))
        error = _squared_error(blocks, codes, global_scale, job)
        # The margin keeps ties, and the order of summation, from deciding.
        is_better = error < best_error * (1 - 2.0**-16)
        best_codes = torch.where(is_better, codes, best_codes)
        best_error = torch.where(is_better, error, best_error)
    return best_codes


def _find_scales(blocks: Tensor, out: Buffers, global_scale: Tensor, job: Job) -> None:
    """Writes the scales and zero points of `blocks` to `out`.

    A float32 scale is stored as its value, and an 8-bit one as its code. Only float32 scales can
    have zero points, and only 8-bit ones use `global_scale`.
    """
    assert out.scale is not None
    if job.scale == "float32":
        low = blocks.amin(_BLOCK_AXES).clamp(max=0)
        high = blocks.amax(_BLOCK_AXES).clamp(min=0)
        affine = out.zero_point is not None
        # This gives float32 scales that map each range onto the element's, and zero point codes.
        scale, zero_point = wide_scale(low, high, FORMATS[job.element], affine, job.rule)
        if out.zero_point is not None:
            out.zero_point.copy_(zero_point.view(out.zero_point.shape))
    else:
        largest = blocks.abs().amax(_BLOCK_AXES, keepdim=True)
        scale = _scale_codes(largest, global_scale, job)
        if job.rule == "search":
            scale = _search_scale_codes(blocks, scale, global_scale, job)
        scale = scale.squeeze(_BLOCK_AXES).to(torch.uint8)
    if job.swizzled:
        scale = swizzle_scales(scale)
    out.scale.copy_(scale.view(out.scale.shape))


def _load_scales(blocks: Tensor, buffers: Buffers, job: Job) -> tuple[Tensor, Tensor | float]:
    """Returns the values of the scales and zero points, shaped to broadcast over `blocks`.

    Without zero points, the second is the number 0.
    """
    assert buffers.scale is not None
    batch, grid_rows, _, grid_columns, _ = blocks.shape
    # The axes are those of `blocks`, with size 1 along the rows and columns of a block.
    broadcast_shape = batch, -1, 1, grid_columns, 1
    scale = buffers.scale
    if job.swizzled:
        scale = unswizzle_scales(scale, (batch, grid_rows, grid_columns))
    if job.scale != "float32":
        scale = codec.decode(scale, FORMATS[job.scale])
    if buffers.zero_point is None:
        return scale.view(broadcast_shape), 0
    zero_point = codec.decode(buffers.zero_point, FORMATS[job.element])
    return scale.view(broadcast_shape), zero_point.view(broadcast_shape)


def _round_if_stochastic(x: Tensor, buffers: Buffers, job: Job) -> Tensor:
    """Returns `x` rounded stochastically to the element's values, or as it is if there is no seed.

    `x` is either [batch, rows, columns] or in blocks. The noise is drawn for the former, so a value
    gets the same noise whatever the blocks are.
    """
    if buffers.seed is None:
        return x
    chance = codec.noise(buffers.seed, job.shape)
    is_in_blocks = x.dim() != len(job.shape)
    if is_in_blocks:
        chance = in_blocks(chance, job)
    return codec.round_stochastically(x, FORMATS[job.element], chance).float()


def _scaled_codes(x: Tensor, buffers: Buffers, job: Job) -> Tensor:
    """Returns the unpacked codes of `x` [batch, rows, columns] under its scales.

    Any scales that the job finds are first written to `buffers`. Found or given, they are then read
    from there, so the codes match the scales as they are stored.
    """
    global_scale = x.new_ones(()) if buffers.global_scale is None else buffers.global_scale
    if job.find_global:
        global_scale.copy_(find_global_scale(x, job))
    blocks = in_blocks(x, job)
    if job.rule != "given":
        _find_scales(blocks, buffers, global_scale, job)
    scale, zero_point = _load_scales(blocks, buffers, job)
    scaled = _scale_down(blocks, scale, global_scale, job)
    scaled = _round_if_stochastic(scaled, buffers, job)
    codes = codec.encode(scaled, FORMATS[job.element], saturate=True, zero_point=zero_point)
    # Under a NaN scale the codes mean nothing. Zeros are the same on every device.
    has_nan_scale = (scale * global_scale).isnan()
    return _from_blocks(codes.masked_fill(has_nan_scale, 0), x.shape)


def _scaled_values(elements: Tensor, buffers: Buffers, job: Job) -> Tensor:
    """Returns the float32 values of decoded codes [batch, rows, columns] under their scales."""
    blocks = in_blocks(elements, job)
    scale, zero_point = _load_scales(blocks, buffers, job)
    product = (blocks - zero_point) * scale
    if buffers.global_scale is not None:
        product = product * buffers.global_scale
    # A product of finite factors saturates at the output's largest value.
    limit = min(torch.finfo(buffers.values.dtype).max, _FLOAT32_MAX)
    has_finite_factors = blocks.isfinite() & scale.isfinite()
    saturated = torch.where(has_finite_factors, product.clamp(-limit, limit), product)
    return _from_blocks(saturated, elements.shape)


def quantize(buffers: Buffers, job: Job) -> None:
    """Writes the codes of `buffers.values`, and the scales unless they are given."""
    buffers = buffers.shaped(job)
    x = codec.to_float32(buffers.values)
    if job.rule == "none":
        x = _round_if_stochastic(x, buffers, job)
        codes = codec.encode(x, FORMATS[job.element], job.saturate)
    else:
        codes = _scaled_codes(x, buffers, job)
    buffers.data.copy_(codec.pack(codes, job.bits))


def dequantize(buffers: Buffers, job: Job) -> None:
    """Writes `buffers.values` from the codes and scales."""
    buffers = buffers.shaped(job)
    values = buffers.values
    # The slice drops the codes that pad a row to whole packs.
    codes = codec.unpack(buffers.data, job.bits)[..., : values.shape[-1]]
    x = codec.decode(codes, FORMATS[job.element])
    if job.rule != "none":
        x = _scaled_values(x, buffers, job)
    values.copy_(x)


def repack(codes: Tensor, data: Tensor, bits: int, unpack: bool) -> None:
    """Packs `codes` into `data`, or with `unpack` does the reverse."""
    if unpack:
        codes.copy_(codec.unpack(data, bits))
    else:
        data.copy_(codec.pack(codes, bits))
