"""Decoders in PTX, which turn four bytes of codes into bfloat16 at a time.

They read the stored layout, and keep every code, NaN included. A word holds two bfloat16 values,
the first in its low half. Triton's own 16-bit arithmetic is not packed on every GPU, so these use
`fma.rn.bf16x2`, with -0 as the addend for a plain product.
"""

import triton
import triton.language as tl


def _block(registers: str, *lines: str) -> tl.constexpr:
    """Returns PTX in a scope of its own, so that its registers may be declared again."""
    return tl.constexpr(f"{{ {registers} {' '.join(lines)} }}")


def _bfloat16_pair(exponent: int, mantissa: int = 0) -> str:
    """Returns a PTX literal with the bfloat16 (1 + mantissa / 128) x 2 ** exponent in both halves.

    For an exponent of 0, that is 1.0 twice: "0x3f803f80".
    """
    # bfloat16 has an exponent bias of 127, and 7 bits of mantissa.
    bits = (127 + exponent) << 7 | mantissa
    return hex(bits * 0x10001)  # The product repeats the bits in the high half.


def _product(result: str, value: str, factor: str) -> str:
    """Returns PTX that multiplies both halves of `value` by a constant, into `result`.

    `result` and `value` name registers that hold two bfloat16 values, and `factor` is a literal of
    two. The caller declares the registers k and z: k is overwritten, and z is left at -0.
    """
    return f"mov.b32 k, {factor}; mov.b32 z, 0x80008000; fma.rn.bf16x2 {result}, {value}, k, z;"


# E4M3's NaN decodes as 480. Times this factor it overflows, where 448 does not, and one more step
# turns that infinity into NaN.
_OVERFLOWS_480 = _bfloat16_pair(119, mantissa=16)
_MINUS_A_NINTH = "0xBDE4BDE4"


# $0 and on are the results, and the last operand has the four bytes. Each hex digit of a `prmt`
# selector picks one of the 8 bytes of its two sources, and with 8 added, spreads that byte's sign.
#
# One permute puts a byte's nibbles in the two halves. Times 0x1040, each lies both at the sign and
# across the exponent's end, and the mask leaves its value over 2 ** 126.
_FP4_TINY = _block(
    ".reg .b32 low, high, t;",
    "and.b32 low, $4, 0x0F0F0F0F; shr.u32 high, $4, 4; and.b32 high, high, 0x0F0F0F0F;",
    *[
        f"prmt.b32 t, low, high, {0x8480 + 0x101 * byte}; mul.lo.u32 t, t, 0x1040; "
        f"and.b32 ${byte}, t, 0x81C081C0;"
        for byte in range(4)
    ],
)
_FP4_CONVERTED = _block(
    ".reg .b8 b0, b1, b2, b3;",
    "mov.b32 {b0, b1, b2, b3}, $4;",
    *[f"cvt.rn.bf16x2.e2m1x2 ${byte}, b{byte};" for byte in range(4)],
)
# (nibble & 15) ^ 0x4308 is the bfloat16 for 136 plus the signed value. 0x6A is (a & b) ^ c.
_INT4 = _block(
    ".reg .b32 high, t, one, bias;",
    "shr.u32 high, $4, 4; mov.b32 one, 0x3F803F80; mov.b32 bias, 0xC308C308;",
    *[
        f"prmt.b32 t, $4, high, {0x400 + 0x101 * byte}; "
        "lop3.b32 t, t, 0x000F000F, 0x43084308, 0x6A; "
        f"fma.rn.bf16x2 ${byte}, t, one, bias;"
        for byte in range(4)
    ],
)
# A byte that is extended with its sign and shifted by 4 leaves its value over 2 ** 120.
_E4M3 = _block(
    ".reg .b32 t, k, z, v;",
    *[
        f"prmt.b32 t, $2, 0, {selector}; shl.b32 t, t, 4; and.b32 t, t, 0x87F087F0; "
        f"{_product('v', 't', _bfloat16_pair(120))} {_product('t', 'v', _OVERFLOWS_480)} "
        f"fma.rn.bf16x2 ${word}, t, z, v;"
        for word, selector in enumerate((0x9180, 0xB3A2))
    ],
)
# These three take one scale, and give it in both halves. The first is times 2 ** 119.
_E4M3_SCALE_TIMES_2_119 = _block(
    ".reg .b32 t, k, z, v; .reg .b16 half;",
    "shl.b16 half, $1, 4; and.b16 half, half, 0x87F0; mov.b32 t, {half, half};",
    _product("v", "t", _bfloat16_pair(120)),
    _product("v", "v", _OVERFLOWS_480),
    # Less a ninth, 1.125 times a value of 4 bits rounds to that value.
    f"mov.b32 k, {_MINUS_A_NINTH}; fma.rn.bf16x2 $0, v, k, v;",
)
_E4M3_SCALE_CONVERTED = _block(
    ".reg .b16 twice;", "mul.lo.u16 twice, $1, 0x101; cvt.rn.bf16x2.e4m3x2 $0, twice;"
)
# Code 0 is the subnormal 2 ** -127, and 255 becomes infinity and then NaN.
_E8M0_SCALE = _block(
    ".reg .b32 t, z;",
    "mul.lo.u32 t, $1, 0x800080; max.u32 t, t, 0x400040;",
    "mov.b32 z, 0; fma.rn.bf16x2 $0, t, z, t;",
)
_TIMES_2_126 = _block(".reg .b32 k, z;", _product("$0", "$1", _bfloat16_pair(126)))
_TIMES = _block(".reg .b32 z;", "mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;")
_HALVES = tl.constexpr("mov.b32 {$0, $1}, $2;")
# NVFP4 without the GPU's conversions comes out this much too small: 2 ** (126 - 119).
NVFP4_GAIN = tl.constexpr(128.0)


@triton.jit
def _words(text: tl.constexpr, codes: tl.tensor) -> tl.tensor:
    """Runs PTX that turns each byte into a word, four at a time."""
    # The constraints are four 32-bit results and one 32-bit input. True marks the PTX as pure, and
    # 4 is the number of elements that it takes at once.
    return tl.inline_asm_elementwise(text, "=r,=r,=r,=r,r", [codes], tl.uint32, True, 4)


@triton.jit
def _word(text: tl.constexpr, constraints: tl.constexpr, value: tl.tensor) -> tl.tensor:
    """Runs the PTX `text` on each value alone, and returns a 32-bit word for each.

    `constraints` is "=r,r" for 32-bit values, and "=r,h" for 16-bit ones.
    """
    return tl.inline_asm_elementwise(text, constraints, [value], tl.uint32, True, 1)


@triton.jit
def _as_values(words: tl.tensor) -> tl.tensor:
    """Splits 32-bit words [rows, n] into their bfloat16 halves [rows, 2 x n], the low one first."""
    first, second = tl.inline_asm_elementwise(
        _HALVES, "=h,=h,r", [words], (tl.bfloat16, tl.bfloat16), True, 1
    )
    return tl.reshape(tl.join(first, second), (words.shape[0], 2 * words.shape[1]))


@triton.jit
def int4_values(codes: tl.tensor) -> tl.tensor:
    """Returns the two int4 values of each byte, the low one first."""
    return _as_values(_words(_INT4, codes))


@triton.jit
def e4m3_values(codes: tl.tensor) -> tl.tensor:
    """Returns the E4M3 value of each byte."""
    return tl.inline_asm_elementwise(_E4M3, "=r,=r,r", [codes], tl.bfloat16, True, 4)


@triton.jit
def scaled_fp4_values(
    codes: tl.tensor, scales: tl.tensor, is_e8m0: tl.constexpr, has_conversions: tl.constexpr
) -> tl.tensor:
    """Returns the FP4 values of `codes` [rows, bytes] times their `scales` [rows, blocks].

    The scales are E8M0, or else E4M3. `has_conversions` says that the GPU decodes FP4 itself. With
    E4M3 scales and no conversions, the caller has to multiply the result by NVFP4_GAIN.
    """
    # A word for each byte's two values. Without conversions, they are 2 ** 126 times too small.
    pairs = _words(_FP4_CONVERTED if has_conversions else _FP4_TINY, codes)
    # Each scale fills both halves of a word. Its constraint is r for 32 bits, or h for 16.
    if is_e8m0:
        factors = _word(_E8M0_SCALE, "=r,r", scales.to(tl.uint32))
        if not has_conversions:
            pairs = _word(_TIMES_2_126, "=r,r", pairs)
    elif has_conversions:
        factors = _word(_E4M3_SCALE_CONVERTED, "=r,h", scales.to(tl.uint16))
    else:
        # Extending the sign puts it where the PTX, after its shift, finds a bfloat16's.
        signed_scales = scales.to(tl.int8, bitcast=True).to(tl.int16)
        # Their 2 ** 119 cancels all of the values' 2 ** -126 but NVFP4_GAIN.
        factors = _word(_E4M3_SCALE_TIMES_2_119, "=r,h", signed_scales)
    # Each block's factor is repeated for its bytes, to match `pairs` [rows, bytes].
    bytes_per_block: tl.constexpr = codes.shape[1] // scales.shape[1]
    by_block = tl.broadcast_to(
        factors[:, :, None], (scales.shape[0], scales.shape[1], bytes_per_block)
    )
    factors = tl.reshape(by_block, (codes.shape[0], codes.shape[1]))
    # This multiplies both halves of each word. True marks the PTX as pure, and 1 is the number of
    # elements that it takes at once.
    products = tl.inline_asm_elementwise(_TIMES, "=r,r,r", [pairs, factors], tl.uint32, True, 1)
    return _as_values(products)
