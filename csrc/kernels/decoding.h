// Dequantizes one tile.
#pragma once

#include "fast_paths.h"
#include "packing.h"
#include "runs.h"

namespace dtype_bridge {
namespace {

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
      Wide::store(out, decode_any(codec, Lanes::load_bytes(bytes), scales[i >> shift], zero_point,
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
    if (FastPaths::decode_32<Wide, kFloat>(codec, codes, i, scales, shift, zero_point, global_scale,
                                           values))
      continue;
#pragma GCC unroll 4
    for (int64_t at = i; at < i + 32; at += 8) {
      const Ints code = Lanes::load_bytes(codes + at);
      const Floats x = kFloat ? codec.decode_finite(code) : codec.decode_integer(code) - zero_point;
      Wide::store(values + at * Wide::kSize, x * scales[at >> shift] * global_scale);
    }
  }
  careful(i, count);
}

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
  const bool tame = job.rule == Rule::None || !Lanes::any(wild);
  const auto decoder = codec.is_float ? decode_run<Wide, true> : decode_run<Wide, false>;
  const bool by_exponent =
      tame && FastPaths::moves_exponents(job, codec, blocks.scale, blocks.count);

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
        if (by_exponent &&
            run.count == FastPaths::decode_by_exponent(codec, codes + run.offset, run.count,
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
