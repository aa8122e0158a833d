// The bindings that quantize, dequantize, pack and normalize.
#pragma once

#include "instruction_sets.h"
#include "jobs.h"
#include "parallel/norms.h"

namespace dtype_bridge {

inline void quantize(Tensor values, Tensor data, Tensor scale, Tensor zero_point,
                     Tensor global_scale, Tensor seed, Types types, Shape shape, Block block,
                     int bits, const std::string& rule, bool find_global, bool saturate,
                     bool swizzled, int threads, const std::string& instruction_set) {
  require(!global_scale.is_none() || !find_global, "there is nowhere to put the global scale");
  const Kernels& kernels = set_named(instruction_set).blocks;
  BoundJob bound(data, scale, zero_point, global_scale, types, shape, block, bits, rule_named(rule),
                 swizzled);
  Job& job = bound.job;
  job.values = wide_bytes(values, types[0], size_of(job), "values");
  job.saturate = saturate;
  job.stochastic = !seed.is_none();
  require(!job.stochastic || job.element.has_zero(), "powers of two are not rounded at random");
  if (job.stochastic) std::memcpy(&job.seed, bytes_of(seed, 8, "seed"), 8);
  ask_for_huge_pages(job.data, job.batch * job.rows * job.row_bytes);
  uint8_t* const global = find_global ? bytes_of(global_scale, 4, "global_scale") : nullptr;
  const pybind11::gil_scoped_release released;
  const KeepSubnormals exact;
  if (global) {
    job.global_scale = find_global_scale(kernels, job, threads);
    std::memcpy(global, &job.global_scale, 4);
  }
  run_quantize(kernels, job, threads);
  bound.store_scales();
}

inline void dequantize(Tensor values, Tensor data, Tensor scale, Tensor zero_point,
                       Tensor global_scale, Types types, Shape shape, Block block, int bits,
                       bool swizzled, int threads, const std::string& instruction_set) {
  const Kernels& kernels = set_named(instruction_set).blocks;
  BoundJob bound(data, scale, zero_point, global_scale, types, shape, block, bits,
                 scale.is_none() ? Rule::None : Rule::Given, swizzled);
  Job& job = bound.job;
  job.values = wide_bytes(values, types[0], size_of(job), "values");
  ask_for_huge_pages(job.values, size_of(job) * info(job.wide).bits / 8);
  const pybind11::gil_scoped_release released;
  const KeepSubnormals exact;
  run_dequantize(kernels, job, threads);
}

inline void repack(Tensor codes, Tensor data, int64_t rows, int64_t columns, int bits, bool unpack,
                   int threads, const std::string& instruction_set) {
  const Kernels& kernels = set_named(instruction_set).blocks;
  const int64_t size = product({rows, columns}), stride = row_bytes(columns, bits);
  require(stride * 8 == columns * bits, "a row of codes does not fill whole bytes");
  uint8_t* const loose = bytes_of(codes, size, "codes");
  uint8_t* const packed = bytes_of(data, product({rows, stride}), "data");
  const pybind11::gil_scoped_release released;
  parallel_for(ceil_div(size, kShare), size, threads, [&](int64_t i) {
    const int64_t first = i * kShare, count = std::min(kShare, size - first);
    if (unpack) return kernels.unpack(packed + first / 8 * bits, count, bits, loose + first);
    kernels.pack(loose + first, count, bits, packed + first / 8 * bits);
  });
}

// The norm of each row of x + residual goes to `out`. With no scale that holds values of types[0],
// and else the codes of a job whose blocks each lie within a row, unless its scale is given.
// `norm_types` are those of x, the weight and the bias.
inline void normalize(Tensor x, Tensor residual, Tensor weight, Tensor bias, Tensor total,
                      Tensor out, Tensor scale, Tensor global_scale, Types norm_types, Types types,
                      int64_t rows, int64_t columns, int64_t block, const std::string& rule,
                      bool swizzled, bool centers, float eps, int threads,
                      const std::string& instruction_set) {
  const InstructionSet& set = set_named(instruction_set);
  const int64_t size = product({rows, columns});
  require(size > 0, "the tensor is empty");
  Norm norm = {};
  norm.type = wide_format(norm_types[0]).type;
  norm.columns = columns, norm.centers = centers, norm.eps = eps;
  norm.x = wide_bytes(x, norm_types[0], size, "x");
  if (!residual.is_none()) {
    norm.residual = wide_bytes(residual, norm_types[0], size, "residual");
    norm.total = wide_bytes(total, norm_types[0], size, "total");
  }
  if (!weight.is_none()) {
    norm.weight = wide_bytes(weight, norm_types[1], columns, "weight");
    norm.weight_type = DataType(norm_types[1]);
  }
  if (!bias.is_none()) {
    norm.bias = wide_bytes(bias, norm_types[2], columns, "bias");
    norm.bias_type = DataType(norm_types[2]);
  }
  if (scale.is_none()) {
    char* const values = wide_bytes(out, types[0], size, "out");
    const pybind11::gil_scoped_release released;
    return run_norm(set, norm, rows, DataType(types[0]), values, threads);
  }
  const Rule scale_rule = rule_named(rule);
  const Block extents = {scale_rule == Rule::Given ? rows : 1, block};
  require(scale_rule != Rule::Given || (block >= columns && !swizzled), "a given scale is for all");
  BoundJob bound(out, scale, pybind11::none(), global_scale,
                 {int(DataType::FLOAT32), types[1], types[2]}, {1, rows, columns}, extents,
                 format_of(types[1]).bits, scale_rule, swizzled);
  const pybind11::gil_scoped_release released;
  run_quantizing_norm(set, norm, bound.job, threads);
  bound.store_scales();
}

}  // namespace dtype_bridge
