// AVX2, from Haswell and Zen on.
// processors: x86_64|AMD64
// flags: -mavx2 -mf16c -mfma
#include "avx2_paths.h"

namespace dtype_bridge {
namespace {

constexpr int kRank = 1;
using FastPaths = Avx2Paths;

constexpr int kLanes = 8;
using Vector = Floats;
using Words = Ints;

INLINE Vector fused(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vector pick(Vector x, Words at) { return _mm256_permutevar8x32_ps(x, __m256i(at)); }
INLINE Vector broadcast(float x) { return splat(x); }

template <bool kSigned>
INLINE Words widen_bytes(const uint8_t* p) {
  return kSigned ? Words(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))) : Lanes::load_bytes(p);
}

struct NibbleLookup {
  static constexpr int kVectors = 8, kRun = 8;
  Bytes high, low;

  explicit NibbleLookup(const float values[16]) {
    for (int i = 0; i < 32; ++i) {  // Each value is a bfloat16.
      high[i] = int8_t(as<uint32_t>(values[i % 16]) >> 24);
      low[i] = int8_t(as<uint32_t>(values[i % 16]) >> 16);
    }
  }

  INLINE void decode(const uint8_t* p, Vector* out) const {
    // In this order, the unpacking below leaves each lane with its own four bytes.
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const Uints words =
        Uints(_mm256_shuffle_epi8(read<__m256i>(p), _mm256_set_m128i(order, order)));
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      const __m256i codes = __m256i(words >> 4 * odd & 0x0F0F0F0F);
      const __m256i top = _mm256_shuffle_epi8(__m256i(high), codes);
      const __m256i rest = _mm256_shuffle_epi8(__m256i(low), codes);
      const Uints first = Uints(_mm256_unpacklo_epi8(rest, top));
      const Uints second = Uints(_mm256_unpackhi_epi8(rest, top));
      out[odd] = Vector(first << 16), out[2 + odd] = Vector(first & 0xFFFF0000);
      out[4 + odd] = Vector(second << 16), out[6 + odd] = Vector(second & 0xFFFF0000);
    }
  }
};

template <int kBits>
struct SmallFloats : AsHalves<kBits> {
  using AsHalves<kBits>::AsHalves;
  static constexpr int kVectors = 4;

  INLINE void decode(const uint8_t* p, Vector* out) const {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const __m256i sixteen = this->halves(p + i * this->kBytes / 2);
      out[2 * i] = _mm256_cvtph_ps(_mm256_castsi256_si128(sixteen));
      out[2 * i + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(sixteen, 1));
    }
  }
};

// The instruction for bytes saturates, so 8-bit codes are multiplied in 16 bits.
struct Dots {
  using Code = int16_t;
  static constexpr bool kInputIsSigned = true;
  static constexpr int kPanelVectors = 2;
  static bool is_supported() { return true; }

  static INLINE Words add(Words sums, Words inputs, Words weights) {
    Words products;  // Given intrinsics, GCC multiplies ahead, and runs out of registers.
    asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(products)
        : "x"(inputs), "x"(weights));
    return sums;
  }

  static INLINE Words add_bytes(Words sums, Words weights, Words inputs) {
    const auto even = [](Words x) { return Words(Shorts(_mm256_slli_epi16(__m256i(x), 8)) >> 8); };
    const auto odd = [](Words x) { return Words(Shorts(x) >> 8); };
    return add(add(sums, even(inputs), even(weights)), odd(inputs), odd(weights));
  }

  static INLINE Words add_nibbles(Words sums, Words low, Words even, Words high, Words odd) {
    const __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(low), __m256i(even)),
                                           _mm256_maddubs_epi16(__m256i(high), __m256i(odd)));
    return add(sums, Words(pairs), Words(Shorts{} + 1));
  }
};

}  // namespace
}  // namespace dtype_bridge

#include "kernels/instruction_set.h"
