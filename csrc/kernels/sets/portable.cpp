// Plain C++, for any processor.
// processors: .*
// flags:
#include "vectors_128.h"

namespace dtype_bridge {
namespace {

using Lanes = PortableLanes;

}  // namespace
}  // namespace dtype_bridge

#include "kernels/fast_paths.h"

namespace dtype_bridge {
namespace {

constexpr int kRank = 0;
using FastPaths = NoFastPaths;

INLINE Vector fused(Vector a, Vector b, Vector c) { return a * b + c; }

template <bool kSigned>
INLINE Words widen_bytes(const uint8_t* p) {
  const auto at = [&](int lane) { return kSigned ? int(int8_t(p[lane])) : p[lane]; };
  return Words{at(0), at(1), at(2), at(3)};
}

struct NibbleLookup {
  static constexpr int kVectors = 4, kRun = 1;
  float table[256][2];  // Both values of a byte.

  explicit NibbleLookup(const float values[16]) {
    for (int i = 0; i < 256; ++i) table[i][0] = values[i % 16], table[i][1] = values[i / 16];
  }

  INLINE void decode(const uint8_t* p, Vector* out) const {
    using Pairs = double __attribute__((vector_size(16)));
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      out[i] = Vector(Pairs{read<double>(table[p[2 * i]]), read<double>(table[p[2 * i + 1]])});
    }
  }
};

template <int kBits>
struct SmallFloats {
  static constexpr int kVectors = 8, kRun = 1, kBytes = 4 * kBits, kReach = kBytes / 2 + 16;
  static constexpr bool kMayBeAffine = false;
  static constexpr bool kHidesNan = false;
  static constexpr float gain = 1;
  float table[1 << kBits];

  explicit SmallFloats(const Format& format) {
    const Codec codec(format, true);
    for (int i = 0; i < 1 << kBits; i += 8)
      write(table + i, codec.decode(Ints{0, 1, 2, 3, 4, 5, 6, 7} + i));
  }

  INLINE void decode(const uint8_t* p, Vector* out) const {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const uint32_t codes = read<uint32_t>(p + i * kBits / 2);
      const auto at = [&](int lane) { return table[codes >> lane * kBits & ((1 << kBits) - 1)]; };
      out[i] = Vector{at(0), at(1), at(2), at(3)};
    }
  }
};

struct Dots {
  using Code = int16_t;
  static constexpr bool kInputIsSigned = true;
  static constexpr int kPanelVectors = 2;
  static bool is_supported() { return true; }

  template <class T>
  static INLINE Words add_products(Words sums, Words a, Words b) {
    constexpr int kCount = sizeof(Words) / sizeof(T);
    T left[kCount], right[kCount];
    write(left, a), write(right, b);
    for (int i = 0; i < kCount; ++i) sums[i * kLanes / kCount] += left[i] * right[i];
    return sums;
  }

  static INLINE Words add(Words sums, Words inputs, Words weights) {
    return add_products<int16_t>(sums, inputs, weights);
  }

  static INLINE Words add_bytes(Words sums, Words weights, Words inputs) {
    return add_products<int8_t>(sums, weights, inputs);
  }

  static INLINE Words add_nibbles(Words sums, Words low, Words even, Words high, Words odd) {
    return add_bytes(add_bytes(sums, low, even), high, odd);
  }
};

}  // namespace
}  // namespace dtype_bridge

#include "kernels/instruction_set.h"
