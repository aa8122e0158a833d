// Dequantizes one tile.
#pragma once

#include "bfloat16_paths.h"
#include "packing.h"
#include "runs.h"
#include "scales.h"

namespace dtype_bridge {
namespace {

// The largest value that the output can hold. Products of finite numbers saturate there.
float output_limit(const Job& job) {
  static constexpr float kHalf = info(DataType::FLOAT16).max();
  static constexpr float kBrain = info(DataType::BFLOAT16).max();
  return job.wide == DataType::FLOAT16 ? kHalf : job.wide == DataType::BFLOAT16 ? kBrain : kLargest;
}

// Right for any codes and scales.
INLINE Floats decode_any(const Codec& codec, Ints codes, float scale, float zero_point,
                         float global_scale, float limit) {
  const Floats element = codec.decode(codes) - zero_point;
  const Floats value = element * scale * global_scale;
  const Ints finite = greatest(magnitude(element), magnitude(splat(scale))) < kInfinity;
  const Floats limited = finite ? clamp(value, splat(-limit), splat(limit)) : value;
  return value == value ? limited : Floats(splat(kNan));
}

// `tame` promises that no scale is NaN or can carry a finite code past the limit.
template <class Wide, bool kFloat>
void decode_run(const Codec codec, const uint8_t* codes, int64_t count, const float* scales,
                int shift, float zero_point, float global_scale, float limit, bool tame,
                char* values) {
  const auto careful = [&](int64_t from, int64_t to) {
    for (int64_t i = from; i < to; i += 8) {
      const int64_t some = least<int64_t>(8, to - i);
      uint8_t bytes[8] = {};
      char out[8 * Wide::kSize];
      std::memcpy(bytes, codes + i, some);
      Wide::store(out, decode_any(codec, load_bytes(bytes), scales[i >> shift], zero_point,
                                  global_scale, limit));
      std::memcpy(values + i * Wide::kSize, out, some * Wide::kSize);
    }
  };
  int64_t i = 0;
  for (; tame && i + 32 <= count; i += 32) {
    if (kFloat && __builtin_expect(!codec.all_finite(read<Bytes>(codes + i)), 0)) {
      careful(i, i + 32);
      continue;
    }
#ifdef __AVX512BW__
    if constexpr (Wide::kSize < 8) {
      for (int64_t at = i; shift >= 4 && at < i + 32; at += 16) {
        decode_wider<Wide, kFloat>(codec, codes + at, scales[at >> shift], zero_point, global_scale,
                                   values + at * Wide::kSize);
      }
      if (shift >= 4) continue;
    }
#endif
#pragma GCC unroll 4
    for (int64_t at = i; at < i + 32; at += 8) {
      const Ints code = load_bytes(codes + at);
      const Floats x = kFloat ? codec.decode_finite(code) : codec.decode_integer(code) - zero_point;
      Wide::store(values + at * Wide::kSize, x * scales[at >> shift] * global_scale);
    }
  }
  careful(i, count);
}

#ifdef __AVX2__

bool tabulate(const Job& job, NibbleTable* table) {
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
      const Floats x = decode_any(scaler.element, Ints{0, 1, 2, 3, 4, 5, 6, 7} + 8 * half, scale, 0,
                                  job.global_scale, output_limit(job));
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

// Sixteen values are two byte shuffles of their scale's row of the table. A register holds two
// lots.
void look_up(const Job& job, const Tile& tile, const NibbleTable& table) {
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
      const __m256i pairs = _mm256_cvtepu8_epi16(both ? read<__m128i>(data) : _mm_loadu_si64(data));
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

#else

bool tabulate(const Job&, NibbleTable*) { return false; }
void look_up(const Job&, const Tile&, const NibbleTable&) {}

#endif

template <class Wide>
void dequantize_tile(const Job& job, const Tile& tile) {
  const Scaler scaler(job);
  const Codec& codec = scaler.element;
  Blocks blocks;
  blocks.count = count_blocks(job, tile);
  scaler.load(tile.cell, blocks);

  const float limit = output_limit(job), reach = codec.max - least(codec.min, 0.0f);
  Ints wild = {};
  for (int64_t i = 0; i < blocks.count; i += 8) {
    const Floats most = read<Floats>(blocks.scale + i) * reach * job.global_scale;
    wild |= magnitude(most) > as<int32_t>(limit);
  }
  // A plain cast does not saturate: it rounds as any conversion to the wide type does.
  const float ceiling = job.rule == Rule::None ? as<float>(kInfinity) : limit;
  const bool tame = job.rule == Rule::None || !any(wild);
  const auto decoder = codec.is_float ? decode_run<Wide, true> : decode_run<Wide, false>;
  const bool by_exponent = tame && moves_exponents(job, codec, blocks.scale, blocks.count);

  uint8_t unpacked[kPiece];
  for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    for (int64_t start = 0; start < tile.columns; start += kPiece) {
      const int64_t count = least(kPiece, tile.columns - start), column = tile.first_column + start;
      char* const values = job.values + (row * job.columns + column) * Wide::kSize;
      const uint8_t* codes = job.data + row * job.row_bytes + column / 8 * job.bits;
      if (job.bits != 8) {
        unpack(codes, count, job.bits, unpacked);
        codes = unpacked;
      }
      for_each_run(job, tile, start, count, [&](const Run& run) {
        const float zero_point = job.zero_points ? blocks.zero_point[run.block] : 0;
        if (by_exponent && run.count == decode_by_exponent(codec, codes + run.offset, run.count,
                                                           blocks.scale + run.block, run.shift,
                                                           values + 2 * run.offset))
          return;
        decoder(codec, codes + run.offset, run.count, blocks.scale + run.block, run.shift,
                zero_point, job.global_scale, ceiling, tame, values + run.offset * Wide::kSize);
      });
    }
  }
}

}  // namespace
}  // namespace dtype_bridge
