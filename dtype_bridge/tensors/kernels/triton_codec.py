"""The element codec in Triton. See csrc/kernels/codec.h.

Apart from `conversion_for`, it uses only integer and float32 operations, so it gives the same
results on every GPU and in the interpreter.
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
ROUNDER = tl.constexpr(12582912.0)  # Added to a small float, it leaves the nearest integer.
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
    low: float
    high: float
    shift: int = 0  # How many more mantissa bits float32 has.
    has_zero: bool = True
    zero_sign: int = 0  # The sign bit of a negative value that rounds to zero.
    lowest_normal: int = 0
    ceiling: int = 0  # Above every value that does not overflow.
    rebias: int = 0  # Added to shifted fields, it gives them float32's bias.
    magnitudes: int = 0  # The mask of the exponent and mantissa.
    max_code: int = 0
    overflow_code: int = 0
    infinity_code: int = -1
    nan_code: int = 0
    has_nan: bool = False
    top_exponent: int = 0
    # A code's fields, read as a float16 and multiplied by this, give its value. 0 if they cannot.
    half_gain: float = 0
    half_shift: int = 0


def codec_of(record: Format, saturate: bool = True) -> Codec:
    sign = sign_mask(record)
    common = Codec(
        is_float=False,
        bits=record.bits,
        sign=sign,
        low=float(record.min),
        high=float(record.max),
        top_exponent=(float_bits(record.max) >> 23) - 127,
    )
    if record.kind == "int":
        return common._replace(shift=23)
    fits_float16 = record.has_negative_zero and (
        record.exponent_bits == 5 or not record.has_infinity
    )
    return common._replace(
        is_float=True,
        shift=23 - record.mantissa_bits,
        has_zero=record.has_zero,
        zero_sign=sign if record.has_negative_zero else 0,
        lowest_normal=float_bits(record.smallest_normal),
        ceiling=float_bits(record.max) + (1 << 23),
        rebias=(127 - record.bias) << 23,
        magnitudes=magnitude_mask(record),
        max_code=max_code(record),
        overflow_code=overflow_code(record, saturate),
        infinity_code=max_code(record) + 1 if record.has_infinity else -1,
        nan_code=nan_code(record),
        has_nan=record.has_nan,
        half_gain=2.0 ** (15 - record.bias) if fits_float16 else 0,
        half_shift=21 - record.exponent_bits,
    )


def conversion_for(element: str, bits: int, capability: int) -> str:
    """Returns the PTX that makes four bytes of codes from float32, or "" if the GPU has none.

    An instruction converts two values, and puts the first in the high bits. Codes of 4 bits come
    as four even values and then four odd ones, and all others take a byte each.
    """
    kind, min_capability = _CONVERSIONS.get(element, ("", 0))
    if not kind or capability < min_capability or (kind == "e2m1" and bits != 4):
        return ""
    pairs = [(5, 1), (6, 2), (7, 3), (8, 4)] if bits == 4 else [(2, 1), (4, 3)]
    registers = ", ".join(f"p{n}" for n in range(len(pairs)))
    conversions = [
        f"cvt.rn.satfinite.{kind}x2.f32 p{n}, ${a}, ${b};" for n, (a, b) in enumerate(pairs)
    ]
    declaration = f".reg .b{32 // len(pairs)} {registers};"
    gather = f"mov.b32 $0, {{{registers}}};"
    return " ".join(["{", declaration, *conversions, gather, "}"])


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def fused_multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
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
    """Returns the bits of each row's largest magnitude. NaN is the largest of all."""
    if INTERPRETED:  # The interpreter runs a custom reduction element by element.
        result = tl.max(magnitude(x), 1, keep_dims=True)
    else:
        result = magnitude(tl.reduce(tl.abs(x), 1, _larger, keep_dims=True))
    return result


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0) -> tl.tensor:
    """Loads values as float32. bfloat16 comes as int16, and float64 is rounded to odd."""
    x = tl.load(pointers, mask, other)
    if x.dtype == tl.int16:
        result = as_float(x.to(tl.int32) << 16)
    elif x.dtype == tl.float64:
        near = x.to(tl.float32)
        back = near.to(tl.float64)
        bits = near.to(tl.int32, bitcast=True) - (tl.abs(back) > tl.abs(x)).to(tl.int32)
        result = as_float(bits | ((back < x) | (back > x)).to(tl.int32))
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def store_wide(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.int16:
        bits = tl.where(magnitude(x) > INFINITY, NAN, x.to(tl.int32, bitcast=True))
        tl.store(pointers, ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16), mask)
    else:
        tl.store(pointers, x.to(pointers.dtype.element_ty), mask)


@triton.jit
def encode(
    x: tl.tensor, zero_point: tl.tensor, codec: tl.constexpr, may_be_nan: tl.constexpr = True
) -> tl.tensor:
    abs_bits = magnitude(x)
    if codec.is_float and codec.sign and codec.sign == codec.zero_sign and not may_be_nan:
        # A saturating form of the next branch, in fewer steps.
        inside = tl.minimum(tl.abs(x), codec.high)
        exponent = tl.maximum(inside.to(tl.int32, bitcast=True), codec.lowest_normal) & INFINITY
        steps = tl.fma(as_float(exponent), 2.0**codec.shift, inside).to(tl.int32, bitcast=True)
        code = steps + (exponent >> codec.shift) - (codec.lowest_normal >> codec.shift)
        code = (
            code & (codec.sign - 1)
            | (x.to(tl.int32, bitcast=True) >> (32 - codec.bits)) & codec.sign
        )
    elif codec.is_float:
        if codec.has_zero:
            inside = tl.minimum(abs_bits, codec.ceiling)
            exponent = tl.maximum(inside & INFINITY, codec.lowest_normal)
            magic = exponent + (codec.shift << 23)
            steps = (as_float(inside) + as_float(magic)).to(tl.int32, bitcast=True) - magic
            code = steps + ((exponent - codec.lowest_normal) >> codec.shift)
        else:
            above = (tl.minimum(abs_bits, INFINITY) + 0x7FFFFF) >> 23
            code = tl.where(abs_bits > codec.lowest_normal, above, 0)
        code = tl.minimum(code, codec.overflow_code)
        negative = x.to(tl.int32, bitcast=True) >> 31
        code |= negative & tl.where(code == 0, codec.zero_sign, codec.sign)
        if may_be_nan:
            code = tl.where(abs_bits > INFINITY, codec.nan_code, code)
    else:
        number = tl.where(abs_bits > INFINITY, 0.0, x) if may_be_nan else x
        within = tl.minimum(tl.maximum(number, codec.low - zero_point), codec.high - zero_point)
        nearest = (within + ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000
        code = (nearest + zero_point.to(tl.int32)) & ((1 << codec.bits) - 1)
    return code


@triton.jit
def decode(code: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    if codec.is_float:
        abs_bits = code & codec.magnitudes
        bits = (abs_bits << codec.shift) + codec.rebias
        if codec.has_zero:
            normal = as_float(bits)
            lowest = as_float(tl.full((), codec.lowest_normal, tl.int32))
            bits = magnitude(tl.minimum(normal, normal + normal - lowest))
        else:
            bits = tl.maximum(bits, codec.lowest_normal)
        bits = tl.where(abs_bits == codec.infinity_code, INFINITY, bits)
        bits |= (code & codec.sign) << (32 - codec.bits)
        if codec.has_nan:
            is_nan = (abs_bits > codec.max_code) & (abs_bits != codec.infinity_code)
            bits = tl.where(is_nan | (code == codec.nan_code), NAN, bits)
        result = as_float(bits)
    else:
        result = (((code & ((1 << codec.bits) - 1)) ^ codec.sign) - codec.sign).to(tl.float32)
    return result


@triton.jit
def decode_quickly(code: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    """Decodes the usual formats in a third of the instructions. Higher bits are ignored."""
    top = code << (32 - codec.bits)
    if not codec.is_float and codec.sign:
        result = (top >> (32 - codec.bits)).to(tl.float32)
    elif codec.half_gain > 0:
        # The fields move to where float16 has them, and its conversion handles the subnormals.
        moved = top >> codec.half_shift
        half = (moved & (0x8000 | codec.magnitudes << (codec.shift - 13))).to(tl.int16)
        result = half.to(tl.float16, bitcast=True).to(tl.float32) * codec.half_gain
        if codec.has_nan and codec.infinity_code < 0:
            result = tl.where(code & codec.magnitudes == codec.nan_code, float("nan"), result)
    else:
        result = decode(code & ((1 << codec.bits) - 1), codec)
    return result


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def noise(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Returns numbers uniform in [0, 1). See csrc/kernels/noise.h."""
    index = index.to(tl.int64)
    high = ((seed >> 32) + (index >> 32)).to(tl.uint32)
    return (_mixed(_mixed((index ^ seed).to(tl.uint32)) + high) >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def round_stochastically(x: tl.tensor, chance: tl.tensor, codec: tl.constexpr) -> tl.tensor:
    abs_bits = tl.minimum(magnitude(x), 0x49800000)  # 2^20 is past every low-precision format.
    spacing = tl.full(x.shape, 0x3F800000, tl.int32)
    if codec.is_float:
        spacing = tl.maximum(abs_bits & INFINITY, codec.lowest_normal) - ((23 - codec.shift) << 23)
    steps = as_float(abs_bits) * as_float(0x7F000000 - spacing)
    below = steps.to(tl.int32).to(tl.float32)
    rounded = tl.where(chance < steps - below, below + 1, below) * as_float(spacing)
    sign = x.to(tl.int32, bitcast=True) >> 31 << 31
    return tl.where(magnitude(x) < INFINITY, as_float(magnitude(rounded) | sign), x)
