"""Float32 to and from the codes of any format of 8 bits or fewer, in torch operations.

A code is the bits of one value, and `record` describes its format. float32 has 23 mantissa bits and
an exponent bias of 127. E8M0, which holds only powers of two, is the one format with no zero.
"""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.storage import ceil_div, pack_size

INFINITY = 0x7F800000  # The bits of float32's infinity, and so the mask of its exponent.


def float_bits(value: float) -> int:
    """Returns the bits of a number as a float32."""
    return int(struct.unpack("i", struct.pack("f", value))[0])


def magnitude_mask(record: Format) -> int:
    """Returns the mask of a code's exponent and mantissa."""
    return (1 << (record.exponent_bits + record.mantissa_bits)) - 1


def sign_mask(record: Format) -> int:
    """Returns the mask of a code's sign bit, which is 0 for an unsigned format."""
    return 1 << (record.bits - 1) if record.is_signed else 0


def nan_code(record: Format) -> int:
    """Returns the code that NaN becomes: NaN where the format has one, else its largest value."""
    is_fnuz = record.is_signed and not record.has_negative_zero
    if is_fnuz:
        return magnitude_mask(record) + 1  # Only the sign bit: the code that would be -0.
    return magnitude_mask(record)  # All the bits of the exponent and the mantissa.


def max_code(record: Format) -> int:
    """Returns the code of the largest finite value."""
    # The value's float32 bits become its code if the mantissa is cut from 23 bits to the format's,
    # and the exponent's bias changes from 127 to the format's. E4M3's 448 gives 0x7E.
    fields = float_bits(record.max) >> (23 - record.mantissa_bits)
    bias_difference = (127 - record.bias) << record.mantissa_bits
    return fields - bias_difference


def overflow_code(record: Format, saturate: bool) -> int:
    """Returns the code of a magnitude that is too large: the largest value, infinity or NaN."""
    if record.has_nan and not saturate:
        return max_code(record) + 1  # Infinity if the format has one, and else NaN.
    return max_code(record)


def to_float32(x: Tensor) -> Tensor:
    """Converts to float32. float64 is rounded to odd, so that a second rounding is correct."""
    nearest = x.float()
    if x.dtype != torch.float64:
        return nearest
    # Rounding to odd is rounding toward zero, and then setting the last bit if that was inexact.
    was_rounded_up = nearest.abs() > x.abs()
    toward_zero = nearest.view(torch.int32) - was_rounded_up.int()
    is_inexact = (nearest < x) | (nearest > x)
    return (toward_zero | is_inexact).view(torch.float32)


def _nearest_unsigned_codes(magnitude_bits: Tensor, record: Format) -> Tensor:
    """Rounds float32 magnitudes, given as int32 bits, and returns their codes without a sign.

    A magnitude that overflows the format gives a code above `max_code`, for the caller to clamp.
    """
    min_normal_bits = float_bits(record.smallest_normal)
    dropped_bits = 23 - record.mantissa_bits
    # Anything larger overflows too, and the clamp keeps the sums below in range.
    magnitude_bits = magnitude_bits.clamp(max=float_bits(2 * record.max))
    # The power of two at or below the magnitude. Subnormals take that of the smallest normal value,
    # whose spacing they have.
    exponent_bits = (magnitude_bits & INFINITY).clamp(min=min_normal_bits)
    # Float addition does the rounding. `rounder` is the power of two at which float32 values are as
    # far apart as the format's are at this magnitude. So the sum is `rounder` plus a whole number
    # of those steps, and subtracting the bits of the two gives that number.
    rounder = exponent_bits + (dropped_bits << 23)
    rounded_sum = magnitude_bits.view(torch.float32) + rounder.view(torch.float32)
    steps = rounded_sum.view(torch.int32) - rounder
    # Each binade above the lowest adds one to the code's exponent field.
    return steps + ((exponent_bits - min_normal_bits) >> dropped_bits)


def _power_of_two_codes(magnitude_bits: Tensor, record: Format) -> Tensor:
    """Rounds float32 magnitudes, given as int32 bits, up to powers of two. Returns E8M0 codes."""
    exponent_above = (magnitude_bits + 0x7FFFFF) >> 23  # Any bit of the mantissa carries.
    # That exponent is the code, as both formats have a bias of 127. But code 0 is 2^-127, which is
    # subnormal in float32 and so has carried too.
    return exponent_above.masked_fill(magnitude_bits <= float_bits(record.smallest_normal), 0)


def encode(
    x: Tensor, record: Format, saturate: bool = True, zero_point: Tensor | float = 0
) -> Tensor:
    """Returns the int32 codes of float32 values, rounded to the nearest.

    A float that is too large becomes the largest value, or without `saturate` infinity or NaN if
    the format has one. E8M0 rounds up. Only integer formats use `zero_point`. They always saturate,
    and count NaN as zero.
    """
    if record.kind == "int":
        nearest = x.nan_to_num(0).round() + zero_point
        # The mask leaves a negative number in two's complement: -1 in 4 bits is 0xF.
        return nearest.clamp(record.min, record.max).int() & (2**record.bits - 1)
    bits = x.view(torch.int32)
    # The mask drops the sign. NaN passes as infinity, and gets its own code at the end.
    magnitude_bits = (bits & 0x7FFFFFFF).clamp(max=INFINITY)
    if record.has_zero:
        codes = _nearest_unsigned_codes(magnitude_bits, record)
    else:
        codes = _power_of_two_codes(magnitude_bits, record)
    codes = codes.clamp(max=overflow_code(record, saturate))
    if record.is_signed:
        # In a format with no -0, a sign on code 0 would make it NaN.
        can_be_negative = (codes > 0) | record.has_negative_zero
        is_negative = (bits < 0) & can_be_negative
        codes = codes | (is_negative.int() << (record.bits - 1))
    return codes.masked_fill(x.isnan(), nan_code(record))


def _finite_magnitudes(unsigned_codes: Tensor, record: Format) -> Tensor:
    """Returns the float32 values of float codes without their sign, as if all were finite."""
    # A normal code becomes a float32 if its fields move to float32's places and take its bias.
    bias_difference = (127 - record.bias) << 23
    normal_bits = (unsigned_codes << (23 - record.mantissa_bits)) + bias_difference
    normal = normal_bits.view(torch.float32)
    if not record.has_zero:  # E8M0's code 0 is 2^-127, but came out as 0.0 above.
        return normal.clamp(min=record.smallest_normal)
    is_normal = (unsigned_codes >> record.mantissa_bits) > 0
    subnormal = unsigned_codes.float() * record.smallest_subnormal
    return torch.where(is_normal, normal, subnormal)


def decode(codes: Tensor, record: Format) -> Tensor:
    """Returns the float32 values of codes. Bits above the format's own are ignored."""
    codes = codes.int() & (2**record.bits - 1)
    sign = sign_mask(record)
    if record.kind == "int":
        # This extends the sign: in 4 bits, 0xF gives 7 - 8 = -1.
        return ((codes ^ sign) - sign).float()
    unsigned_codes = codes & magnitude_mask(record)
    value = _finite_magnitudes(unsigned_codes, record)
    # If there is an infinity, its code follows the largest finite one. Higher codes are NaN.
    is_infinite = (unsigned_codes == max_code(record) + 1) & record.has_infinity
    value = value.masked_fill(is_infinite, math.inf)
    value = torch.where((codes & sign) > 0, -value, value)
    is_past_finite = (unsigned_codes > max_code(record)) & ~is_infinite
    # An fnuz format keeps its NaN in the code that would be -0, which needs the second test.
    is_nan = is_past_finite | (codes == nan_code(record))
    return value.masked_fill(is_nan & record.has_nan, math.nan)


def _murmur_hash(x: Tensor) -> Tensor:
    """Hashes the low 32 bits with MurmurHash3's finalizer."""
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ (x >> 16)


def noise(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns numbers uniform in [0, 1), hashed from seed and index. See csrc/kernels/noise.h."""
    index = torch.arange(math.prod(shape), device=seed.device).view(shape)
    seed = seed.view(())
    hashed = _murmur_hash(_murmur_hash(index ^ seed) + (seed >> 32) + (index >> 32))
    return (hashed >> 8).float() * 2.0**-24  # float32 holds the top 24 bits exactly.


def round_stochastically(x: Tensor, record: Format, chance: Tensor) -> Tensor:
    """Returns, in float64, one of the format's two values around `x`: the nearer more often.

    `chance` is uniform in [0, 1). NaN and infinity stay as they are.
    """
    magnitude = x.double().abs()
    # The gap between the format's two values around x. For integers it is 1.
    spacing = x.new_ones((), dtype=torch.float64)
    if record.kind == "float":
        exponent_mask = 0x7FF << 52  # That of float64.
        # Without its mantissa, a float is the power of two at or below it.
        power_of_two = (magnitude.view(torch.int64) & exponent_mask).view(torch.float64)
        spacing = power_of_two.clamp(min=record.smallest_normal) * 2.0**-record.mantissa_bits
    steps = magnitude / spacing
    whole_steps = steps.floor()
    rounds_up = chance < steps - whole_steps
    rounded = torch.where(rounds_up, whole_steps + 1, whole_steps) * spacing
    return torch.where(x.isfinite(), rounded.copysign(x), x)


def _regroup(fields: Tensor, old_bits: int, new_bits: int) -> Tensor:
    """Reads each row as a stream of `old_bits` fields, and returns it as `new_bits` fields.

    For example, from 4 to 8 bits [0x1, 0x2, 0x3] gives [0x21, 0x03]: zeros fill the last pack.
    """
    # One of the two widths is a byte's. A pack is the fewest codes that fill whole bytes.
    code_bits = min(old_bits, new_bits)
    pack_bits = pack_size(code_bits) * code_bits
    fields_per_pack = pack_bits // old_bits
    pack_count = ceil_div(fields.shape[-1], fields_per_pack)
    padded = torch.nn.functional.pad(fields, (0, pack_count * fields_per_pack - fields.shape[-1]))
    # The fields of each pack are joined into one int64, which is then cut at the new width.
    old_fields = padded.unflatten(-1, (pack_count, fields_per_pack)).long() & (2**old_bits - 1)
    old_shifts = torch.arange(0, pack_bits, old_bits, device=fields.device)
    pack_words = (old_fields << old_shifts).sum(-1, keepdim=True)
    new_shifts = torch.arange(0, pack_bits, new_bits, device=fields.device)
    new_fields = (pack_words >> new_shifts) & (2**new_bits - 1)
    return new_fields.flatten(-2).to(torch.uint8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Returns rows of codes as bytes, with the first code in the lowest bits."""
    return codes.to(torch.uint8) if bits == 8 else _regroup(codes, old_bits=bits, new_bits=8)


def unpack(data: Tensor, bits: int) -> Tensor:
    """Returns the codes in rows of bytes, one in each uint8."""
    return data if bits == 8 else _regroup(data, old_bits=8, new_bits=bits)
