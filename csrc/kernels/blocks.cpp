// Quantizes and dequantizes one tile. A plain cast is the case with no scales.
#include "kernels.h"

#include "bfloat16_paths.h"
#include "noise.h"
#include "packing.h"
#include "scales.h"
#include "tabulated.h"

namespace dtype_bridge {
namespace {

// Consecutive values of one row. Value i belongs to block `block + (i >> shift)` of the tile.
struct Run {
  int64_t offset, count, block;
  int shift;
};

// Cuts a piece of a tile's row into runs: one in all, if blocks are a power of two of vectors.
template <class Function>
INLINE void for_each_run(const Job& job, const Tile& tile, int64_t start, int64_t count,
                         Function function) {
  const int64_t width = job.block_columns;
  if (width >= 8 && width <= kPiece && (width & (width - 1)) == 0 && !job.zero_points) {
    return function(Run{0, count, start / width, __builtin_ctzll(width)});
  }
  const int64_t first = tile.first_column % width + start;
  for (int64_t offset = 0; offset < count;) {
    const int64_t length = least(count - offset, width - (first + offset) % width);
    function(Run{offset, length, (first + offset) / width, 62});
    offset += length;
  }
}

int64_t count_blocks(const Job& job, const Tile& tile) {
  return (tile.first_column % job.block_columns + tile.columns - 1) / job.block_columns + 1;
}

enum class Apply { Nothing, Multiply, Divide };

template <class Wide, bool kFloat, Apply kApply>
void encode_run(const Codec codec, const char* values, int64_t count, const float* factors,
                int shift, float zero_point, uint8_t* codes) {
  const auto encode = [&](const char* p, int64_t at) __attribute__((always_inline)) {
    Floats x[4];
    for (int i = 0; i < 4; ++i) {
      x[i] = Wide::load(p + 8 * i * Wide::kSize);
      if constexpr (kApply == Apply::Multiply) x[i] *= factors[(at + 8 * i) >> shift];
      if constexpr (kApply == Apply::Divide) x[i] /= factors[(at + 8 * i) >> shift];
    }
    return codec.encode<kFloat>(x, zero_point);
  };
  int64_t i = 0;
  for (; i + 32 <= count; i += 32) {
    // The next piece, whose scales will be sought first, with nothing to hide the wait behind.
    for (int line = 0; line < 32 * Wide::kSize; line += 64) {
      prefetch<3>(values, (i + kPiece) * Wide::kSize + line);
    }
#ifdef __AVX512BW__
    if constexpr (Wide::kSize < 8) {
      const auto scaled = [&](Floats16 x, int half) __attribute__((always_inline)) {
        if constexpr (kApply == Apply::Nothing) return x;
        const float factor = factors[(i + 16 * half) >> shift];
        return kApply == Apply::Multiply ? x * factor : x / factor;
      };
      const char* const p = values + i * Wide::kSize;
      const bool suits = shift >= 4 && (codec.sign || !kFloat);
      if (suits && encode_wider<Wide, kFloat>(codec, p, zero_point, scaled, codes + i)) continue;
    }
#endif
    write(codes + i, encode(values + i * Wide::kSize, i));
  }
  if (i < count) {
    char padded[32 * Wide::kSize] = {};
    std::memcpy(padded, values + i * Wide::kSize, (count - i) * Wide::kSize);
    const Bytes last = encode(padded, i);
    std::memcpy(codes + i, &last, count - i);
  }
}

// Scales a run and rounds it at random. `index` is that of its first value in the tensor.
template <class Wide>
void round_run(const Job& job, const Scaler& scaler, const char* values, int64_t index,
               const Run& run, const float* factors, float* rounded) {
  for (int64_t i = 0; i < run.count; i += 8) {
    const Floats x = load_some<Wide>(values + i * Wide::kSize, run.count - i);
    const float factor = factors[i >> run.shift];
    const Floats scaled = scaler.is_wide ? x / factor : x * scaler.lift * factor;
    write(rounded + i, round_stochastically(scaler.element, scaled, noise(job.seed, index + i)));
  }
}

template <class Wide>
auto choose_encoder(const Job& job) {
  const bool is_float = job.element.is_float();
  if (job.rule == Rule::None || job.stochastic) {
    return is_float ? encode_run<Wide, true, Apply::Nothing>
                    : encode_run<Wide, false, Apply::Nothing>;
  }
  if (job.scale_format.bits == 32) {
    return is_float ? encode_run<Wide, true, Apply::Divide>
                    : encode_run<Wide, false, Apply::Divide>;
  }
  return is_float ? encode_run<Wide, true, Apply::Multiply>
                  : encode_run<Wide, false, Apply::Multiply>;
}

template <class Wide>
void quantize_tile(const Job& job, const Tile& tile) {
  const Scaler scaler(job);
  Blocks blocks;
  blocks.count = count_blocks(job, tile);
  if (job.rule != Rule::None && job.rule != Rule::Given) scaler.find<Wide>(tile, blocks.count);
  scaler.load(tile.cell, blocks);

  float* const factors = blocks.scale;
  Ints spoiled = {};
  int64_t block = 0;
  for (; block < blocks.count; block += 8) {
    const Floats scale = read<Floats>(factors + block);
    spoiled |= scale != scale;
    write(factors + block, scaler.factor(scale));
  }
  write(factors + block, splat(1.0f));
  // Scales that were just found are NaN wherever a value is not finite.
  const bool found = job.rule != Rule::None && job.rule != Rule::Given;
  const bool by_exponent =
      found && !job.stochastic && moves_exponents(job, scaler.element, factors, blocks.count);

  uint8_t unpacked[kPiece];
  float lifted[kPiece];  // The values, where they take a step before they are encoded.
  for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    for (int64_t start = 0; start < tile.columns; start += kPiece) {
      const int64_t count = least(kPiece, tile.columns - start), column = tile.first_column + start;
      const char* values = job.values + (row * job.columns + column) * Wide::kSize;
      uint8_t* const data = job.data + row * job.row_bytes + column / 8 * job.bits;
      uint8_t* const codes = job.bits == 8 ? data : unpacked;
      auto encoder = choose_encoder<Wide>(job);
      int size = Wide::kSize;
      if (scaler.lift != 1 && !job.stochastic) {
        for (int64_t i = 0; i < count; i += 8) {
          write(lifted + i, load_some<Wide>(values + i * size, count - i) * scaler.lift);
        }
        values = reinterpret_cast<const char*>(lifted);
        encoder = choose_encoder<Float32>(job);
        size = 4;
      }
      for_each_run(job, tile, start, count, [&](const Run& run) {
        const float zero_point = job.zero_points ? blocks.zero_point[run.block] : 0;
        if (by_exponent &&
            run.count == encode_by_exponent(scaler.element, values + 2 * run.offset, run.count,
                                            factors + run.block, run.shift, codes + run.offset))
          return;
        const char* first = values + run.offset * size;
        if (job.stochastic) {
          const int64_t index = row * job.columns + column + run.offset;
          round_run<Wide>(job, scaler, first, index, run, factors + run.block, lifted);
          first = reinterpret_cast<const char*>(lifted);
          encoder = choose_encoder<Float32>(job);
        }
        encoder(scaler.element, first, run.count, factors + run.block, run.shift, zero_point,
                codes + run.offset);
        // Under a NaN scale the codes mean nothing. Zeros are the same on every device.
        for (int64_t i = 0; any(spoiled) && i < run.count; ++i) {
          const float factor = factors[run.block + (i >> run.shift)];
          if (factor != factor) codes[run.offset + i] = 0;
        }
      });
      if (job.bits != 8) pack(codes, count, job.bits, data);
    }
  }
}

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
  const bool sixteen = job.wide == DataType::BFLOAT16 || job.wide == DataType::FLOAT16;
  if (!sixteen || job.bits != 4 || job.scale_format.bits != 8 || job.block_columns % 16 ||
      job.columns % job.block_columns || job.batch * job.rows * job.columns < 32768) {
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
      });
    }
    for (int i = 0; i < 32; ++i) table->bytes[code][i % 2][i / 2] = results[i];
  }
  return true;
}

// Sixteen values are two byte shuffles of their scale's row of the table. A register holds two
// lots.
void look_up(const Job& job, const Tile& tile, const NibbleTable& table) {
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

void quantize(const Job& job, const Tile& tile) {
  with_wide(job.wide, [&](auto wide) { quantize_tile<decltype(wide)>(job, tile); });
}

void dequantize(const Job& job, const Tile& tile, const NibbleTable* table) {
  if (table) return look_up(job, tile, *table);
  with_wide(job.wide, [&](auto wide) { dequantize_tile<decltype(wide)>(job, tile); });
}

Range range(const Job& job, int64_t first, int64_t count) {
  return with_wide(job.wide, [&](auto wide) {
    return range_of<decltype(wide)>(job.values + first * wide.kSize, count, job.zero_points,
                                    {0, 0});
  });
}

float largest_finite(const Job& job, int64_t first, int64_t count) {
  const float quick = range(job, first, count).high;
  if (quick == quick) return quick;
  return with_wide(job.wide, [&](auto wide) {
    Ints largest = {};
    for (int64_t i = 0; i < count; i += 8) {
      const char* p = job.values + (first + i) * wide.kSize;
      const Ints size = magnitude(load_some<decltype(wide)>(p, count - i));
      largest = greatest(largest, size & (size < kInfinity));
    }
    return as<float>(greatest_lane(largest));
  });
}

void store_scale(const Job& job, int64_t cell, Range found) { Scaler(job).store(cell, found); }

}  // namespace

const Kernels KERNELS = {quantize, dequantize,     tabulate,    fill_table, quantize_by_table,
                         range,    largest_finite, store_scale, pack,       unpack};

}  // namespace dtype_bridge
