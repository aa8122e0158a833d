// Packed codes to vectors of float32, in registers, for the weight-only product.
//
// A decoder turns kBytes bytes into kVectors vectors, and may read up to kReach bytes to do so.
// Each lane holds kRun consecutive values in as many vectors, so that a lane has one scale
// throughout a step. The values come out divided by `gain`, a power of two.
#pragma once

#include "codec.h"
#include "packing.h"

namespace dtype_bridge {
namespace {

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // That of SSE2 and of NEON.
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Words = int32_t __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512BW__)
INLINE Vector fused(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vector pick(Vector x, Words at) { return _mm512_maskz_permutexvar_ps(-1, __m512i(at), x); }
INLINE Vector broadcast(float x) { return _mm512_set1_ps(x); }
#elif defined(__AVX2__)
INLINE Vector fused(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vector pick(Vector x, Words at) { return _mm256_permutevar8x32_ps(x, __m256i(at)); }
INLINE Vector broadcast(float x) { return splat(x); }
#else
INLINE Vector fused(Vector a, Vector b, Vector c) { return a * b + c; }
INLINE Vector broadcast(float x) { return Vector{x, x, x, x}; }
INLINE Vector pick(Vector x, Words at) { return Vector{x[at[0]], x[at[1]], x[at[2]], x[at[3]]}; }
#endif

INLINE float sum_of(Vector x) {
  using Four = float __attribute__((vector_size(16)));
  Four four = read<Four>(&x);
  for (int i = 1; i < kLanes / 4; ++i) four += read<Four>(reinterpret_cast<float*>(&x) + 4 * i);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Any 4-bit format, by a table of its sixteen values.
struct Nibbles {
  static constexpr int kVectors = kLanes == 4 ? 4 : 8, kRun = kLanes == 4 ? 1 : 8;
  static constexpr int kBytes = kVectors * kLanes / 2, kReach = kBytes;
  static constexpr bool kHidesNan = false, kMayBeAffine = true;
  static constexpr float gain = 1;

  explicit Nibbles(const Format& format) {
    const Codec codec(format, true);
    float values[16];
    write(values, codec.decode(Ints{0, 1, 2, 3, 4, 5, 6, 7}));
    write(values + 8, codec.decode(Ints{8, 9, 10, 11, 12, 13, 14, 15}));
#if defined(__AVX2__) && !defined(__AVX512BW__)
    for (int i = 0; i < 32; ++i) {  // Each value is a bfloat16.
      high[i] = int8_t(as<uint32_t>(values[i % 16]) >> 24);
      low[i] = int8_t(as<uint32_t>(values[i % 16]) >> 16);
    }
#elif defined(__AVX512BW__)
    std::memcpy(&table, values, sizeof values);
#else
    for (int i = 0; i < 256; ++i) table[i][0] = values[i % 16], table[i][1] = values[i / 16];
#endif
  }

#if defined(__AVX512BW__)
  Vector table;
  INLINE void decode(const uint8_t* p, Vector* out) const {
    const Words words = read<Words>(p);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) out[i] = pick(table, words >> 4 * i);
  }
#elif defined(__AVX2__)
  Bytes high, low;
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
#else
  float table[256][2];  // Both values of a byte.
  INLINE void decode(const uint8_t* p, Vector* out) const {
    using Pairs = double __attribute__((vector_size(16)));
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      out[i] = Vector(Pairs{read<double>(table[p[2 * i]]), read<double>(table[p[2 * i + 1]])});
    }
  }
#endif
};

template <bool kSigned>
struct Integers {
  static constexpr int kVectors = 32 / kLanes, kRun = 1, kBytes = 32, kReach = 32;
  static constexpr bool kHidesNan = false, kMayBeAffine = true;
  static constexpr float gain = 1;

  explicit Integers(const Format&) {}

  INLINE void decode(const uint8_t* p, Vector* out) const {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i, p += kLanes) {
#if defined(__AVX512BW__)
      const Words words = Words(kSigned ? _mm512_maskz_cvtepi8_epi32(-1, read<__m128i>(p))
                                        : _mm512_maskz_cvtepu8_epi32(-1, read<__m128i>(p)));
#elif defined(__AVX2__)
      const Words words = kSigned ? Words(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))) : load_bytes(p);
#else
      const auto at = [&](int lane) { return kSigned ? int(int8_t(p[lane])) : p[lane]; };
      const Words words = {at(0), at(1), at(2), at(3)};
#endif
      out[i] = __builtin_convertvector(words, Vector);
    }
  }
};

// Floats of 6 or 8 bits, with at most 5 for the exponent. Their fields are moved to where float16
// has them, and the processor's conversion does the rest, subnormals included.
template <int kBits>
struct SmallFloats {
  static constexpr int kVectors = 32 / kLanes, kRun = 1, kBytes = 4 * kBits;
  static constexpr int kReach = kBytes / 2 + 16;
  static constexpr bool kMayBeAffine = false;

#ifdef __AVX2__
  // e4m3fn's NaN becomes a finite float16, so the kernel has to look for it.
  static constexpr bool kHidesNan = kBits == 8;
  float gain;
  int16_t mask, multiplier;
  int shift;

  explicit SmallFloats(const Format& f)
      : gain(float(1 << (15 - f.bias))),
        mask(int16_t(0x8000 | ((1 << (kBits - 1)) - 1) << (10 - f.mantissa_bits))),
        multiplier(int16_t(1 << (10 - f.mantissa_bits))),
        shift(5 - f.exponent_bits) {}

  INLINE __m256i halves(const uint8_t* p) const {
    if constexpr (kBits == 8) {  // Extending the sign brings it to the top.
      return __m256i(Shorts(_mm256_cvtepi8_epi16(read<__m128i>(p))) * multiplier & mask);
    }
    const __m256i windows = _mm256_setr_epi8(0, 1, 0, 1, 1, 2, 2, 3, 3, 4, 3, 4, 4, 5, 5, 6,  //
                                             6, 7, 6, 7, 7, 8, 8, 9, 9, 10, 9, 10, 10, 11, 11, 12);
    const __m256i raise = _mm256_set1_epi64x(0x0100004000100400);  // To the top of each window.
    const __m256i bytes = _mm256_broadcastsi128_si256(read<__m128i>(p));
    const __m256i codes = _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes, windows), raise);
    return __m256i(Shorts(_mm256_sra_epi16(codes, _mm_cvtsi32_si128(shift))) & mask);
  }

  INLINE void decode(const uint8_t* p, Vector* out) const {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const __m256i sixteen = halves(p + i * kBytes / 2);
#ifdef __AVX512BW__
      out[i] = _mm512_maskz_cvtph_ps(-1, sixteen);
#else
      out[2 * i] = _mm256_cvtph_ps(_mm256_castsi256_si128(sixteen));
      out[2 * i + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(sixteen, 1));
#endif
    }
  }
#else
  static constexpr bool kHidesNan = false;
  static constexpr float gain = 1;
  float table[1 << kBits];

  explicit SmallFloats(const Format& format) {
    const Codec codec(format, true);
    for (int i = 0; i < 1 << kBits; i += 8)
      write(table + i, codec.decode(Ints{0, 1, 2, 3, 4, 5, 6, 7} + i));
  }

  INLINE void decode(const uint8_t* p, Vector* out) const {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const uint32_t codes = read<uint32_t>(p + i * kBits / 2);
      const auto at = [&](int lane) { return table[codes >> lane * kBits & ((1 << kBits) - 1)]; };
      out[i] = Vector{at(0), at(1), at(2), at(3)};
    }
  }
#endif
};

template <class Decoder>
struct Tag {
  using Type = Decoder;
};

// Calls `function` with the tag of the format's decoder. Returns false if it has none.
template <class Function>
INLINE bool with_decoder(const Format& format, Function function) {
  const DataType type = format.type;
  if (format.bits == 4) return function(Tag<Nibbles>{});
  if (type == DataType::INT8) return function(Tag<Integers<true>>{});
  if (type == DataType::UINT8) return function(Tag<Integers<false>>{});
  if (format.bits == 6 && format.is_float()) return function(Tag<SmallFloats<6>>{});
  const bool fp8 = type == DataType::FLOAT8_E4M3FN || type == DataType::FLOAT8_E5M2;
  return fp8 && function(Tag<SmallFloats<8>>{});
}

}  // namespace
}  // namespace dtype_bridge
