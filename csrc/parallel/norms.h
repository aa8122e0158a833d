// Shares the rows of a norm out among threads.
#pragma once

#include "schedule.h"

namespace dtype_bridge {

// Calls function(first row, rows, room for one row and then for them all) on parts that stay
// cached.
template <class Function>
void for_each_band(const Norm& norm, int64_t rows, int threads, Function function) {
  const int64_t height = std::clamp<int64_t>(4 * kPiece / norm.columns, 1, rows);
  parallel_for(ceil_div(rows, height), rows * norm.columns, threads, [&](int64_t i) {
    const std::unique_ptr<float[]> room(new float[(height + 1) * norm.columns + 8]);
    function(i * height, std::min(height, rows - i * height), room.get(),
             room.get() + norm.columns + 8);
  });
}

inline void run_norm(const InstructionSet& set, const Norm& norm, int64_t rows, DataType out_type,
                     char* out, int threads) {
  const int64_t row_bytes = norm.columns * (info(out_type).bits / 8);
  for_each_band(norm, rows, threads, [&](int64_t first, int64_t count, float* room, float*) {
    for (int64_t row = first; row < first + count; ++row)
      set.normalize(norm, row, room, out_type, out + row * row_bytes);
  });
}

// `job` is one matrix, with scales for each row or one that is given.
inline void run_quantizing_norm(const InstructionSet& set, const Norm& norm, const Job& job,
                                int threads) {
  const bool has_one_scale = job.rule == Rule::Given;
  const int64_t scale_bytes = has_one_scale ? 0 : job.grid_columns * (job.scale_format.bits / 8);
  for_each_band(norm, job.rows, threads, [&](int64_t first, int64_t count, float* room, float* y) {
    Job band = job;
    band.values = reinterpret_cast<char*>(y);
    for (int64_t i = 0; i < count; ++i)
      set.normalize(norm, first + i, room, DataType::FLOAT32, band.values + 4 * i * norm.columns);
    band.rows = count;
    band.block_rows = has_one_scale ? count : 1;
    band.grid_rows = has_one_scale ? 1 : count;
    band.data += first * job.row_bytes;
    band.scales += first * scale_bytes;
    run_quantize(set.blocks, band, 1);
  });
}

}  // namespace dtype_bridge
