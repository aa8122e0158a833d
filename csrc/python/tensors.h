// Tensors arrive as DLPack capsules. Unlike a NumPy view, a capsule leaves its tensor resizable.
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

// The memory of a contiguous CPU tensor that has exactly `size` bytes.
inline uint8_t* bytes_of(pybind11::handle capsule, int64_t size, const char* name) {
  const auto refuse = [&](const std::string& fault) { throw pybind11::value_error(name + fault); };
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor")) refuse(" is not a DLPack capsule");
  const auto& tensor = *static_cast<Exported*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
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
