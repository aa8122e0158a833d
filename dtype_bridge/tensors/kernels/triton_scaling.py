"""The arithmetic that every quantizing kernel shares: from values in registers to scales and codes.

Values are float32 [pieces, size], with one scale for each row, and `config` is a QuantizeConfig.
`amax_bits` are the bits of a largest magnitude, and `global_scale` is 1 if there is none.

reference.py has the same operations in the same order. A codec is named as a constexpr before
it is passed on, as Triton 3.6 takes no bare object for an argument.

`config.element` and `config.scale` are the Codecs of the two formats, whose `low` and `high` are
the least and the largest value. `magnitude(x)` gives the int32 bits of |x|, and `as_float` turns
bits back into a float32. A rule says how a scale is rounded: see reference.py.
"""

import triton
import triton.language as tl

from dtype_bridge.tensors.kernels.triton_codec import (
    INFINITY,
    LARGEST,
    NAN,
    as_float,
    decode,
    encode,
    encode_float,
    fused_multiply_add,
    magnitude,
)


@triton.jit
def _divide(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    """Divides with correct rounding, which Triton's own operator does not."""
    return tl.math.div_rn(x, tl.full(x.shape, 1.0, tl.float32) * by)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Returns 1 / x, correctly rounded."""
    return _divide(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def divide_many(x: tl.tensor, scale: tl.tensor, may_overflow: tl.constexpr) -> tl.tensor:
    """Returns x / scale with only one division for each scale, and none for each value.

    The quotients encode to the same codes as those of a true division.

    A product with the rounded reciprocal and one step of refinement is the rounded quotient
    (Brisebarre, Muller and Raina, 2004), unless something underflows. To prevent that, a very small
    or large scale and its x are both multiplied by `lift`, a power of two.
    Pass `may_overflow` if x can be far larger than the scale: it is then clamped first.
    """
    is_tiny = tl.abs(scale) < 2.0**-50
    lift_unless_tiny = tl.where(tl.abs(scale) > 2.0**60, 2.0**-60, 1.0)
    lift = tl.where(is_tiny, 2.0**80, lift_unless_tiny)
    x = x * lift
    scale = scale * lift
    if may_overflow:  # 2^20 is past every low-precision format.
        bound = tl.abs(scale) * 2.0**20
        x = tl.clamp(x, -bound, bound, propagate_nan=tl.PropagateNan.ALL)
    inverse = reciprocal(scale)
    estimate = x * inverse
    # The refinement is estimate - (estimate * scale - x) * inverse. It negates by multiplying,
    # since Triton's minus sign subtracts from zero, which would lose the sign of a zero.
    excess = fused_multiply_add(estimate, scale, x * -1.0)
    return fused_multiply_add(excess, inverse * -1.0, estimate)


@triton.jit
def divide_by_e8m0(x: tl.tensor, code: tl.tensor, scale_codec: tl.constexpr) -> tl.tensor:
    """Divides by the scale 2^(code - 127), whose reciprocal has the code 254 - code."""
    return x * decode(254 - tl.minimum(code, 254), scale_codec)


@triton.jit
def scale_down(x: tl.tensor, scale: tl.tensor, global_scale: tl.tensor) -> tl.tensor:
    """Divides by the value of an 8-bit scale, and by the global scale."""
    # The reciprocal of a tiny global scale would overflow, so it and the values are raised first.
    lift = tl.where(global_scale < 2.0**-64, 2.0**64, 1.0)
    global_inverse = _divide(tl.full(scale.shape, 1.0, tl.float32), global_scale * lift)
    return x * lift * _divide(global_inverse, scale)


@triton.jit
def _at_least_subnormal(scale: tl.tensor) -> tl.tensor:
    """Returns |scale|, or the smallest positive float32, whose bits are 1, if that is zero."""
    return as_float(tl.maximum(magnitude(scale), 1))


@triton.jit
def global_scale_for(amax_bits: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Returns a tensor's global scale, given the float32 bits of its largest magnitude.

    That is the magnitude over `config.reach`, the largest element times the largest block scale.
    A tensor of zeros gets 1.
    """
    scale = _at_least_subnormal(_divide(as_float(amax_bits), config.reach))
    return tl.where(amax_bits == 0, 1.0, scale)


@triton.jit
def float32_scale(
    below: tl.tensor, above: tl.tensor, affine: tl.constexpr, config: tl.constexpr
) -> tl.tensor:
    """Returns the scales of blocks, given the bits of how far they reach below and above zero.

    With `affine` there are zero points, and the whole range is mapped onto the element's. Otherwise
    the largest magnitude is mapped to the largest element. A block of zeros gets 1, and one with
    NaN or infinity gets NaN.
    """
    amax_bits = tl.maximum(below, above)
    if affine:
        # `spare` is 1 if a step is kept free so that rounding the zero point clips nothing, else 0.
        step_count: tl.constexpr = config.element.high - config.element.low - config.spare
        span = as_float(above) + as_float(below)
        # This is span / step_count too, but it stays finite where `span` overflows float32.
        divided_first = _divide(as_float(above), step_count) + _divide(as_float(below), step_count)
        scale = tl.where(magnitude(span) == INFINITY, divided_first, _divide(span, step_count))
    else:
        scale = _divide(as_float(amax_bits), config.element.high)
    scale = tl.where(amax_bits == 0, 1.0, _at_least_subnormal(scale))
    return tl.where(amax_bits >= INFINITY, as_float(tl.full((), NAN, tl.int32)), scale)


@triton.jit
def zero_point_code(below: tl.tensor, scale: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Returns the codes of the zero points under which each block's minimum gets the least code.

    `below` is the float32 bits of how far each block reaches below zero.
    """
    element_codec: tl.constexpr = config.element
    # Half of any spare step goes below the block's range, and half above it.
    steps_below_zero = _divide(as_float(below), scale) + 0.5 * config.spare
    least_element = tl.zeros(scale.shape, tl.float32) + config.element.low
    # `encode` adds its second argument, so this is round(steps_below_zero) + the least element.
    return encode(steps_below_zero, least_element, element_codec)


@triton.jit
def _squared_error(
    x: tl.tensor, code: tl.tensor, global_scale: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns, in float64, each row's squared error under the scale that has this code."""
    element_codec: tl.constexpr = config.element
    scale_codec: tl.constexpr = config.scale
    scale = decode(code, scale_codec)
    # x is quantized with zero points of 0, and dequantized. A product that overflows saturates.
    element_codes = encode(scale_down(x, scale, global_scale), tl.zeros_like(x), element_codec)
    # Rounding keeps the sign, so magnitudes are compared. LARGEST is float32's largest, as bits.
    element_magnitudes = as_float(magnitude(decode(element_codes, element_codec)))
    restored_bits = tl.minimum(magnitude(element_magnitudes * scale * global_scale), LARGEST)
    difference = (as_float(restored_bits) - as_float(magnitude(x))).to(tl.float64)
    return tl.sum(difference * difference, 1, keep_dims=True)


@triton.jit
def _search_scale_code(
    x: tl.tensor, default_code: tl.tensor, global_scale: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Tries the scale codes around `default_code`, and returns the one with the least error."""
    # E8M0 tries the code below. Other formats try 2 below and 6 above, but never their zero.
    first_offset: tl.constexpr = -2 if config.scale.has_zero else -1
    end_offset: tl.constexpr = 7 if config.scale.has_zero else 0
    lowest_code: tl.constexpr = 1 if config.scale.has_zero else 0
    best_code = default_code
    best_error = _squared_error(x, default_code, global_scale, config)
    for offset in tl.static_range(first_offset, end_offset):
        if offset != 0:
            code = tl.minimum(tl.maximum(default_code + offset, lowest_code), config.scale.max_code)
            error = _squared_error(x, code, global_scale, config)
            # The margin keeps ties, and the order of summation, from deciding.
            is_better = error < best_error * (1 - 2.0**-16)
            best_code = tl.where(is_better, code, best_code)
            best_error = tl.where(is_better, error, best_error)
    return best_code


@triton.jit
def scale_code(
    x: tl.tensor, amax_bits: tl.tensor, global_scale: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns the codes of 8-bit scales by the config's rule. Only "search" reads `x`.

    The ideal scale maps a block's largest magnitude to the largest element. "nearest" and "up"
    round it, and "search" also tries its neighbours. "floor" and "even" use only exponents. A block
    of zeros gets the smallest normal scale, and one with NaN or infinity the code of NaN.
    """
    scale_codec: tl.constexpr = config.scale
    unrounded_scale = _divide(as_float(amax_bits), config.element.high)
    if config.scale.has_zero:  # It is not E8M0.
        ideal_scale = _divide(unrounded_scale, global_scale)
        code = tl.maximum(encode_float(ideal_scale, scale_codec), 1)  # Code 0 would divide by zero.
        if config.rule == "up":
            is_too_small = decode(code, scale_codec) < ideal_scale
            code = tl.minimum(code + is_too_small.to(tl.int32), config.scale.max_code)
        # `shift` is how many fewer mantissa bits a format has than float32's 23.
        smallest_normal_code: tl.constexpr = 1 << (23 - config.scale.shift)
        code = tl.where(amax_bits == 0, smallest_normal_code, code)
    elif config.rule == "floor" or config.rule == "even":
        # The scale is 2 ** (the exponent of the largest magnitude - that of the largest element).
        bits = tl.minimum(amax_bits, INFINITY)
        if config.rule == "even":  # Adding half of the element's last place rounds to it.
            bits += 1 << (config.element.shift - 1)
        # float32's exponent has the same bias as E8M0.
        exponent = (bits >> 23) - config.element.top_exponent
        code = tl.minimum(tl.maximum(exponent, 0), config.scale.max_code)
    else:
        code = encode_float(unrounded_scale, scale_codec)  # This rounds up to a power of two.
    if config.rule == "search":
        code = _search_scale_code(x, code, global_scale, config)
    return tl.where(amax_bits >= INFINITY, config.scale.nan_code, code)


@triton.jit
def _in_packs(codes: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Joins each `config.pack` codes into one integer: the 4-bit codes 0x1, 0x2 give 0x21."""
    fields = tl.reshape(codes, (config.pieces, config.size // config.pack, config.pack))
    fields = fields.to(tl.int64 if config.pack_bytes > 3 else tl.int32)
    shifts = tl.arange(0, config.pack) * config.bits
    return tl.sum(fields << shifts[None, None, :], 2)


@triton.jit
def packed_codes(
    x: tl.tensor, zero_point: tl.tensor, mask: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns the codes of scaled values, a pack in each word. `mask` is False in the padding.

    A pack is the fewest codes that fill whole bytes. `config.convert` is the PTX of the GPU's own
    conversion, or empty to convert in software.
    """
    element_codec: tl.constexpr = config.element
    convert: tl.constexpr = config.convert
    # Padding may share a byte with real codes, so it gets the value whose code is zero. A flat
    # config has no padding, and ignores `mask`.
    if not config.flat and config.pack > 1:
        x = tl.where(mask, x, 0.0 - zero_point)
    # In both calls, the string gives the PTX's operands: one 32-bit result, and the floats that it
    # converts. `True, 4` say that it has no side effects, and makes 4 bytes at a time.
    if config.convert != "" and config.bits == 4:  # This instruction packs the codes as well.
        # The even values go to the low halves of the bytes, and the odd ones to the high halves.
        pairs = tl.split(tl.reshape(x, (config.pieces, config.size // 2, 2)))
        codes = tl.inline_asm_elementwise(convert, "=r,f,f,f,f,f,f,f,f", pairs, tl.uint8, True, 4)
    else:
        if config.convert != "":
            codes = tl.inline_asm_elementwise(convert, "=r,f,f,f,f", [x], tl.uint8, True, 4)
        else:
            # If the scale was found from x, a NaN has made that scale NaN, and the caller clears
            # the block's codes. So `encode` has to handle NaN only under the other two rules.
            may_be_nan: tl.constexpr = config.rule == "none" or config.rule == "given"
            codes = encode(x, zero_point, element_codec, may_be_nan)
        if config.pack > 1:
            codes = _in_packs(codes, config)
    return codes
