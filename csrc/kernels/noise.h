// Stochastic rounding. A value's noise is a hash of the seed and its index, so the result depends
// on neither the threads nor the device. dtype_bridge/tensors/kernels/codec.py says the same.
#pragma once

#include "codec.h"

namespace dtype_bridge {
namespace {

// MurmurHash3's finalizer.
INLINE Uints mixed(Uints x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// Uniform in [0, 1), for the eight values from index `first` on.
INLINE Floats noise(uint64_t seed, int64_t first) {
  const Uints low = uint32_t(first) + Uints{0, 1, 2, 3, 4, 5, 6, 7};
  const Uints high = uint32_t(first >> 32) - Uints(low < uint32_t(first));
  const Uints bits = mixed(mixed(low ^ uint32_t(seed)) + uint32_t(seed >> 32) + high);
  return convert<Floats>(Ints(bits >> 8)) * 0x1p-24f;
}

// One of the two values of the format around `x`, the nearer one more often.
INLINE Floats round_stochastically(const Codec& codec, Floats x, Floats chance) {
  const Floats size = Floats(least(magnitude(x), splat(as<int32_t>(0x1p20f))));
  const Floats spacing = codec.is_float
                             ? Floats(codec.exponent_of(Ints(size)) - ((23 - codec.shift) << 23))
                             : splat(1.0f);
  const Floats steps = size / spacing, below = convert<Floats>(convert<Ints>(steps));
  const Floats rounded = select(chance < steps - below, below + 1, below) * spacing;
  return select(magnitude(x) < kInfinity, Floats(Ints(rounded) | (Ints(x) & ~kMagnitude)), x);
}

}  // namespace
}  // namespace dtype_bridge
