// The steps of attention for one query and a tile of dequantized keys and values.
#pragma once

#include "decoders.h"
#include "kernels.h"

namespace dtype_bridge {
namespace {

static_assert(kHeadSizeStep % kLanes == 0 && kScoreStep % kLanes == 0);

// The keys that are worked on together, so that one addition need not wait for the last.
constexpr int kKeysAtOnce = 4;

template <int kKeys>
INLINE void score_some_keys(const float* query, const float* keys, int64_t size, float* scores) {
  Vector sums[kKeys] = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vector part = read<Vector>(query + i);
#pragma GCC unroll 4
    for (int key = 0; key < kKeys; ++key)
      sums[key] = fused(part, read<Vector>(keys + key * size + i), sums[key]);
  }
#pragma GCC unroll 4
  for (int key = 0; key < kKeys; ++key) scores[key] = sum_of(sums[key]);
}

// Writes the query's product with each key.
void score_keys(const float* query, const FloatRows& keys, float* scores) {
  const int64_t size = keys.size, count = keys.count;
  int64_t key = 0;
  for (; key + kKeysAtOnce <= count; key += kKeysAtOnce)
    score_some_keys<kKeysAtOnce>(query, keys.values + key * size, size, scores + key);
  for (; key < count; ++key)
    score_some_keys<1>(query, keys.values + key * size, size, scores + key);
}

// Ignores NaN. `count` is a multiple of kScoreStep.
float largest_score(const float* scores, int64_t count, float so_far) {
  Vector largest = broadcast(so_far);
  for (int64_t i = 0; i < count; i += kLanes) largest = greatest(read<Vector>(scores + i), largest);
  for (int lane = 0; lane < kLanes; ++lane) so_far = greatest<float>(largest[lane], so_far);
  return so_far;
}

// e^x for x <= 0. It keeps NaN, and gives 0 below e^-87, where float32's normal numbers end.
INLINE Vector exponential(Vector x) {
  constexpr float kLog2OfE = 1.44269504f;
  // ln 2 in two parts. The first is short enough that its product with the exponent is exact.
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // e^x = 2^exponent e^rest, with a whole exponent, and a rest of at most ln 2 / 2.
  const Vector rounded = x * kLog2OfE + kRounder;  // The exponent is in its low bits.
  const Vector exponent = rounded - kRounder;
  const Vector rest = x - exponent * kLn2High - exponent * kLn2Low;
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Vector series = broadcast(1.f / 5040);
#pragma GCC unroll 8
  for (const float coefficient : kTaylor) series = fused(series, rest, broadcast(coefficient));
  // The low byte is the exponent modulo 256. Adding float32's bias carries if it is negative.
  const Words biased_exponent = ((Words(rounded) & 0xFF) + 127) & 0xFF;
  const Vector power_of_two = Vector(biased_exponent << 23);
  return x < -87 ? Vector{} : series * power_of_two;
}

// Replaces each score by e^(score - largest), and returns the sum. `count` is a multiple of
// kScoreStep.
float weigh_scores(float* scores, int64_t count, float largest) {
  Vector total = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector weights = exponential(read<Vector>(scores + i) - largest);
    write(scores + i, weights);
    total += weights;
  }
  return sum_of(total);
}

// Adds each row of values, times its weight, to `totals`.
void add_weighted_values(const float* weights, const FloatRows& values, float* totals) {
  constexpr int kVectors = kHeadSizeStep / kLanes;
  const int64_t size = values.size, count = values.count;
  for (int64_t column = 0; column < size; column += kHeadSizeStep) {
    const auto add_row = [&](int64_t row, Vector* sums) __attribute__((always_inline)) {
      const float* const part = values.values + row * size + column;
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i)
        sums[i] = fused(broadcast(weights[row]), read<Vector>(part + i * kLanes), sums[i]);
    };
    Vector sums[kKeysAtOnce][kVectors] = {};
    int64_t row = 0;
    for (; row + kKeysAtOnce <= count; row += kKeysAtOnce) {
#pragma GCC unroll 4
      for (int i = 0; i < kKeysAtOnce; ++i) add_row(row + i, sums[i]);
    }
    for (; row < count; ++row) add_row(row, sums[0]);
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      float* const total = totals + column + i * kLanes;
      Vector sum = {};
#pragma GCC unroll 4
      for (int turn = 0; turn < kKeysAtOnce; ++turn) sum += sums[turn][i];
      write(total, read<Vector>(total) + sum);
    }
  }
}

}  // namespace
}  // namespace dtype_bridge
