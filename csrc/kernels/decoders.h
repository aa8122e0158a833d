// Packed codes to vectors of float32, in registers, for the weight-only product.
//
// A decoder turns kBytes bytes into kVectors vectors, and may read up to kReach bytes to do so.
// Each lane holds kRun consecutive values in as many vectors, so that a lane has one scale
// throughout a step. The values come out divided by `gain`, a power of two.
#pragma once

#include "codec.h"
#include "packing.h"

namespace dtype_bridge {
namespace {

INLINE float sum_of(Vector x) {
  using Four = float __attribute__((vector_size(16)));
  Four four = read<Four>(&x);
  for (int i = 1; i < kLanes / 4; ++i) four += read<Four>(reinterpret_cast<float*>(&x) + 4 * i);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

struct NibbleValues {
  float values[16];

  explicit NibbleValues(const Format& format) {
    const Codec codec(format, true);
    write(values, codec.decode(Ints{0, 1, 2, 3, 4, 5, 6, 7}));
    write(values + 8, codec.decode(Ints{8, 9, 10, 11, 12, 13, 14, 15}));
  }
};

// Any 4-bit format, by a table of its sixteen values.
struct Nibbles : NibbleLookup {
  static constexpr int kBytes = kVectors * kLanes / 2, kReach = kBytes;
  static constexpr bool kHidesNan = false, kMayBeAffine = true;
  static constexpr float gain = 1;

  explicit Nibbles(const Format& format) : NibbleLookup(NibbleValues(format).values) {}
};

template <bool kSigned>
struct Integers {
  static constexpr int kVectors = 32 / kLanes, kRun = 1, kBytes = 32, kReach = 32;
  static constexpr bool kHidesNan = false, kMayBeAffine = true;
  static constexpr float gain = 1;

  explicit Integers(const Format&) {}

  INLINE void decode(const uint8_t* p, Vector* out) const {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      out[i] = __builtin_convertvector(widen_bytes<kSigned>(p + i * kLanes), Vector);
    }
  }
};

template <class Decoder>
struct Tag {
  using Type = Decoder;
};

// Calls `function` with the tag of the format's decoder. Returns false if it has none.
template <class Function>
INLINE bool with_decoder(const Format& format, Function function) {
  const DataType type = format.type;
  if (format.bits == 4) return function(Tag<Nibbles>{});
  if (type == DataType::INT8) return function(Tag<Integers<true>>{});
  if (type == DataType::UINT8) return function(Tag<Integers<false>>{});
  if (format.bits == 6 && format.is_float()) return function(Tag<SmallFloats<6>>{});
  const bool fp8 = type == DataType::FLOAT8_E4M3FN || type == DataType::FLOAT8_E5M2;
  return fp8 && function(Tag<SmallFloats<8>>{});
}

}  // namespace
}  // namespace dtype_bridge
