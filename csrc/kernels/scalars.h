// Unaligned loads and stores, and the constants of float32.
//
// The kernels' headers keep everything in an unnamed namespace and use no standard templates:
// the linker could otherwise hand the AVX2 copy of a function to the portable kernels.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

namespace dtype_bridge {
namespace {

constexpr int32_t kMagnitude = 0x7FFFFFFF, kInfinity = 0x7F800000, kNan = 0x7FC00000;
constexpr float kLargest = 0x1.fffffep127f;

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

// Into the second level of cache, or with 3 the first. The address need not be in any array.
template <int kLocality = 2>
INLINE void prefetch(const void* from, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + bytes), 0, kLocality);
}

// Both return `b` when either is NaN.
template <class T>
INLINE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T greatest(T a, T b) {
  return a > b ? a : b;
}

using EightShorts = int16_t __attribute__((vector_size(16)));
using EightBytes = uint8_t __attribute__((vector_size(8)));

}  // namespace
}  // namespace dtype_bridge
