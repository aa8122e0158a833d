// Attention for a few queries over a quantized cache, which is dequantized one tile at a time.
//
// A thread takes one key head of one sequence. A row is one query of one of the query heads that
// share it. Each row keeps a running softmax, so the memory needed does not grow with the cache.
#pragma once

#include <cstring>
#include <limits>

#include "schedule.h"

namespace dtype_bridge {

// The most values of a cache that are dequantized at once. They stay in the first level of cache.
inline constexpr int64_t kCacheTile = 4096;
inline constexpr int64_t kMostKeysInTile = kCacheTile / kHeadSizeStep;
static_assert(kMostKeysInTile % kScoreStep == 0, "a tile's scores need room for their padding");

// Keys or values. The job's batch is the heads of all pages, and its rows are a page's slots. A
// block of scales is one row high, or as high as a page.
struct Cache {
  Job job;
  bool has_one_scale;  // For all pages and heads.
};

// The corner from which a causal mask's diagonal starts.
enum class Causal { No, TopLeft, BottomRight };

struct Attention {
  Cache keys, values;
  int64_t key_heads, group, queries;  // `group` query heads share each key head.
  int64_t pages_per_sequence;
  Causal causal;
  int64_t window;  // 0 if there is none.
  float scale;
  float softcap;                 // 0 if there is none.
  std::vector<int64_t> lengths;  // Each sequence's number of valid keys.
  std::vector<int64_t> pages;    // [batch, pages_per_sequence]
  std::vector<float> sinks;      // One for each query head. Minus infinity stands for none.
  const char* q;                 // float32 [batch, key_heads, group, queries, key size]
  char* out;                     // The same, with the size of the values.
};

// The keys from `first` up to `end`, by their positions in a sequence.
struct KeySpan {
  int64_t first, end;

  int64_t count() const { return std::max<int64_t>(end - first, 0); }
  KeySpan within(KeySpan other) const {
    return {std::max(first, other.first), std::min(end, other.end)};
  }
};

inline KeySpan keys_seen_by(const Attention& call, int64_t query, int64_t length) {
  const KeySpan valid = {0, length};
  if (call.causal == Causal::No) return valid;
  const int64_t own_key = call.causal == Causal::TopLeft ? query : length - call.queries + query;
  const int64_t first = call.window ? own_key + 1 - call.window : 0;
  return valid.within({first, own_key + 1});
}

// One row's weighted sum of the values so far. Weights are relative to the largest score so far.
class RunningSoftmax {
 public:
  // A sink is one more key, whose value is zero. So it only takes weight from the others. The
  // largest score starts finite, since minus infinity less itself would be NaN.
  RunningSoftmax(float sink, int64_t value_size)
      : largest_(std::max(std::numeric_limits<float>::lowest(), sink)),
        total_weight_(std::exp(sink - largest_)),
        sums_(value_size) {}

  // Adds one value for each score. It overwrites the scores, and pads them to whole steps.
  void add(const AttentionKernels& kernels, float* scores, const FloatRows& values) {
    const int64_t padded_count = ceil_div(values.count, kScoreStep) * kScoreStep;
    std::fill(scores + values.count, scores + padded_count, -INFINITY);
    const float largest = kernels.largest_score(scores, padded_count, largest_);
    if (largest > largest_) {
      const float shrink = std::exp(largest_ - largest);
      total_weight_ *= shrink;
      for (float& sum : sums_) sum *= shrink;
      largest_ = largest;
    }
    total_weight_ += kernels.weigh_scores(scores, padded_count, largest);
    const float* const weights = scores;  // That call has turned the one into the other.
    kernels.add_weighted_values(weights, values, sums_.data());
  }

  // Writes the weighted mean as float32, or zeros if no key has had any weight.
  void store(char* out) const {
    for (size_t i = 0; i < sums_.size(); ++i) {
      const float mean = total_weight_ == 0 ? 0 : sums_[i] / total_weight_;
      std::memcpy(out + i * sizeof mean, &mean, sizeof mean);
    }
  }

 private:
  float largest_, total_weight_;
  std::vector<float> sums_;
};

// Turns a query's products with some keys into their scores, in place.
inline void scale_and_cap(const Attention& call, float* scores, int64_t count) {
  const float scale = call.scale, cap = call.softcap;
  for (int64_t i = 0; i < count; ++i) scores[i] *= scale;
  if (cap == 0) return;
  for (int64_t i = 0; i < count; ++i) scores[i] = cap * std::tanh(scores[i] / cap);
}

// Dequantizes parts of a cache. It fills any table of results once, for all the parts.
class CacheReader {
 public:
  CacheReader(const Kernels& kernels, const Cache& cache)
      : kernels_(kernels), cache_(cache), has_table_(kernels.tabulate(cache.job, &table_)) {}

  // Writes some slots of one matrix as float32. A matrix is one head of one page.
  void read(int64_t matrix, int64_t first_slot, int64_t count, float* out) const {
    const Job& whole = cache_.job;
    const bool has_scales_by_slot = whole.block_rows == 1 && !cache_.has_one_scale;
    const int64_t grid_row = matrix * whole.grid_rows + first_slot / whole.block_rows;
    const int64_t first_cell = cache_.has_one_scale ? 0 : grid_row * whole.grid_columns;
    Job part = whole;
    part.batch = 1;
    part.rows = count;
    part.block_rows = has_scales_by_slot ? 1 : count;
    part.grid_rows = has_scales_by_slot ? count : 1;
    part.values = reinterpret_cast<char*>(out);
    part.data += (matrix * whole.rows + first_slot) * whole.row_bytes;
    part.scales += first_cell * (whole.scale_format.bits / 8);
    if (part.zero_points) part.zero_points += first_cell;
    const Job job = joined(part);
    const NibbleTable* const table = has_table_ ? &table_ : nullptr;
    for_each_tile(job, false, 1, [&](const Tile& tile) { kernels_.dequantize(job, tile, table); });
  }

 private:
  const Kernels& kernels_;
  const Cache& cache_;
  NibbleTable table_;
  const bool has_table_;
};

// Writes the output of all the rows of one key head of one sequence.
inline void attend_with_head(const AttentionKernels& kernels, const Attention& call,
                             const CacheReader& key_reader, const CacheReader& value_reader,
                             int64_t sequence, int64_t head) {
  const int64_t key_size = call.keys.job.columns, value_size = call.values.job.columns;
  const int64_t page_size = call.keys.job.rows;
  const int64_t rows = call.group * call.queries;
  const int64_t first_row = (sequence * call.key_heads + head) * rows;

  std::vector<float> q(rows * key_size);
  std::memcpy(q.data(), call.q + first_row * key_size * sizeof(float), q.size() * sizeof(float));
  std::vector<KeySpan> seen_by_row;
  std::vector<RunningSoftmax> results;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t query = row % call.queries;
    const int64_t query_head = head * call.group + row / call.queries;
    seen_by_row.push_back(keys_seen_by(call, query, call.lengths[sequence]));
    results.emplace_back(call.sinks[query_head], value_size);
  }

  // The first query sees the earliest key that any does, and the last query the latest.
  const int64_t first_key = seen_by_row.front().first, end = seen_by_row.back().end;
  const int64_t keys_per_tile = kCacheTile / std::max(key_size, value_size);
  alignas(64) float keys[kCacheTile], values[kCacheTile], scores[kMostKeysInTile];
  for (int64_t key = first_key; key < end;) {
    const int64_t page = call.pages[sequence * call.pages_per_sequence + key / page_size];
    const int64_t matrix = page * call.key_heads + head, slot = key % page_size;
    const int64_t count = std::min({keys_per_tile, page_size - slot, end - key});
    key_reader.read(matrix, slot, count, keys);
    value_reader.read(matrix, slot, count, values);
    for (int64_t row = 0; row < rows; ++row) {
      const KeySpan seen = seen_by_row[row].within({key, key + count});
      if (seen.count() == 0) continue;
      const int64_t skipped = seen.first - key;
      const FloatRows seen_keys = {keys + skipped * key_size, seen.count(), key_size};
      const FloatRows seen_values = {values + skipped * value_size, seen.count(), value_size};
      kernels.score_keys(&q[row * key_size], seen_keys, scores);
      scale_and_cap(call, scores, seen.count());
      results[row].add(kernels, scores, seen_values);
    }
    key += count;
  }

  for (int64_t row = 0; row < rows; ++row)
    results[row].store(call.out + (first_row + row) * value_size * sizeof(float));
}

inline void run_attention(const InstructionSet& set, const Attention& call, int threads) {
  int64_t valid_keys = 0;
  for (const int64_t length : call.lengths) valid_keys += length;
  const int64_t size_of_both = call.keys.job.columns + call.values.job.columns;
  const int64_t values_read = valid_keys * call.key_heads * size_of_both;
  const int64_t heads = int64_t(call.lengths.size()) * call.key_heads;
  const KeepSubnormals exact;  // For the readers' tables.
  const CacheReader key_reader(set.blocks, call.keys), value_reader(set.blocks, call.values);
  parallel_for(heads, values_read, threads, [&](int64_t i) {
    attend_with_head(set.attention, call, key_reader, value_reader, i / call.key_heads,
                     i % call.key_heads);
  });
}

}  // namespace dtype_bridge
