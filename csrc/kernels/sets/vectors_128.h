// Vectors of eight lanes for processors whose registers hold four: each is a pair of registers.
// A compiler that is given a vector wider than its registers compares it one lane at a time.
#pragma once

#include <type_traits>

#include "kernels/scalars.h"

namespace dtype_bridge {
namespace {

template <class T>
struct Pair {
  typedef T Half __attribute__((vector_size(16)));
  static constexpr int kHalfLanes = 16 / sizeof(T);
  Half low, high;

  Pair() = default;
  INLINE Pair(Half low, Half high) : low(low), high(high) {}
  INLINE Pair(T a, T b, T c, T d, T e, T f, T g, T h) : low{a, b, c, d}, high{e, f, g, h} {}
  // The same bits, as a cast between vector types gives.
  template <class Other>
  INLINE explicit Pair(Pair<Other> other) : low(Half(other.low)), high(Half(other.high)) {}

  INLINE T operator[](int lane) const {
    return lane < kHalfLanes ? low[lane] : high[lane - kHalfLanes];
  }
};

using Floats = Pair<float>;
using Ints = Pair<int32_t>;
using Uints = Pair<uint32_t>;
using Shorts = Pair<int16_t>;
using Bytes = Pair<int8_t>;

// What a comparison gives: all ones in each lane where it holds.
template <class T>
using MaskOf = std::conditional_t<sizeof(T) == 4, Ints, Pair<T>>;

#define FOR_BOTH_HALVES(op, Result)                               \
  template <class T>                                              \
  INLINE Result operator op(Pair<T> a, Pair<T> b) {               \
    using Half = typename Result::Half;                           \
    return {Half(a.low op b.low), Half(a.high op b.high)};        \
  }                                                               \
  template <class T>                                              \
  INLINE Result operator op(Pair<T> a, std::common_type_t<T> b) { \
    using Half = typename Result::Half;                           \
    return {Half(a.low op b), Half(a.high op b)};                 \
  }                                                               \
  template <class T>                                              \
  INLINE Result operator op(std::common_type_t<T> a, Pair<T> b) { \
    using Half = typename Result::Half;                           \
    return {Half(a op b.low), Half(a op b.high)};                 \
  }
#define ARITHMETIC(op)                                 \
  FOR_BOTH_HALVES(op, Pair<T>)                         \
  template <class T, class Other>                      \
  INLINE void operator op## = (Pair<T> & a, Other b) { \
    a = a op b;                                        \
  }

// clang-format off
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/)
ARITHMETIC(&) ARITHMETIC(|) ARITHMETIC(^) ARITHMETIC(<<) ARITHMETIC(>>)
FOR_BOTH_HALVES(<, MaskOf<T>) FOR_BOTH_HALVES(>, MaskOf<T>) FOR_BOTH_HALVES(>=, MaskOf<T>)
FOR_BOTH_HALVES(==, MaskOf<T>) FOR_BOTH_HALVES(!=, MaskOf<T>)
#undef ARITHMETIC
#undef FOR_BOTH_HALVES

template <class T>
INLINE Pair<T> select(MaskOf<T> mask, Pair<T> yes, Pair<T> no) {
  return Pair<T>((mask & MaskOf<T>(yes)) | ((mask ^ -1) & MaskOf<T>(no)));
}
// clang-format on

template <class T>
INLINE Pair<T> least(Pair<T> a, Pair<T> b) {
  return {least(a.low, b.low), least(a.high, b.high)};
}

template <class T>
INLINE Pair<T> greatest(Pair<T> a, Pair<T> b) {
  return {greatest(a.low, b.low), greatest(a.high, b.high)};
}

// Each lane's value in another type.
template <class To, class T>
INLINE To convert(Pair<T> x) {
  using Half = typename To::Half;
  return {__builtin_convertvector(x.low, Half), __builtin_convertvector(x.high, Half)};
}

// The operations that no operator spells. A set inherits these, and replaces those that it can.
struct PortableLanes {
  static INLINE bool any(Ints mask) {
    const Ints::Half both = mask.low | mask.high;
    return both[0] | both[1] | both[2] | both[3];
  }

  static INLINE Ints load_bytes(const void* p) {
    using EightInts = int32_t __attribute__((vector_size(32)));
    return as<Ints>(__builtin_convertvector(read<EightBytes>(p), EightInts));
  }

  static INLINE Ints load_shorts(const void* p) {
    using EightInts = int32_t __attribute__((vector_size(32)));
    return as<Ints>(__builtin_convertvector(read<EightShorts>(p), EightInts)) & 0xFFFF;
  }

  static INLINE void store_shorts(void* p, Ints x) {
    using EightInts = int32_t __attribute__((vector_size(32)));
    write(p, __builtin_convertvector(as<EightInts>(x), EightShorts));
  }

  static INLINE Floats load_halves(const void* p) {
    const Uints half = Uints(load_shorts(p)), bits = (half & 0x7FFF) << 13;
    const Floats normal = Floats(bits + (112 << 23));
    const Uints finite = Uints(least(normal, normal + normal - 0x1p-14f));
    return Floats(select(bits >= (31 << 23), bits | kInfinity, finite) | (half & 0x8000) << 16);
  }

  static INLINE void store_halves(void* p, Floats x) {
    const Ints magnitude = Ints(x) & kMagnitude, zeros = {};
    const Ints size = least(magnitude, zeros + as<int32_t>(65536.0f));
    const Ints exponent = greatest(size & kInfinity, zeros + (113 << 23));
    const Ints magic = exponent + (13 << 23);
    const Ints code = Ints(Floats(size) + Floats(magic)) - magic + ((exponent - (113 << 23)) >> 13);
    store_shorts(p, select(magnitude > kInfinity, zeros + 0x7E00, code | (Ints(x) >> 16 & 0x8000)));
  }

  // Narrows 32 lanes with signed saturation, in an order that `in_order` mends.
  static INLINE Bytes narrow(const Ints x[4]) {
    int32_t lanes[32];
    int8_t bytes[32];
    std::memcpy(lanes, x, sizeof lanes);
    for (int i = 0; i < 32; ++i) bytes[i] = int8_t(least(127, greatest(-128, lanes[i])));
    return read<Bytes>(bytes);
  }

  static INLINE Bytes in_order(Bytes x) { return x; }

  static INLINE EightShorts greater_half(Shorts x) { return greatest(x.low, x.high); }

  static INLINE void transpose(Floats x[8]) {
    float given[8][8], turned[8][8];
    std::memcpy(given, x, sizeof given);
    for (int i = 0; i < 64; ++i) turned[i / 8][i % 8] = given[i % 8][i / 8];
    std::memcpy(x, turned, sizeof turned);
  }

  // Lane i of the result is the greatest lane of x[i].
  static INLINE Ints greatest_of_each(const Ints x[8]) {
    int32_t lanes[8];
    for (int i = 0; i < 8; ++i) {
      const Ints::Half four = greatest(x[i].low, x[i].high);
      lanes[i] = greatest<int32_t>(greatest<int32_t>(four[0], four[1]),
                                   greatest<int32_t>(four[2], four[3]));
    }
    return read<Ints>(lanes);
  }
};

// The weight-only product works on single registers.
constexpr int kLanes = 4;
using Vector = Floats::Half;
using Words = Ints::Half;

INLINE Vector broadcast(float x) { return Vector{x, x, x, x}; }
INLINE Vector pick(Vector x, Words at) { return Vector{x[at[0]], x[at[1]], x[at[2]], x[at[3]]}; }

}  // namespace
}  // namespace dtype_bridge
