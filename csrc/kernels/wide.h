// Loads and stores of the wide float types, all seen as float32.
#pragma once

#include "dtype_bridge/data_type.h"
#include "lanes.h"

namespace dtype_bridge {
namespace {

struct Float32 {
  static constexpr int kSize = 4;
  static INLINE Floats load(const char* p) { return read<Floats>(p); }
  static INLINE void store(char* p, Floats x) { write(p, x); }
};

struct Float16 {
  static constexpr int kSize = 2;
  static INLINE Floats load(const char* p) { return Lanes::load_halves(p); }
  static INLINE void store(char* p, Floats x) { Lanes::store_halves(p, x); }
};

struct BFloat16 {
  static constexpr int kSize = 2;
  static INLINE Floats load(const char* p) { return Floats(Uints(Lanes::load_shorts(p)) << 16); }
  // A NaN must have no low bits set, or rounding could carry into its sign.
  static INLINE void store(char* p, Floats x) {
    const Uints bits = Uints(x);
    Lanes::store_shorts(p, Ints((bits + 0x7FFF + (bits >> 16 & 1)) >> 16));
  }
};

struct Float64 {
  static constexpr int kSize = 8;
  // Rounds to odd: a later, coarser rounding then gives what it would have given from float64.
  static INLINE Floats load(const char* p) {
    int32_t bits[8];
    for (int i = 0; i < 8; ++i) {
      const double exact = read<double>(p + 8 * i);
      const float near = float(exact);
      const bool away = __builtin_fabs(near) > __builtin_fabs(exact);
      bits[i] = (as<int32_t>(near) - away) | (near < exact || near > exact);
    }
    return read<Floats>(bits);
  }
  static INLINE void store(char* p, Floats x) {
    for (int i = 0; i < 8; ++i) write(p + 8 * i, double(x[i]));
  }
};

// Loads up to eight values, and zeros after them.
template <class Wide>
INLINE Floats load_some(const char* p, int64_t count) {
  if (__builtin_expect(count >= 8, 1)) return Wide::load(p);
  char padded[8 * Wide::kSize] = {};
  std::memcpy(padded, p, count * Wide::kSize);
  return Wide::load(padded);
}

template <class Function>
INLINE auto with_wide(DataType type, Function function) {
  if (type == DataType::BFLOAT16) return function(BFloat16{});
  if (type == DataType::FLOAT16) return function(Float16{});
  if (type == DataType::FLOAT32) return function(Float32{});
  return function(Float64{});
}

// Stores the first `count` of eight results.
INLINE void store_some(DataType type, char* out, int64_t index, Floats y, int64_t count) {
  with_wide(type, [&](auto wide) {
    char* const first = out + index * wide.kSize;
    if (count >= 8) return wide.store(first, y);
    char values[8 * wide.kSize];
    wide.store(values, y);
    std::memcpy(first, values, count * wide.kSize);
  });
}

// `BFloat16::store` takes no other NaN.
INLINE Floats with_plain_nan(Floats x) { return select(x == x, x, Floats(splat(kNan))); }

}  // namespace
}  // namespace dtype_bridge
