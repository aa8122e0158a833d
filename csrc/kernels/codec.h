// Float32 to and from the codes of any format of 8 bits or fewer, driven by the format's record.
// dtype_bridge/tensors/kernels/codec.py says the same in torch operations.
#pragma once

#include "dtype_bridge/data_type.h"
#include "lanes.h"

namespace dtype_bridge {
namespace {

// Adding this to a small float leaves its nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

struct Codec {
  bool is_float, has_zero;
  int shift;           // The mantissa bits that float32 has and the format lacks.
  int32_t mask;        // Of a whole code.
  int32_t sign;        // The sign bit, or 0.
  int32_t zero_sign;   // What negative zero keeps of it.
  int32_t magnitudes;  // The mask of exponent and mantissa.
  int32_t max_code, nan_code, infinity_code;
  int32_t overflow_code;  // 0 if overflow saturates.
  int32_t rebias;
  int sign_shift;
  float min, max, smallest_normal;

  Codec(const Format& f, bool saturate)
      : is_float(f.is_float()),
        has_zero(f.has_zero()),
        shift(23 - f.mantissa_bits),
        mask((1 << f.bits) - 1),
        sign(f.is_signed << (f.bits - 1)),
        zero_sign(f.specials == Specials::SignNan ? 0 : sign),
        magnitudes((1 << (f.exponent_bits + f.mantissa_bits)) - 1),
        max_code(int32_t(f.max_code())),
        nan_code(f.specials == Specials::SignNan ? sign : magnitudes),
        infinity_code(f.has_infinity() ? max_code + 1 : -1),
        overflow_code(saturate || !f.has_nan() ? 0 : max_code + 1),
        rebias((127 - f.bias) << 23),
        sign_shift(32 - f.bits),
        min(float(f.min())),
        max(float(f.max())),
        smallest_normal(float(f.smallest_normal())) {}

  // The power of two whose last place is the format's spacing at this magnitude.
  INLINE Ints exponent_of(Ints size) const {
    return greatest(size & kInfinity, splat(as<int32_t>(smallest_normal)));
  }

  // The code of a magnitude, rounded to nearest even by one float addition.
  INLINE Ints round_magnitude(Ints size) const {
    const Ints exponent = exponent_of(size), magic = exponent + (shift << 23);
    const Ints steps = Ints(Floats(size) + Floats(magic)) - magic;
    return steps + ((exponent - as<int32_t>(smallest_normal)) >> shift);
  }

  INLINE Ints encode_integer(Floats x, float zero_point) const {
    const Floats inside = clamp(x, splat(min - zero_point), splat(max - zero_point));
    const Ints code = Ints(inside + kRounder) - (as<int32_t>(kRounder) - int32_t(zero_point));
    return select(x == x, code, splat(int32_t(zero_point)));
  }

  // Any float to a float format.
  INLINE Ints encode_float(Floats x) const {
    const Ints size = magnitude(x);
    Ints code;
    if (has_zero) {
      code = round_magnitude(least(size, splat(as<int32_t>(2 * max))));
    } else {  // Powers of two round up. The smallest of them is a float32 subnormal.
      code = (least(size, splat(kInfinity)) + 0x7FFFFF) >> 23;
      code = select(size > as<int32_t>(smallest_normal), code, Ints{});
    }
    code = least(code, splat(overflow_code ? overflow_code : max_code));
    code |= (Ints(x) >> 31) & select(code == 0, splat(zero_sign), splat(sign));
    return select(size > kInfinity, splat(nan_code), code);
  }

  // 32 values to 32 bytes.
  template <bool kFloat>
  INLINE Bytes encode(const Floats x[4], float zero_point) const {
    Ints codes[4], signs[4];
    if constexpr (kFloat) {
      if (__builtin_expect(sign, 1)) {  // E8M0 has none, and would overflow `round_magnitude`.
        const Ints top = splat(as<int32_t>(max));
        Ints largest = {};
        for (int i = 0; i < 4; ++i) {
          largest = greatest(largest, magnitude(x[i]));
          codes[i] = round_magnitude(least(magnitude(x[i]), top));
          signs[i] = Ints(x[i]);
        }
        const Ints ordinary = overflow_code ? top : splat(kInfinity);
        if (__builtin_expect(!Lanes::any(largest > ordinary), 1)) {
          const Bytes bytes = Lanes::narrow(codes);
          const Bytes kept = ((bytes > 0) | int8_t(zero_sign)) & int8_t(sign);
          return Lanes::in_order(bytes | ((Lanes::narrow(signs) < 0) & kept));
        }
      }
      for (int i = 0; i < 4; ++i) codes[i] = encode_float(x[i]);
    } else {
      for (int i = 0; i < 4; ++i) codes[i] = encode_integer(x[i], zero_point);
    }
    for (int i = 0; i < 4; ++i) codes[i] = Ints(Uints(codes[i]) << 24) >> 24;
    return Lanes::in_order(Lanes::narrow(codes)) & int8_t(mask);
  }

  // The magnitude of the value that `x` saturates and rounds to, in a signed format.
  INLINE Floats nearest_magnitude(Floats x) const {
    const Floats limit = is_float ? splat(max) : select(x < 0, splat(-min), splat(max));
    const Ints size = least(magnitude(x), Ints(limit));
    const Floats magic = is_float ? Floats(exponent_of(size) + (shift << 23)) : splat(kRounder);
    return Floats(size) + magic - magic;
  }

  INLINE Floats decode_integer(Ints code) const {
    return convert<Floats>(((code & mask) ^ sign) - sign);
  }

  // Right for the finite codes of a float format that has a zero.
  INLINE Floats decode_finite(Ints code) const {
    const Floats normal = Floats(((code & magnitudes) << shift) + rebias);
    const Floats size = least(normal, normal + normal - smallest_normal);
    return Floats(Uints(size) | Uints(code & sign) << sign_shift);
  }

  INLINE bool all_finite(Bytes codes) const {
    const Bytes large = (codes & int8_t(magnitudes)) > int8_t(max_code);
    const Bytes signed_nan = (codes == int8_t(sign)) & int8_t(sign ^ zero_sign);
    return sign && !Lanes::any(Ints(large | signed_nan) != 0);
  }

  INLINE Floats decode(Ints code) const {
    if (!is_float) return decode_integer(code);
    const Ints size = code & magnitudes;
    Ints bits = has_zero ? Ints(decode_finite(code))
                         : greatest(size << 23, splat(as<int32_t>(smallest_normal)));
    bits = select(size == infinity_code, (bits & ~kMagnitude) | kInfinity, bits);
    Ints is_nan = (size > max_code) & (size != infinity_code);
    if (zero_sign != sign) is_nan |= code == sign;
    return Floats(select(is_nan, splat(kNan), bits));
  }
};

}  // namespace
}  // namespace dtype_bridge
