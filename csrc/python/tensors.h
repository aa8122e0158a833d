// Tensors are read through DLPack. Unlike a NumPy view, that leaves a tensor resizable.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <initializer_list>
#include <string>

namespace dtype_bridge {

inline void require(bool holds, const char* rule) {
  if (!holds) throw pybind11::value_error(rule);
}

inline int64_t product(std::initializer_list<int64_t> sizes) {
  int64_t total = 1;
  for (const int64_t size : sizes) {
    require(size >= 0 && size < int64_t{1} << 56, "a size is negative or too large");
    require(!__builtin_mul_overflow(total, size, &total), "the shape is too large");
  }
  return total;
}

// What a capsule named "dltensor" points to begins with these fields.
struct Exported {
  uint8_t* data;
  int32_t device_type, device_index, rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // Without strides, it is contiguous.
  uint64_t byte_offset;
};

// The start of the table of functions that a library's class of tensors may offer in C.
struct ExchangeTable {
  uint32_t major_version, minor_version;
  const void *earlier_table, *allocate, *to_managed, *from_managed;
  int (*describe)(void* object, Exported* out);  // It returns 0, or sets Python's error.
};

// Returns false for an object whose class has no such table, or that the table refuses.
inline bool describe_in_place(pybind11::handle object, Exported& out) {
  static PyObject* const name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr()));
  const auto capsule = pybind11::reinterpret_steal<pybind11::object>(PyObject_GetAttr(type, name));
  const void* const found =
      capsule ? PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api") : nullptr;
  const auto* const table = static_cast<const ExchangeTable*>(found);
  const bool is_described = table && table->major_version == 1 && table->describe &&
                            table->describe(object.ptr(), &out) == 0;
  if (!is_described) PyErr_Clear();
  return is_described;
}

// Returns bytes that are equal for tensors with equal devices, dtypes, shapes, strides and
// alignments. It is None unless each has memory and is None or of one of `classes`, if any.
inline pybind11::object signature(const pybind11::list& tensors, const pybind11::tuple& classes) {
  constexpr uintptr_t kAlignment = 16;
  std::string bytes;
  bytes.reserve(64 * tensors.size());
  for (const pybind11::handle object : tensors) {
    bytes.push_back(object.is_none());
    if (object.is_none()) continue;
    bool is_plain = classes.empty();
    for (const pybind11::handle each : classes)
      is_plain |= each.is(pybind11::type::handle_of(object));
    Exported tensor;
    if (!is_plain || !describe_in_place(object, tensor) || !tensor.data) return pybind11::none();
    const bool is_aligned = (uintptr_t(tensor.data) + tensor.byte_offset) % kAlignment == 0;
    const int32_t facts[] = {tensor.device_type, tensor.device_index, tensor.rank, is_aligned,
                             tensor.type_code << 24 | tensor.bits << 16 | tensor.lanes};
    bytes.append(reinterpret_cast<const char*>(facts), sizeof facts);
    for (const int64_t* sizes : {tensor.shape, tensor.strides}) {
      if (sizes) bytes.append(reinterpret_cast<const char*>(sizes), tensor.rank * sizeof *sizes);
    }
  }
  return pybind11::bytes(bytes);
}

// The memory of a contiguous CPU tensor that has exactly `size` bytes.
inline uint8_t* bytes_of(pybind11::handle object, int64_t size, const char* name) {
  const auto refuse = [&](const std::string& fault) { throw pybind11::value_error(name + fault); };
  Exported tensor;
  if (PyCapsule_IsValid(object.ptr(), "dltensor")) {
    tensor = *static_cast<Exported*>(PyCapsule_GetPointer(object.ptr(), "dltensor"));
  } else if (!describe_in_place(object, tensor)) {
    refuse(" is not a DLPack capsule, or a tensor that DLPack can describe");
  }
  constexpr int32_t kCpu = 1, kPinned = 3;
  if (tensor.device_type != kCpu && tensor.device_type != kPinned) refuse(" is not on the CPU");
  int64_t count = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.strides && tensor.shape[axis] > 1 && tensor.strides[axis] != count) {
      refuse(" is not contiguous");
    }
    count = product({count, tensor.shape[axis]});
  }
  const int64_t held = product({count, tensor.bits * tensor.lanes}) / 8;
  if (held != size) refuse(" has " + std::to_string(held) + " bytes, not " + std::to_string(size));
  if (size && !tensor.data) refuse(" has no memory");
  return tensor.data + tensor.byte_offset;
}

}  // namespace dtype_bridge
