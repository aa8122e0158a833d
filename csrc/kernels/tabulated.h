// Quantizes a large bfloat16 tensor to blocks of FP4 or FP8 in one pass, with AVX-512.
//
// A bfloat16 has only 2^15 magnitudes and a scale only 256 codes. So the general code fills a table
// with each block's scale, and with the magnitudes at which each FP4 code starts under that scale.
#pragma once

#include "avx512.h"
#include "scales.h"

namespace dtype_bridge {
namespace {

#ifdef __AVX512BW__

constexpr int64_t kGroup = 512;  // The values whose blocks' maxima fit one register.

bool fill_table(const Job& job, ScaleTable* table) {
  const bool is_fp4 = job.bits == 4 && job.element.type == DataType::FLOAT4_E2M1FN;
  const bool is_mxfp8 = job.element.type == DataType::FLOAT8_E4M3FN && job.block_columns == 32 &&
                        !job.scale_format.has_zero();
  const bool finds = job.rule != Rule::None && job.rule != Rule::Given && job.rule != Rule::Search;
  if (job.wide != DataType::BFLOAT16 || job.scale_format.bits != 8 || !finds || job.stochastic ||
      !(is_mxfp8 || (is_fp4 && (job.block_columns == 16 || job.block_columns == 32)))) {
    return false;
  }
  const Scaler scaler(job);
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7};
  for (int32_t first = 0; first < 1 << 15; first += 8) {
    write(table->scales + first,
          __builtin_convertvector(scaler.codes((lanes + first) << 16), EightBytes));
  }
  for (int32_t code = 0; is_fp4 && code < 256; ++code) {
    const Floats factor = scaler.factor(scaler.narrow.decode(splat(code)));
    Ints last = {};  // The largest magnitude whose code is at most the lane's number.
    for (int32_t bit = 1 << 14; bit; bit /= 2) {
      const Ints tried = least(last + bit, splat(0x7F7F));
      const Ints found = scaler.element.encode_float(Floats(tried << 16) * scaler.lift * factor);
      last = found <= lanes ? tried : last;
    }
    store_shorts(table->limits[code], last);
  }
  return true;
}

// Halves the number of registers. Each ends up with twice as many blocks, each in half the lanes.
template <int kBits>
INLINE void fold(__m512i* x, int count) {
#pragma GCC unroll 8
  for (int i = 0; i < count; ++i) {
    const __m512i a = x[2 * i], b = x[2 * i + 1];
    if constexpr (kBits == 128) {
      x[i] = _mm512_max_epi16(_mm512_maskz_shuffle_i64x2(-1, a, b, 0x88),
                              _mm512_maskz_shuffle_i64x2(-1, a, b, 0xDD));
    } else if constexpr (kBits == 16) {
      x[i] = _mm512_max_epi16(_mm512_unpacklo_epi16(a, b), _mm512_unpackhi_epi16(a, b));
    } else if constexpr (kBits == 32) {
      x[i] = _mm512_max_epi16(_mm512_maskz_unpacklo_epi32(-1, a, b),
                              _mm512_maskz_unpackhi_epi32(-1, a, b));
    } else {
      x[i] = _mm512_max_epi16(_mm512_maskz_unpacklo_epi64(-1, a, b),
                              _mm512_maskz_unpackhi_epi64(-1, a, b));
    }
  }
}

// Stores the scales of a group's blocks. Returns false if a value is not finite.
template <int kWidth>
INLINE bool find_scales(const char* values, const ScaleTable& table, uint8_t* scales) {
  __m512i x[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) x[i] = __m512i(read<Shorts32>(values + 64 * i) & 0x7FFF);
  fold<16>(x, 8), fold<32>(x, 4), fold<64>(x, 2), fold<128>(x, 1);
  if (_mm512_cmpgt_epi16_mask(x[0], _mm512_set1_epi16(0x7F7F))) return false;
  uint16_t halves[32];  // Those of register i are at i / 8 * 16 + i % 8, and 8 after that.
  write(halves, x[0]);
  asm("" : "+m"(halves));  // Loading them is quicker than extracting them from the register.
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    const uint16_t first = halves[i / 8 * 16 + i % 8], second = halves[i / 8 * 16 + i % 8 + 8];
    if constexpr (kWidth == 32) {
      scales[i] = table.scales[greatest(first, second)];
    } else {
      scales[2 * i] = table.scales[first], scales[2 * i + 1] = table.scales[second];
    }
  }
  return true;
}

// A binary search among the limits, which each 128 bits of the register hold for their own block.
template <int kWidth>
INLINE __m512i fp4_sizes(__m512i given, const ScaleTable& table, const uint8_t* scales) {
  __m512i limits = _mm512_maskz_broadcast_i32x4(-1, read<__m128i>(table.limits[scales[0]]));
  if constexpr (kWidth == 16) {
    limits = _mm512_mask_broadcast_i32x4(limits, 0xFF00, read<__m128i>(table.limits[scales[1]]));
  }
  const __m512i size = __m512i(Shorts32(given) & 0x7FFF);
  const auto passed = [&](Shorts32 bytes) __attribute__((always_inline)) {
    return (Shorts32(_mm512_shuffle_epi8(limits, __m512i(bytes))) - Shorts32(size)) >> 15;
  };
  const Shorts32 four = passed(Shorts32{} + 0x0706) & 0x0808;
  const Shorts32 six = four | (passed(four | 0x0302) & 0x0404);
  return __m512i((six | (passed(six | 0x0100) & 0x0202)) >> 9);
}

template <int kWidth>
INLINE void encode_fp4(const char* values, const ScaleTable& table, const uint8_t* scales,
                       uint8_t* data) {
  for (int i = 0; i < 16; i += 4) {
    __m512i pairs[2];
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const int at = i + 2 * half;
      const __m512i a = read<__m512i>(values + 64 * at), b = read<__m512i>(values + 64 * at + 64);
      const __m512i sizes =
          _mm512_packs_epi16(fp4_sizes<kWidth>(a, table, scales + at * 32 / kWidth),
                             fp4_sizes<kWidth>(b, table, scales + (at + 1) * 32 / kWidth));
      const Shorts32 signs = Shorts32(_mm512_packs_epi16(a, b)) >> 4 & 0x0808;
      pairs[half] = _mm512_maddubs_epi16(sizes | __m512i(signs), _mm512_set1_epi16(0x1001));
    }
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    write(data + 16 * i,
          _mm512_maskz_permutexvar_epi32(-1, order, _mm512_packus_epi16(pairs[0], pairs[1])));
  }
}

// Returns false for scales so extreme that a subnormal of bfloat16 might matter.
INLINE bool encode_mxfp8(const Codec& codec, const char* values, const uint8_t* scales,
                         uint8_t* data) {
  const __m128i codes = read<__m128i>(scales);
  if (_mm_cmpgt_epu8_mask(_mm_sub_epi8(codes, _mm_set1_epi8(27)), _mm_set1_epi8(int8_t(200))))
    return false;
  int32_t offsets[16];  // From a bfloat16's bits to a code's and four more, twice over.
  write(offsets, ((Ints16(_mm512_maskz_cvtepu8_epi32(-1, codes)) - 7) << 7) * 0x10001);
  asm("" : "+m"(offsets));
  for (int i = 0; i < 16; i += 2) {
    __m512i given[2], fine[2];
    for (int n = 0; n < 2; ++n) {
      given[n] = read<__m512i>(values + 64 * (i + n));
      fine[n] = _mm512_subs_epu16(__m512i(Shorts32(given[n]) & 0x7FFF),
                                  _mm512_set1_epi32(offsets[i + n]));
    }
    if (_mm512_cmplt_epi16_mask(_mm512_min_epi16(fine[0], fine[1]), _mm512_set1_epi16(128))) {
      for (int at = i; at < i + 2; ++at) {  // One of them is subnormal, or zero.
        write(data + 32 * at, encode_wider_by_exponent<3>(codec, values + 64 * at,
                                                          int16_t((127 - scales[at]) * 128)));
      }
      continue;
    }
    for (__m512i& x : fine) x = __m512i((Shorts32(x) + 7 + (Shorts32(x) >> 4 & 1)) >> 4);
    const __m512i sizes =
        _mm512_min_epu8(_mm512_packus_epi16(fine[0], fine[1]), _mm512_set1_epi8(0x7E));
    const __m512i bytes = sizes | (_mm512_packs_epi16(given[0], given[1]) & _mm512_set1_epi8(-128));
    write(data + 32 * i,
          _mm512_maskz_permutexvar_epi64(-1, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), bytes));
  }
  return true;
}

template <int kWidth, int kBits>
int64_t quantize_groups(const Job& job, const ScaleTable& table, int64_t first, int64_t count) {
  const Codec codec(job.element, true);
  int64_t at = first;
  for (; at + kGroup <= first + count; at += kGroup) {
    const char* const values = job.values + 2 * at;
    uint8_t *const scales = job.scales + at / kWidth, *const data = job.data + at / 8 * kBits;
    for (int line = 0; line < 2 * kGroup; line += 64) prefetch(values, 8 * kGroup + line);
    if (!find_scales<kWidth>(values, table, scales)) break;
    if constexpr (kBits == 4) encode_fp4<kWidth>(values, table, scales, data);
    if (kBits == 8 && !encode_mxfp8(codec, values, scales, data)) break;
  }
  return at - first;
}

int64_t quantize_by_table(const Job& job, const ScaleTable& table, int64_t first, int64_t count) {
  const auto function = job.bits == 8             ? quantize_groups<32, 8>
                        : job.block_columns == 16 ? quantize_groups<16, 4>
                                                  : quantize_groups<32, 4>;
  return function(job, table, first, count);
}

#else

bool fill_table(const Job&, ScaleTable*) { return false; }
int64_t quantize_by_table(const Job&, const ScaleTable&, int64_t, int64_t) { return 0; }

#endif

}  // namespace
}  // namespace dtype_bridge
