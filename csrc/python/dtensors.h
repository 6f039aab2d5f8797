#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

namespace dtensor_rules {

namespace py = pybind11;

inline py::object checked(PyObject* result) {
  if (result == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(result);
}

inline py::object attribute(py::handle owner, const py::object& name) {
  return checked(PyObject_GetAttr(owner.ptr(), name.ptr()));
}

inline py::object interned(const char* text) {
  return checked(PyUnicode_InternFromString(text));
}

// Reads and makes DTensors. There is one, which is never destroyed, as Python may be gone by then.
class DTensors {
 public:
  DTensors(py::object type, py::object identify)
      : type_(std::move(type)), identify_(std::move(identify)), new_(type_.attr("__new__")) {}

  [[nodiscard]] bool holds(PyObject* value) const {
    return PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(type_.ptr())) != 0;
  }
  [[nodiscard]] py::object local(py::handle dtensor) const { return attribute(dtensor, local_); }
  [[nodiscard]] py::object spec(py::handle dtensor) const { return attribute(dtensor, spec_); }

  [[nodiscard]] py::object make(py::handle local, py::handle spec) const {
    const std::array arguments{type_.ptr(), local.ptr(), spec.ptr(), Py_False};
    return checked(PyObject_Vectorcall(new_.ptr(), arguments.data(), 3, keywords_.ptr()));
  }

  // What `identify` says of the mesh and placements, and its number. Specs are mutable, but the
  // objects in them are not, so those that were seen lately are recognised by address.
  std::pair<py::object, int64_t> distribution(py::handle dtensor) {
    const py::object owner = spec(dtensor);
    const py::object fields = attribute(owner, dict_);
    std::array<PyObject*, 4> parts{};
    uintptr_t hash = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      parts[i] = PyDict_GetItem(fields.ptr(), field_names_[i].ptr());
      hash = hash * 31 + (reinterpret_cast<uintptr_t>(parts[i]) >> 4U);
    }
    Seen& slot = seen_[hash % seen_.size()];
    if (std::ranges::equal(parts, slot.parts, {}, {}, [](const auto& p) { return p.ptr(); })) {
      return {slot.distribution, slot.number};
    }
    Seen fresh{{}, identify_(owner), 0};
    fresh.number = fresh.distribution.attr("number").cast<int64_t>();
    std::ranges::transform(parts, fresh.parts.begin(),
                           [](PyObject* part) { return py::reinterpret_borrow<py::object>(part); });
    std::pair found{fresh.distribution, fresh.number};
    std::swap(slot, fresh);
    return found;
  }

  bool observed = false;  // every call then runs in Python

 private:
  struct Seen {
    std::array<py::object, 4> parts;
    py::object distribution;
    int64_t number = 0;
  };

  py::object type_;
  py::object identify_;
  py::object new_;
  py::object local_ = interned("_local_tensor");
  py::object spec_ = interned("_spec");
  py::object dict_ = interned("__dict__");
  py::object keywords_ = py::make_tuple(interned("requires_grad"));
  std::array<py::object, 4> field_names_{interned("mesh"), interned("placements"),
                                         interned("shard_order"),
                                         interned("use_strided_shard_as_shard_order")};
  std::array<Seen, 509> seen_;
};

}  // namespace dtensor_rules
