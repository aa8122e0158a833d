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

#include "memo.h"
#include "parallel/schedule.h"
#include "tensors.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace dtype_bridge {
namespace {

// Raised with _INTERFACE in dtype_bridge/dtypes/native.py whenever a signature changes.
constexpr int kInterface = 3;

using Tensor = py::handle;         // A DLPack capsule, or None where a tensor is optional.
using Types = std::array<int, 3>;  // The numbers of the wide, element and scale formats.
using Shape = std::array<int64_t, 3>;
using Block = std::array<int64_t, 2>;

// Those that this processor has, the fastest first.
const std::vector<std::pair<std::string, const Kernels*>>& available_kernels() {
  static const auto all = [] {
    std::vector<std::pair<std::string, const Kernels*>> found;
#ifdef HAVE_AVX2
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("bmi2")) {
      found.emplace_back("avx512", &avx512_kernels);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) {
      found.emplace_back("avx2", &avx2_kernels);
    }
#endif
    found.emplace_back("portable", &portable_kernels);
    return found;
  }();
  return all;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : available_kernels()) names.push_back(name);
  return names;
}

const Kernels& kernels_for(const std::string& wanted) {
  for (const auto& [name, kernels] : available_kernels()) {
    if (name == wanted) return *kernels;
  }
  throw py::value_error("this processor lacks that instruction set");
}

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

Job make_job(Tensor values, Tensor data, Tensor scales, Tensor zero_points, Tensor global_scales,
             Types types, Shape shape, Block block, int bits, Rule rule) {
  const bool scale = !scales.is_none(), zero_point = !zero_points.is_none();
  const bool global_scale = !global_scales.is_none();
  Job job = {};
  const Format& wide = format_of(types[0]);
  job.wide = wide.type;
  job.element = format_of(types[1]);
  job.scale_format = format_of(types[2]);
  const bool wide_scale = job.scale_format.type == DataType::FLOAT32;
  require(wide.kind == Kind::Float && wide.bits >= 16 && wide.type != DataType::TFLOAT32,
          "values are float64, float32, float16 or bfloat16");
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

  job.values = reinterpret_cast<char*>(bytes_of(values, product({size, wide.bits / 8}), "values"));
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
  const Kernels& kernels = kernels_for(instruction_set);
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
  const Kernels& kernels = kernels_for(instruction_set);
  const Job job = make_job(values, data, scale, zero_point, global_scale, types, shape, block, bits,
                           scale.is_none() ? Rule::None : Rule::Given);
  ask_for_huge_pages(job.values, size_of(job) * info(job.wide).bits / 8);
  const py::gil_scoped_release released;
  const KeepSubnormals exact;
  run_dequantize(kernels, job, threads);
}

void repack(Tensor codes, Tensor data, int64_t rows, int64_t columns, int bits, bool unpack,
            int threads, const std::string& instruction_set) {
  const Kernels& kernels = kernels_for(instruction_set);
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
  m.def("memoized", memoized);
  m.def("instruction_sets", instruction_sets);
  m.def("quantize", quantize);
  m.def("dequantize", dequantize);
  m.def("repack", repack);
}
