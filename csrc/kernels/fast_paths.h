// The shortcuts that an instruction set may offer. Each gives the bits of the general code, or
// declines and leaves the work to it. A set inherits these, which all decline.
#pragma once

#include "scales.h"

namespace dtype_bridge {
namespace {

// How values meet their block's factor before they are encoded.
enum class Apply { Nothing, Multiply, Divide };

struct NoFastPaths {
  // Between bfloat16 and a narrow float, a scale that is a power of two only moves the exponent.
  static bool moves_exponents(const Job&, const Codec&, const float*, int64_t) { return false; }
  static int64_t encode_by_exponent(const Codec&, const char*, int64_t, const float*, int,
                                    uint8_t*) {
    return 0;
  }
  static int64_t decode_by_exponent(const Codec&, const uint8_t*, int64_t, const float*, int,
                                    char*) {
    return 0;
  }

  // The tables of kernels.h.
  static bool tabulate(const Job&, NibbleTable*) { return false; }
  static void look_up(const Job&, const Tile&, const NibbleTable&) {}
  static bool fill_table(const Job&, ScaleTable*) { return false; }
  static int64_t quantize_by_table(const Job&, const ScaleTable&, int64_t, int64_t) { return 0; }

  // 32 values of a run, from `first` on.
  template <class Wide, bool kFloat, Apply kApply>
  static INLINE bool encode_32(const Codec&, const char*, int64_t, const float*, int, float,
                               uint8_t*) {
    return false;
  }
  template <class Wide, bool kFloat>
  static INLINE bool decode_32(const Codec&, const uint8_t*, int64_t, const float*, int, float,
                               float, char*) {
    return false;
  }
};

}  // namespace
}  // namespace dtype_bridge
