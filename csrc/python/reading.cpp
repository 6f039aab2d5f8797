#include "python/reading.h"

#include <ATen/DTensorState.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

namespace dtensor_rules {
namespace {

constexpr size_t kMaxInternedValues = 4096;
constexpr size_t kMaxCompared = 16;
constexpr int kMaxDepth = 8;
// An object's attributes may lead anywhere, so they use up the depth sooner than items do.
constexpr int kDepthOfAttribute = 4;

// Key words that say what follows. Sizes and lengths are never negative.
enum Mark : int64_t { kNone = -9, kBool, kInt, kFloat, kValue, kOther, kList, kPlain, kSharded };

bool hides(PyObject* value, bool any, int depth) {
  if (THPVariable_Check(value)) {
    return any || dtensors->holds(value);
  }
  if (depth >= kMaxDepth || !PyObject_IS_GC(value) || PyCallable_Check(value) != 0 ||
      PyModule_Check(value)) {
    return false;
  }
  const auto holds = [&](py::handle sequence, int step) {
    return std::ranges::any_of(items_of(sequence),
                               [&](PyObject* item) { return hides(item, any, depth + step); });
  };
  if (is_sequence(value) || PyDict_Check(value)) {
    return holds(PyDict_Check(value) ? checked(PyDict_Values(value)) : py::handle(value), 1);
  }
  // The collector's view of an object covers its slots and its __dict__, and runs none of its code.
  py::list held;
  const visitproc add = [](PyObject* item, void* list) {
    auto* into = static_cast<PyObject*>(list);
    if (!PyDict_CheckExact(item)) {
      return PyList_Append(into, item);
    }
    const auto values = py::reinterpret_steal<py::object>(PyDict_Values(item));
    return values ? PyList_SetSlice(into, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, values.ptr()) : -1;
  };
  if (Py_TYPE(value)->tp_traverse(value, add, held.ptr()) != 0) {
    throw py::error_already_set();
  }
  return holds(held, kDepthOfAttribute);
}

// A tensor that is passed twice is one tensor to the kernel too, so the key says which are.
void note_repeats(Reading& call) {
  std::unordered_map<const void*, size_t> firsts;
  for (size_t i = 1; i < call.tensors.size(); ++i) {
    size_t first = 0;
    if (call.tensors.size() > kMaxCompared) {
      firsts.emplace(call.tensors[0].tensor.unsafeGetTensorImpl(), 0);
      first = firsts.emplace(call.tensors[i].tensor.unsafeGetTensorImpl(), i).first->second;
    }
    while (!call.tensors[first].tensor.is_same(call.tensors[i].tensor)) {
      ++first;
    }
    if (first != i) {
      call.key.insert(call.key.end(),
                      {kOther, static_cast<int64_t>(i), static_cast<int64_t>(first)});
    }
  }
}

}  // namespace

bool hides_tensor(PyObject* value, bool any) {
  return hides(value, any, 0);
}

void Reader::key_by(std::vector<size_t> positions, py::frozenset names) {
  keyed_positions_ = std::move(positions);
  keyed_names_ = std::move(names);
}

Reading Reader::read(PyObject* args, PyObject* kwargs) {
  Reading call;
  call.key.reserve(48);
  call.tensors.reserve(4);
  call.key.push_back(at::get_dtensor_allow_implicit_replication() ? 1 : 0);
  call.unusual = above_autograd_ && c10::impl::tls_is_dispatch_key_included(
                                        c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  for (PyObject* value : items_of(args)) {
    const bool keyed =
        std::ranges::find(keyed_positions_, call.values.size()) != keyed_positions_.end();
    read_value(value, keyed, kNotInList, call);
    call.values.push_back(py::reinterpret_borrow<py::object>(value));
  }
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; kwargs != nullptr && PyDict_Next(kwargs, &at, &name, &value) != 0;) {
    call.key.push_back(kList);
    read_constant(name, call);
    read_value(value, keyed_names_.contains(py::handle(name)), kNotInList, call);
    call.values.push_back(py::reinterpret_borrow<py::object>(value));
  }
  note_repeats(call);
  return call;
}

void Reader::read_value(PyObject* value, bool keyed, int element, Reading& call) {
  if (PyBool_Check(value) || PyUnicode_CheckExact(value)) {
    call.flags = (call.flags + PyObject_Hash(value) + 1) * 0x9E3779B97F4A7C15ULL;
  }
  if (value == Py_None) {
    call.key.push_back(kNone);
  } else if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value)) {
    const bool is_float = PyFloat_CheckExact(value);
    call.key.push_back(is_float ? kFloat : PyBool_Check(value) ? kBool : kInt);
    if (keyed) {
      int overflow = 0;
      call.key.push_back(is_float ? std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value))
                                  : PyLong_AsLongLongAndOverflow(value, &overflow));
      call.cacheable = call.cacheable && overflow == 0;
    }
  } else if (dtensors->holds(value) || THPVariable_Check(value)) {
    read_tensor(value, element, call);
  } else if (element == kNotInList && is_sequence(value)) {
    const c10::ArrayRef<PyObject*> items = items_of(value);
    call.key.insert(call.key.end(), {kList, std::ssize(items)});
    for (int i = 0; i < std::ssize(items); ++i) {
      read_value(items[i], keyed, i, call);
    }
  } else {
    call.unusual = call.unusual || hides_tensor(value, /*any=*/false);
    if (PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(THPGeneratorClass)) != 0) {
      call.generators.push_back(reinterpret_cast<THPGenerator*>(value)->cdata);
    }
    if (keyed) {
      read_constant(value, call);
    } else {
      call.key.push_back(PyNumber_Check(value) != 0 ? kFloat : kOther);
    }
  }
}

// Only values that cannot change stand in a key: any other might, behind the same hash.
void Reader::read_constant(PyObject* value, Reading& call) {
  if (!PyUnicode_CheckExact(value) && !THPDtype_Check(value) && !THPDevice_Check(value)) {
    call.cacheable = false;
    return;
  }
  PyObject* number = PyDict_GetItem(constants_.ptr(), value);
  if (number == nullptr) {
    if (constants_.size() >= kMaxInternedValues) {
      constants_.clear();
    }
    constants_[py::handle(value)] = ++constant_count_;
  }
  call.key.insert(call.key.end(),
                  {kValue, number == nullptr ? constant_count_ : PyLong_AsLongLong(number)});
}

void Reader::read_tensor(PyObject* value, int element, Reading& call) const {
  call.positions.push_back({call.values.size(), element});
  const bool distributed = dtensors->holds(value);
  call.owners.push_back(py::reinterpret_borrow<py::object>(value));
  call.owners.push_back(dtensors->local_of(value, distributed));
  call.tensors.push_back({THPVariable_Unpack(value), THPVariable_Unpack(call.owners.back().ptr()),
                          distributed ? dtensors->distribution(value) : nullptr});
  const Sharded& read = call.tensors.back();
  const at::Tensor& tensor = read.tensor;
  if (read.distribution) {
    call.key.insert(call.key.end(), {kSharded, read.distribution->number});
    call.distributed = true;
  } else {
    call.key.push_back(kPlain);
  }
  if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || tensor.is_nested() ||
      dtensors->is_traced(read.local)) {
    call.cacheable = false;
    return;
  }
  const bool derives_gradient =
      above_autograd_ && tensor.requires_grad() && c10::GradMode::is_enabled();
  call.unusual = call.unusual ||
                 (above_autograd_ && tensor.unsafeGetTensorImpl()->autograd_meta() != nullptr &&
                  tensor._fw_grad(/*level=*/0).defined());
  call.key.insert(call.key.end(), {derives_gradient ? 1 : 0,
                                   static_cast<int64_t>(tensor.scalar_type()), tensor.dim()});
  call.key.insert(call.key.end(), tensor.sizes().begin(), tensor.sizes().end());
}

}  // namespace dtensor_rules
