// Vectors of eight lanes, and the few operations on them that depend on the instruction set.
//
// The kernels' headers keep everything in an unnamed namespace and use no standard templates:
// the linker could otherwise hand the AVX2 copy of a function to the portable kernels.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace dtype_bridge {
namespace {

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Uints = uint32_t __attribute__((vector_size(32)));
using Bytes = int8_t __attribute__((vector_size(32)));
using Shorts = int16_t __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));
using EightShorts = uint16_t __attribute__((vector_size(16)));
using EightBytes = uint8_t __attribute__((vector_size(8)));

constexpr int32_t kMagnitude = 0x7FFFFFFF, kInfinity = 0x7F800000, kNan = 0x7FC00000;
constexpr float kLargest = 0x1.fffffep127f;

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

// Into the second level of cache, or with 3 the first. The address need not be in any array.
template <int kLocality = 2>
INLINE void prefetch(const void* from, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + bytes), 0, kLocality);
}

// Both return `b` when either is NaN.
template <class T>
INLINE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T greatest(T a, T b) {
  return a > b ? a : b;
}

INLINE Floats splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }
INLINE Ints splat(int32_t x) { return Ints{x, x, x, x, x, x, x, x}; }
INLINE Ints magnitude(Floats x) { return Ints(x) & kMagnitude; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Keeps NaN.
INLINE Floats clamp(Floats x, Floats low, Floats high) { return least(high, greatest(low, x)); }

#ifdef __AVX2__

INLINE Ints least(Ints a, Ints b) { return Ints(_mm256_min_epi32(__m256i(a), __m256i(b))); }
INLINE Ints greatest(Ints a, Ints b) { return Ints(_mm256_max_epi32(__m256i(a), __m256i(b))); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
INLINE Ints load_bytes(const void* p) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(p))); }
INLINE Ints load_shorts(const void* p) { return Ints(_mm256_cvtepu16_epi32(read<__m128i>(p))); }
INLINE Floats load_halves(const void* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE void store_halves(void* p, Floats x) { write(p, _mm256_cvtps_ph(x, 0)); }

INLINE void store_shorts(void* p, Ints x) {
  const __m256i v = __m256i(x);
  write(p, _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
}

// Narrows 32 lanes with signed saturation, in an order that `in_order` mends.
INLINE Bytes narrow(const Ints x[4]) {
  return Bytes(_mm256_packs_epi16(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])),
                                  _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3]))));
}

INLINE Bytes in_order(Bytes x) {
  return Bytes(_mm256_permutevar8x32_epi32(__m256i(x), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// Lane i of the result is the greatest lane of x[i].
INLINE Ints greatest_of_each(const Ints x[8]) {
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

#else

INLINE bool any(Ints mask) {
  int32_t all = 0;
  for (int i = 0; i < 8; ++i) all |= mask[i];
  return all;
}

INLINE Ints load_bytes(const void* p) { return __builtin_convertvector(read<EightBytes>(p), Ints); }

INLINE Ints load_shorts(const void* p) {
  return __builtin_convertvector(read<EightShorts>(p), Ints);
}

INLINE void store_shorts(void* p, Ints x) { write(p, __builtin_convertvector(x, EightShorts)); }

INLINE Floats load_halves(const void* p) {
  const Uints half = Uints(load_shorts(p)), bits = (half & 0x7FFF) << 13;
  const Floats normal = Floats(bits + (112 << 23));
  const Uints finite = Uints(least(normal, normal + normal - 0x1p-14f));
  return Floats((bits >= (31 << 23) ? bits | kInfinity : finite) | (half & 0x8000) << 16);
}

INLINE void store_halves(void* p, Floats x) {
  const Ints size = least(magnitude(x), splat(as<int32_t>(65536.0f)));
  const Ints exponent = greatest(size & kInfinity, splat(113 << 23));
  const Ints magic = exponent + (13 << 23);
  const Ints code = Ints(Floats(size) + Floats(magic)) - magic + ((exponent - (113 << 23)) >> 13);
  store_shorts(p, magnitude(x) > kInfinity ? splat(0x7E00) : code | (Ints(x) >> 16 & 0x8000));
}

INLINE Bytes narrow(const Ints x[4]) {
  Bytes bytes;
  for (int i = 0; i < 32; ++i) bytes[i] = int8_t(least(127, greatest(-128, x[i / 8][i % 8])));
  return bytes;
}

INLINE Bytes in_order(Bytes x) { return x; }

INLINE Ints greatest_of_each(const Ints x[8]) {
  Ints result = {};
  for (int i = 0; i < 64; ++i) result[i / 8] = greatest<int32_t>(result[i / 8], x[i / 8][i % 8]);
  return result;
}

#endif

INLINE int32_t greatest_lane(Ints x) {
  int32_t result = x[0];
  for (int i = 1; i < 8; ++i) result = greatest<int32_t>(result, x[i]);
  return result;
}

}  // namespace
}  // namespace dtype_bridge
