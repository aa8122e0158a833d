// The integer product for a few rows of x. A register holds a run of one weight row's codes.
//
// It may read a step past the last row of codes, and a vector past the last scale.
#pragma once

#include "integer_weights.h"

namespace dtype_bridge {
namespace {

template <int kBits>
class RowKernel {
  static constexpr int kBytes = sizeof(Words), kStep = kBytes * 8 / kBits, kRows = 4;

 public:
  // Pads each row of x with zeros to whole steps. For int4, a step has its even codes first.
  // After the codes come each step's products with a weight of zeros, which `Dots` may offset.
  static void arrange(const IntegerProduct& p, char* room) {
    const int64_t depth = p.weight.depth, steps = steps_of(p.weight);
    for (int64_t row = 0; row < p.rows; ++row) {
      int8_t* const codes = reinterpret_cast<int8_t*>(room + row * row_size(p.weight));
      for (int64_t step = 0; step < steps; ++step) {
        int8_t given[kStep] = {};
        const int64_t count = least<int64_t>(kStep, depth - step * kStep);
        std::memcpy(given, p.x + row * depth + step * kStep, count);
        int8_t* const own = codes + step * kStep;
        if constexpr (kBits == 8) {
          std::memcpy(own, given, kStep);
        } else {
          for (int i = 0; i < kBytes; ++i)
            own[i] = given[2 * i], own[kBytes + i] = given[2 * i + 1];
        }
        write(codes + steps * kStep + step * kBytes, add(Words{}, Words{}, own));
      }
    }
  }

  static bool multiply(const IntegerProduct& p, const IntegerWeight& w, const char* arranged,
                       int64_t first_column) {
    Ints spoiled = {};
    for (int64_t input = 0; input < p.rows; ++input) {
      const int8_t* const x = reinterpret_cast<const int8_t*>(arranged + input * row_size(w));
      const uint32_t offset = w.groups == 1 ? whole_offset(w, x) : 0;
      for (int64_t row = 0; row < w.rows; row += 8) {
        float sums[8] = {};
        for (int64_t half = 0; half < 8 && row + half < w.rows; half += kRows) {
          if (w.groups == 1) {
            whole_rows(w, row + half, x, offset, sums + half);
          } else {
            by_groups(w, row + half, x, sums + half);
          }
        }
        const int64_t count = w.rows - row, column = first_column + row;
        const Floats y = read<Floats>(sums) * p.x_scales[input] + bias_at(p, column, count);
        spoiled |= is_not_finite(y);
        store_some(p.out_type, p.out, input * p.weight.rows + column, y, count);
      }
    }
    return !Lanes::any(spoiled);
  }

 private:
  static int64_t steps_of(const IntegerWeight& w) { return (w.depth + kStep - 1) / kStep; }
  static int64_t row_size(const IntegerWeight& w) { return steps_of(w) * (kStep + kBytes); }

  static INLINE Words add(Words sums, Words weights, const int8_t* x) {
    if constexpr (kBits == 8) return Dots::add_bytes(sums, weights, read<Words>(x));
    // With the sign bit flipped, a nibble is its code plus eight.
    const UnsignedWords nibbles = UnsignedWords(weights) ^ 0x88888888;
    return Dots::add_nibbles(sums, Words(nibbles & 0x0F0F0F0F), read<Words>(x),
                             Words(nibbles >> 4 & 0x0F0F0F0F), read<Words>(x + kBytes));
  }

  static uint32_t whole_offset(const IntegerWeight& w, const int8_t* x) {
    const int64_t steps = steps_of(w);
    UnsignedWords total = {};
    for (int64_t step = 0; step < steps; ++step)
      total += read<UnsignedWords>(x + steps * kStep + step * kBytes);
    return sum_of_words(Words(total));
  }

  // In both of these, the last row is taken again in place of any past it.
  static INLINE void whole_rows(const IntegerWeight& w, int64_t first, const int8_t* x,
                                uint32_t offset, float* results) {
    const uint8_t* codes[kRows];
    for (int i = 0; i < kRows; ++i) codes[i] = w.codes + least(first + i, w.rows - 1) * w.row_bytes;
    const int64_t steps = steps_of(w), ahead = 2 * kRows * w.row_bytes;
    Words sums[kRows] = {};
    for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        prefetch(codes[i], step * kBytes + ahead);
        sums[i] = add(sums[i], read<Words>(codes[i] + step * kBytes), x + step * kStep);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
      const float scale = read<float>(scales_of(w, least(first + i, w.rows - 1)));
      results[i] = float(int32_t(sum_of_words(sums[i]) - offset)) * scale;
    }
  }

  static INLINE void by_groups(const IntegerWeight& w, int64_t first, const int8_t* x,
                               float* results) {
    const uint8_t *codes[kRows], *scales[kRows];
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = least(first + i, w.rows - 1);
      codes[i] = w.codes + row * w.row_bytes;
      scales[i] = scales_of(w, row);
    }
    const int64_t steps = steps_of(w), ahead = 2 * kRows * w.row_bytes;
    const int shift = __builtin_ctzll(w.group_depth);
    Words group_of_lane;  // Counted from the step's first.
    for (int lane = 0; lane < kLanes; ++lane) group_of_lane[lane] = lane * (32 / kBits) >> shift;
    Vector totals[kRows] = {};
    for (int64_t step = 0; step < steps; ++step) {
      const Words start = minus(Words{}, read<Words>(x + steps * kStep + step * kBytes));
      const int64_t group = step * kStep >> shift;
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
        prefetch(codes[i], step * kBytes + ahead);
        const Words sums = add(start, read<Words>(codes[i] + step * kBytes), x + step * kStep);
        const Vector scale = pick(read<Vector>(scales[i] + 4 * group), group_of_lane);
        totals[i] = fused(as_floats(sums), scale, totals[i]);
      }
    }
    prefetch(scales[0], 4 * 2 * kRows * w.scale_stride);
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) results[i] = sum_of(totals[i]);
  }
};

void arrange_rows(const IntegerProduct& p, char* room) {
  p.weight.bits == 8 ? RowKernel<8>::arrange(p, room) : RowKernel<4>::arrange(p, room);
}

bool multiply_rows(const IntegerProduct& p, const IntegerWeight& part, const char* arranged,
                   int64_t first_column) {
  const auto multiply = part.bits == 8 ? RowKernel<8>::multiply : RowKernel<4>::multiply;
  return multiply(p, part, arranged, first_column);
}

}  // namespace
}  // namespace dtype_bridge
