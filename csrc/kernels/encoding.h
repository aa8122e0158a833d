// Quantizes one tile, and gathers the block kernels. A plain cast is the case with no scales.
#pragma once

#include "decoding.h"
#include "noise.h"
#include "packing.h"

namespace dtype_bridge {
namespace {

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
    if (FastPaths::encode_32<Wide, kFloat, kApply>(codec, values, i, factors, shift, zero_point,
                                                   codes))
      continue;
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
  const bool by_exponent = found && !job.stochastic &&
                           FastPaths::moves_exponents(job, scaler.element, factors, blocks.count);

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
        if (by_exponent && run.count == FastPaths::encode_by_exponent(
                                            scaler.element, values + 2 * run.offset, run.count,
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
        for (int64_t i = 0; Lanes::any(spoiled) && i < run.count; ++i) {
          const float factor = factors[run.block + (i >> run.shift)];
          if (factor != factor) codes[run.offset + i] = 0;
        }
      });
      if (job.bits != 8) pack(codes, count, job.bits, data);
    }
  }
}

void quantize(const Job& job, const Tile& tile) {
  with_wide(job.wide, [&](auto wide) { quantize_tile<decltype(wide)>(job, tile); });
}

void dequantize(const Job& job, const Tile& tile, const NibbleTable* table) {
  if (table) return FastPaths::look_up(job, tile, *table);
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
}  // namespace dtype_bridge
