// The integer product for many rows of x, and the convolution, whose rows are its output's pixels.
//
// The input is laid out in panels, with one row in each lane. The weight is read as it is stored, a
// word at a time, and only widened in the cache where `Dots` needs that.
#pragma once

#include "integer_weights.h"

namespace dtype_bridge {
namespace {

using Code = Dots::Code;
constexpr int kCodesInAWord = 4 / sizeof(Code);
constexpr int kPanel = Dots::kPanelVectors * kLanes, kTileRows = 6;
static_assert(kLongestPanel % kPanel == 0 && kBandRows % kTileRows == 0 && kBandRows % 8 == 0);

// Multiplies some words of a panel by those of six weight rows. It is a function of its own, since
// the sums fill the registers, and any other value that lives across its loop would push one out.
template <int kVectors>
__attribute__((noinline)) void multiply_tile(const char* panel, const char* const* rows,
                                             int64_t first_word, int64_t last_word,
                                             Words (*results)[kVectors]) {
  const char* weights[kTileRows];
  for (int i = 0; i < kTileRows; ++i) weights[i] = rows[i];
  Words sums[kTileRows][kVectors] = {};
  panel += first_word * kPanel * 4;
  int64_t word = first_word;
  do {
    Words inputs[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) inputs[v] = read<Words>(panel + v * sizeof(Words));
#pragma GCC unroll 6
    for (int i = 0; i < kTileRows; ++i) {
      const Words codes = Words{} + read<int32_t>(weights[i] + 4 * word);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] = Dots::add(sums[i][v], inputs[v], codes);
    }
    panel += kPanel * 4;
  } while (++word < last_word);
#pragma GCC unroll 6
  for (int i = 0; i < kTileRows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) results[i][v] = sums[i][v];
  }
}

class PanelKernel {
 public:
  PanelKernel(const IntegerProduct& product, const PanelRoom& room)
      : p_(product),
        w_(product.weight),
        room_(room),
        words_((w_.depth + kCodesInAWord - 1) / kCodesInAWord),
        // Sixteen bits hold a code less its zero point. In eight, some of that is left for later.
        shift_(sizeof(Code) == 2 ? p_.zero_point : Dots::kInputIsSigned * 128),
        zero_(p_.zero_point - shift_),
        int8_(info(DataType::INT8), true) {}

  bool multiply(const Tile& tile) {
    const int64_t last_row = tile.first_row + tile.rows;
    for (int64_t row = tile.first_row; row < last_row; row += kPanel) {
      char* const panel = room_.panels + (row - tile.first_row) * words_ * 4;
      const int64_t rows = least<int64_t>(kPanel, last_row - row);
      p_.taps ? pack_pixels(row, rows, panel) : pack_rows(row, rows, panel);
    }
    const int64_t last_column = tile.first_column + tile.columns;
    for (int64_t column = tile.first_column; column < last_column; column += kBandRows) {
      const int64_t columns = least(kBandRows, last_column - column);
      load_band(column, columns);
      for (int64_t row = tile.first_row; row < last_row; row += kPanel) {
        const char* const panel = room_.panels + (row - tile.first_row) * words_ * 4;
        const int64_t rows = least<int64_t>(kPanel, last_row - row);
        for (int first = 0; first < columns; first += kTileRows)
          add_up<Dots::kPanelVectors>(panel, rows, first);
        const Tile part = {row, rows, column, columns, 0};
        p_.taps ? store_pixels(part) : store_rows(part);
      }
    }
    return !Lanes::any(spoiled_);
  }

 private:
  void pack_rows(int64_t first_row, int64_t rows, char* panel) const {
    constexpr int64_t kRun = 256;  // Of each row, so that what is written stays in the cache.
    const uint8_t flip = p_.x_is_signed ? 0x80 : 0;
    const int shift = shift_;
    if (rows < kPanel) std::memset(panel, 0, words_ * kPanel * 4);
    for (int64_t first = 0; first < w_.depth; first += kRun) {
      const int64_t count = least(kRun, w_.depth - first);
      char* const part = panel + first / kCodesInAWord * kPanel * 4;
      Code codes[kRun] = {};
      for (int64_t row = 0; row < rows; ++row) {
        const uint8_t* const given = p_.x + (first_row + row) * w_.depth + first;
        for (int64_t i = 0; i < count; ++i) codes[i] = Code((given[i] ^ flip) - shift);
#pragma GCC unroll 8
        for (int64_t word = 0; word * kCodesInAWord < count; ++word)
          write(part + (word * kPanel + row) * 4, read<int32_t>(codes + word * kCodesInAWord));
      }
    }
  }

  void pack_pixels(int64_t first_pixel, int64_t pixels, char* panel) const {
    constexpr int64_t kRun = 64, kCopy = 16;
    const Images& images = p_.images;
    const int64_t* const taps = p_.taps;
    alignas(64) uint8_t gathered[kRun][kPanel + 64] = {};
    // Neighbours in a row of the output read neighbouring bytes, so they are copied together.
    int64_t sources[kPanel];
    int lanes[kPanel], copies = 0;
    for (int64_t lane = 0; lane < pixels;) {
      const int64_t line = (first_pixel + lane) / images.width;
      const int64_t column = (first_pixel + lane) % images.width;
      sources[copies] = line / images.height * images.image_stride +
                        line % images.height * images.line_stride + column;
      lanes[copies++] = int(lane);
      lane += least(kCopy, images.width - column);
    }
    for (int64_t first = 0; first < w_.depth; first += kRun) {
      const int64_t count = least(kRun, w_.depth - first);
      for (int copy = 0; copy < copies; ++copy) {
        const uint8_t* const source = p_.x + sources[copy];
        uint8_t* const target = gathered[0] + lanes[copy];
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i)
          std::memcpy(target + i * sizeof gathered[0], source + taps[first + i], kCopy);
      }
      interleave(gathered[0], sizeof gathered[0], count,
                 panel + first / kCodesInAWord * kPanel * 4);
    }
  }

  // Joins each pixel's codes from several lines of bytes into its word.
  INLINE void interleave(const uint8_t* lines, int64_t stride, int64_t count, char* out) const {
    constexpr int kBits = 8 * sizeof(Code);
    const int shift = shift_;
    for (int64_t line = 0; line < count; line += kCodesInAWord) {
#pragma GCC unroll 4
      for (int lane = 0; lane < kPanel; lane += kLanes, out += sizeof(Words)) {
        UnsignedWords word = {};
#pragma GCC unroll 4
        for (int i = 0; i < kCodesInAWord; ++i) {
          Words codes = widen_bytes<false>(lines + (line + i) * stride + lane);
          if constexpr (Dots::kInputIsSigned) codes = (codes - shift) & ((1 << kBits) - 1);
          word |= UnsignedWords(codes) << kBits * i;
        }
        write(out, word);
      }
    }
  }

  // Past the last row of the band, that one is taken again.
  void load_band(int64_t first_row, int64_t rows) {
    const bool is_read_in_place = w_.bits == 8 * sizeof(Code) && w_.depth % kCodesInAWord == 0;
    for (int64_t i = 0; i < kBandRows; ++i) {
      const int64_t own = least(i, rows - 1);
      const uint8_t* const stored = w_.codes + (first_row + own) * w_.row_bytes;
      char* const copy = room_.band + own * room_.band_stride;
      if (!is_read_in_place && i == own) widen(stored, reinterpret_cast<Code*>(copy));
      band_[i] = is_read_in_place ? reinterpret_cast<const char*>(stored) : copy;
      scales_[i] = scales_of(w_, first_row + own);
      for (int64_t group = 0; group < w_.groups; ++group)
        room_.offsets[i * w_.groups + group] = zero_ ? zero_ * sum_of_group(band_[i], group) : 0;
    }
  }

  void widen(const uint8_t* __restrict stored, Code* __restrict codes) const {
    const int64_t bytes = w_.row_bytes;
    if (w_.bits == 8) {
      for (int64_t i = 0; i < bytes; ++i) codes[i] = int8_t(stored[i]);
    } else {
      for (int64_t i = 0; i < bytes; ++i) {
        codes[2 * i] = Code(((stored[i] & 15) ^ 8) - 8);
        codes[2 * i + 1] = Code((stored[i] >> 4 ^ 8) - 8);
      }
    }
    std::memset(codes + w_.depth, 0, 4);
  }

  // Only codes of one byte leave a zero point, so only they are summed.
  int32_t sum_of_group(const char* row, int64_t group) const {
    int64_t at = group * w_.group_depth;
    const int64_t end = least(w_.depth, at + w_.group_depth);
    constexpr int64_t kBytes = sizeof(Words);
    Words even = {}, odd = {};
    const Words ones = Words{} + 0x01010101;
    for (; at + 2 * kBytes <= end; at += 2 * kBytes) {
      even = Dots::add(even, ones, read<Words>(row + at));
      odd = Dots::add(odd, ones, read<Words>(row + at + kBytes));
    }
    int32_t total = int32_t(sum_of_words(even + odd));
    for (; at < end; ++at) total += int8_t(row[at]);
    return total;
  }

  // Multiplies a panel by six rows of the band, in the fewest vectors that hold its rows.
  template <int kVectors>
  INLINE void add_up(const char* panel, int64_t rows, int first) {
    if constexpr (kVectors > 1) {
      if (rows <= (kVectors - 1) * kLanes) return add_up<kVectors - 1>(panel, rows, first);
    }
    const int64_t group_words = w_.groups == 1 ? words_ : w_.group_depth / kCodesInAWord;
    for (int64_t group = 0; group < w_.groups; ++group) {
      Words sums[kTileRows][kVectors];
      const int64_t last_word = least(words_, (group + 1) * group_words);
      multiply_tile<kVectors>(panel, band_ + first, group * group_words, last_word, sums);
      for (int i = 0; i < kTileRows; ++i) {
        const Words offset = Words{} + room_.offsets[(first + i) * w_.groups + group];
        const Vector scale = broadcast(read<float>(scales_[first + i] + 4 * group));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          float* const total = totals_[first + i] + v * kLanes;
          const Vector part = as_floats(minus(sums[i][v], offset)) * scale;
          write(total, group ? read<Vector>(total) + part : part);
        }
      }
    }
  }

  void store_rows(const Tile& tile) {
    Ints spoiled = {};
    for (int64_t column = 0; column < tile.columns; column += 8) {
      const int64_t count = tile.columns - column;
      const Floats bias = bias_at(p_, tile.first_column + column, count);
      for (int64_t first = 0; first < tile.rows; first += 8) {
        Floats square[8];
        for (int i = 0; i < 8; ++i) square[i] = read<Floats>(totals_[column + i] + first);
        Lanes::transpose(square);
        for (int64_t i = 0; i < least<int64_t>(8, tile.rows - first); ++i) {
          const int64_t row = tile.first_row + first + i;
          const Floats y = square[i] * p_.x_scales[row] + bias;
          spoiled |= is_not_finite(y);
          store_some(p_.out_type, p_.out, row * w_.rows + tile.first_column + column, y, count);
        }
      }
    }
    spoiled_ |= spoiled;
  }

  // The output is [images, channels, pixels], and a panel may span several images.
  void store_pixels(const Tile& tile) {
    const int64_t area = p_.images.height * p_.images.width;
    const Floats lowest = splat(p_.has_relu ? 0 : -kLargest);
    alignas(64) float bias[kBandRows], results[kPanel + 32] = {};
    for (int64_t column = 0; column < tile.columns; column += 8)
      write(bias + column, bias_at(p_, tile.first_column + column, tile.columns - column));
    Ints spoiled = {};
    for (int64_t lane = 0; lane < tile.rows;) {
      const int64_t image = (tile.first_row + lane) / area, pixel = (tile.first_row + lane) % area;
      const int64_t count = least(tile.rows - lane, area - pixel);
      const float scale = p_.x_scales[image];
      for (int64_t column = 0; column < tile.columns; ++column) {
        const int64_t index = (image * w_.rows + tile.first_column + column) * area + pixel;
        for (int64_t i = 0; i < count; i += 8) {
          const Floats y = read<Floats>(totals_[column] + lane + i) * scale + bias[column];
          spoiled |= is_not_finite(y);
          if (p_.out_type == DataType::INT8) {
            write(results + i, greatest(lowest, y) / p_.out_scale);
          } else {
            store_some(p_.out_type, p_.out, index + i, greatest(lowest, y), count - i);
          }
        }
        if (p_.out_type == DataType::INT8) store_codes(results, count, p_.out + index);
      }
      lane += count;
    }
    spoiled_ |= spoiled;
  }

  INLINE void store_codes(const float* values, int64_t count, char* out) const {
    for (int64_t i = 0; i < count; i += 32) {
      Floats run[4];
      std::memcpy(run, values + i, sizeof run);
      const Bytes codes = int8_.encode<false>(run, 0);
      if (count - i >= 32) {
        write(out + i, codes);
      } else {
        std::memcpy(out + i, &codes, count - i);
      }
    }
  }

  const IntegerProduct& p_;
  const IntegerWeight& w_;
  const PanelRoom room_;
  const int64_t words_;     // In a row of x or of the weight.
  const int shift_, zero_;  // The parts of the zero point that packing takes off, and that is left.
  const Codec int8_;
  const char* band_[kBandRows];
  const uint8_t* scales_[kBandRows];
  alignas(64) float totals_[kBandRows][kPanel + 16] = {};  // With room to read past the last row.
  Ints spoiled_ = {};
};

bool multiply_panels(const IntegerProduct& p, const Tile& tile, const PanelRoom& room) {
  return PanelKernel(p, room).multiply(tile);
}

}  // namespace
}  // namespace dtype_bridge
