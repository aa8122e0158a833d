"""The element codec in Triton. See csrc/kernels/codec.h.

Apart from `conversion_for`, it uses only integer and float32 operations, so it gives the same
results on every GPU and in the interpreter.

A code is the bits of one low-precision value, and `codec` is its format's Codec. Floats are often
handled as their int32 bits: `magnitude(x)` gives those of |x|, so `magnitude(x) > INFINITY` finds
NaN, and `bits & INFINITY` keeps only the exponent. `codec.shift` is 23, which is float32's count of
mantissa bits, less the format's.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dtype_bridge.dtypes.formats import Format
from dtype_bridge.tensors.kernels.codec import (
    float_bits,
    magnitude_mask,
    max_code,
    nan_code,
    overflow_code,
    sign_mask,
)

# The bits of three float32 values.
INFINITY = tl.constexpr(0x7F800000)
LARGEST = tl.constexpr(0x7F7FFFFF)
NAN = tl.constexpr(0x7FC00000)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# 1.5 x 2^23, whose last place is 1. Added to a small float, it leaves the nearest integer there.
ROUNDER = tl.constexpr(12582912.0)
ROUNDER_BITS = tl.constexpr(0x4B400000)
# format -> its name in PTX, and the first compute capability that converts to it
_CONVERSIONS = {
    "float8_e4m3fn": ("e4m3", 890),
    "float8_e5m2": ("e5m2", 890),
    "float6_e2m3fn": ("e2m3", 1000),
    "float6_e3m2fn": ("e3m2", 1000),
    "float4_e2m1fn": ("e2m1", 1000),
}


class Codec(NamedTuple):
    """A format's constants. Floats that may be subnormal are given as their bits."""

    is_float: bool
    bits: int
    sign: int  # The mask of the sign bit, or 0.
    low: float  # The least value.
    high: float  # The largest value.
    shift: int = 0  # How many more mantissa bits float32 has.
    has_zero: bool = True
    zero_sign: int = 0  # The sign bit of a negative value that rounds to zero.
    lowest_normal: int = 0  # The bits of the smallest normal value.
    ceiling: int = 0  # The bits of a value above all that do not overflow.
    rebias: int = 0  # Added to shifted fields, it gives them float32's bias.
    magnitudes: int = 0  # The mask of the exponent and mantissa.
    max_code: int = 0
    overflow_code: int = 0
    infinity_code: int = -1  # -1 if the format has no infinity.
    nan_code: int = 0
    has_nan: bool = False
    top_exponent: int = 0  # The exponent of the largest value.
    # A code's fields, read as a float16 and multiplied by this, give its value. 0 if they cannot.
    half_gain: float = 0
    half_shift: int = 0  # Moves the fields from the top of a word to their place in a float16.


def codec_of(record: Format, saturate: bool = True) -> Codec:
    """Returns the constants with which the kernels encode and decode a format."""
    sign = sign_mask(record)
    # float32 has 23 mantissa bits and a bias of 127. float16 has 5 exponent bits and a bias of 15.
    common = Codec(
        is_float=False,
        bits=record.bits,
        sign=sign,
        low=float(record.min),
        high=float(record.max),
        top_exponent=(float_bits(record.max) >> 23) - 127,
    )
    if record.kind == "int":
        return common._replace(shift=23)  # An integer has no mantissa bits.
    # The fast way to decode copies a code's fields into a float16, and lets the GPU convert that.
    # It needs the special codes to mean the same there. A format with no negative zero uses that
    # code for NaN, and an infinity stays one only if the exponent is as wide as float16's.
    infinity_fits = record.exponent_bits == 5 or not record.has_infinity
    fits_float16 = record.has_negative_zero and infinity_fits
    half_gain = 2.0 ** (15 - record.bias) if fits_float16 else 0  # 0 turns the fast way off.
    # With the code at the top of a 32-bit word, this is its exponent's lowest bit.
    exponent_position = 31 - record.exponent_bits
    return common._replace(
        is_float=True,
        shift=23 - record.mantissa_bits,
        has_zero=record.has_zero,
        zero_sign=sign if record.has_negative_zero else 0,
        lowest_normal=float_bits(record.smallest_normal),
        ceiling=float_bits(record.max) + (1 << 23),  # Twice the largest value.
        rebias=(127 - record.bias) << 23,
        magnitudes=magnitude_mask(record),
        max_code=max_code(record),
        overflow_code=overflow_code(record, saturate),
        infinity_code=max_code(record) + 1 if record.has_infinity else -1,
        nan_code=nan_code(record),
        has_nan=record.has_nan,
        half_gain=half_gain,
        half_shift=exponent_position - 10,  # In a float16, the exponent's lowest bit is bit 10.
    )


def conversion_for(element: str, bits: int, capability: int) -> str:
    """Returns the PTX that makes four bytes of codes from float32, or "" if the GPU has none.

    `element` names the format, `bits` is the room that a code takes, and `capability` is 900 for an
    H100. An instruction converts two values, and puts the first in the high bits. For 4 bits,
    operands 1 to 4 are the low codes of the four bytes, and 5 to 8 the high ones. Otherwise
    operands 1 to 4 give a byte each. For E4M3 the result is, on one line:

        { .reg .b16 p0, p1; cvt.rn.satfinite.e4m3x2.f32 p0, $2, $1;
        cvt.rn.satfinite.e4m3x2.f32 p1, $4, $3; mov.b32 $0, {p0, p1}; }
    """
    if element not in _CONVERSIONS:
        return ""
    ptx_type, min_capability = _CONVERSIONS[element]
    if capability < min_capability:
        return ""
    if ptx_type == "e2m1" and bits != 4:  # This instruction always packs its two codes in one byte.
        return ""
    # The numbers of the (high, low) operands of each instruction. Operand 0 is the result.
    operand_pairs = [(5, 1), (6, 2), (7, 3), (8, 4)] if bits == 4 else [(2, 1), (4, 3)]
    # Each instruction writes a register of its own, and those are equal parts of the 32-bit result.
    register_names = [f"p{index}" for index in range(len(operand_pairs))]
    register_bits = 32 // len(operand_pairs)
    registers = ", ".join(register_names)
    declaration = f".reg .b{register_bits} {registers};"
    conversions = [
        f"cvt.rn.satfinite.{ptx_type}x2.f32 {register}, ${high}, ${low};"
        for register, (high, low) in zip(register_names, operand_pairs, strict=True)
    ]
    gather = f"mov.b32 $0, {{{registers}}};"
    return " ".join(["{", declaration, *conversions, gather, "}"])


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """Returns the bits of |x|. They order as the values do, with NaN above infinity."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def fused_multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Returns a * b + c, rounded once."""
    if INTERPRETED:  # The interpreter's fma rounds twice.
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """Returns the float32 bits of each row's largest magnitude, as [rows, 1]. NaN beats all."""
    if INTERPRETED:  # The interpreter runs a custom reduction element by element.
        result = tl.max(magnitude(x), 1, keep_dims=True)
    else:
        result = magnitude(tl.reduce(tl.abs(x), 1, _larger, keep_dims=True))
    return result


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0) -> tl.tensor:
    """Loads values as float32. bfloat16 comes as int16, and float64 is rounded to odd.

    Where `mask` is False, the value is `other`. Rounding to odd keeps a second rounding correct.
    """
    x = tl.load(pointers, mask, other)
    if x.dtype == tl.int16:
        # A bfloat16 is the top 16 bits of a float32.
        result = as_float(x.to(tl.int32) << 16)
    elif x.dtype == tl.float64:
        nearest = x.to(tl.float32)
        widened = nearest.to(tl.float64)
        # Rounding to odd is rounding toward zero, and setting the last bit if that was inexact.
        was_rounded_up = tl.abs(widened) > tl.abs(x)
        toward_zero = nearest.to(tl.int32, bitcast=True) - was_rounded_up.to(tl.int32)
        is_inexact = (widened < x) | (widened > x)
        result = as_float(toward_zero | is_inexact.to(tl.int32))
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def store_wide(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Stores float32 values, rounded to the pointers' type. int16 stands for bfloat16."""
    if pointers.dtype.element_ty == tl.int16:
        bits = tl.where(magnitude(x) > INFINITY, NAN, x.to(tl.int32, bitcast=True))
        # Adding just under half of the last place, and the last bit, rounds ties to even.
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(pointers, rounded.to(tl.int16), mask)
    else:
        tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def encode_float(x: tl.tensor, codec: tl.constexpr, may_be_nan: tl.constexpr = True) -> tl.tensor:
    """Returns the int32 codes of float32 values in any float format.

    They round to the nearest, but E8M0 rounds up. Without `may_be_nan`, x must hold no NaN.
    """
    abs_bits = magnitude(x)
    if codec.has_zero:
        # The ceiling is twice the largest value. It overflows too, and keeps the sums in range.
        clamped_bits = tl.minimum(abs_bits, codec.ceiling)
        exponent_bits = tl.maximum(clamped_bits & INFINITY, codec.lowest_normal)
        # Float addition does the rounding. `rounder` is the power of two at which float32 values
        # are as far apart as the format's are at this magnitude. So the sum is `rounder` plus a
        # whole number of those steps, and subtracting the bits of the two gives that number.
        rounder = exponent_bits + (codec.shift << 23)
        steps = (as_float(clamped_bits) + as_float(rounder)).to(tl.int32, bitcast=True) - rounder
        # Each binade above the lowest adds one to the code's exponent field.
        code = steps + ((exponent_bits - codec.lowest_normal) >> codec.shift)
    else:
        # The format has only powers of two. Any bit of the mantissa carries into the next one.
        exponent_above = (tl.minimum(abs_bits, INFINITY) + 0x7FFFFF) >> 23
        code = tl.where(abs_bits > codec.lowest_normal, exponent_above, 0)
    code = tl.minimum(code, codec.overflow_code)
    ones_if_negative = x.to(tl.int32, bitcast=True) >> 31
    # A negative x sets the sign bit. If it rounded to zero, it sets `zero_sign` instead, which is 0
    # in a format with no -0: there, that code would be NaN.
    code |= ones_if_negative & tl.where(code == 0, codec.zero_sign, codec.sign)
    if may_be_nan:
        code = tl.where(abs_bits > INFINITY, codec.nan_code, code)
    return code


@triton.jit
def _encode_float_quickly(x: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """Returns the codes of a saturating `encode_float`, in fewer instructions.

    The format must have a negative zero, and x must hold no NaN.
    """
    clamped = tl.minimum(tl.abs(x), codec.high)
    exponent = tl.maximum(clamped.to(tl.int32, bitcast=True), codec.lowest_normal) & INFINITY
    # The value is added to a rounder: a power of two whose last place is the format's spacing.
    # The low bits of the sum count its steps, and the mask below removes the rounder's own bits.
    steps = tl.fma(as_float(exponent), 2.0**codec.shift, clamped).to(tl.int32, bitcast=True)
    # Each binade above the lowest adds one to the code's exponent field.
    code = steps + (exponent >> codec.shift) - (codec.lowest_normal >> codec.shift)
    unsigned_code = code & (codec.sign - 1)
    # float32's sign moves from bit 31 to the code's top bit.
    sign = (x.to(tl.int32, bitcast=True) >> (32 - codec.bits)) & codec.sign
    return unsigned_code | sign


@triton.jit
def _encode_integer(
    x: tl.tensor, zero_point: tl.tensor, codec: tl.constexpr, may_be_nan: tl.constexpr
) -> tl.tensor:
    """Returns the codes of round(x) + zero_point, which saturate. NaN counts as zero."""
    if may_be_nan:
        x = tl.where(magnitude(x) > INFINITY, 0.0, x)
    clamped = tl.minimum(tl.maximum(x, codec.low - zero_point), codec.high - zero_point)
    # Adding ROUNDER rounds to a whole number, which the low bits of the sum then hold.
    nearest = (clamped + ROUNDER).to(tl.int32, bitcast=True) - ROUNDER_BITS
    return (nearest + zero_point.to(tl.int32)) & ((1 << codec.bits) - 1)


@triton.jit
def encode(
    x: tl.tensor, zero_point: tl.tensor, codec: tl.constexpr, may_be_nan: tl.constexpr = True
) -> tl.tensor:
    """Returns the int32 codes of float32 values. Only integer formats use `zero_point`."""
    if not codec.is_float:
        code = _encode_integer(x, zero_point, codec, may_be_nan)
    elif codec.zero_sign != 0 and not may_be_nan:  # The quick way needs -0, and handles no NaN.
        code = _encode_float_quickly(x, codec)
    else:
        code = encode_float(x, codec, may_be_nan)
    return code


@triton.jit
def _decode_float(code: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """Returns the float32 values of the codes of any float format."""
    unsigned_code = code & codec.magnitudes
    # The exponent and mantissa move to float32's places, and the exponent takes float32's bias.
    bits = (unsigned_code << codec.shift) + codec.rebias
    if codec.has_zero:
        # `bits` treats every code as normal, which turns a subnormal v into (v + lowest) / 2.
        # So v is 2 * normal - lowest. That is below `normal` only for a subnormal code, so the
        # minimum of the two is right for every code.
        normal = as_float(bits)
        lowest = as_float(tl.full((), codec.lowest_normal, tl.int32))
        bits = magnitude(tl.minimum(normal, normal + normal - lowest))
    else:  # E8M0's code 0 is 2^-127, but came out as 0.0 above.
        bits = tl.maximum(bits, codec.lowest_normal)
    bits = tl.where(unsigned_code == codec.infinity_code, INFINITY, bits)
    # The code's sign bit moves to the top of the word.
    bits |= (code & codec.sign) << (32 - codec.bits)
    if codec.has_nan:
        is_past_finite = (unsigned_code > codec.max_code) & (unsigned_code != codec.infinity_code)
        bits = tl.where(is_past_finite | (code == codec.nan_code), NAN, bits)
    return as_float(bits)


@triton.jit
def decode(code: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """Returns the float32 values of int32 codes."""
    if codec.is_float:
        result = _decode_float(code, codec)
    else:
        own_bits = code & ((1 << codec.bits) - 1)
        sign_extended = (own_bits ^ codec.sign) - codec.sign
        result = sign_extended.to(tl.float32)
    return result


@triton.jit
def decode_quickly(code: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """Returns the float32 values of int32 codes, and ignores the bits above the format's own.

    Signed integers, and floats that fit in float16, take a third of the instructions of `decode`.
    Other formats go to `decode`.
    """
    at_top = code << (32 - codec.bits)
    if not codec.is_float and codec.sign:  # The shift back extends an integer's sign.
        result = (at_top >> (32 - codec.bits)).to(tl.float32)
    elif codec.half_gain > 0:  # The format fits in float16, and this factor corrects the bias.
        # The code is rewritten as a float16, whose conversion handles the subnormals. The signed
        # shift puts its exponent and mantissa in float16's places, and fills the bits above with
        # the sign. The mask keeps those fields and float16's sign, 0x8000. The 13 is how many fewer
        # mantissa bits float16 has than float32.
        sign_and_fields: tl.constexpr = 0x8000 | (codec.magnitudes << (codec.shift - 13))
        half_bits = ((at_top >> codec.half_shift) & sign_and_fields).to(tl.int16)
        result = half_bits.to(tl.float16, bitcast=True).to(tl.float32) * codec.half_gain
        if codec.has_nan and codec.infinity_code < 0:
            # In a format with no infinity, float16 takes the code of NaN for a number.
            result = tl.where((code & codec.magnitudes) == codec.nan_code, float("nan"), result)
    else:
        result = decode(code & ((1 << codec.bits) - 1), codec)
    return result


@triton.jit
def _murmur_hash(x: tl.tensor) -> tl.tensor:
    """Hashes uint32 values with MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def noise(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns numbers uniform in [0, 1), hashed from seed and index. See csrc/kernels/noise.h."""
    index = index.to(tl.int64)
    high_words = ((seed >> 32) + (index >> 32)).to(tl.uint32)
    low_words = (index ^ seed).to(tl.uint32)
    hashed = _murmur_hash(_murmur_hash(low_words) + high_words)
    return (hashed >> 8).to(tl.float32) * 2.0**-24  # float32 holds the top 24 bits exactly.


@triton.jit
def round_stochastically(x: tl.tensor, chance: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """Returns one of the format's two values around `x`: the nearer more often.

    `chance` is uniform in [0, 1). NaN and infinity stay as they are.
    """
    abs_bits = tl.minimum(magnitude(x), 0x49800000)  # 2^20 is past every low-precision format.
    # The gap between the format's two values around x. For integers it is 1.0, as here.
    spacing_bits = tl.full(x.shape, 0x3F800000, tl.int32)
    if codec.is_float:
        mantissa_bits: tl.constexpr = 23 - codec.shift
        exponent = tl.maximum(abs_bits & INFINITY, codec.lowest_normal)
        # Lowering the exponent field by `mantissa_bits` divides by 2^mantissa_bits.
        spacing_bits = exponent - (mantissa_bits << 23)
    # This is |x| / spacing. Twice the bits of 1.0, less those of a power of two, are those of its
    # reciprocal.
    steps = as_float(abs_bits) * as_float(0x7F000000 - spacing_bits)
    whole_steps = steps.to(tl.int32).to(tl.float32)
    rounds_up = chance < steps - whole_steps
    rounded = tl.where(rounds_up, whole_steps + 1, whole_steps) * as_float(spacing_bits)
    sign = x.to(tl.int32, bitcast=True) >> 31 << 31  # Only the sign bit is left.
    return tl.where(magnitude(x) < INFINITY, as_float(magnitude(rounded) | sign), x)
