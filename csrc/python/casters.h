// Conversions between Python's objects and the engine's, and small helpers for the C API.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/python_symnode.h>

#include "runtime/symbols.h"

namespace dtensor_rules {

namespace py = pybind11;

inline py::object checked(PyObject* result) {
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

inline py::object attribute(py::handle owner, py::handle name) {
  return checked(PyObject_GetAttr(owner.ptr(), name.ptr()));
}

// It is never freed, as Python may be gone by then.
inline py::handle interned(const char* text) {
  return checked(PyUnicode_InternFromString(text)).release();
}

inline bool is_sequence(py::handle value) {
  return PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
}

// The items of a tuple or a list.
inline c10::ArrayRef<PyObject*> items_of(py::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()),
          static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

// `items` in the type of `sequence`, which may be a named tuple.
inline py::object like(py::handle sequence, const py::list& items) {
  if (PyList_Check(sequence.ptr())) {
    return items;
  }
  if (PyTuple_CheckExact(sequence.ptr())) {
    return checked(PyList_AsTuple(items.ptr()));
  }
  const py::handle type = py::type::handle_of(sequence);
  return py::hasattr(sequence, "_fields") ? type(*items) : type(items);
}

}  // namespace dtensor_rules

template <>
struct pybind11::detail::type_caster<dtensor_rules::Size> {
  PYBIND11_TYPE_CASTER(dtensor_rules::Size, const_name("int"));

  bool load(handle source, bool /*convert*/) {
    if (PyLong_Check(source.ptr())) {
      value = source.cast<int64_t>();
    } else if (torch::is_symint(source)) {
      value = dtensor_rules::to_size(source.cast<c10::SymInt>());
    } else {
      return false;
    }
    return true;
  }

  static handle cast(const dtensor_rules::Size& size, return_value_policy /*policy*/,
                     handle /*parent*/) {
    return size.symbol() == nullptr ? PyLong_FromLongLong(size.pin())
                                    : pybind11::cast(dtensor_rules::to_symint(size)).release();
  }
};
