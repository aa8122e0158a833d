// Cuts a tile's rows into runs of values whose scales are found the same way.
#pragma once

#include "kernels.h"
#include "lanes.h"

namespace dtype_bridge {
namespace {

// Consecutive values of one row. Value i belongs to block `block + (i >> shift)` of the tile.
struct Run {
  int64_t offset, count, block;
  int shift;
};

// Cuts a piece of a tile's row into runs: one in all, if blocks are a power of two of vectors.
template <class Function>
INLINE void for_each_run(const Job& job, const Tile& tile, int64_t start, int64_t count,
                         Function function) {
  const int64_t width = job.block_columns;
  if (width >= 8 && width <= kPiece && (width & (width - 1)) == 0 && !job.zero_points) {
    return function(Run{0, count, start / width, __builtin_ctzll(width)});
  }
  const int64_t first = tile.first_column % width + start;
  for (int64_t offset = 0; offset < count;) {
    const int64_t length = least(count - offset, width - (first + offset) % width);
    function(Run{offset, length, (first + offset) / width, 62});
    offset += length;
  }
}

int64_t count_blocks(const Job& job, const Tile& tile) {
  return (tile.first_column % job.block_columns + tile.columns - 1) / job.block_columns + 1;
}

}  // namespace
}  // namespace dtype_bridge
