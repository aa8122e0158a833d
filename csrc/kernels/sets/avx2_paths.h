// AVX2's shortcuts, which AVX-512 has too.
#pragma once

#include "vectors_256.h"
// The general code builds on the vectors.
#include "kernels/fast_paths.h"

namespace dtype_bridge {
namespace {

using Ushorts = uint16_t __attribute__((vector_size(32)));

INLINE int16_t exponent_step(float factor) { return int16_t((as<int32_t>(factor) >> 16) - 0x3F80); }

INLINE Shorts look_up_shorts(__m128i table, Shorts index) {
  const __m256i bytes = __m256i((index & 7) * 0x202 + 0x100);
  return Shorts(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), bytes));
}

// For finite values, saturating. Returns how many it encoded.
template <int kMantissa>
int64_t encode_mantissa_by_exponent(const Codec codec, const char* values, int64_t count,
                                    const float* factors, int shift, uint8_t* codes) {
  constexpr int kDropped = 14 - kMantissa;
  constexpr uint16_t kUnderHalf = (1 << (kDropped - 1)) - 1;
  const __m256i top = _mm256_set1_epi16(int16_t(as<int32_t>(codec.max) >> 16));
  const __m256i lowest = _mm256_set1_epi16(int16_t(as<int32_t>(codec.smallest_normal) >> 23));
  const __m256i gains = _mm256_broadcastsi128_si256(_mm_set_epi64x(0, 0x0102040810204080));
  int64_t i = 0;
  for (; i + 32 <= count; i += 32) {
    prefetch<3>(values, 2 * (i + kPiece));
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

void look_up_floats(const Job& job, const Tile& tile, const NibbleTable& table) {
  const int64_t width = job.block_columns;
  for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    const uint8_t* data = job.data + row * job.row_bytes + tile.first_column / 2;
    const uint8_t* scale = job.scales + tile.cell;
    char* values = job.values + (row * job.columns + tile.first_column) * 4;
    int64_t left = width - tile.first_column % width;
    for (int64_t i = tile.columns; i > 0; i -= 16, data += 8, values += 64) {
      const float* const found = table.floats[*scale];
      if ((left -= 16) == 0) left = width, ++scale;
      for (int half = 0; half < 2; ++half) {
        const Ints codes =
            splat(read<int32_t>(data + 4 * half)) >> Ints{0, 4, 8, 12, 16, 20, 24, 28};
        const auto pick = [&](int first) {
          return _mm256_permutevar8x32_ps(read<__m256>(found + first), __m256i(codes));
        };
        write(values + 32 * half, _mm256_blendv_ps(pick(0), pick(8), __m256(Uints(codes) << 28)));
      }
    }
  }
}

// Moving exponents takes sixteen 16-bit lanes, where float32 arithmetic has eight.
struct Avx2Paths : NoFastPaths {
  // `factors` are what the tile's values or codes are multiplied by.
  static bool moves_exponents(const Job& job, const Codec& codec, const float* factors,
                              int64_t count) {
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
    return !Lanes::any(~ordinary);
  }

  static INLINE int64_t encode_by_exponent(const Codec& codec, const char* values, int64_t count,
                                           const float* factors, int shift, uint8_t* codes) {
    const auto encoder = codec.shift == 20   ? encode_mantissa_by_exponent<3>
                         : codec.shift == 21 ? encode_mantissa_by_exponent<2>
                                             : encode_mantissa_by_exponent<1>;
    return encoder(codec, values, count, factors, shift, codes);
  }

  // Stops at a code that is not finite, and returns how many it decoded.
  static int64_t decode_by_exponent(const Codec codec, const uint8_t* codes, int64_t count,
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

  static bool tabulate(const Job& job, NibbleTable* table) {
    if (job.wide == DataType::FLOAT64 || job.bits != 4 || job.scale_format.bits != 8 ||
        job.block_columns % 16 || job.columns % job.block_columns ||
        job.batch * job.rows * job.columns < 32768) {
      return false;
    }
    const Scaler scaler(job);
    for (int32_t code = 0; code < 256; ++code) {
      const float scale = scaler.narrow.decode(splat(code))[0];
      char results[32];
      for (int half = 0; half < 2; ++half) {
        const Floats x = decode_any(scaler.element, Ints{0, 1, 2, 3, 4, 5, 6, 7} + 8 * half, scale,
                                    0, job.global_scale, output_limit(job));
        with_wide(job.wide, [&](auto wide) {
          if constexpr (wide.kSize == 2) wide.store(results + 16 * half, x);
          if constexpr (wide.kSize == 4) write(table->floats[code] + 8 * half, x);
        });
      }
      for (int i = 0; job.wide != DataType::FLOAT32 && i < 32; ++i)
        table->bytes[code][i % 2][i / 2] = results[i];
    }
    return true;
  }

  // Sixteen values are two byte shuffles of their scale's row of the table. A register holds 32.
  static void look_up(const Job& job, const Tile& tile, const NibbleTable& table) {
    if (job.wide == DataType::FLOAT32) return look_up_floats(job, tile, table);
    const int64_t width = job.block_columns, columns = tile.columns;
    for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      const uint8_t* data = job.data + row * job.row_bytes + tile.first_column / 2;
      const uint8_t* scale = job.scales + tile.cell;
      char* values = job.values + (row * job.columns + tile.first_column) * 2;
      int64_t left = width - tile.first_column % width;
      const auto next_row = [&] {
        const auto* found = table.bytes[*scale];
        if ((left -= 16) == 0) left = width, ++scale;
        return found;
      };
      for (int64_t i = columns; i > 0; i -= 32, data += 16, values += 64) {
        const bool both = i >= 32;
        const auto *first = next_row(), *second = both ? next_row() : first;
        const __m256i pairs =
            _mm256_cvtepu8_epi16(both ? read<__m128i>(data) : _mm_loadu_si64(data));
        const __m256i codes = (pairs | _mm256_slli_epi16(pairs, 4)) & _mm256_set1_epi8(15);
        __m256i bytes[2];
        for (int half = 0; half < 2; ++half) {
          const __m256i rows =
              _mm256_setr_m128i(read<__m128i>(first[half]), read<__m128i>(second[half]));
          bytes[half] = _mm256_shuffle_epi8(rows, codes);
        }
        const __m256i low = _mm256_unpacklo_epi8(bytes[0], bytes[1]);
        const __m256i high = _mm256_unpackhi_epi8(bytes[0], bytes[1]);
        write(values, _mm256_permute2x128_si256(low, high, 0x20));
        if (both) write(values + 32, _mm256_permute2x128_si256(low, high, 0x31));
      }
    }
  }
};

// Floats of 6 or 8 bits, with at most 5 for the exponent. Their fields are moved to where float16
// has them, and the processor's conversion does the rest, subnormals included.
template <int kBits>
struct AsHalves {
  static constexpr int kRun = 1, kBytes = 4 * kBits, kReach = kBytes / 2 + 16;
  static constexpr bool kMayBeAffine = false;
  // e4m3fn's NaN becomes a finite float16, so the kernel has to look for it.
  static constexpr bool kHidesNan = kBits == 8;
  float gain;
  int16_t mask, multiplier;
  int shift;

  explicit AsHalves(const Format& f)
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
};

}  // namespace
}  // namespace dtype_bridge
