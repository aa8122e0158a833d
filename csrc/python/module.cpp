// The Python bindings. They trust no length, stride or type that they are given.
#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "attention.h"
#include "blocks.h"
#include "integer_products.h"
#include "memo.h"
#include "relabel.h"
#include "weight_only.h"

namespace py = pybind11;
using namespace pybind11::literals;

namespace dtype_bridge {
namespace {

// Raised with _INTERFACE in dtype_bridge/dtypes/native.py whenever a signature changes.
constexpr int kInterface = 7;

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
        "saturate"_a, "swizzled"_a, "threads"_a, "instruction_set"_a);
  m.def("dequantize", dequantize, "values"_a, "data"_a, "scale"_a, "zero_point"_a, "global_scale"_a,
        "types"_a, "shape"_a, "block"_a, "bits"_a, "swizzled"_a, "threads"_a, "instruction_set"_a);
  m.def("repack", repack, "codes"_a, "data"_a, "rows"_a, "columns"_a, "bits"_a, "unpack"_a,
        "threads"_a, "instruction_set"_a);
  m.def("normalize", normalize, "x"_a, "residual"_a, "weight"_a, "bias"_a, "total"_a, "out"_a,
        "scale"_a, "global_scale"_a, "norm_types"_a, "types"_a, "rows"_a, "columns"_a, "block"_a,
        "rule"_a, "swizzled"_a, "centers"_a, "eps"_a, "threads"_a, "instruction_set"_a);
  m.def("signature", signature, "tensors"_a, "classes"_a);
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
  m.attr("HEAD_SIZE_STEP") = kHeadSizeStep;
  py::class_<CacheLayout>(m, "CacheLayout")
      .def(py::init<std::array<int, 2>, Shape, Block, bool, bool, bool>(), "formats"_a, "shape"_a,
           "block"_a, "zero_point"_a, "global_scale"_a, "one_scale"_a);
  py::class_<CacheAttention>(m, "CacheAttention")
      .def(py::init<const CacheLayout&, const CacheLayout&, int64_t, int64_t, int64_t, int64_t,
                    int64_t, const std::string&, int64_t, float, float>(),
           "keys"_a, "values"_a, "batch"_a, "key_heads"_a, "group"_a, "queries"_a,
           "pages_per_sequence"_a, "causal"_a, "window"_a, "scale"_a, "softcap"_a)
      .def("run", &CacheAttention::run, "q"_a, "k"_a, "v"_a, "lengths"_a, "block_table"_a,
           "sinks"_a, "out"_a, "threads"_a, "instruction_set"_a);
  m.attr("DEEPEST_SUM") = kDeepestSum;
  py::class_<IntegerMultiplier>(m, "IntegerMultiplier")
      .def(py::init<int64_t, int64_t, int, int64_t, bool, bool, bool>(), "rows"_a, "depth"_a,
           "bits"_a, "group_depth"_a, "one_scale"_a, "x_is_signed"_a, "x_has_one_scale"_a)
      .def("multiply", &IntegerMultiplier::multiply, "x"_a, "w"_a, "bias"_a, "out"_a, "types"_a,
           "rows"_a, "threads"_a, "instruction_set"_a)
      .def("convolve", &IntegerMultiplier::convolve, "x"_a, "w"_a, "bias"_a, "out"_a, "out_scale"_a,
           "types"_a, "images"_a, "height"_a, "width"_a, "has_relu"_a, "threads"_a,
           "instruction_set"_a);
}
