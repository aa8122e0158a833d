// What follows from an instruction set's vectors of eight lanes, which it has defined by now.
#pragma once

#include "scalars.h"

namespace dtype_bridge {
namespace {

INLINE Floats splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }
INLINE Ints splat(int32_t x) { return Ints{x, x, x, x, x, x, x, x}; }
INLINE Ints magnitude(Floats x) { return Ints(x) & kMagnitude; }

// Keeps NaN.
INLINE Floats clamp(Floats x, Floats low, Floats high) { return least(high, greatest(low, x)); }

INLINE int32_t greatest_lane(Ints x) {
  int32_t result = x[0];
  for (int i = 1; i < 8; ++i) result = greatest<int32_t>(result, x[i]);
  return result;
}

}  // namespace
}  // namespace dtype_bridge
