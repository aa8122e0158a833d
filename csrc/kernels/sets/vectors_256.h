// Vectors of eight lanes in AVX2's registers.
#pragma once

#include <immintrin.h>

#include "kernels/scalars.h"

namespace dtype_bridge {
namespace {

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Uints = uint32_t __attribute__((vector_size(32)));
using Shorts = int16_t __attribute__((vector_size(32)));
using Bytes = int8_t __attribute__((vector_size(32)));

template <class Mask, class T>
INLINE T select(Mask mask, T yes, T no) {
  return mask ? yes : no;
}

INLINE Ints least(Ints a, Ints b) { return Ints(_mm256_min_epi32(__m256i(a), __m256i(b))); }
INLINE Ints greatest(Ints a, Ints b) { return Ints(_mm256_max_epi32(__m256i(a), __m256i(b))); }
INLINE Shorts greatest(Shorts a, Shorts b) {
  return Shorts(_mm256_max_epi16(__m256i(a), __m256i(b)));
}

// Each lane's value in another type.
template <class To, class From>
INLINE To convert(From x) {
  return __builtin_convertvector(x, To);
}

struct Lanes {
  static INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
  static INLINE Ints load_bytes(const void* p) {
    return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(p)));
  }
  static INLINE Ints load_shorts(const void* p) {
    return Ints(_mm256_cvtepu16_epi32(read<__m128i>(p)));
  }
  static INLINE Floats load_halves(const void* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
  static INLINE void store_halves(void* p, Floats x) { write(p, _mm256_cvtps_ph(x, 0)); }

  static INLINE void store_shorts(void* p, Ints x) {
    const __m256i v = __m256i(x);
    write(p, _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
  }

  // Narrows 32 lanes with signed saturation, in an order that `in_order` mends.
  static INLINE Bytes narrow(const Ints x[4]) {
    return Bytes(_mm256_packs_epi16(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])),
                                    _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3]))));
  }

  static INLINE Bytes in_order(Bytes x) {
    return Bytes(
        _mm256_permutevar8x32_epi32(__m256i(x), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  static INLINE EightShorts greater_half(Shorts x) {
    const __m256i v = __m256i(x);
    return EightShorts(_mm_max_epi16(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
  }

  static INLINE void transpose(Floats x[8]) {
    __m256 pairs[8], quads[8];
    for (int i = 0; i < 8; i += 2) {
      pairs[i] = _mm256_unpacklo_ps(x[i], x[i + 1]);
      pairs[i + 1] = _mm256_unpackhi_ps(x[i], x[i + 1]);
    }
    for (int i = 0; i < 4; ++i) {
      const int first = i / 2 * 4 + i % 2;
      quads[2 * i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
      quads[2 * i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
    }
    for (int i = 0; i < 4; ++i) {
      x[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      x[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
  }

  // Lane i of the result is the greatest lane of x[i].
  static INLINE Ints greatest_of_each(const Ints x[8]) {
    Ints pairs[4], quads[2];
    for (int i = 0; i < 4; ++i) {
      const __m256i a = __m256i(x[2 * i]), b = __m256i(x[2 * i + 1]);
      pairs[i] = greatest(Ints(_mm256_unpacklo_epi32(a, b)), Ints(_mm256_unpackhi_epi32(a, b)));
    }
    for (int i = 0; i < 2; ++i) {
      const __m256i a = __m256i(pairs[2 * i]), b = __m256i(pairs[2 * i + 1]);
      quads[i] = greatest(Ints(_mm256_unpacklo_epi64(a, b)), Ints(_mm256_unpackhi_epi64(a, b)));
    }
    const __m256i a = __m256i(quads[0]), b = __m256i(quads[1]);
    return greatest(Ints(_mm256_permute2x128_si256(a, b, 0x20)),
                    Ints(_mm256_permute2x128_si256(a, b, 0x31)));
  }
};

}  // namespace
}  // namespace dtype_bridge
