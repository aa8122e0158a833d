// Cuts a job into tiles and shares them out among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <vector>

#include "kernels/kernels.h"
#include "threads.h"

namespace dtype_bridge {

// The values that a thread takes at a time, and the fewest that are worth starting one for.
inline constexpr int64_t kShare = 1 << 15, kWorthAThread = 1 << 16;
inline constexpr int64_t kWorthATable = 1 << 19;  // And the fewest that repay a ScaleTable.

inline int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }

// Calls function(i) for every i < count.
template <class Function>
void parallel_for(int64_t count, int64_t values, int threads, Function function) {
  if (count == 0) return;
  const int64_t wanted = std::min({int64_t{threads}, count, values / kWorthAThread});
  const int64_t step = std::max<int64_t>(1, 4 * kShare / ceil_div(values + 1, count));
  std::atomic<int64_t> next{0};
  on_threads(int(wanted), threads, [&] {
    const KeepSubnormals exact;
    for (int64_t first; (first = next.fetch_add(step)) < count;) {
      for (int64_t i = first; i < std::min(count, first + step); ++i) function(i);
    }
  });
}

inline int64_t size_of(const Job& job) { return job.batch * job.rows * job.columns; }

// Joins short rows into one where that moves no code and no scale.
inline Job joined(Job job) {
  const bool one_block = job.batch * job.grid_rows * job.grid_columns == 1;
  const bool rows_of_blocks = job.block_rows == 1 && job.columns % job.block_columns == 0;
  if (job.row_bytes * 8 != job.columns * job.bits || !(one_block || rows_of_blocks)) return job;
  const int64_t rows = job.batch * job.rows;
  job.columns *= rows;
  job.row_bytes *= rows;
  job.batch = job.rows = job.block_rows = job.grid_rows = 1;
  if (one_block) job.block_columns = job.columns;
  job.grid_columns = job.columns / job.block_columns;
  return job;
}

template <class Function>
void for_each_tile(const Job& job, bool whole_blocks, int threads, Function function) {
  // Tiles start at multiples of eight values, and so of whole bytes.
  int64_t blocks = 8 / std::min<int64_t>(8, job.block_columns & -job.block_columns);
  const int64_t target = whole_blocks && job.block_rows == 1 ? kPiece : 4 * kPiece;
  blocks *= std::clamp<int64_t>(target / (blocks * job.block_columns), 1, kTileBlocks / blocks);
  if (whole_blocks && job.block_rows > 1) blocks = std::min<int64_t>(blocks, 8);
  int64_t width = blocks * job.block_columns;
  if (!whole_blocks && job.block_columns > kShare) width = kShare;
  const int64_t height = whole_blocks ? job.block_rows : 1;
  const int64_t across = ceil_div(job.columns, width), down = ceil_div(job.rows, height);
  parallel_for(job.batch * down * across, size_of(job), threads, [&](int64_t index) {
    const int64_t entry = index / across / down, row = index / across % down * height;
    const int64_t column = index % across * width;
    const int64_t band = entry * job.grid_rows + row / job.block_rows;
    function(Tile{entry * job.rows + row, std::min(height, job.rows - row), column,
                  std::min(width, job.columns - column),
                  band * job.grid_columns + column / job.block_columns});
  });
}

// The range of the whole tensor, given that of any stretch of it.
template <class Function>
Range whole_range(const Job& job, int threads, Function function) {
  const int64_t size = size_of(job);
  std::vector<Range> parts(ceil_div(size, kShare));
  parallel_for(parts.size(), size, threads, [&](int64_t i) {
    parts[i] = function(i * kShare, std::min(kShare, size - i * kShare));
  });
  Range all = {0, 0};
  for (const Range& part : parts) {
    if (std::isnan(part.high)) return part;
    all = {std::min(all.low, part.low), std::max(all.high, part.high)};
  }
  return all;
}

inline float find_global_scale(const Kernels& kernels, const Job& job, int threads) {
  const Range all = whole_range(job, threads, [&](int64_t first, int64_t count) {
    return Range{0, kernels.largest_finite(job, first, count)};
  });
  const float reach = float(job.element.max() * job.scale_format.max());
  return all.high == 0 ? 1 : std::max(all.high / reach, 0x1p-149f);
}

inline void run_by_table(const Kernels& kernels, const Job& job, const ScaleTable& table,
                         int threads) {
  parallel_for(ceil_div(job.columns, kShare), job.columns, threads, [&](int64_t i) {
    const int64_t end = std::min(job.columns, (i + 1) * kShare);
    for (int64_t at = i * kShare; at < end; at += kPiece) {
      at += kernels.quantize_by_table(job, table, at, end - at);
      if (at < end)
        kernels.quantize(job, {0, 1, at, std::min(kPiece, end - at), at / job.block_columns});
    }
  });
}

inline void run_quantize(const Kernels& kernels, const Job& given, int threads) {
  Job job = joined(given);
  bool finding = job.rule != Rule::None && job.rule != Rule::Given;
  if (finding && job.rule != Rule::Search && job.batch * job.grid_rows * job.grid_columns == 1) {
    // One block would be one tile, and so one thread.
    const auto range = [&](int64_t first, int64_t count) {
      return kernels.range(job, first, count);
    };
    kernels.store_scale(job, 0, whole_range(job, threads, range));
    job.rule = Rule::Given;
    finding = false;
  }
  if (job.batch * job.rows == 1 && job.columns >= kWorthATable) {
    const auto table = std::make_unique<ScaleTable>();
    if (kernels.fill_table(job, table.get())) return run_by_table(kernels, job, *table, threads);
  }
  for_each_tile(job, finding, threads, [&](const Tile& tile) { kernels.quantize(job, tile); });
}

inline void run_dequantize(const Kernels& kernels, const Job& given, int threads) {
  const Job job = joined(given);
  NibbleTable storage;
  const NibbleTable* table = kernels.tabulate(job, &storage) ? &storage : nullptr;
  for_each_tile(job, false, threads,
                [&](const Tile& tile) { kernels.dequantize(job, tile, table); });
}

// Returns whether every result is finite.
inline bool run_product(const ProductKernels& kernels, Product product, int threads) {
  // A cache line of floats, which the kernels' loads do not straddle.
  constexpr int64_t kLine = 16;
  const std::unique_ptr<float[]> room(new float[product.rows * product.stride + kLine]);
  product.arranged = room.get() + -(uintptr_t(room.get()) / sizeof(float)) % kLine;
  kernels.arrange(product);
  const int64_t rows = product.weight.rows;
  std::atomic<bool> finite{true};
  parallel_for(ceil_div(rows, kProductRows), size_of(product.weight), threads, [&](int64_t i) {
    const int64_t first = i * kProductRows;
    if (!kernels.multiply(product, first, std::min(kProductRows, rows - first))) finite = false;
  });
  return finite;
}

inline void run_decode(const ProductKernels& kernels, const Product& product, const Tile& tile,
                       float* out, int threads) {
  constexpr int64_t kRows = 64;
  parallel_for(ceil_div(tile.rows, kRows), tile.rows * tile.columns, threads, [&](int64_t i) {
    Tile part = tile;
    part.first_row += i * kRows, part.rows = std::min(kRows, tile.rows - i * kRows);
    kernels.decode(product, part, out + i * kRows * tile.columns);
  });
}

}  // namespace dtype_bridge
