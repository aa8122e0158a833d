// A DLPack export of the same memory under another type and layout, for libraries that count
// packed codes where torch counts bytes. Nothing here reads that memory.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <utility>
#include <vector>

#include "tensors.h"

namespace dtype_bridge {

// DLPack's DLManagedTensor.
struct Managed {
  Exported tensor;
  void* context;
  void (*deleter)(Managed*);
};

struct Relabelled {
  Managed managed;
  Managed* original;
  std::vector<int64_t> shape, strides;
};

inline void delete_relabelled(Managed* managed) {
  auto* view = static_cast<Relabelled*>(managed->context);
  if (view->original->deleter) view->original->deleter(view->original);
  delete view;
}

// A consumer renames the capsule, and then calls the deleter itself.
inline void delete_unless_consumed(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, "dltensor")) return;
  delete_relabelled(static_cast<Managed*>(PyCapsule_GetPointer(capsule, "dltensor")));
}

// Consumes `capsule`. `type` is DLPack's code, bits and lanes.
inline pybind11::object relabel(pybind11::handle capsule, std::array<uint8_t, 3> type,
                                std::vector<int64_t> shape, std::vector<int64_t> strides) {
  require(PyCapsule_IsValid(capsule.ptr(), "dltensor"), "capsule is not a DLPack capsule");
  require(shape.size() == strides.size(), "shape and strides differ in length");
  auto* original = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  auto* view = new Relabelled{{original->tensor, nullptr, delete_relabelled},
                              original,
                              std::move(shape),
                              std::move(strides)};
  PyCapsule_SetName(capsule.ptr(), "used_dltensor");
  view->managed.context = view;
  Exported& tensor = view->managed.tensor;
  tensor.type_code = type[0];
  tensor.bits = type[1];
  tensor.lanes = type[2];
  tensor.rank = static_cast<int32_t>(view->shape.size());
  tensor.shape = view->shape.data();
  tensor.strides = view->strides.data();
  PyObject* result = PyCapsule_New(&view->managed, "dltensor", delete_unless_consumed);
  if (!result) {
    delete_relabelled(&view->managed);
    throw pybind11::error_already_set();
  }
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

}  // namespace dtype_bridge
