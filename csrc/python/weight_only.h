// The bindings of the weight-only product.
#pragma once

#include "instruction_sets.h"
#include "jobs.h"

namespace dtype_bridge {

inline bool multiplies(int element, int64_t block_columns, const std::string& instruction_set) {
  return block_columns >= 0 &&
         set_named(instruction_set).product.takes(format_of(element), block_columns);
}

// The shapes and types of a weight-only product, checked once, so that each call is cheap.
class Multiplier {
 public:
  using Weight = const pybind11::list&;  // Codes, scales, and any global scale or zero points.

  // The weight is [experts, rows, columns]. `levels` counts its global scales: 0, 1 or one each.
  Multiplier(std::array<int, 2> formats, Shape shape, Block block, bool zero_point, int64_t levels,
             bool one_scale, bool swizzled)
      : levels_(levels), zero_point_(zero_point), one_scale_(one_scale) {
    const Types types = {int(DataType::FLOAT32), formats[0], formats[1]};
    const int bits = format_of(formats[0]).bits;
    Job& job = product_.weight;
    job = outline(true, zero_point, levels > 0, types, shape, block, bits, Rule::Given);
    require(levels == 0 || levels == 1 || levels == job.batch, "levels is 0, 1 or the experts");
    require(!one_scale || job.grid_rows * job.grid_columns == 1, "one scale is for one block");
    require(!swizzled || (job.scale_format.bits == 8 && job.block_rows == 1 && !one_scale),
            "only 8-bit scales along rows are swizzled");
    product_.swizzled = swizzled;
    product_.stride = ceil_div(job.columns, kLongestStep) * kLongestStep;
    cells_ = swizzled ? tiled_bytes(job) : job.grid_rows * job.grid_columns;
  }

  // `types` are those of x, the bias and the output. Returns whether every result is finite.
  bool run(Tensor x, Weight weight, int64_t expert, Tensor bias, Tensor out, Types types,
           int64_t rows, int threads, const std::string& instruction_set) const {
    const ProductKernels& kernels = kernels_named(instruction_set);
    Product call = with_input(with_weight(weight, expert), x, types[0], rows);
    const int64_t count = call.weight.rows;
    call.bias = bias.is_none() ? nullptr : wide_bytes(bias, types[1], count, "bias");
    call.out = wide_bytes(out, types[2], product({rows, count}), "out");
    call.bias_type = DataType(types[1]), call.out_type = DataType(types[2]);
    const pybind11::gil_scoped_release released;
    return run_product(kernels, call, threads);
  }

  // Writes x as float32 [rows, stride], in the order in which `decode` gives the weights.
  void arrange(Tensor x, int type, int64_t rows, Tensor out,
               const std::string& instruction_set) const {
    Product call = with_input(product_, x, type, rows);
    call.arranged = floats(out, product({rows, call.stride}));
    const ProductKernels& kernels = kernels_named(instruction_set);
    const pybind11::gil_scoped_release released;
    kernels.arrange(call);
  }

  // `place` has the tile's first row and its rows, and then the same for its columns.
  void decode(Weight weight, int64_t expert, std::array<int64_t, 4> place, Tensor out, int threads,
              const std::string& instruction_set) const {
    const ProductKernels& kernels = kernels_named(instruction_set);
    const Product call = with_weight(weight, expert);
    const Tile tile = {place[0], place[1], place[2], place[3], 0};
    require(tile.first_row >= 0 && tile.rows > 0 &&
                tile.rows <= call.weight.rows - tile.first_row && tile.first_column >= 0 &&
                tile.columns > 0 && tile.columns <= kChunk &&
                tile.columns <= call.stride - tile.first_column,
            "the tile is outside the weight");
    const int64_t block = call.weight.grid_columns == 1 ? 1 : call.weight.block_columns;
    require(
        (tile.first_column | tile.columns) % kLongestStep == 0 && tile.first_column % block == 0,
        "a tile is whole steps, from the start of a block");
    float* const values = floats(out, product({tile.rows, tile.columns}));
    const pybind11::gil_scoped_release released;
    run_decode(kernels, call, tile, values, threads);
  }

  int64_t stride() const { return product_.stride; }

 private:
  static float* floats(Tensor out, int64_t count) {
    char* const memory = wide_bytes(out, int(DataType::FLOAT32), count, "out");
    require(uintptr_t(memory) % sizeof(float) == 0, "out is misaligned");
    return reinterpret_cast<float*>(memory);
  }

  static Product with_input(Product call, Tensor x, int type, int64_t rows) {
    call.x = wide_bytes(x, type, product({rows, call.weight.columns}), "x");
    call.x_type = DataType(type), call.rows = rows;
    return call;
  }

  const ProductKernels& kernels_named(const std::string& instruction_set) const {
    const ProductKernels& kernels = set_named(instruction_set).product;
    const Job& job = product_.weight;
    require(kernels.takes(job.element, job.grid_columns == 1 ? 0 : job.block_columns),
            "no decoder takes this format and block");
    return kernels;
  }

  Product with_weight(Weight weight, int64_t expert) const {
    Product call = product_;
    Job& job = call.weight;
    require(weight.size() == (levels_ || zero_point_ ? 3 : 2), "the weight lacks a tensor");
    require(expert >= 0 && expert < job.batch, "there is no such expert");
    // An expert's part of a tensor that has `count` equal parts, or one for all.
    const auto part = [&](Tensor tensor, int64_t size, int64_t count, const char* name) {
      return bytes_of(tensor, product({count, size}), name) + (count > 1 ? expert * size : 0);
    };
    const int64_t grids = one_scale_ ? 1 : job.batch;
    job.data = part(weight[0], job.rows * job.row_bytes, job.batch, "data");
    job.scales = part(weight[1], cells_ * (job.scale_format.bits / 8), grids, "scale");
    if (levels_) std::memcpy(&job.global_scale, part(weight[2], 4, levels_, "global_scale"), 4);
    if (zero_point_) job.zero_points = part(weight[2], cells_, grids, "zero_point");
    job.batch = 1;
    return call;
  }

  Product product_ = {};
  int64_t levels_, cells_;
  bool zero_point_, one_scale_;
};

}  // namespace dtype_bridge
