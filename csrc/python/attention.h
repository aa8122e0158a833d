// The bindings of attention over a quantized cache.
#pragma once

#include "instruction_sets.h"
#include "jobs.h"
#include "parallel/attention.h"

namespace dtype_bridge {

// A copy of a tensor's values, which Python can no longer change once they are checked.
template <class T>
std::vector<T> copy_of(Tensor tensor, int64_t count, const char* name) {
  const int64_t size = product({count, sizeof(T)});
  const uint8_t* const bytes = bytes_of(tensor, size, name);
  std::vector<T> values(count);
  std::memcpy(values.data(), bytes, size);
  return values;
}

// The types and shapes of the keys or the values, checked once.
class CacheLayout {
 public:
  // The shape is [pages x key heads, slots, head size], and a block is some slots by some values.
  CacheLayout(std::array<int, 2> formats, Shape shape, Block block, bool zero_point,
              bool global_scale, bool one_scale)
      : zero_point_(zero_point), global_scale_(global_scale) {
    const Types types = {int(DataType::FLOAT32), formats[0], formats[1]};
    const int bits = format_of(formats[0]).bits;
    cache_.job = outline(true, zero_point, global_scale, types, shape, block, bits, Rule::Given);
    cache_.has_one_scale = one_scale;
    const Job& job = cache_.job;
    require(job.columns % kHeadSizeStep == 0 && job.columns <= kCacheTile,
            "no kernel takes this head size");
    require(job.block_rows == 1 || job.grid_rows == 1, "a block is one slot or a whole page");
    require(!one_scale || job.grid_rows * job.grid_columns == 1, "one scale is for one block");
  }

  const Job& job() const { return cache_.job; }

  // `tensors` are the codes, the scales, and any global scale or zero points.
  Cache bound_to(const pybind11::list& tensors) const {
    require(tensors.size() == (global_scale_ || zero_point_ ? 3 : 2),
            "the cache has too few or too many tensors");
    Cache cache = cache_;
    Job& job = cache.job;
    const int64_t cells = cache.has_one_scale ? 1 : job.batch * job.grid_rows * job.grid_columns;
    job.data = bytes_of(tensors[0], product({job.batch, job.rows, job.row_bytes}), "data");
    job.scales = bytes_of(tensors[1], product({cells, job.scale_format.bits / 8}), "scale");
    if (global_scale_) std::memcpy(&job.global_scale, bytes_of(tensors[2], 4, "global_scale"), 4);
    if (zero_point_) job.zero_points = bytes_of(tensors[2], cells, "zero_point");
    return cache;
  }

 private:
  Cache cache_ = {};
  bool zero_point_, global_scale_;
};

inline Causal causal_named(const std::string& corner) {
  if (corner == "TOP_LEFT") return Causal::TopLeft;
  if (corner == "BOTTOM_RIGHT") return Causal::BottomRight;
  require(corner.empty(), "unknown corner");
  return Causal::No;
}

// The shapes and options of one kind of call, checked once.
class CacheAttention {
 public:
  // `causal` is "" for no mask. A `window` or a `softcap` of 0 stands for none.
  CacheAttention(const CacheLayout& keys, const CacheLayout& values, int64_t batch,
                 int64_t key_heads, int64_t group, int64_t queries, int64_t pages_per_sequence,
                 const std::string& causal, int64_t window, float scale, float softcap)
      : keys_(keys), values_(values), batch_(batch) {
    const Job &key_job = keys.job(), &value_job = values.job();
    require(product({batch, key_heads, group, queries, pages_per_sequence}) > 0, "a size is zero");
    require(key_job.batch == value_job.batch && key_job.rows == value_job.rows,
            "the keys and the values differ in their pages");
    require(key_job.batch % key_heads == 0, "a page lacks some heads");
    require(window >= 0 && window <= INT32_MAX, "the window is out of range");
    page_count_ = key_job.batch / key_heads;
    capacity_ = product({pages_per_sequence, key_job.rows});
    call_.key_heads = key_heads;
    call_.group = group;
    call_.queries = queries;
    call_.pages_per_sequence = pages_per_sequence;
    call_.causal = causal_named(causal);
    call_.window = window;
    call_.scale = scale;
    call_.softcap = softcap;
  }

  // q, the sinks and `out` are float32. The lengths and the block table are int64.
  void run(Tensor q, const pybind11::list& k, const pybind11::list& v, Tensor lengths,
           Tensor block_table, Tensor sinks, Tensor out, int threads,
           const std::string& instruction_set) const {
    const InstructionSet& set = set_named(instruction_set);
    Attention call = call_;
    call.keys = keys_.bound_to(k);
    call.values = values_.bound_to(v);
    call.lengths = copy_of<int64_t>(lengths, batch_, "lengths");
    call.pages = copy_of<int64_t>(block_table, batch_ * call.pages_per_sequence, "block_table");
    check_lengths_and_pages(call);
    const int64_t heads = call.key_heads * call.group, rows = batch_ * heads * call.queries;
    call.sinks = copy_of<float>(sinks, heads, "sinks");
    constexpr int kFloat32 = int(DataType::FLOAT32);
    call.q = wide_bytes(q, kFloat32, product({rows, call.keys.job.columns}), "q");
    call.out = wide_bytes(out, kFloat32, product({rows, call.values.job.columns}), "out");
    const pybind11::gil_scoped_release released;
    run_attention(set, call, threads);
  }

 private:
  // Only the pages that hold valid keys are read, so the rest of the table may hold anything.
  void check_lengths_and_pages(const Attention& call) const {
    for (int64_t sequence = 0; sequence < batch_; ++sequence) {
      const int64_t length = call.lengths[sequence];
      require(length >= 0 && length <= capacity_, "a length is outside the cache");
      for (int64_t i = 0; i < ceil_div(length, call.keys.job.rows); ++i) {
        const int64_t page = call.pages[sequence * call.pages_per_sequence + i];
        require(page >= 0 && page < page_count_, "a page is outside the cache");
      }
    }
  }

  CacheLayout keys_, values_;
  Attention call_ = {};
  int64_t batch_, page_count_, capacity_;
};

}  // namespace dtype_bridge
