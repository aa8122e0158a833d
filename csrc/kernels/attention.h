// Attention's two products, for one query and a tile of dequantized keys or values.
#pragma once

#include "decoders.h"
#include "kernels.h"

namespace dtype_bridge {
namespace {

static_assert(kHeadSizeStep % kLanes == 0);

// Writes the query's product with each key.
void score_keys(const float* query, const FloatRows& keys, float* scores) {
  const int64_t size = keys.size;
  const float* key = keys.values;
  for (int64_t index = 0; index < keys.count; ++index, key += size) {
    Vector sums = {};
    for (int64_t i = 0; i < size; i += kLanes)
      sums = fused(read<Vector>(query + i), read<Vector>(key + i), sums);
    scores[index] = sum_of(sums);
  }
}

// Adds each row of values, times its weight, to `totals`.
void add_weighted_values(const float* weights, const FloatRows& values, float* totals) {
  // The rows take turns among several sums, so that an addition need not wait for the last one.
  constexpr int kSums = 4;
  const int64_t size = values.size, count = values.count;
  for (int64_t column = 0; column < size; column += kLanes) {
    const float* const first = values.values + column;
    const auto add_row = [&](int64_t row, Vector sum) __attribute__((always_inline)) {
      return fused(broadcast(weights[row]), read<Vector>(first + row * size), sum);
    };
    Vector sums[kSums] = {};
    int64_t row = 0;
    for (; row + kSums <= count; row += kSums) {
#pragma GCC unroll 4
      for (int i = 0; i < kSums; ++i) sums[i] = add_row(row + i, sums[i]);
    }
    for (; row < count; ++row) sums[0] = add_row(row, sums[0]);
    const Vector tile_total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    write(totals + column, read<Vector>(totals + column) + tile_total);
  }
}

}  // namespace
}  // namespace dtype_bridge
