// AVX-512's intrinsics in terms of AVX2, so that its kernels are tested on processors that lack it.
// Only those that the kernels use are here, and a `maskz` mask must be all ones.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define EMULATES_AVX512

namespace emulated {

template <class Half>
struct Halves {
  Half low, high;
};

template <class T>
struct Lanes {
  static constexpr int kCount = 64 / sizeof(T);
  T at[kCount];
};

// The first bytes of a value as another type, with zeros after them.
template <class To, class From>
To bits(const From& from) {
  To to = {};
  std::memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <class Function>
__m512i by_halves(__m512i a, __m512i b, Function function) {
  const auto x = bits<Halves<__m256i>>(a), y = bits<Halves<__m256i>>(b);
  return bits<__m512i>(Halves<__m256i>{function(x.low, y.low), function(x.high, y.high)});
}

template <class Result, class T, class Function>
Result each_lane(Function function) {
  Lanes<T> result;
  for (int i = 0; i < result.kCount; ++i) result.at[i] = T(function(i));
  return bits<Result>(result);
}

template <class T, class Vector>
T lane(const Vector& x, int i) {
  return bits<Lanes<T>>(x).at[i % Lanes<T>::kCount];
}

template <class Result, class From, class To, class Vector>
Result converted(Vector x) {
  return each_lane<Result, To>([&](int i) { return lane<From>(x, i); });
}

template <class T, class Vector>
Vector permuted(__m512i indexes, Vector x) {
  return each_lane<Vector, T>([&](int i) { return lane<T>(x, lane<T>(indexes, i) & 15); });
}

inline __m512i dpbusd(__m512i sums, __m512i a, __m512i b) {
  const auto left = bits<Lanes<uint8_t>>(a);
  const auto right = bits<Lanes<int8_t>>(b);
  auto totals = bits<Lanes<uint32_t>>(sums);
  for (int i = 0; i < 64; ++i) totals.at[i / 4] += uint32_t(left.at[i] * right.at[i]);
  return bits<__m512i>(totals);
}

template <class T, class Vector>
uint64_t greater(Vector a, Vector b) {
  uint64_t mask = 0;
  for (unsigned i = 0; i < sizeof a / sizeof(T); ++i) {
    mask |= uint64_t{lane<T>(a, i) > lane<T>(b, i)} << i;
  }
  return mask;
}

template <class T>
__m512i repeated(T value) {
  return each_lane<__m512i, T>([&](int) { return value; });
}

inline __m512i broadcast_where(__m512i old, int mask, __m128i x) {
  return each_lane<__m512i, int32_t>(
      [&](int i) { return mask >> i & 1 ? lane<int32_t>(x, i % 4) : lane<int32_t>(old, i); });
}

inline __m512i shuffled_quarters(__m512i a, __m512i b, int order) {
  return each_lane<__m512i, int64_t>(
      [&](int i) { return lane<int64_t>(i < 4 ? a : b, (order >> i / 2 * 2 & 3) * 2 + i % 2); });
}

inline __m512i shifted_right(__m512i x, __m512i counts) {
  return each_lane<__m512i, uint16_t>([&](int i) {
    const int count = lane<uint16_t>(counts, i);
    return count > 15 ? 0 : lane<uint16_t>(x, i) >> count;
  });
}

inline __m512 fused(__m512 a, __m512 b, __m512 c) {
  return each_lane<__m512, float>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

inline __m512 from_halves(__m256i x) {
  return each_lane<__m512, float>([&](int i) { return _cvtsh_ss(lane<uint16_t>(x, i)); });
}

inline __m256i to_halves(__m512 x) {
  return each_lane<__m256i, uint16_t>([&](int i) { return _cvtss_sh(x[i % 16], 0); });
}

}  // namespace emulated

// clang-format off
#define BY_HALVES(name, a, b) \
  emulated::by_halves(a, b, [](__m256i x, __m256i y) { return _mm256_##name(x, y); })

// GCC's own versions of these are macros in some builds.
#undef _mm512_cmpgt_epi16_mask
#undef _mm512_cmpgt_epi32_mask
#undef _mm512_cmplt_epi16_mask
#undef _mm512_maskz_cvtps_ph
#undef _mm512_maskz_shuffle_i64x2
#undef _mm512_setr_epi32
#undef _mm512_setr_epi64
#undef _mm512_srli_epi16
#undef _mm_cmpgt_epu8_mask

#define _mm512_add_epi16(a, b) BY_HALVES(add_epi16, a, b)
#define _mm512_adds_epi16(a, b) BY_HALVES(adds_epi16, a, b)
#define _mm512_subs_epu16(a, b) BY_HALVES(subs_epu16, a, b)
#define _mm512_maddubs_epi16(a, b) BY_HALVES(maddubs_epi16, a, b)
#define _mm512_max_epi16(a, b) BY_HALVES(max_epi16, a, b)
#define _mm512_min_epi16(a, b) BY_HALVES(min_epi16, a, b)
#define _mm512_min_epu8(a, b) BY_HALVES(min_epu8, a, b)
#define _mm512_packs_epi16(a, b) BY_HALVES(packs_epi16, a, b)
#define _mm512_packus_epi16(a, b) BY_HALVES(packus_epi16, a, b)
#define _mm512_shuffle_epi8(a, b) BY_HALVES(shuffle_epi8, a, b)
#define _mm512_unpackhi_epi16(a, b) BY_HALVES(unpackhi_epi16, a, b)
#define _mm512_unpacklo_epi16(a, b) BY_HALVES(unpacklo_epi16, a, b)
#define _mm512_maskz_unpackhi_epi32(all, a, b) BY_HALVES(unpackhi_epi32, a, b)
#define _mm512_maskz_unpacklo_epi32(all, a, b) BY_HALVES(unpacklo_epi32, a, b)
#define _mm512_maskz_unpackhi_epi64(all, a, b) BY_HALVES(unpackhi_epi64, a, b)
#define _mm512_maskz_unpacklo_epi64(all, a, b) BY_HALVES(unpacklo_epi64, a, b)
#define _mm512_cmpgt_epi16_mask(a, b) emulated::greater<int16_t>(a, b)
#define _mm512_cmplt_epi16_mask(a, b) emulated::greater<int16_t>(b, a)
#define _mm512_cmpgt_epi32_mask(a, b) emulated::greater<int32_t>(a, b)
#define _mm_cmpgt_epu8_mask(a, b) emulated::greater<uint8_t>(a, b)
#define _mm512_maskz_cvtepi16_epi8(all, x) emulated::converted<__m256i, int16_t, int8_t>(x)
#define _mm512_maskz_cvtepi32_epi16(all, x) emulated::converted<__m256i, int32_t, int16_t>(x)
#define _mm512_maskz_cvtepi32_epi8(all, x) emulated::converted<__m128i, int32_t, int8_t>(x)
#define _mm512_maskz_cvtepi8_epi32(all, x) emulated::converted<__m512i, int8_t, int32_t>(x)
#define _mm512_maskz_cvtepu8_epi32(all, x) emulated::converted<__m512i, uint8_t, int32_t>(x)
#define _mm512_maskz_cvtepu16_epi32(all, x) emulated::converted<__m512i, uint16_t, int32_t>(x)
#define _mm512_maskz_cvtph_ps(all, x) emulated::from_halves(x)
#define _mm512_maskz_cvtps_ph(all, x, to_nearest) emulated::to_halves(x)
#define _mm512_maskz_permutexvar_ps(all, at, x) emulated::permuted<int32_t>(at, x)
#define _mm512_maskz_permutexvar_epi32(all, at, x) emulated::permuted<int32_t>(at, x)
#define _mm512_maskz_permutexvar_epi64(all, at, x) emulated::permuted<int64_t>(at, x)
#define _mm512_maskz_shuffle_i64x2(all, a, b, order) emulated::shuffled_quarters(a, b, order)
#define _mm512_mask_broadcast_i32x4(old, mask, x) emulated::broadcast_where(old, mask, x)
#define _mm512_maskz_broadcast_i32x4(all, x) emulated::broadcast_where(__m512i{}, -1, x)
#define _mm512_srlv_epi16(x, counts) emulated::shifted_right(x, counts)
#define _mm512_srli_epi16(x, count) emulated::shifted_right(x, emulated::repeated<int16_t>(count))
#define _mm512_fmadd_ps(a, b, c) emulated::fused(a, b, c)
#define _mm512_set1_epi8(x) emulated::repeated<int8_t>(x)
#define _mm512_set1_epi16(x) emulated::repeated<int16_t>(x)
#define _mm512_set1_epi32(x) emulated::repeated<int32_t>(x)
#define _mm512_set1_ps(x) __m512(emulated::repeated<float>(x))
#define _mm512_setr_epi32(...) emulated::bits<__m512i>(emulated::Lanes<int32_t>{{__VA_ARGS__}})
#define _mm512_setr_epi64(...) emulated::bits<__m512i>(emulated::Lanes<int64_t>{{__VA_ARGS__}})
// clang-format on
