// The weight-only product: one kernel over any decoder, with the sums in float32.
#pragma once

#include "decoders.h"
#include "kernels.h"
#include "wide.h"

namespace dtype_bridge {
namespace {

// The rows of x whose sums are held at once.
constexpr int64_t kInputs = 48;
// A tile of weight rows by rows of x has a register for each sum.
constexpr int kTileInputs = 4;
constexpr int tile_rows(int inputs) { return kLanes == 16 || inputs == 1 ? 4 : 2; }

enum class Scaling { AtTheEnd, Blocks, Affine };

// A row's scales and zero points for one chunk, as float32, with room for a vector's overrun.
struct RowScales {
  alignas(64) float scale[kChunk / 8 + 64];
  alignas(64) float zero_point[kChunk / 8 + 64];
};

template <class Decoder>
class Kernel {
  static constexpr int64_t kStep = Decoder::kVectors * kLanes;

 public:
  // A lane's values have to share a scale, and a step has to be whole blocks or lie within one.
  static bool takes(int64_t block) {
    const bool within_step = Decoder::kRun > 1 && block % Decoder::kRun == 0;
    return block == 0 || (kChunk % block == 0 && (block % kStep == 0 || within_step));
  }

  static void arrange(const Product& p) {
    const int64_t columns = p.weight.columns;
    with_wide(p.x_type, [&](auto wide) {
      for (int64_t row = 0; row < p.rows; ++row) {
        for (int64_t first = 0; first < p.stride; first += kStep) {
          float values[kStep] = {};
          for (int64_t i = 0; i < kStep && first + i < columns; i += 8) {
            const char* x = p.x + (row * columns + first + i) * wide.kSize;
            write(values + i, load_some<decltype(wide)>(x, columns - first - i));
          }
          float* const out = p.arranged + row * p.stride + first;
          for (int i = 0; i < kStep; ++i) {
            out[i] = values[Decoder::kRun == 1 ? i : i % kLanes * Decoder::kRun + i / kLanes];
          }
        }
      }
    });
  }

  // With `scales_take_gain` the decoder's gain costs nothing, but a large scale may overflow.
  Kernel(const Product& product, bool scales_take_gain)
      : p_(product),
        w_(product.weight),
        decoder_(w_.element),
        scale_gain_(scales_take_gain ? decoder_.gain : 1),
        elements_(w_.element, true),
        narrow_(w_.scale_format.bits == 8 ? w_.scale_format : w_.element, true),
        block_shift_(w_.grid_columns == 1 ? 62 : __builtin_ctzll(w_.block_columns)),
        scaling_(w_.zero_points         ? Scaling::Affine
                 : w_.grid_columns == 1 ? Scaling::AtTheEnd
                                        : Scaling::Blocks) {
    for (int lane = 0; lane < kLanes; ++lane)
      blocks_[lane] = int32_t(int64_t{lane} * Decoder::kRun >> block_shift_);
  }

  bool multiply(int64_t first_row, int64_t rows) {
    bool finite = true;
    for (int64_t input = 0; input < p_.rows; input += kInputs) {
      const int64_t inputs = least(kInputs, p_.rows - input);
      std::memset(sums_, 0, inputs * sizeof sums_[0]);
      for (int64_t row = 0; row < rows; row += 4) {
        for (int64_t column = 0; column < w_.columns; column += kChunk) {
          chunk(first_row, row, rows, input, inputs, column);
        }
      }
      finite &= finish(first_row, rows, input, inputs);
    }
    return finite;
  }

  void decode(const Tile& tile, float* out) {
    const int64_t columns = least(tile.columns, w_.columns - tile.first_column);
    for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      const uint8_t* const data = prepare(row, tile.first_column, columns, 0);
      int64_t column = 0;
      for (int64_t byte = 0; column < columns; column += kStep, byte += Decoder::kBytes) {
        prefetch(data, byte + 8 * w_.row_bytes);
        Vector weights[Decoder::kVectors];
        decoder_.decode(data + byte, weights);
        const int64_t block = column >> block_shift_;
        const Vector scale = per_lane(scales_[0].scale + block);
        const Vector zero_point =
            w_.zero_points ? per_lane(scales_[0].zero_point + block) : Vector{};
#pragma GCC unroll 8
        for (int i = 0; i < Decoder::kVectors; ++i) {
          const Vector value = weights[i] * decoder_.gain - zero_point;
          write(out + column + i * kLanes, value * scale * w_.global_scale);
        }
      }
      std::memset(out + column, 0, (tile.columns - column) * sizeof(float));
      if (hides_nan(data, columns)) *out = as<float>(kNan);
      out += tile.columns;
    }
  }

 private:
  // Loads the scales of part of a row into a slot, and gives codes that a last step may read past.
  INLINE const uint8_t* prepare(int64_t row, int64_t column, int64_t columns, int slot) {
    load_scales(row, column, columns, scales_[slot]);
    const uint8_t* const data = w_.data + row * w_.row_bytes + column / 8 * w_.bits;
    // That step may read on into the next row, as x is zero there, unless it could find NaN.
    const int64_t reach = (columns - 1) / kStep * Decoder::kBytes + Decoder::kReach;
    const bool finite = !w_.element.has_nan() || columns % kStep == 0;
    if (finite && data + reach <= w_.data + w_.rows * w_.row_bytes) return data;
    const int64_t bytes = packed_bytes(columns, w_.bits);
    std::memcpy(copies_[slot], data, bytes);
    std::memset(copies_[slot] + bytes, 0, 2 * Decoder::kReach);
    return copies_[slot];
  }

  INLINE bool hides_nan(const uint8_t* codes, int64_t count) const {
    return Decoder::kHidesNan && w_.element.type == DataType::FLOAT8_E4M3FN &&
           has_nan(codes, count);
  }

  // Four rows of the weight, from `column` on. Past the last row, that one is taken again.
  INLINE void chunk(int64_t first_row, int64_t row, int64_t rows, int64_t input, int64_t inputs,
                    int64_t column) {
    const int64_t columns = least(kChunk, w_.columns - column);
    const uint8_t* data[4];
    for (int i = 0; i < 4; ++i) {
      data[i] = prepare(first_row + least(row + i, rows - 1), column, columns, i);
      factors_[row + i] = scaling_ == Scaling::AtTheEnd ? scales_[i].scale[0] : 1;
    }
    for (int64_t m = 0; m < inputs; m += kTileInputs) {
      const float* x = p_.arranged + (input + m) * p_.stride + column;
      switch (least<int64_t>(kTileInputs, inputs - m)) {
        case 1:
          tiles<1>(data, x, columns, &sums_[m][row]);
          break;
        case 2:
          tiles<2>(data, x, columns, &sums_[m][row]);
          break;
        case 3:
          tiles<3>(data, x, columns, &sums_[m][row]);
          break;
        default:
          tiles<4>(data, x, columns, &sums_[m][row]);
      }
    }
    for (int i = 0; i < 4; ++i) {
      if (!hides_nan(data[i], columns)) continue;
      for (int64_t m = 0; m < inputs; ++m) sums_[m][row + i] = as<float>(kNan);
    }
  }

  static INLINE bool has_nan(const uint8_t* codes, int64_t count) {
    Bytes largest = {};
    for (int64_t i = 0; i < count; i += 32)
      largest = greatest(largest, read<Bytes>(codes + i) & 0x7F);
    return Lanes::any(Ints(largest == 0x7F) != 0);
  }

  INLINE void load_scales(int64_t row, int64_t column, int64_t columns, RowScales& out) const {
    const int64_t first = column >> block_shift_, count = ((columns - 1) >> block_shift_) + 1;
    const int64_t cell = (w_.block_rows == 1 ? row : row / w_.block_rows) * w_.grid_columns + first;
    if (w_.scale_format.bits == 32) {
      for (int64_t i = 0; i < count; ++i)
        out.scale[i] = read<float>(w_.scales + 4 * (cell + i)) * scale_gain_;
    } else {
      uint8_t copy[kChunk / 8 + 64];
      const uint8_t* codes = w_.scales + cell;
      if (p_.swizzled) {
        const int64_t tile = row / 128 * ((w_.grid_columns + 3) / 4);
        const uint8_t* from = w_.scales + tile * 512 + row % 32 * 16 + row % 128 / 32 * 4;
        for (int64_t i = 0; i < first % 4 + count; i += 4)
          write(copy + i, read<uint32_t>(from + (first + i) / 4 * 512));
        std::memset(copy + first % 4 + count, 0, 32);
        codes = copy + first % 4;
      } else if (cell + count + 32 > w_.grid_rows * w_.grid_columns) {
        std::memcpy(copy, codes, count);
        std::memset(copy + count, 0, 32);
        codes = copy;
      }
      decode_scales(codes, count, out.scale);
    }
    write(out.scale + count, Vector{});
    if (!w_.zero_points) return;
    for (int64_t i = 0; i < count; ++i) {
      out.zero_point[i] = elements_.decode_integer(splat(int32_t(w_.zero_points[cell + i])))[0];
    }
    write(out.zero_point + count, Vector{});
  }

  // May read and write 32 at a time.
  INLINE void decode_scales(const uint8_t* codes, int64_t count, float* scales) const {
    // A set whose decoder hides NaN converts by way of float16, which is quicker here too.
    if (SmallFloats<8>::kHidesNan && w_.scale_format.type == DataType::FLOAT8_E4M3FN &&
        !has_nan(codes, count)) {
      const SmallFloats<8> decoder(info(DataType::FLOAT8_E4M3FN));
      for (int64_t i = 0; i < count; i += 32) {
        Vector vectors[32 / kLanes];
        decoder.decode(codes + i, vectors);
        for (int n = 0; n < 32 / kLanes; ++n)
          write(scales + i + n * kLanes, vectors[n] * (decoder.gain * scale_gain_));
      }
      return;
    }
    for (int64_t i = 0; i < count; i += 8) {
      const Ints code = Lanes::load_bytes(codes + i);
      // An E8M0 byte is a float32's exponent field, but for 0, a subnormal, and 255, which is NaN.
      const Floats scale = narrow_.has_zero
                               ? narrow_.decode(code)
                               : Floats(greatest(code << 23, splat(1 << 22)) | (code == 255));
      write(scales + i, scale * scale_gain_);
    }
  }

  template <int kInputsHere>
  INLINE void tiles(const uint8_t* const* data, const float* x, int64_t columns,
                    float* sums) const {
    constexpr int kRows = tile_rows(kInputsHere);
    for (int row = 0; row < 4; row += kRows) {
      if (scaling_ == Scaling::Blocks) {
        tile<kRows, kInputsHere, Scaling::Blocks>(data + row, scales_ + row, x, columns,
                                                  sums + row);
      } else if (scaling_ == Scaling::AtTheEnd) {
        tile<kRows, kInputsHere, Scaling::AtTheEnd>(data + row, scales_ + row, x, columns,
                                                    sums + row);
      } else if constexpr (Decoder::kMayBeAffine) {
        tile<kRows, kInputsHere, Scaling::Affine>(data + row, scales_ + row, x, columns,
                                                  sums + row);
      }
    }
  }

  INLINE Vector per_lane(const float* blocks) const {
    return Decoder::kRun == 1 ? broadcast(*blocks) : pick(read<Vector>(blocks), blocks_);
  }

  template <int kRows, int kInputsHere, Scaling kScaling>
  __attribute__((noinline)) void tile(const uint8_t* const* data, const RowScales* scales,
                                      const float* x, int64_t columns, float* sums) const {
    const Decoder decoder = decoder_;
    const int64_t stride = p_.stride, ahead = 4 * w_.row_bytes;
    const int shift = block_shift_;
    Vector totals[kRows][kInputsHere] = {};
    for (int64_t column = 0, byte = 0; column < columns; column += kStep, byte += Decoder::kBytes) {
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
        // Short rows end before the processor's own prefetching has found them.
        prefetch(data[row], byte + ahead);
        Vector weights[Decoder::kVectors], scale = {}, zero_point = {};
        decoder.decode(data[row] + byte, weights);
        if constexpr (kScaling != Scaling::AtTheEnd)
          scale = per_lane(scales[row].scale + (column >> shift));
        if constexpr (kScaling == Scaling::Affine)
          zero_point = per_lane(scales[row].zero_point + (column >> shift));
        // With one row of x it is cheaper to scale the step's sum than each of its vectors.
        constexpr bool kScalesSum = kInputsHere == 1;
        Vector step = {};
#pragma GCC unroll 8
        for (int i = 0; i < Decoder::kVectors; ++i) {
          Vector w = kScaling == Scaling::Affine ? weights[i] - zero_point : weights[i];
          const float* inputs = x + column + i * kLanes;
          if constexpr (kScalesSum) {
            step = i ? fused(w, read<Vector>(inputs), step) : w * read<Vector>(inputs);
          } else {
            if constexpr (kScaling != Scaling::AtTheEnd) w *= scale;
#pragma GCC unroll 4
            for (int m = 0; m < kInputsHere; ++m)
              totals[row][m] = fused(w, read<Vector>(inputs + m * stride), totals[row][m]);
          }
        }
        if constexpr (kScalesSum) {
          totals[row][0] = kScaling == Scaling::AtTheEnd ? totals[row][0] + step
                                                         : fused(step, scale, totals[row][0]);
        }
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int m = 0; m < kInputsHere; ++m) sums[m * kProductRows + row] += sum_of(totals[row][m]);
    }
  }

  // Returns whether every result is finite in float32.
  bool finish(int64_t first_row, int64_t rows, int64_t input, int64_t inputs) const {
    Ints overflowed = {};
    for (int64_t row = 0; row < rows; row += 8) {
      const int64_t count = least<int64_t>(8, rows - row);
      Floats bias = splat(-0.0f);
      if (p_.bias) {
        bias = with_wide(p_.bias_type, [&](auto wide) {
          return load_some<decltype(wide)>(p_.bias + (first_row + row) * wide.kSize, count);
        });
      }
      with_wide(p_.out_type, [&](auto wide) {
        for (int64_t m = 0; m < inputs; ++m) {
          const Floats y =
              read<Floats>(&sums_[m][row]) * read<Floats>(factors_ + row) * w_.global_scale + bias;
          overflowed |= (Ints(y) & 0x7F800000) == 0x7F800000;
          char values[8 * wide.kSize];
          wide.store(values, with_plain_nan(y));
          std::memcpy(p_.out + ((input + m) * w_.rows + first_row + row) * wide.kSize, values,
                      count * wide.kSize);
        }
      });
    }
    return !Lanes::any(overflowed);
  }

  const Product& p_;
  const Job& w_;
  const Decoder decoder_;
  const float scale_gain_;
  const Codec elements_, narrow_;
  const int block_shift_;
  const Scaling scaling_;
  Words blocks_;  // Each lane's block, counted from the step's first.
  RowScales scales_[4];
  uint8_t copies_[4][kChunk + 2 * Decoder::kReach];
  float sums_[kInputs][kProductRows], factors_[kProductRows] = {};
};

bool takes(const Format& element, int64_t block) {
  return with_decoder(element,
                      [&](auto tag) { return Kernel<typename decltype(tag)::Type>::takes(block); });
}

void arrange(const Product& product) {
  with_decoder(product.weight.element, [&](auto tag) {
    Kernel<typename decltype(tag)::Type>::arrange(product);
    return true;
  });
}

bool multiply(const Product& product, int64_t first_row, int64_t rows) {
  return with_decoder(product.weight.element, [&](auto tag) {
    return Kernel<typename decltype(tag)::Type>(product, true).multiply(first_row, rows);
  });
}

void decode(const Product& product, const Tile& tile, float* out) {
  with_decoder(product.weight.element, [&](auto tag) {
    Kernel<typename decltype(tag)::Type>(product, false).decode(tile, out);
    return true;
  });
}

}  // namespace
}  // namespace dtype_bridge
