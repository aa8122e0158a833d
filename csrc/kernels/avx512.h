// The innermost loops again, for registers twice as wide. Each takes 32 ordinary values, with the
// arithmetic of codec.h, or declines and leaves them to it.
#pragma once

#ifdef __AVX512BW__

#include "codec.h"
#include "wide.h"

namespace dtype_bridge {
namespace {

using Floats16 = float __attribute__((vector_size(64)));
using Ints16 = int32_t __attribute__((vector_size(64)));
using Uints16 = uint32_t __attribute__((vector_size(64)));
using Shorts32 = int16_t __attribute__((vector_size(64)));

INLINE Ints16 splat16(int32_t x) { return Ints16{} + x; }
INLINE Floats16 splat16(float x) { return _mm512_set1_ps(x); }

INLINE Floats16 load16(Float32, const char* p) { return read<Floats16>(p); }
INLINE Floats16 load16(Float16, const char* p) {
  return _mm512_maskz_cvtph_ps(-1, read<__m256i>(p));
}
INLINE Floats16 load16(BFloat16, const char* p) {
  return Floats16(Uints16(_mm512_maskz_cvtepu16_epi32(-1, read<__m256i>(p))) << 16);
}

INLINE void store16(Float32, char* p, Floats16 x) { write(p, x); }
INLINE void store16(Float16, char* p, Floats16 x) { write(p, _mm512_maskz_cvtps_ph(-1, x, 0)); }
INLINE void store16(BFloat16, char* p, Floats16 x) {
  const Uints16 bits = Uints16(x), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  write(p, _mm512_maskz_cvtepi32_epi16(-1, __m512i(rounded)));
}

// `scaled(x, half)` applies the scale of the first or the second sixteen.
template <class Wide, bool kFloat, class Scaled>
INLINE bool encode_wider(const Codec& codec, const char* p, float zero_point, Scaled scaled,
                         uint8_t* codes) {
  const Ints16 top = splat16(as<int32_t>(codec.max));
  const Ints16 lowest = splat16(as<int32_t>(codec.smallest_normal));
  const Ints16 ordinary = kFloat && codec.overflow_code ? top : splat16(kInfinity);
  Ints16 largest = {};
  for (int half = 0; half < 2; ++half) {
    const Floats16 x = scaled(load16(Wide{}, p + 16 * half * Wide::kSize), half);
    const Ints16 size = Ints16(x) & kMagnitude;
    largest = greatest(largest, size);
    Ints16 code;
    if constexpr (kFloat) {
      const Ints16 inside = least(size, top), exponent = greatest(inside & kInfinity, lowest);
      const Ints16 magic = exponent + (codec.shift << 23);
      code = Ints16(Floats16(inside) + Floats16(magic)) - magic;
      code += (exponent - lowest) >> splat16(codec.shift);
      code |= Ints16(x) >> 31 & (code > 0 ? splat16(codec.sign) : splat16(codec.zero_sign));
    } else {
      const Floats16 low = splat16(codec.min - zero_point), high = splat16(codec.max - zero_point);
      code = Ints16(least(high, greatest(low, x)) + kRounder);
      code = (code - (as<int32_t>(kRounder) - int32_t(zero_point))) & codec.mask;
    }
    write(codes + 16 * half, _mm512_maskz_cvtepi32_epi8(-1, __m512i(code)));
  }
  return !_mm512_cmpgt_epi32_mask(__m512i(largest), __m512i(ordinary));
}

template <class Wide, bool kFloat>
INLINE void decode_wider(const Codec& codec, const uint8_t* codes, float scale, float zero_point,
                         float global_scale, char* values) {
  const Ints16 code = Ints16(_mm512_maskz_cvtepu8_epi32(-1, read<__m128i>(codes)));
  Floats16 x;
  if constexpr (kFloat) {
    const Ints16 moved = (code & codec.magnitudes) << splat16(codec.shift);
    const Floats16 normal = Floats16(moved + codec.rebias);
    const Floats16 size = least(normal, normal + normal - codec.smallest_normal);
    x = Floats16(Uints16(size) | Uints16(code & codec.sign) << Uints16(splat16(codec.sign_shift)));
  } else {
    const Ints16 number = ((code & codec.mask) ^ codec.sign) - codec.sign;
    x = __builtin_convertvector(number, Floats16) - zero_point;
  }
  store16(Wide{}, values, x * scale * global_scale);
}

// One step of `encode_by_exponent`, for 32 values under one scale.
template <int kMantissa>
INLINE __m256i encode_wider_by_exponent(const Codec& codec, const char* p, int16_t step) {
  constexpr int kDropped = 14 - kMantissa;
  constexpr int16_t kUnderHalf = (1 << (kDropped - 1)) - 1;
  const __m512i given = read<__m512i>(p);
  const __m512i lowest = _mm512_set1_epi16(int16_t(as<int32_t>(codec.smallest_normal) >> 23));
  const __m512i moved =
      _mm512_adds_epi16(__m512i(Shorts32(given) & 0x7FFF), _mm512_set1_epi16(step));
  const Shorts32 top = Shorts32{} + int16_t(as<int32_t>(codec.max) >> 16);
  const Shorts32 size = greatest(least(Shorts32(moved), top), Shorts32{});
  const __m512i exponent = __m512i(size >> 7), significand = __m512i(((size & 0x7F) | 0x80) << 7);
  const Shorts32 exact =
      Shorts32(_mm512_srlv_epi16(significand, _mm512_subs_epu16(lowest, exponent)));
  const __m512i rounded =
      _mm512_add_epi16(__m512i(exact), __m512i((exact >> kDropped & 1) + kUnderHalf));
  Shorts32 code = Shorts32(_mm512_srli_epi16(rounded, kDropped));
  code += Shorts32(_mm512_subs_epu16(exponent, lowest)) << kMantissa;
  const Shorts32 sign = Shorts32{} + int16_t(codec.sign),
                 zero = Shorts32{} + int16_t(codec.zero_sign);
  return _mm512_maskz_cvtepi16_epi8(
      -1, __m512i(code | (Shorts32(given) >> 15 & (code > 0 ? sign : zero))));
}

}  // namespace
}  // namespace dtype_bridge

#endif
