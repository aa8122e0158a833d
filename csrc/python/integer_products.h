// The bindings of the integer product and convolution.
#pragma once

#include "instruction_sets.h"
#include "jobs.h"
#include "parallel/integer_products.h"

namespace dtype_bridge {

// An int32 holds a sum of this many products of any uint8 by any int8.
inline constexpr int64_t kDeepestSum = 1 << 16;

// A processor that lacks this set's dot products takes those of the next.
inline const IntegerKernels& integer_kernels(const std::string& instruction_set) {
  const int rank = set_named(instruction_set).rank;
  for (const CompiledSet& set : compiled_sets()) {
    const IntegerKernels& kernels = set.kernels->integers;
    if (set.is_supported && set.kernels->rank <= rank && kernels.is_supported()) return kernels;
  }
  throw std::invalid_argument("this processor has no integer kernels");
}

// The shapes and types of products of 8-bit inputs with one weight, which are checked once.
class IntegerMultiplier {
 public:
  // x is its codes, its scales and any zero point, which an unsigned x needs. w is codes and
  // scales.
  using Tensors = const pybind11::list&;
  using Axis = std::array<int64_t, 6>;  // The fields of a ConvolutionAxis.

  IntegerMultiplier(int64_t rows, int64_t depth, int bits, int64_t group_depth, bool one_scale,
                    bool x_is_signed, bool x_has_one_scale)
      : x_is_signed_(x_is_signed), x_has_one_scale_(x_has_one_scale) {
    require(product({rows, depth}) > 0 && depth <= kDeepestSum, "the weight is empty or too deep");
    require(bits == 8 || bits == 4, "the weight's codes have 8 or 4 bits");
    require(group_depth >= depth || (group_depth > 0 && group_depth % 8 == 0 && !one_scale),
            "a group is a whole row, or a multiple of eight codes");
    weight_.bits = bits, weight_.rows = rows, weight_.depth = depth;
    weight_.row_bytes = row_bytes(depth, bits);
    weight_.group_depth = std::min(group_depth, depth);
    weight_.groups = ceil_div(depth, weight_.group_depth);
    weight_.scale_stride = one_scale ? 0 : weight_.groups;
  }

  // `types` are those of the bias and the output. Both return whether every result is finite.
  bool multiply(Tensors x, Tensors w, Tensor bias, Tensor out, std::array<int, 2> types,
                int64_t rows, int threads, const std::string& instruction_set) const {
    require(rows > 0, "the input is empty");
    std::vector<float> scales;
    IntegerProduct call = with_operands(x, w, bias, types[0], rows, weight_.depth, scales);
    call.rows = rows;
    call.out = wide_bytes(out, types[1], product({rows, weight_.rows}), "out");
    call.out_type = DataType(types[1]);
    const IntegerKernels& kernels = integer_kernels(instruction_set);
    const pybind11::gil_scoped_release released;
    const KeepSubnormals exact;
    return run_integer_product(kernels, call, std::max(threads, 1));
  }

  // x is [images, channels, height, width]. With `out_scale`, the output is int8 codes.
  bool convolve(Tensors x, Tensors w, Tensor bias, Tensor out, Tensor out_scale,
                std::array<int, 2> types, int64_t images, Axis height, Axis width, bool has_relu,
                int threads, const std::string& instruction_set) const {
    const ConvolutionAxis down = checked_axis(height), along = checked_axis(width);
    const int64_t window = product({down.kernel, along.kernel});
    require(images > 0 && weight_.depth % window == 0, "the kernel does not fit the weight");
    const int64_t channels = weight_.depth / window;
    const int64_t padded_size = product({images, channels, down.reach(), 2 * along.reach()});
    require(padded_size < int64_t{1} << 48, "the padded input is too large");
    std::vector<float> scales;
    const int64_t image_size = product({channels, down.size, along.size});
    IntegerProduct call = with_operands(x, w, bias, types[0], images, image_size, scales);
    call.rows = product({images, down.out_size, along.out_size});
    call.has_relu = has_relu;
    const int64_t results = product({call.rows, weight_.rows});
    if (out_scale.is_none()) {
      call.out = wide_bytes(out, types[1], results, "out");
      call.out_type = DataType(types[1]);
    } else {
      call.out = reinterpret_cast<char*>(bytes_of(out, results, "out"));
      call.out_type = DataType::INT8;
      std::memcpy(&call.out_scale, bytes_of(out_scale, 4, "out_scale"), 4);
      if (!(call.out_scale > 0 && std::isfinite(call.out_scale))) return false;
    }
    const IntegerKernels& kernels = integer_kernels(instruction_set);
    const pybind11::gil_scoped_release released;
    return run_integer_convolution(kernels, call, images, channels, down, along,
                                   std::max(threads, 1));
  }

 private:
  static ConvolutionAxis checked_axis(Axis sizes) {
    const auto [size, kernel, stride, padding, dilation, out_size] = sizes;
    const auto fits = [](int64_t n, int64_t least) { return n >= least && n < 1 << 30; };
    require(fits(size, 1) && fits(kernel, 1) && fits(stride, 1) && fits(padding, 0) &&
                fits(dilation, 1) && fits(out_size, 1),
            "a size of the convolution is out of range");
    return {size, kernel, stride, padding, dilation, out_size};
  }

  // x has `count` rows or images of `size` codes, and `scales` gets one for each.
  IntegerProduct with_operands(Tensors x, Tensors w, Tensor bias, int bias_type, int64_t count,
                               int64_t size, std::vector<float>& scales) const {
    const bool has_zero_point = x.size() == 3;
    const bool is_x_whole = has_zero_point || (x_is_signed_ && x.size() == 2);
    require(is_x_whole && w.size() == 2, "an operand lacks a tensor");
    IntegerProduct call = {};
    call.weight = weight_;
    call.weight.codes = bytes_of(w[0], product({weight_.rows, weight_.row_bytes}), "data");
    const int64_t scale_count = std::max<int64_t>(1, weight_.rows * weight_.scale_stride);
    call.weight.scales = bytes_of(w[1], product({scale_count, 4}), "scale");
    call.x = bytes_of(x[0], product({count, size}), "x");
    const uint8_t* const given = bytes_of(x[1], x_has_one_scale_ ? 4 : 4 * count, "x's scale");
    scales.resize(count);
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(&scales[i], given + (x_has_one_scale_ ? 0 : 4 * i), 4);
    call.x_scales = scales.data();
    call.x_is_signed = x_is_signed_;
    call.x_has_zero_point = has_zero_point;
    const uint8_t zero_code = has_zero_point ? *bytes_of(x[2], 1, "x's zero_point") : 0;
    call.zero_point = x_is_signed_ ? zero_code ^ 0x80 : zero_code;
    if (!bias.is_none()) {
      call.bias = wide_bytes(bias, bias_type, weight_.rows, "bias");
      call.bias_type = DataType(bias_type);
    }
    return call;
  }

  IntegerWeight weight_ = {};
  bool x_is_signed_, x_has_one_scale_;
};

}  // namespace dtype_bridge
