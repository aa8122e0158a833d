"""Block quantization in torch operations: for any device, and the standard for the fast kernels.

The order of operations decides the last bit. docs/schemes.md states it.
"""

import math

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import FORMATS, Format
from dtype_bridge.tensors.kernels import codec
from dtype_bridge.tensors.kernels.job import Buffers, Job
from dtype_bridge.tensors.storage import ceil_div
from dtype_bridge.tensors.swizzle import swizzle_scales, unswizzle_scales

_LARGEST, _SMALLEST = FORMATS["float32"].max, FORMATS["float32"].smallest_subnormal
_WITHIN = (2, 4)  # The axes of one block in `in_blocks`.


def in_blocks(x: Tensor, job: Job) -> Tensor:
    """[batch, grid rows, block rows, grid columns, block columns], padded with zeros."""
    batch, rows, columns = x.shape
    height, width = min(job.block_rows, rows), min(job.block_columns, columns)
    padded = torch.nn.functional.pad(x, (0, -columns % width, 0, -rows % height))
    return padded.reshape(batch, ceil_div(rows, height), height, ceil_div(columns, width), width)


def _matrix(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(3).flatten(1, 2)[:, : shape[1], : shape[2]]


def _divide(x: Tensor, by: float) -> Tensor:
    # CUDA would multiply by the reciprocal of a Python number.
    return x / x.new_full((), by)


def find_global_scale(x: Tensor, job: Job) -> Tensor:
    largest = x.abs().nan_to_num(0, 0).amax()
    scale = _divide(largest, FORMATS[job.element].max * FORMATS[job.scale].max)
    return scale.clamp(min=_SMALLEST).masked_fill(largest == 0, 1)


def wide_scale(
    low: Tensor, high: Tensor, element: Format, affine: bool, rule: str
) -> tuple[Tensor, Tensor]:
    """The float32 scale and the zero point's code, for blocks that span from `low` to `high`."""
    # Rounding the zero point shifts the range, so "up" keeps one step spare and nothing clips.
    spare = int(rule == "up" and element.max - element.min > 1)
    steps = element.max - element.min - spare if affine else element.max
    if not affine:
        low, high = torch.zeros_like(low), torch.maximum(-low, high)
    span = high - low
    halves = _divide(high, steps) - _divide(low, steps)
    scale = torch.where(span.isinf(), halves, _divide(span, steps)).clamp(min=_SMALLEST)
    scale = scale.masked_fill(span == 0, 1).masked_fill(~halves.isfinite(), math.nan)
    return scale, codec.encode(-low / scale + 0.5 * spare, element, zero_point=element.min)


def _narrow_scale(largest: Tensor, global_scale: Tensor, job: Job) -> Tensor:
    element, record = FORMATS[job.element], FORMATS[job.scale]
    ratio = _divide(largest, element.max)
    if record.has_zero:
        codes = codec.encode(ratio / global_scale, record).clamp(min=1)
        if job.rule == "up":
            short = codec.decode(codes, record) < ratio / global_scale
            codes = (codes + short).clamp(max=codec.max_code(record))
        codes = codes.masked_fill(largest == 0, 1 << record.mantissa_bits)
    elif job.rule in ("floor", "even"):
        half = (job.rule == "even") << (22 - element.mantissa_bits)
        exponent = (largest.nan_to_num(0).view(torch.int32) + half) >> 23
        codes = (exponent - math.floor(math.log2(element.max))).clamp(0, codec.max_code(record))
    else:
        codes = codec.encode(ratio, record)
    return codes.masked_fill(~largest.isfinite(), codec.nan_code(record))


def _scale_down(x: Tensor, scale: Tensor, global_scale: Tensor, job: Job) -> Tensor:
    if job.scale == "float32":
        return x / scale
    # The reciprocal of a tiny global scale would overflow, so it and the values are raised first.
    lift = torch.where(global_scale < 2.0**-64, 2.0**64, 1.0).float()
    return x * lift * (torch.ones_like(lift) / (global_scale * lift) / scale)


def _search(x: Tensor, usual: Tensor, global_scale: Tensor, job: Job) -> Tensor:
    element, record = FORMATS[job.element], FORMATS[job.scale]

    def error(codes: Tensor) -> Tensor:
        scale = codec.decode(codes, record)
        nearest = codec.encode(_scale_down(x, scale, global_scale, job), element)
        back = codec.decode(nearest, element).abs() * scale * global_scale
        return (back.clamp(max=_LARGEST) - x.abs()).double().square().sum(_WITHIN, keepdim=True)

    chosen, least = usual, error(usual)
    for step in (-2, -1, 1, 2, 3, 4, 5, 6) if record.has_zero else (-1,):
        codes = (usual + step).clamp(int(record.has_zero), codec.max_code(record))
        tried = error(codes)
        # The margin keeps ties, and the order of summation, from deciding.
        better = tried < least * (1 - 2.0**-16)
        chosen, least = torch.where(better, codes, chosen), torch.where(better, tried, least)
    return chosen


def _find_scales(x: Tensor, out: Buffers, global_scale: Tensor, job: Job) -> None:
    assert out.scale is not None
    if job.scale == "float32":
        low, high = x.amin(_WITHIN).clamp(max=0), x.amax(_WITHIN).clamp(min=0)
        scale, zero_point = wide_scale(
            low, high, FORMATS[job.element], out.zero_point is not None, job.rule
        )
        if out.zero_point is not None:
            out.zero_point.copy_(zero_point.view(out.zero_point.shape))
    else:
        scale = _narrow_scale(x.abs().amax(_WITHIN, keepdim=True), global_scale, job)
        if job.rule == "search":
            scale = _search(x, scale, global_scale, job)
        scale = scale.squeeze(_WITHIN).to(torch.uint8)
    out.scale.copy_((swizzle_scales(scale) if job.swizzled else scale).view(out.scale.shape))


def _load_scales(blocks: Tensor, buffers: Buffers, job: Job) -> tuple[Tensor, Tensor | float]:
    assert buffers.scale is not None
    batch, _, _, across, _ = blocks.shape
    scale, cells = buffers.scale, (batch, -1, 1, across, 1)
    if job.swizzled:
        scale = unswizzle_scales(scale, (batch, blocks.shape[1], across))
    if job.scale != "float32":
        scale = codec.decode(scale, FORMATS[job.scale])
    if buffers.zero_point is None:
        return scale.view(cells), 0
    return scale.view(cells), codec.decode(buffers.zero_point, FORMATS[job.element]).view(cells)


def _at_random(x: Tensor, buffers: Buffers, job: Job) -> Tensor:
    """`x` is a matrix or its blocks. Without a seed, the encoder rounds it to nearest."""
    if buffers.seed is None:
        return x
    chance = codec.noise(buffers.seed, job.shape)
    chance = chance if x.dim() == 3 else in_blocks(chance, job)
    return codec.round_stochastically(x, FORMATS[job.element], chance).float()


def quantize(buffers: Buffers, job: Job) -> None:
    buffers = buffers.shaped(job)
    element, x = FORMATS[job.element], codec.to_float32(buffers.values)
    if job.rule == "none":
        codes = codec.encode(_at_random(x, buffers, job), element, job.saturate)
    else:
        global_scale = x.new_ones(()) if buffers.global_scale is None else buffers.global_scale
        if job.find_global:
            global_scale.copy_(find_global_scale(x, job))
        x = in_blocks(x, job)
        if job.rule != "given":
            _find_scales(x, buffers, global_scale, job)
        scale, zero_point = _load_scales(x, buffers, job)
        scaled = _at_random(_scale_down(x, scale, global_scale, job), buffers, job)
        codes = codec.encode(scaled, element, True, zero_point)
        # Under a NaN scale the codes mean nothing. Zeros are the same on every device.
        spoiled = (scale * global_scale).isnan()
        codes = _matrix(codes.masked_fill(spoiled, 0), buffers.values.shape)
    buffers.data.copy_(codec.pack(codes, job.bits))


def dequantize(buffers: Buffers, job: Job) -> None:
    buffers = buffers.shaped(job)
    values = buffers.values
    codes = codec.unpack(buffers.data, job.bits)[..., : values.shape[-1]]
    x = codec.decode(codes, FORMATS[job.element])
    if job.rule != "none":
        x = in_blocks(x, job)
        scale, zero_point = _load_scales(x, buffers, job)
        product = (x - zero_point) * scale
        if buffers.global_scale is not None:
            product = product * buffers.global_scale
        limit = min(torch.finfo(values.dtype).max, _LARGEST)
        x = torch.where(x.isfinite() & scale.isfinite(), product.clamp(-limit, limit), product)
        x = _matrix(x, values.shape)
    values.copy_(x)


def repack(codes: Tensor, data: Tensor, bits: int, unpack: bool) -> None:
    if unpack:
        codes.copy_(codec.unpack(data, bits))
    else:
        data.copy_(codec.pack(codes, bits))
