"""Float32 to and from the codes of any narrow format, in torch operations."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.storage import ceil_div, pack_size

INFINITY = 0x7F800000


def float_bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])


def nan_code(record: Format) -> int:
    """The code that NaN becomes: NaN where the format has one, else its largest value."""
    magnitudes = (1 << (record.exponent_bits + record.mantissa_bits)) - 1
    return magnitudes + (record.is_signed and not record.has_negative_zero)


def max_code(record: Format) -> int:
    unused = (127 - record.bias) << record.mantissa_bits
    return (float_bits(record.max) >> (23 - record.mantissa_bits)) - unused


def to_float32(x: Tensor) -> Tensor:
    """Narrows float64 by rounding to odd, after which a coarser rounding is still correct."""
    near = x.float()
    if x.dtype != torch.float64:
        return near
    toward_zero = near.view(torch.int32) - (near.abs() > x.abs()).int()
    return (toward_zero | ((near < x) | (near > x))).view(torch.float32)


def encode(
    x: Tensor, record: Format, saturate: bool = True, zero_point: Tensor | float = 0
) -> Tensor:
    """The int32 codes of float32 values."""
    if record.kind == "int":
        nearest = x.nan_to_num(0).round() + zero_point
        return nearest.clamp(record.min, record.max).int() & (2**record.bits - 1)
    bits = x.view(torch.int32)
    size = (bits & 0x7FFFFFFF).clamp(max=INFINITY)
    lowest, shift = float_bits(record.smallest_normal), 23 - record.mantissa_bits
    if record.has_zero:
        # Added to a power of two whose last place is the format's spacing, a value is rounded.
        size = size.clamp(max=float_bits(2 * record.max))
        exponent = (size & INFINITY).clamp(min=lowest)
        magic = exponent + (shift << 23)
        steps = (size.view(torch.float32) + magic.view(torch.float32)).view(torch.int32) - magic
        codes = steps + ((exponent - lowest) >> shift)
    else:
        codes = ((size + 0x7FFFFF) >> 23) * (size > lowest)
    codes = codes.clamp(max=max_code(record) + (record.has_nan and not saturate))
    if record.is_signed:
        negative = (bits < 0) & ((codes > 0) | record.has_negative_zero)
        codes = codes | (negative.int() << (record.bits - 1))
    return codes.masked_fill(x.isnan(), nan_code(record))


def decode(codes: Tensor, record: Format) -> Tensor:
    """The float32 values of codes. Bits above the format's own are ignored."""
    codes = codes.int() & (2**record.bits - 1)
    sign = record.is_signed << (record.bits - 1)
    if record.kind == "int":
        return ((codes ^ sign) - sign).float()
    size = codes & ((1 << (record.exponent_bits + record.mantissa_bits)) - 1)
    normal = ((size << (23 - record.mantissa_bits)) + ((127 - record.bias) << 23)).view(torch.float)
    if record.has_zero:
        value = torch.where(
            size >> record.mantissa_bits > 0, normal, size.float() * record.smallest_subnormal
        )
    else:
        value = normal.clamp(min=record.smallest_normal)
    infinite = (size == max_code(record) + 1) & record.has_infinity
    value = value.masked_fill(infinite, math.inf)
    value = torch.where(codes & sign > 0, -value, value)
    is_nan = ((size > max_code(record)) & ~infinite) | (codes == nan_code(record))
    return value.masked_fill(is_nan & record.has_nan, math.nan)


def _mixed(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ (x >> 16)


def noise(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """Uniform in [0, 1): a hash of the seed and each value's index. See csrc/kernels/noise.h."""
    index, seed = torch.arange(math.prod(shape), device=seed.device).view(shape), seed.view(())
    return (_mixed(_mixed(index ^ seed) + (seed >> 32) + (index >> 32)) >> 8).float() * 2.0**-24


def round_stochastically(x: Tensor, record: Format, chance: Tensor) -> Tensor:
    """One of the two values of the format around `x`, the nearer one more often. In float64."""
    size, spacing = x.double().abs(), x.new_ones((), dtype=torch.float64)
    if record.kind == "float":
        power = (size.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
        spacing = power.clamp(min=record.smallest_normal) * 2.0**-record.mantissa_bits
    below = (size / spacing).floor()
    rounded = (below + (chance < size / spacing - below)) * spacing
    return torch.where(x.isfinite(), rounded.copysign(x), x)


def _regroup(fields: Tensor, old: int, new: int) -> Tensor:
    """Cuts rows of `old`-bit fields into `new`-bit fields, padded with zeros to whole packs."""
    span = pack_size(min(old, new)) * min(old, new)
    packs = ceil_div(fields.shape[-1], span // old)
    padded = torch.nn.functional.pad(fields, (0, packs * (span // old) - fields.shape[-1]))
    groups = padded.unflatten(-1, (packs, span // old)).long() & (2**old - 1)
    words = (groups << torch.arange(0, span, old, device=fields.device)).sum(-1, keepdim=True)
    cut = words >> torch.arange(0, span, new, device=fields.device)
    return (cut & (2**new - 1)).flatten(-2).to(torch.uint8)


def pack(codes: Tensor, bits: int) -> Tensor:
    return codes.to(torch.uint8) if bits == 8 else _regroup(codes, bits, 8)


def unpack(data: Tensor, bits: int) -> Tensor:
    return data if bits == 8 else _regroup(data, 8, bits)
