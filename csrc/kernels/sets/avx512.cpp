// AVX-512, from Skylake's servers and Zen 4 on. The innermost loops get registers twice as wide.
// processors: x86_64|AMD64
// flags: -mavx2 -mf16c -mfma -mbmi2 -mavx512bw -mavx512dq -mavx512vl
#include "avx2_paths.h"

namespace dtype_bridge {
namespace {

constexpr int kRank = 2;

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

template <int kMantissa>
int64_t encode_run_by_exponent(const Codec codec, const char* values, int64_t count,
                               const float* factors, int shift, uint8_t* codes) {
  int64_t i = 0;
  for (; i + 32 <= count; i += 32) {
    prefetch<3>(values, 2 * (i + kPiece));
    const int16_t step = exponent_step(factors[i >> shift]);
    write(codes + i, encode_wider_by_exponent<kMantissa>(codec, values + 2 * i, step));
  }
  return i;
}

// A large bfloat16 tensor goes to blocks of FP4 or FP8 in one pass. A bfloat16 has only 2^15
// magnitudes and a scale only 256 codes. So the general code fills a table with each block's scale,
// and with the magnitudes at which each FP4 code starts under that scale.
constexpr int64_t kGroup = 512;  // The values whose blocks' maxima fit one register.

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

struct FastPaths : Avx2Paths {
  static bool fill_table(const Job& job, ScaleTable* table) {
    const bool is_fp4 = job.bits == 4 && job.element.type == DataType::FLOAT4_E2M1FN;
    const bool is_mxfp8 = job.element.type == DataType::FLOAT8_E4M3FN && job.block_columns == 32 &&
                          !job.scale_format.has_zero();
    const bool finds =
        job.rule != Rule::None && job.rule != Rule::Given && job.rule != Rule::Search;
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
      Lanes::store_shorts(table->limits[code], last);
    }
    return true;
  }

  static int64_t quantize_by_table(const Job& job, const ScaleTable& table, int64_t first,
                                   int64_t count) {
    const auto function = job.bits == 8             ? quantize_groups<32, 8>
                          : job.block_columns == 16 ? quantize_groups<16, 4>
                                                    : quantize_groups<32, 4>;
    return function(job, table, first, count);
  }

  static INLINE int64_t encode_by_exponent(const Codec& codec, const char* values, int64_t count,
                                           const float* factors, int shift, uint8_t* codes) {
    if (shift < 5)
      return Avx2Paths::encode_by_exponent(codec, values, count, factors, shift, codes);
    const auto encoder = codec.shift == 20   ? encode_run_by_exponent<3>
                         : codec.shift == 21 ? encode_run_by_exponent<2>
                                             : encode_run_by_exponent<1>;
    return encoder(codec, values, count, factors, shift, codes);
  }

  template <class Wide, bool kFloat, Apply kApply>
  static INLINE bool encode_32(const Codec& codec, const char* values, int64_t first,
                               const float* factors, int shift, float zero_point, uint8_t* codes) {
    if constexpr (Wide::kSize < 8) {
      const auto scaled = [&](Floats16 x, int half) __attribute__((always_inline)) {
        if constexpr (kApply == Apply::Nothing) return x;
        const float factor = factors[(first + 16 * half) >> shift];
        return kApply == Apply::Multiply ? x * factor : x / factor;
      };
      const char* const p = values + first * Wide::kSize;
      const bool suits = shift >= 4 && (codec.sign || !kFloat);
      return suits && encode_wider<Wide, kFloat>(codec, p, zero_point, scaled, codes + first);
    }
    return false;
  }

  template <class Wide, bool kFloat>
  static INLINE bool decode_32(const Codec& codec, const uint8_t* codes, int64_t first,
                               const float* scales, int shift, float zero_point, float global_scale,
                               char* values) {
    if constexpr (Wide::kSize < 8) {
      if (shift < 4) return false;
      for (int64_t at = first; at < first + 32; at += 16) {
        decode_wider<Wide, kFloat>(codec, codes + at, scales[at >> shift], zero_point, global_scale,
                                   values + at * Wide::kSize);
      }
      return true;
    }
    return false;
  }
};

constexpr int kLanes = 16;
using Vector = Floats16;
using Words = Ints16;

INLINE Vector fused(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vector pick(Vector x, Words at) { return _mm512_maskz_permutexvar_ps(-1, __m512i(at), x); }
INLINE Vector broadcast(float x) { return _mm512_set1_ps(x); }

template <bool kSigned>
INLINE Words widen_bytes(const uint8_t* p) {
  return Words(kSigned ? _mm512_maskz_cvtepi8_epi32(-1, read<__m128i>(p))
                       : _mm512_maskz_cvtepu8_epi32(-1, read<__m128i>(p)));
}

struct NibbleLookup {
  static constexpr int kVectors = 8, kRun = 8;
  Vector table;

  explicit NibbleLookup(const float values[16]) : table(read<Vector>(values)) {}

  INLINE void decode(const uint8_t* p, Vector* out) const {
    const Words words = read<Words>(p);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) out[i] = pick(table, words >> 4 * i);
  }
};

template <int kBits>
struct SmallFloats : AsHalves<kBits> {
  using AsHalves<kBits>::AsHalves;
  static constexpr int kVectors = 2;

  INLINE void decode(const uint8_t* p, Vector* out) const {
    out[0] = _mm512_maskz_cvtph_ps(-1, this->halves(p));
    out[1] = _mm512_maskz_cvtph_ps(-1, this->halves(p + this->kBytes / 2));
  }
};

// VNNI multiplies uint8 by int8. It is written in assembly, since a compiler flag for it would let
// it into the other kernels, which must also run without it.
struct Dots {
  using Code = int8_t;
  static constexpr bool kInputIsSigned = false;
  static constexpr int kPanelVectors = 4;

#ifdef EMULATES_AVX512
  static bool is_supported() { return true; }
  static INLINE Words add(Words sums, Words unsigned_codes, Words signed_codes) {
    return Words(emulated::dpbusd(__m512i(sums), __m512i(unsigned_codes), __m512i(signed_codes)));
  }
#else
  static bool is_supported() { return __builtin_cpu_supports("avx512vnni"); }
  static INLINE Words add(Words sums, Words unsigned_codes, Words signed_codes) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_codes), "v"(signed_codes));
    return sums;
  }
#endif

  static INLINE Words add_bytes(Words sums, Words weights, Words inputs) {
    return add(sums, Words(Uints16(weights) ^ 0x80808080), inputs);
  }

  static INLINE Words add_nibbles(Words sums, Words low, Words even, Words high, Words odd) {
    return add(add(sums, low, even), high, odd);
  }
};

}  // namespace
}  // namespace dtype_bridge

#include "kernels/instruction_set.h"
