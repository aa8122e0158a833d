// Checks the types, shapes and memory that the bindings are given, and makes a Job of them.
#pragma once

#include <sys/mman.h>

#include <array>
#include <cstring>
#include <iterator>
#include <map>

#include "parallel/schedule.h"
#include "tensors.h"

namespace dtype_bridge {

using Tensor = pybind11::handle;   // A tensor or its DLPack capsule, or None where it is optional.
using Types = std::array<int, 3>;  // The numbers of the wide, element and scale formats.
using Shape = std::array<int64_t, 3>;
using Block = std::array<int64_t, 2>;

// A large output is fresh memory, and faulting it in 4 KiB at a time takes longer than filling it.
inline void ask_for_huge_pages([[maybe_unused]] const void* output, [[maybe_unused]] int64_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = uintptr_t(output), end = start + size;
  const uintptr_t first = (start + kPage - 1) & -kPage, last = end & -kPage;
  if (first + 8 * kPage <= last)
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

inline const Format& format_of(int number) {
  require(number >= 1 && number <= int(std::size(kFormats)), "no format has this number");
  return kFormats[number - 1];
}

inline int64_t row_bytes(int64_t columns, int bits) {
  require(bits >= 1 && bits <= 8, "a code has 1 to 8 bits");
  const int64_t pack = 8 / (bits & -bits);
  return ceil_div(product({columns}), pack) * pack * bits / 8;
}

inline const Format& wide_format(int number) {
  const Format& wide = format_of(number);
  require(wide.kind == Kind::Float && wide.bits >= 16 && wide.type != DataType::TFLOAT32,
          "values are float64, float32, float16 or bfloat16");
  return wide;
}

inline char* wide_bytes(Tensor tensor, int type, int64_t count, const char* name) {
  const int64_t size = product({count, wide_format(type).bits / 8});
  return reinterpret_cast<char*>(bytes_of(tensor, size, name));
}

// A job with no memory yet. The flags say which of the optional tensors it will have.
inline Job outline(bool scale, bool zero_point, bool global_scale, Types types, Shape shape,
                   Block block, int bits, Rule rule) {
  Job job = {};
  job.wide = wide_format(types[0]).type;
  job.element = format_of(types[1]);
  job.scale_format = format_of(types[2]);
  const bool wide_scale = job.scale_format.type == DataType::FLOAT32;
  require(job.element.bits <= 8 && job.element.kind != Kind::Bool, "elements have 8 bits or fewer");
  require(wide_scale || (job.scale_format.bits == 8 && job.scale_format.has_nan()),
          "scales are float32 or 8-bit floats");
  require(bits == 8 || bits == job.element.bits, "a code takes a byte or its own bits");
  require(block[0] > 0 && block[1] > 0, "a block is not empty");
  require(scale == (rule != Rule::None), "scales and a scale rule go together");
  require(!zero_point || (scale && wide_scale && !job.element.is_float()),
          "zero points go with integers and float32 scales");
  require(!(wide_scale && (global_scale || rule == Rule::Search)),
          "a global scale or a search needs 8-bit scales");
  require(scale || wide_scale, "with no scales, their type is float32");

  job.batch = shape[0], job.rows = shape[1], job.columns = shape[2];
  const int64_t size = product({job.batch, job.rows, job.columns});
  require(size > 0, "the tensor is empty");
  job.block_rows = std::min(block[0], job.rows),
  job.block_columns = std::min(block[1], job.columns);
  job.grid_rows = ceil_div(job.rows, block[0]), job.grid_columns = ceil_div(job.columns, block[1]);
  const int64_t cells = job.batch * job.grid_rows * job.grid_columns;
  require(scale || cells == 1, "with no scales, the tensor is one block");
  job.bits = bits;
  job.row_bytes = row_bytes(job.columns, bits);
  job.rule = rule;
  job.saturate = true;
  job.global_scale = 1;

  return job;
}

// The bytes of one matrix's scales in 128 x 4 tiles.
inline int64_t tiled_bytes(const Job& job) {
  return product({ceil_div(job.grid_rows, 128), ceil_div(job.grid_columns, 4), 512});
}

// A job with its codes and scales, but no values yet. The kernels read and write row-major scales,
// so for swizzled ones it holds a copy.
class BoundJob {
 public:
  BoundJob(Tensor data, Tensor scales, Tensor zero_points, Tensor global_scale, Types types,
           Shape shape, Block block, int bits, Rule rule, bool swizzled)
      : job(outline(!scales.is_none(), !zero_points.is_none(), !global_scale.is_none(), types,
                    shape, block, bits, rule)) {
    const int64_t cells = job.batch * job.grid_rows * job.grid_columns;
    job.data = bytes_of(data, product({job.batch, job.rows, job.row_bytes}), "data");
    if (swizzled) {
      require(job.scale_format.bits == 8, "only 8-bit scales are swizzled");
      tiles_ = bytes_of(scales, product({job.batch, tiled_bytes(job)}), "scale");
      plain_.resize(cells);
      job.scales = plain_.data();
      if (rule == Rule::Given) for_each_scale([](uint8_t& plain, uint8_t tiled) { plain = tiled; });
    } else if (!scales.is_none()) {
      job.scales = bytes_of(scales, cells * (job.scale_format.bits / 8), "scale");
    }
    if (!zero_points.is_none()) job.zero_points = bytes_of(zero_points, cells, "zero_point");
    if (!global_scale.is_none())
      std::memcpy(&job.global_scale, bytes_of(global_scale, 4, "global_scale"), 4);
  }
  BoundJob(const BoundJob&) = delete;

  // Writes swizzled scales that the kernels have found, with zeros as their padding.
  void store_scales() {
    if (!tiles_ || job.rule == Rule::Given) return;
    std::memset(tiles_, 0, job.batch * tiled_bytes(job));
    for_each_scale([](uint8_t plain, uint8_t& tiled) { tiled = plain; });
  }

  Job job;

 private:
  template <class Function>
  void for_each_scale(Function function) {
    const int64_t band_bytes = ceil_div(job.grid_columns, 4) * 512, columns = job.grid_columns;
    uint8_t* plain = plain_.data();
    for (int64_t entry = 0; entry < job.batch; ++entry) {
      uint8_t* const matrix = tiles_ + entry * tiled_bytes(job);
      for (int64_t row = 0; row < job.grid_rows; ++row, plain += columns) {
        uint8_t* const first = matrix + row / 128 * band_bytes + row % 32 * 16 + row % 128 / 32 * 4;
        for (int64_t column = 0; column < columns; ++column)
          function(plain[column], first[column / 4 * 512 + column % 4]);
      }
    }
  }

  uint8_t* tiles_ = nullptr;
  std::vector<uint8_t> plain_;
};

inline Rule rule_named(const std::string& name) {
  static const std::map<std::string, Rule> kRules = {
      {"none", Rule::None},    {"given", Rule::Given},     {"up", Rule::Up},
      {"even", Rule::Even},    {"nearest", Rule::Nearest}, {"floor", Rule::Floor},
      {"search", Rule::Search}};
  require(kRules.count(name), "unknown scale rule");
  return kRules.at(name);
}

}  // namespace dtype_bridge
