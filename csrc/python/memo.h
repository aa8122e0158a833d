// Stands in front of `library_type`: calling any Python function takes longer than this lookup.
#pragma once

#include <pybind11/pybind11.h>
#include <structmember.h>

#include <cstddef>

namespace dtype_bridge {

struct Memo {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* function;
  PyObject* answers;  // library -> id(type object) -> answer
  PyObject* default_library;
  struct {
    PyObject *type, *library, *answer;
  } recent[256];  // Found with no hashing. `answers` and its owner keep the first and last alive.
};

inline PyObject* recall(PyObject* self, PyObject* const* arguments, size_t flags, PyObject* names) {
  Memo& memo = *reinterpret_cast<Memo*>(self);
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  PyObject* const library = count == 2 ? arguments[1] : memo.default_library;
  if (!names && (count == 1 || count == 2) && PyUnicode_CheckExact(library)) {
    auto& recent = memo.recent[(uintptr_t(arguments[0]) ^ uintptr_t(library)) / 16 % 256];
    if (recent.type == arguments[0] && recent.library == library) return Py_NewRef(recent.answer);
    PyObject* const known = PyDict_GetItem(memo.answers, library);
    PyObject* const key = PyLong_FromVoidPtr(arguments[0]);
    if (!key) return nullptr;
    PyObject* const answer = known ? PyDict_GetItem(known, key) : nullptr;
    Py_DECREF(key);
    if (answer) {
      Py_XDECREF(recent.library);
      recent = {arguments[0], Py_NewRef(library), answer};
      return Py_NewRef(answer);
    }
  }
  return PyObject_Vectorcall(memo.function, arguments, flags, names);
}

// Pickles and copies by name, as a function does.
inline PyObject* memo_name(PyObject* self, PyObject*) {
  return PyObject_GetAttrString(self, "__qualname__");
}

// The result lives as long as the process, and so does what it is given.
inline pybind11::object memoized(pybind11::function function, pybind11::dict answers,
                                 pybind11::str default_library, pybind11::function traced_call) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Memo, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Memo, attributes), READONLY, nullptr},
      {}};
  static PyMethodDef methods[] = {{"__reduce__", memo_name, METH_NOARGS, nullptr}, {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_members, members},
                                {Py_tp_methods, methods},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec = {
      "dtype_bridge._C.Memo", sizeof(Memo), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static auto* const type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  auto* const memo = type ? reinterpret_cast<Memo*>(PyType_GenericAlloc(type, 0)) : nullptr;
  if (!memo) throw pybind11::error_already_set();
  // torch.compile follows `__call__`. Written into the dict, it leaves the fast slot as it is.
  pybind11::handle(type->tp_dict)["__call__"] = traced_call;
  PyType_Modified(type);
  memo->call = recall;
  memo->function = function.release().ptr();
  memo->answers = answers.release().ptr();
  memo->default_library = default_library.release().ptr();
  return pybind11::reinterpret_borrow<pybind11::object>(&memo->head);
}

}  // namespace dtype_bridge
