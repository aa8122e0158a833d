// What the two integer kernels share: the weight's scales, and the way from sums to results.
#pragma once

#include "decoders.h"
#include "kernels.h"
#include "wide.h"

namespace dtype_bridge {
namespace {

using UnsignedWords = uint32_t __attribute__((vector_size(sizeof(Words))));

// Sums wrap around on the way, and are right in the end.
INLINE Words minus(Words a, Words b) { return Words(UnsignedWords(a) - UnsignedWords(b)); }
INLINE Vector as_floats(Words x) { return __builtin_convertvector(x, Vector); }

INLINE uint32_t sum_of_words(Words x) {
  using Four = uint32_t __attribute__((vector_size(16)));
  Four four = read<Four>(&x);
  for (int i = 1; i < kLanes / 4; ++i) four += read<Four>(reinterpret_cast<int32_t*>(&x) + 4 * i);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE const uint8_t* scales_of(const IntegerWeight& w, int64_t row) {
  return w.scales + 4 * row * w.scale_stride;
}

// Loads the bias of up to eight of the weight's rows.
INLINE Floats bias_at(const IntegerProduct& p, int64_t row, int64_t count) {
  if (!p.bias) return splat(-0.0f);
  return with_wide(p.bias_type, [&](auto wide) {
    return load_some<decltype(wide)>(p.bias + row * wide.kSize, count);
  });
}

INLINE Ints is_not_finite(Floats y) { return (Ints(y) & kInfinity) == kInfinity; }

}  // namespace
}  // namespace dtype_bridge
