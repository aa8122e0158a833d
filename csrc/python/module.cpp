// The Python bindings. They trust no length, stride or type that they are given.
#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <array>
#include <cstring>
#include <iterator>
#include <map>
#include <string>

#include "instruction_sets.h"
#include "memo.h"
#include "parallel/schedule.h"
#include "relabel.h"
#include "tensors.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace dtype_bridge {
namespace {

// Raised with _INTERFACE in dtype_bridge/dtypes/native.py whenever a signature changes.
constexpr int kInterface = 5;

using Tensor = py::handle;         // A DLPack capsule, or None where a tensor is optional.
using Types = std::array<int, 3>;  // The numbers of the wide, element and scale formats.
using Shape = std::array<int64_t, 3>;
using Block = std::array<int64_t, 2>;

// A large output is fresh memory, and faulting it in 4 KiB at a time takes longer than filling it.
void ask_for_huge_pages([[maybe_unused]] const void* output, [[maybe_unused]] int64_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = uintptr_t(output), end = start + size;
  const uintptr_t first = (start + kPage - 1) & -kPage, last = end & -kPage;
  if (first + 8 * kPage <= last)
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

const Format& format_of(int number) {
  require(number >= 1 && number <= int(std::size(kFormats)), "no format has this number");
  return kFormats[number - 1];
}

int64_t row_bytes(int64_t columns, int bits) {
  require(bits >= 1 && bits <= 8, "a code has 1 to 8 bits");
  const int64_t pack = 8 / (bits & -bits);
  return ceil_div(product({columns}), pack) * pack * bits / 8;
}

const Format& wide_format(int number) {
  const Format& wide = format_of(number);
  require(wide.kind == Kind::Float && wide.bits >= 16 && wide.type != DataType::TFLOAT32,
          "values are float64, float32, float16 or bfloat16");
  return wide;
}

// A job with no memory yet. The flags say which of the optional tensors it will have.
Job outline(bool scale, bool zero_point, bool global_scale, Types types, Shape shape, Block block,
            int bits, Rule rule) {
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

Job make_job(Tensor values, Tensor data, Tensor scales, Tensor zero_points, Tensor global_scales,
             Types types, Shape shape, Block block, int bits, Rule rule) {
  const bool scale = !scales.is_none(), zero_point = !zero_points.is_none();
  const bool global_scale = !global_scales.is_none();
  Job job = outline(scale, zero_point, global_scale, types, shape, block, bits, rule);
  const int64_t cells = job.batch * job.grid_rows * job.grid_columns;
  const int64_t size = product({size_of(job), info(job.wide).bits / 8});
  job.values = reinterpret_cast<char*>(bytes_of(values, size, "values"));
  job.data = bytes_of(data, product({job.batch, job.rows, job.row_bytes}), "data");
  if (scale) job.scales = bytes_of(scales, cells * (job.scale_format.bits / 8), "scale");
  if (zero_point) job.zero_points = bytes_of(zero_points, cells, "zero_point");
  if (global_scale) std::memcpy(&job.global_scale, bytes_of(global_scales, 4, "global_scale"), 4);
  return job;
}

void quantize(Tensor values, Tensor data, Tensor scale, Tensor zero_point, Tensor global_scale,
              Tensor seed, Types types, Shape shape, Block block, int bits, const std::string& rule,
              bool find_global, bool saturate, int threads, const std::string& instruction_set) {
  static const std::map<std::string, Rule> kRules = {
      {"none", Rule::None},    {"given", Rule::Given},     {"up", Rule::Up},
      {"even", Rule::Even},    {"nearest", Rule::Nearest}, {"floor", Rule::Floor},
      {"search", Rule::Search}};
  require(kRules.count(rule), "unknown scale rule");
  require(!global_scale.is_none() || !find_global, "there is nowhere to put the global scale");
  const Kernels& kernels = set_named(instruction_set).blocks;
  Job job = make_job(values, data, scale, zero_point, global_scale, types, shape, block, bits,
                     kRules.at(rule));
  job.saturate = saturate;
  job.stochastic = !seed.is_none();
  require(!job.stochastic || job.element.has_zero(), "powers of two are not rounded at random");
  if (job.stochastic) std::memcpy(&job.seed, bytes_of(seed, 8, "seed"), 8);
  ask_for_huge_pages(job.data, job.batch * job.rows * job.row_bytes);
  uint8_t* const global = find_global ? bytes_of(global_scale, 4, "global_scale") : nullptr;
  const py::gil_scoped_release released;
  const KeepSubnormals exact;
  if (global) {
    job.global_scale = find_global_scale(kernels, job, threads);
    std::memcpy(global, &job.global_scale, 4);
  }
  run_quantize(kernels, job, threads);
}

void dequantize(Tensor values, Tensor data, Tensor scale, Tensor zero_point, Tensor global_scale,
                Types types, Shape shape, Block block, int bits, int threads,
                const std::string& instruction_set) {
  const Kernels& kernels = set_named(instruction_set).blocks;
  const Job job = make_job(values, data, scale, zero_point, global_scale, types, shape, block, bits,
                           scale.is_none() ? Rule::None : Rule::Given);
  ask_for_huge_pages(job.values, size_of(job) * info(job.wide).bits / 8);
  const py::gil_scoped_release released;
  const KeepSubnormals exact;
  run_dequantize(kernels, job, threads);
}

void repack(Tensor codes, Tensor data, int64_t rows, int64_t columns, int bits, bool unpack,
            int threads, const std::string& instruction_set) {
  const Kernels& kernels = set_named(instruction_set).blocks;
  const int64_t size = product({rows, columns}), stride = row_bytes(columns, bits);
  require(stride * 8 == columns * bits, "a row of codes does not fill whole bytes");
  uint8_t* const loose = bytes_of(codes, size, "codes");
  uint8_t* const packed = bytes_of(data, product({rows, stride}), "data");
  const py::gil_scoped_release released;
  parallel_for(ceil_div(size, kShare), size, threads, [&](int64_t i) {
    const int64_t first = i * kShare, count = std::min(kShare, size - first);
    if (unpack) return kernels.unpack(packed + first / 8 * bits, count, bits, loose + first);
    kernels.pack(loose + first, count, bits, packed + first / 8 * bits);
  });
}

bool multiplies(int element, int64_t block_columns, const std::string& instruction_set) {
  return block_columns >= 0 &&
         set_named(instruction_set).product.takes(format_of(element), block_columns);
}

// The shapes and types of a weight-only product, checked once, so that each call is cheap.
class Multiplier {
 public:
  using Weight = const std::array<py::object, 4>&;  // Codes, scales, global scale and zero points.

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
    cells_ = swizzled ? ceil_div(job.grid_rows, 128) * ceil_div(job.grid_columns, 4) * 512
                      : job.grid_rows * job.grid_columns;
  }

  // `types` are those of x, the bias and the output. Returns whether every result is finite.
  bool run(Tensor x, Weight weight, int64_t expert, Tensor bias, Tensor out, Types types,
           int64_t rows, int threads, const std::string& instruction_set) const {
    const ProductKernels& kernels = kernels_named(instruction_set);
    Product call = with_input(with_weight(weight, expert), x, types[0], rows);
    const int64_t count = call.weight.rows;
    call.bias = bias.is_none() ? nullptr : wide(bias, types[1], count, "bias");
    call.out = wide(out, types[2], product({rows, count}), "out");
    call.bias_type = DataType(types[1]), call.out_type = DataType(types[2]);
    const py::gil_scoped_release released;
    return run_product(kernels, call, threads);
  }

  // Writes x as float32 [rows, stride], in the order in which `decode` gives the weights.
  void arrange(Tensor x, int type, int64_t rows, Tensor out,
               const std::string& instruction_set) const {
    Product call = with_input(product_, x, type, rows);
    call.arranged = floats(out, product({rows, call.stride}));
    const ProductKernels& kernels = kernels_named(instruction_set);
    const py::gil_scoped_release released;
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
    const py::gil_scoped_release released;
    run_decode(kernels, call, tile, values, threads);
  }

  int64_t stride() const { return product_.stride; }

 private:
  static char* wide(Tensor tensor, int type, int64_t count, const char* name) {
    return reinterpret_cast<char*>(
        bytes_of(tensor, product({count, wide_format(type).bits / 8}), name));
  }

  static float* floats(Tensor out, int64_t count) {
    char* const memory = wide(out, int(DataType::FLOAT32), count, "out");
    require(uintptr_t(memory) % sizeof(float) == 0, "out is misaligned");
    return reinterpret_cast<float*>(memory);
  }

  static Product with_input(Product call, Tensor x, int type, int64_t rows) {
    call.x = wide(x, type, product({rows, call.weight.columns}), "x");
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
    require(expert >= 0 && expert < job.batch, "there is no such expert");
    // An expert's part of a tensor that has `count` equal parts, or one for all.
    const auto part = [&](Tensor tensor, int64_t size, int64_t count, const char* name) {
      return bytes_of(tensor, product({count, size}), name) + (count > 1 ? expert * size : 0);
    };
    const int64_t grids = one_scale_ ? 1 : job.batch;
    job.data = part(weight[0], job.rows * job.row_bytes, job.batch, "data");
    job.scales = part(weight[1], cells_ * (job.scale_format.bits / 8), grids, "scale");
    if (levels_) std::memcpy(&job.global_scale, part(weight[2], 4, levels_, "global_scale"), 4);
    if (zero_point_) job.zero_points = part(weight[3], cells_, grids, "zero_point");
    job.batch = 1;
    return call;
  }

  Product product_ = {};
  int64_t levels_, cells_;
  bool zero_point_, one_scale_;
};

py::list formats() {
  static constexpr const char* kKinds[] = {"bool", "int", "float", "complex"};
  py::list rows;
  for (const Format& f : kFormats) {
    rows.append(py::dict(
        "data_type"_a = f.type, "kind"_a = kKinds[int(f.kind)], "bits"_a = f.bits,
        "is_signed"_a = f.is_signed, "exponent_bits"_a = f.exponent_bits,
        "mantissa_bits"_a = f.mantissa_bits, "bias"_a = f.bias, "max"_a = f.max(),
        "min"_a = f.min(), "smallest_normal"_a = f.smallest_normal(),
        "smallest_subnormal"_a = f.smallest_subnormal(), "eps"_a = f.eps(),
        "has_nan"_a = f.has_nan(), "has_infinity"_a = f.has_infinity(), "has_zero"_a = f.has_zero(),
        "has_negative_zero"_a = f.is_float() && f.is_signed && f.specials != Specials::SignNan,
        "codes"_a = py::dict("cudnn"_a = f.cudnn, "cuda"_a = f.cuda, "dlpack"_a = f.dlpack)));
  }
  return rows;
}

}  // namespace
}  // namespace dtype_bridge

PYBIND11_MODULE(_C, m) {
  using namespace dtype_bridge;
  py::native_enum<DataType> members(m, "DataType", "enum.Enum", "One member for each format.");
  for (const Format& format : kFormats) members.value(format.name, format.type);
  members.finalize();

  m.attr("INTERFACE") = kInterface;
  m.def("formats", formats);
  m.def("memoized", memoized, "function"_a, "answers"_a, "default_library"_a, "traced_call"_a);
  m.def("instruction_sets", instruction_sets, "supported_only"_a = true);
  m.def("quantize", quantize, "values"_a, "data"_a, "scale"_a, "zero_point"_a, "global_scale"_a,
        "seed"_a, "types"_a, "shape"_a, "block"_a, "bits"_a, "rule"_a, "find_global"_a,
        "saturate"_a, "threads"_a, "instruction_set"_a);
  m.def("dequantize", dequantize, "values"_a, "data"_a, "scale"_a, "zero_point"_a, "global_scale"_a,
        "types"_a, "shape"_a, "block"_a, "bits"_a, "threads"_a, "instruction_set"_a);
  m.def("repack", repack, "codes"_a, "data"_a, "rows"_a, "columns"_a, "bits"_a, "unpack"_a,
        "threads"_a, "instruction_set"_a);
  m.def("relabel", relabel, "capsule"_a, "type"_a, "shape"_a, "strides"_a);
  m.def("multiplies", multiplies, "element"_a, "block_columns"_a, "instruction_set"_a);
  py::class_<Multiplier>(m, "Multiplier")
      .def(py::init<std::array<int, 2>, Shape, Block, bool, int64_t, bool, bool>(), "formats"_a,
           "shape"_a, "block"_a, "zero_point"_a, "levels"_a, "one_scale"_a, "swizzled"_a)
      .def("run", &Multiplier::run, "x"_a, "weight"_a, "expert"_a, "bias"_a, "out"_a, "types"_a,
           "rows"_a, "threads"_a, "instruction_set"_a)
      .def("arrange", &Multiplier::arrange, "x"_a, "type"_a, "rows"_a, "out"_a, "instruction_set"_a)
      .def("decode", &Multiplier::decode, "weight"_a, "expert"_a, "place"_a, "out"_a, "threads"_a,
           "instruction_set"_a)
      .def("stride", &Multiplier::stride);
}
