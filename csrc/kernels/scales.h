// The scales of a tile's blocks: finding, storing and loading them.
// docs/schemes.md states the order of operations, which decides the last bit.
#pragma once

#include "codec.h"
#include "kernels.h"
#include "wide.h"

namespace dtype_bridge {
namespace {

// A tile's blocks, with room for a vector's overrun.
struct Blocks {
  int64_t count;
  alignas(32) float scale[kTileBlocks + 16];
  alignas(32) float zero_point[kTileBlocks + 16];
};

// The lanes' greatest is the bits of the largest magnitude. NaN and infinity compare highest.
template <class Wide>
INLINE Ints magnitudes_of(const char* p, int64_t count, Ints largest) {
  int64_t i = 0;
  if constexpr (Wide::kSize == 2) {  // 16-bit patterns order as their values do.
    if (count >= 16) {
      Shorts most = read<Shorts>(p) & 0x7FFF;
      for (i = 16; i + 16 <= count; i += 16) {
        if (count > kPiece) prefetch(p, 2 * i + 4096);
        most = greatest(most, read<Shorts>(p + 2 * i) & 0x7FFF);
      }
      const EightShorts eight = Lanes::greater_half(most);
      largest = greatest(largest, Ints(Wide::load(reinterpret_cast<const char*>(&eight))));
    }
  }
  for (; i < count; i += 8) {
    largest = greatest(largest, magnitude(load_some<Wide>(p + i * Wide::kSize, count - i)));
  }
  return largest;
}

template <class Wide>
Range range_of(const char* p, int64_t count, bool both_ends, Range range) {
  const Ints largest = magnitudes_of<Wide>(p, count, magnitude(splat(range.high)));
  const int32_t size = greatest_lane(largest);
  if (size >= kInfinity) return {as<float>(kNan), as<float>(kNan)};
  if (!both_ends) return {0, as<float>(size)};
  Floats low = splat(range.low), high = splat(range.high);
  for (int64_t i = 0; i < count; i += 8) {
    const Floats x = load_some<Wide>(p + i * Wide::kSize, count - i);
    low = least(x, low);
    high = greatest(x, high);
  }
  return {-as<float>(greatest_lane(magnitude(low))), as<float>(greatest_lane(magnitude(high)))};
}

// The largest value that the output can hold. Products of finite numbers saturate there.
float output_limit(const Job& job) {
  static constexpr float kHalf = info(DataType::FLOAT16).max();
  static constexpr float kBrain = info(DataType::BFLOAT16).max();
  return job.wide == DataType::FLOAT16 ? kHalf : job.wide == DataType::BFLOAT16 ? kBrain : kLargest;
}

// Right for any codes and scales.
INLINE Floats decode_any(const Codec& codec, Ints codes, float scale, float zero_point,
                         float global_scale, float limit) {
  const Floats element = codec.decode(codes) - zero_point;
  const Floats value = element * scale * global_scale;
  const Ints finite = greatest(magnitude(element), magnitude(splat(scale))) < kInfinity;
  const Floats limited = select(finite, clamp(value, splat(-limit), splat(limit)), value);
  return select(value == value, limited, Floats(splat(kNan)));
}

class Scaler {
 public:
  explicit Scaler(const Job& job)
      : element(job.element, job.saturate),
        is_wide(job.scale_format.bits == 32),
        narrow(is_wide ? job.element : job.scale_format, true),
        lift(job.global_scale < 0x1p-64f ? 0x1p64f : 1),
        job_(job) {}

  const Codec element;
  const bool is_wide;  // Whether scales are float32, which values are divided by.
  const Codec narrow;  // The codec of other scales.
  // The reciprocal of a tiny global scale would overflow, so it and the values are raised first.
  const float lift;

  // What values are divided by (float32 scales) or multiplied by (the others).
  INLINE Floats factor(Floats scale) const {
    return is_wide ? scale : 1 / (job_.global_scale * lift) / scale;
  }

  // The codes of narrow scales, from the bits of each block's largest magnitude.
  INLINE Ints codes(Ints largest) const {
    const Floats ratio = Floats(largest) / element.max;
    Ints code;
    if (narrow.has_zero) {
      const Floats wanted = ratio / job_.global_scale;
      code = greatest(narrow.encode_float(wanted), splat(1));
      if (job_.rule == Rule::Up) {
        code = least(code - (narrow.decode(code) < wanted), splat(narrow.max_code));
      }
      code = select(largest == 0, splat(1 << (23 - narrow.shift)), code);
    } else if (job_.rule == Rule::Floor || job_.rule == Rule::Even) {
      const int32_t half = job_.rule == Rule::Even ? 1 << (element.shift - 1) : 0;
      const Ints exponent = (least(largest, splat(kInfinity)) + half) >> 23;
      const int32_t top = (as<int32_t>(element.max) >> 23) - 127;
      code = least(greatest(exponent - top, Ints{}), splat(narrow.max_code));
    } else {
      code = narrow.encode_float(ratio);
    }
    return select(largest >= kInfinity, splat(narrow.nan_code), code);
  }

  // Chooses and stores the scale and zero point of one block.
  void store(int64_t cell, Range range) const {
    if (!is_wide) {
      job_.scales[cell] = uint8_t(codes(magnitude(splat(range.high)))[0]);
      return;
    }
    // Rounding the zero point shifts the range, so "up" keeps one step spare and nothing clips.
    const bool spare = job_.rule == Rule::Up && element.max - element.min > 1;
    const float steps = job_.zero_points ? element.max - element.min - spare : element.max;
    const float span = range.high - range.low;
    float scale = span > kLargest ? range.high / steps - range.low / steps : span / steps;
    scale = span == 0 ? 1 : greatest(0x1p-149f, scale);
    write(job_.scales + 4 * cell, scale);
    if (job_.zero_points) {
      const Ints code =
          element.encode_integer(splat(-range.low / scale + 0.5f * spare), element.min);
      job_.zero_points[cell] = uint8_t(code[0] & element.mask);
    }
  }

  // Replaces a block's narrow scale by the neighbour with the least squared error.
  template <class Wide>
  void search(int64_t cell, const char* first, int64_t rows, int64_t columns) const {
    const int32_t usual = job_.scales[cell];
    if (usual == narrow.nan_code) return;
    const Ints steps = narrow.has_zero ? Ints{-2, -1, 1, 2, 3, 4, 5, 6} : splat(-1);
    const Ints tried =
        least(greatest(usual + steps, splat(int32_t(narrow.has_zero))), splat(narrow.max_code));
    const Floats scales = narrow.decode(tried), factors = factor(scales);
    const auto error = [&](float scale, float by) {
      using Doubles = double __attribute__((vector_size(32)));
      Doubles sum = {};
      for (int64_t row = 0; row < rows; ++row) {
        const char* p = first + row * job_.columns * Wide::kSize;
        for (int64_t i = 0; i < columns; i += 8) {
          const Floats x = load_some<Wide>(p + i * Wide::kSize, columns - i);
          const Floats back = element.nearest_magnitude(x * lift * by) * scale * job_.global_scale;
          const Floats d = least(back, splat(kLargest)) - Floats(magnitude(x));
          const Doubles low = {d[0], d[1], d[2], d[3]}, high = {d[4], d[5], d[6], d[7]};
          sum += low * low + high * high;
        }
      }
      return sum[0] + sum[1] + sum[2] + sum[3];
    };
    const Floats scale = narrow.decode(splat(usual));
    double best = error(scale[0], factor(scale)[0]);
    for (int i = 0; i < (narrow.has_zero ? 8 : 1); ++i) {
      // The margin keeps ties, and the order of summation, from deciding.
      const double found = error(scales[i], factors[i]);
      if (found < best * (1 - 0x1p-16)) {
        best = found;
        job_.scales[cell] = uint8_t(tried[i]);
      }
    }
  }

  // Chooses and stores the scales of a tile.
  template <class Wide>
  void find(const Tile& tile, int64_t count) const {
    const int64_t width = job_.block_columns, stride = job_.columns * Wide::kSize;
    const char* first = job_.values + tile.first_row * stride + tile.first_column * Wide::kSize;
    const auto start = [&](int64_t block) { return first + block * width * Wide::kSize; };
    const auto length = [&](int64_t block) { return least(width, tile.columns - block * width); };
    int64_t block = 0;
    if (!is_wide && tile.rows == 1) {
      const int64_t whole = tile.columns / width / 8 * 8;
      block = width == 16   ? find_eights<Wide>(first, 16, whole, tile.cell)
              : width == 32 ? find_eights<Wide>(first, 32, whole, tile.cell)
                            : find_eights<Wide>(first, width, whole, tile.cell);
    }
    for (; block < count; ++block) {
      Range range = {0, 0};
      for (int64_t row = 0; row < tile.rows; ++row) {
        range = range_of<Wide>(start(block) + row * stride, length(block), job_.zero_points, range);
      }
      store(tile.cell + block, range);
    }
    for (block = 0; job_.rule == Rule::Search && block < count; ++block) {
      search<Wide>(tile.cell + block, start(block), tile.rows, length(block));
    }
  }

  void load(int64_t cell, Blocks& blocks) const {
    const int64_t count = blocks.count;
    if (job_.rule == Rule::None) {
      write(blocks.scale, splat(1.0f));
    } else if (is_wide) {
      write(blocks.scale + count, splat(1.0f));
      std::memcpy(blocks.scale, job_.scales + 4 * cell, 4 * count);
    } else {
      uint8_t bytes[kTileBlocks + 8];
      write(bytes + count, uint64_t{0x3838383838383838});  // Any ordinary scale.
      std::memcpy(bytes, job_.scales + cell, count);
      for (int64_t i = 0; i < count; i += 8) {
        write(blocks.scale + i, narrow.decode(Lanes::load_bytes(bytes + i)));
      }
    }
    for (int64_t i = 0; job_.zero_points && i < count; ++i) {
      blocks.zero_point[i] = element.decode_integer(splat(int32_t(job_.zero_points[cell + i])))[0];
    }
  }

 private:
  template <class Wide>
  INLINE int64_t find_eights(const char* p, int64_t width, int64_t count, int64_t cell) const {
    for (int64_t block = 0; block < count; block += 8) {
      Ints largest[8];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        largest[i] = magnitudes_of<Wide>(p + (block + i) * width * Wide::kSize, width, Ints{});
      }
      EightShorts shorts;
      Lanes::store_shorts(&shorts, codes(Lanes::greatest_of_each(largest)));
      write(job_.scales + cell + block, __builtin_convertvector(shorts, EightBytes));
    }
    return count;
  }

  const Job& job_;
};

}  // namespace
}  // namespace dtype_bridge
