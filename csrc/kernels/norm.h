// One row of an RMS norm or a layer norm, in float32, with its residual.
#pragma once

#include "kernels.h"
#include "wide.h"

namespace dtype_bridge {
namespace {

INLINE Floats load_at(DataType type, const char* values, int64_t index, int64_t count) {
  return with_wide(type, [&](auto wide) {
    return load_some<decltype(wide)>(values + index * wide.kSize, count);
  });
}

INLINE float sum_of_lanes(Floats x) {
  return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7]));
}

// Loads the row, with zeros after it. With a residual that is the total, as it has been stored.
void load_row(const Norm& norm, int64_t row, float* values) {
  for (int64_t i = 0; i < norm.columns; i += 8) {
    const int64_t index = row * norm.columns + i, count = norm.columns - i;
    Floats x = load_at(norm.type, norm.x, index, count);
    if (norm.residual) {
      const Floats total = x + load_at(norm.type, norm.residual, index, count);
      store_some(norm.type, norm.total, index, with_plain_nan(total), count);
      x = load_at(norm.type, norm.total, index, count);
    }
    write(values + i, x);
  }
}

void center(float* values, int64_t count) {
  Floats sums = {};
  for (int64_t i = 0; i < count; i += 8) sums += read<Floats>(values + i);
  const float mean = sum_of_lanes(sums) / float(count);
  for (int64_t i = 0; i < count; ++i) values[i] -= mean;
}

// `values` is room for the row, up to a multiple of eight. The result goes to the start of `out`.
void normalize(const Norm& norm, int64_t row, float* values, DataType out_type, char* out) {
  load_row(norm, row, values);
  if (norm.centers) center(values, norm.columns);
  Floats squares = {};
  for (int64_t i = 0; i < norm.columns; i += 8) {
    const Floats x = read<Floats>(values + i);
    squares += x * x;
  }
  const float gain = 1 / __builtin_sqrtf(sum_of_lanes(squares) / float(norm.columns) + norm.eps);
  for (int64_t i = 0; i < norm.columns; i += 8) {
    const int64_t count = norm.columns - i;
    Floats y = read<Floats>(values + i) * gain;
    if (norm.weight) y *= load_at(norm.weight_type, norm.weight, i, count);
    if (norm.bias) y += load_at(norm.bias_type, norm.bias, i, count);
    store_some(out_type, out, i, with_plain_nan(y), count);
  }
}

}  // namespace
}  // namespace dtype_bridge
