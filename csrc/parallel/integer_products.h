// Shares an integer product or convolution out among threads.
#pragma once

#include <cstring>
#include <numeric>

#include "schedule.h"

namespace dtype_bridge {

// Memory that starts at a cache line, and is not cleared.
class Room {
 public:
  explicit Room(int64_t bytes) : memory_(new char[bytes + kLine]) {}
  char* start() const { return memory_.get() + -uintptr_t(memory_.get()) % kLine; }

 private:
  static constexpr int64_t kLine = 64;
  std::unique_ptr<char[]> memory_;
};

inline int64_t round_up(int64_t size, int64_t step) { return ceil_div(size, step) * step; }

inline IntegerWeight rows_of(IntegerWeight w, int64_t first, int64_t rows) {
  w.codes += first * w.row_bytes;
  w.scales += 4 * first * w.scale_stride;
  w.rows = rows;
  return w;
}

// These three return whether every result is finite.
inline bool run_few_rows(const IntegerKernels& kernels, const IntegerProduct& p, int threads) {
  const IntegerWeight& w = p.weight;
  const Room arranged(p.rows * 2 * round_up(w.depth, kLongestStep));
  kernels.arrange_rows(p, arranged.start());

  // The kernel reads a little past a row, so the last ones are copied to where it may.
  constexpr int64_t kPast = 64;
  const int64_t shortest = w.groups == 1 ? w.row_bytes : std::min(w.row_bytes, 4 * w.groups);
  const int64_t safe_rows = std::max<int64_t>(0, w.rows - ceil_div(kPast, shortest));
  IntegerWeight last = rows_of(w, safe_rows, w.rows - safe_rows);
  const int64_t code_bytes = last.rows * w.row_bytes;
  const int64_t scale_bytes = 4 * (w.scale_stride ? last.rows * w.groups : w.groups);
  std::vector<uint8_t> copy(code_bytes + scale_bytes + kPast);
  std::memcpy(copy.data(), last.codes, code_bytes);
  std::memcpy(copy.data() + code_bytes, last.scales, scale_bytes);
  last.codes = copy.data(), last.scales = copy.data() + code_bytes;
  std::atomic<bool> finite{kernels.multiply_rows(p, last, arranged.start(), safe_rows)};

  parallel_for(ceil_div(safe_rows, kProductRows), w.rows * w.depth, threads, [&](int64_t i) {
    const int64_t first = i * kProductRows;
    const IntegerWeight part = rows_of(w, first, std::min(kProductRows, safe_rows - first));
    if (!kernels.multiply_rows(p, part, arranged.start(), first)) finite = false;
  });
  return finite;
}

inline bool run_panels(const IntegerKernels& kernels, const IntegerProduct& p, int threads) {
  const IntegerWeight& w = p.weight;
  constexpr int64_t kCached = 1 << 17;  // The bytes of a tile's panels, for the second level.
  const int64_t row_bytes = round_up(w.depth * kernels.code_bytes, 4);
  const int64_t panels = std::clamp<int64_t>(kCached / row_bytes / kLongestPanel, 2, 8);
  const int64_t height = std::min(panels * kLongestPanel, round_up(p.rows, kLongestPanel));
  const int64_t down = ceil_div(p.rows, height);
  // Each tile packs its own rows, so the columns are divided only to keep threads busy.
  const int64_t wanted_across =
      down >= 4 * threads ? 1 : threads / std::gcd<int64_t>(down, threads);
  const int64_t width = round_up(ceil_div(w.rows, wanted_across), kBandRows);
  const int64_t across = ceil_div(w.rows, width);

  const int64_t band_stride = round_up(row_bytes, 64) + 64;
  const int64_t panel_bytes = height * row_bytes, band_bytes = kBandRows * band_stride;
  const int64_t room_bytes = round_up(panel_bytes + band_bytes + 4 * kBandRows * w.groups, 64);
  const double work = double(p.rows) * double(w.rows) * double(w.depth) / 32;
  const int64_t worth = int64_t(std::min<double>(threads, work / kWorthAThread));
  const int64_t workers = std::max<int64_t>(1, std::min(worth, down * across));
  const Room rooms(workers * room_bytes);

  std::atomic<int64_t> next_room{0}, next_tile{0};
  std::atomic<bool> finite{true};
  on_threads(int(workers), threads, [&] {
    const KeepSubnormals exact;
    char* const own = rooms.start() + next_room++ * room_bytes;
    int32_t* const offsets = reinterpret_cast<int32_t*>(own + panel_bytes + band_bytes);
    const PanelRoom room = {own, own + panel_bytes, band_stride, offsets};
    for (int64_t index; (index = next_tile++) < down * across;) {
      const int64_t row = index / across * height, column = index % across * width;
      const Tile tile = {row, std::min(height, p.rows - row), column,
                         std::min(width, w.rows - column), 0};
      if (!kernels.multiply_panels(p, tile, room)) finite = false;
    }
  });
  return finite;
}

inline bool run_integer_product(const IntegerKernels& kernels, const IntegerProduct& p,
                                int threads) {
  const int64_t group = p.weight.group_depth;
  const bool lanes_fit_groups = p.weight.groups == 1 || (group & (group - 1)) == 0;
  const bool is_few = p.rows <= kernels.few_rows && !p.x_has_zero_point && lanes_fit_groups;
  return is_few ? run_few_rows(kernels, p, threads) : run_panels(kernels, p, threads);
}

// One spatial axis of a convolution.
struct ConvolutionAxis {
  int64_t size, kernel, stride, padding, dilation, out_size;

  // How many values are read, from the start of the padding.
  int64_t reach() const { return (out_size - 1) * stride + (kernel - 1) * dilation + 1; }
};

// Copies every `step`th byte, as unsigned.
template <class Step>
void copy_codes(const uint8_t* __restrict from, Step step, int64_t count, uint8_t flip,
                uint8_t* __restrict to) {
  for (int64_t i = 0; i < count; ++i) to[i] = from[i * step] ^ flip;
}

// Pads one channel of one image. A line holds its columns in order of their remainder by the
// stride, so that the neighbours in a line of the output read neighbouring bytes.
inline void pad_plane(const IntegerProduct& p, const uint8_t* plane, const ConvolutionAxis& down,
                      const ConvolutionAxis& along, int64_t phases, int64_t phase_width,
                      uint8_t* padded) {
  const int64_t line_bytes = phases * phase_width, stride = along.stride;
  const int64_t lines = std::min(down.size, down.reach() - down.padding);
  const uint8_t flip = p.x_is_signed ? 0x80 : 0;
  std::memset(padded, p.zero_point, down.reach() * line_bytes);
  for (int64_t phase = 0; phase < phases; ++phase) {
    const int64_t skipped = ceil_div(std::max<int64_t>(along.padding - phase, 0), stride);
    const int64_t column = skipped * stride + phase - along.padding;
    if (column >= along.size || skipped >= phase_width) continue;
    const int64_t count = std::min(ceil_div(along.size - column, stride), phase_width - skipped);
    for (int64_t line = 0; line < lines; ++line) {
      const uint8_t* const from = plane + line * along.size + column;
      uint8_t* const to =
          padded + (line + down.padding) * line_bytes + phase * phase_width + skipped;
      // With a constant step, the compiler copies whole vectors.
      if (stride == 1) {
        copy_codes(from, std::integral_constant<int, 1>{}, count, flip, to);
      } else if (stride == 2) {
        copy_codes(from, std::integral_constant<int, 2>{}, count, flip, to);
      } else {
        copy_codes(from, stride, count, flip, to);
      }
    }
  }
}

inline bool run_integer_convolution(const IntegerKernels& kernels, IntegerProduct p, int64_t images,
                                    int64_t channels, const ConvolutionAxis& down,
                                    const ConvolutionAxis& along, int threads) {
  const int64_t phases = std::min(along.stride, (along.kernel - 1) * along.dilation + 1);
  const int64_t phase_width = ceil_div(along.reach(), along.stride);
  const int64_t line_bytes = phases * phase_width, plane_bytes = down.reach() * line_bytes;
  constexpr int64_t kPast = 16;  // That the kernel copies after a line's last pixel.
  const int64_t planes = images * channels;
  const Room room(planes * plane_bytes + kPast);
  uint8_t* const padded = reinterpret_cast<uint8_t*>(room.start());
  std::memset(padded + planes * plane_bytes, 0, kPast);
  parallel_for(planes, planes * plane_bytes / 4, threads, [&](int64_t i) {
    const uint8_t* const plane = p.x + i * down.size * along.size;
    pad_plane(p, plane, down, along, phases, phase_width, padded + i * plane_bytes);
  });

  std::vector<int64_t> taps;
  taps.reserve(p.weight.depth);
  for (int64_t i = 0; i < down.kernel; ++i) {
    for (int64_t j = 0; j < along.kernel; ++j) {
      const int64_t column = j * along.dilation;
      const int64_t in_line = column % along.stride * phase_width + column / along.stride;
      taps.push_back(i * down.dilation * line_bytes + in_line);
    }
  }
  const int64_t window = int64_t(taps.size());
  for (int64_t k = window; k < p.weight.depth; ++k) taps.push_back(taps[k - window] + plane_bytes);

  p.x = padded;
  p.taps = taps.data();
  p.images = {down.out_size, along.out_size, channels * plane_bytes, down.stride * line_bytes};
  return run_panels(kernels, p, threads);
}

}  // namespace dtype_bridge
