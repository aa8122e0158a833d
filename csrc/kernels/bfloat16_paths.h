// Between bfloat16 and a narrow float, a scale that is a power of two only moves the exponent.
// That can be done on sixteen 16-bit lanes, where float32 arithmetic has eight.
#pragma once

#include "avx512.h"
#include "scales.h"

#ifdef __AVX2__

namespace dtype_bridge {
namespace {

using Ushorts = uint16_t __attribute__((vector_size(32)));

// `factors` are what the tile's values or codes are multiplied by.
bool moves_exponents(const Job& job, const Codec& codec, const float* factors, int64_t count) {
  if (job.wide != DataType::BFLOAT16 || !codec.is_float || codec.shift < 20) return false;
  if (job.rule == Rule::None) return true;
  if (job.scale_format.mantissa_bits || job.global_scale != 1 || job.block_columns % 16) {
    return false;
  }
  Ints ordinary = splat(-1);  // Far enough from the ends that no subnormal of bfloat16 matters.
  for (int64_t i = 0; i < count; i += 8) {
    const Floats factor = read<Floats>(factors + i);
    ordinary &= (factor >= 0x1p-100f) & (factor <= 0x1p100f);
  }
  return !any(~ordinary);
}

INLINE int16_t exponent_step(float factor) { return int16_t((as<int32_t>(factor) >> 16) - 0x3F80); }

INLINE Shorts look_up_shorts(__m128i table, Shorts index) {
  const __m256i bytes = __m256i((index & 7) * 0x202 + 0x100);
  return Shorts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), bytes));
}

// For finite values, saturating. Returns how many it encoded.
template <int kMantissa>
int64_t encode_by_exponent(const Codec codec, const char* values, int64_t count,
                           const float* factors, int shift, uint8_t* codes) {
  constexpr int kDropped = 14 - kMantissa;
  constexpr uint16_t kUnderHalf = (1 << (kDropped - 1)) - 1;
  const __m256i top = _mm256_set1_epi16(int16_t(as<int32_t>(codec.max) >> 16));
  const __m256i lowest = _mm256_set1_epi16(int16_t(as<int32_t>(codec.smallest_normal) >> 23));
  const __m256i gains = _mm256_broadcastsi128_si256(_mm_set_epi64x(0, 0x0102040810204080));
  int64_t i = 0;
  for (; i + 32 <= count; i += 32) {
    prefetch<3>(values, 2 * (i + kPiece));
#ifdef __AVX512BW__
    if (shift >= 5) {
      const int16_t step = exponent_step(factors[i >> shift]);
      write(codes + i, encode_wider_by_exponent<kMantissa>(codec, values + 2 * i, step));
      continue;
    }
#endif
    __m256i given[2], sizes[2];
    for (int half = 0; half < 2; ++half) {
      const int64_t at = i + 16 * half;
      given[half] = read<__m256i>(values + 2 * at);
      const __m256i step = _mm256_set1_epi16(exponent_step(factors[at >> shift]));
      const __m256i moved = _mm256_adds_epi16(__m256i(Shorts(given[half]) & 0x7FFF), step);
      const Shorts size = Shorts(_mm256_min_epi16(moved, top));
      const __m256i exponent = __m256i(greatest(size, Shorts{}) >> 7);
      // The significand, halved once for each binade that it lies below the normal numbers.
      const __m256i below =
          _mm256_min_epi16(_mm256_subs_epu16(lowest, exponent), _mm256_set1_epi16(8));
      const Ushorts gain = Ushorts(_mm256_shuffle_epi8(gains, below)) & 0xFF;
      const Ushorts exact = Ushorts((size & 0x7F) | 0x80) * gain;
      const Ushorts rounded = exact + kUnderHalf + (exact >> kDropped & 1);
      const Ushorts above = Ushorts(_mm256_subs_epu16(exponent, lowest));
      sizes[half] = __m256i((rounded >> kDropped) + (above << kMantissa));
    }
    const Bytes bytes = Bytes(_mm256_packs_epi16(sizes[0], sizes[1]));
    const Bytes kept = ((bytes > 0) | int8_t(codec.zero_sign)) & int8_t(codec.sign);
    const Bytes negative = Bytes(_mm256_packs_epi16(given[0], given[1])) < 0;
    write(codes + i, _mm256_permute4x64_epi64(__m256i(bytes | (negative & kept)), 0xD8));
  }
  return i;
}

// Stops at a code that is not finite, and returns how many it decoded.
int64_t decode_by_exponent(const Codec codec, const uint8_t* codes, int64_t count,
                           const float* scales, int shift, char* values) {
  __m128i lowest;  // The first eight codes, which include all the subnormal ones.
  BFloat16::store(reinterpret_cast<char*>(&lowest), codec.decode(Ints{0, 1, 2, 3, 4, 5, 6, 7}));
  const int16_t unit = int16_t(1 << (codec.shift - 16)), rebias = int16_t(codec.rebias >> 16);
  const uint16_t sign_unit = uint16_t(0x8000 / greatest(codec.sign, 1));
  int64_t i = 0;
  for (; i + 32 <= count && codec.all_finite(read<Bytes>(codes + i)); i += 32) {
    for (int64_t at = i; at < i + 32; at += 16) {
      const Shorts code = Shorts(_mm256_cvtepu8_epi16(read<__m128i>(codes + at)));
      const Shorts size = code & int16_t(codec.magnitudes);
      const Shorts plain = size > 7 ? size * unit + rebias : look_up_shorts(lowest, size);
      const Shorts bits = (plain + exponent_step(scales[at >> shift])) & (size > 0);
      write(values + 2 * at, Ushorts(bits) | Ushorts(code & int16_t(codec.sign)) * sign_unit);
    }
  }
  return i;
}

INLINE int64_t encode_by_exponent(const Codec& codec, const char* values, int64_t count,
                                  const float* factors, int shift, uint8_t* codes) {
  const auto encoder = codec.shift == 20   ? encode_by_exponent<3>
                       : codec.shift == 21 ? encode_by_exponent<2>
                                           : encode_by_exponent<1>;
  return encoder(codec, values, count, factors, shift, codes);
}

}  // namespace
}  // namespace dtype_bridge

#else

namespace dtype_bridge {
namespace {

bool moves_exponents(const Job&, const Codec&, const float*, int64_t) { return false; }
int64_t encode_by_exponent(Codec, const char*, int64_t, const float*, int, uint8_t*) { return 0; }
int64_t decode_by_exponent(Codec, const uint8_t*, int64_t, const float*, int, char*) { return 0; }

}  // namespace
}  // namespace dtype_bridge

#endif
