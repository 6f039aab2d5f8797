// The warm call path. It finds the route of a call by all that a plan depends on, and runs a direct
// route without entering Python. Anything else goes to the route's own methods.

#include <ATen/DTensorState.h>
#include <c10/core/GradMode.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>
#include <bit>
#include <memory>
#include <utility>
#include <vector>

#include "ops/shards.h"
#include "python/bindings.h"
#include "python/dtensors.h"
#include "rules/lru_cache.h"

namespace dtensor_rules {
namespace {

constexpr size_t kMaxRoutes = 1024;
constexpr size_t kMaxKeyWords = size_t{1} << 18U;
constexpr size_t kMaxInternedValues = 4096;

// Key words that say what follows. Sizes and lengths are never negative.
enum Mark : int64_t { kNone = -9, kBool, kInt, kFloat, kValue, kOther, kList, kPlain, kSharded };

bool is_sequence(PyObject* value) {
  return PyTuple_Check(value) || PyList_Check(value);
}

void append_sizes(CacheKey& key, const at::Tensor& tensor) {
  const auto sizes = tensor.sizes();
  key.push_back(static_cast<int64_t>(tensor.scalar_type()));
  key.push_back(std::ssize(sizes));
  key.insert(key.end(), sizes.begin(), sizes.end());
}

DTensors* dtensors = nullptr;

// How the results of a direct route were wrapped the last time.
struct Memo {
  CacheKey signature;
  std::vector<py::object> wraps;  // by tensor: a spec, or the position of the operand that it is
};

struct Route {
  py::object object;
  bool direct = false;
  py::tuple entries;  // by operand, what takes its shard out where autograd must record that
  std::shared_ptr<const Memo> memo;
};

// One call, read from its arguments.
struct Reading {
  CacheKey key;
  c10::SmallVector<PyObject*, 8> operands;  // the DTensors
  c10::SmallVector<py::object, 8> locals;
  bool cacheable = true;
  bool ordinary = true;  // the locals are tensors with data
  bool history = false;  // autograd would record into one of them
  bool nested = false;   // DTensors may hide in containers
};

// Describes results made of tensors, None, tuples and lists. False for any other.
bool sign(PyObject* results, CacheKey& signature) {
  if (results == Py_None) {
    signature.push_back(kNone);
    return true;
  }
  if (THPVariable_CheckExact(results)) {
    const at::Tensor& tensor = THPVariable_Unpack(results);
    if (tensor.layout() != at::kStrided || tensor.requires_grad()) {
      return false;
    }
    append_sizes(signature, tensor);
    signature.insert(signature.end(), tensor.strides().begin(), tensor.strides().end());
    return true;
  }
  if (!PyTuple_CheckExact(results) && !PyList_CheckExact(results)) {
    return false;
  }
  signature.insert(signature.end(), {kList, PySequence_Fast_GET_SIZE(results)});
  PyObject** items = PySequence_Fast_ITEMS(results);
  return std::all_of(items, items + PySequence_Fast_GET_SIZE(results),
                     [&](PyObject* item) { return sign(item, signature); });
}

// A tuple or list like `sequence`, with `change` applied to each item.
template <typename Change>
py::object map_items(PyObject* sequence, const Change& change) {
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence);
  py::object changed = checked(PyTuple_Check(sequence) ? PyTuple_New(count) : PyList_New(count));
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* item = change(PySequence_Fast_GET_ITEM(sequence, i)).release().ptr();
    PySequence_Fast_ITEMS(changed.ptr())[i] = item;
  }
  return changed;
}

py::object rewrap(PyObject* results, const Reading& call, const Memo& memo, size_t& next) {
  if (results == Py_None) {
    return py::none();
  }
  if (is_sequence(results)) {
    return map_items(results, [&](PyObject* item) { return rewrap(item, call, memo, next); });
  }
  const py::object& wrap = memo.wraps[next++];
  return PyLong_CheckExact(wrap.ptr())
             ? py::reinterpret_borrow<py::object>(call.operands[wrap.cast<size_t>()])
             : dtensors->make(results, wrap);
}

// False if `wrapped` is anything but `results` with each tensor wrapped as it is.
bool remember(PyObject* results, PyObject* wrapped, const Reading& call, Memo& memo) {
  if (results == Py_None) {
    return wrapped == Py_None;
  }
  if (is_sequence(results)) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(results);
    PyObject** items = PySequence_Fast_ITEMS(results);
    return is_sequence(wrapped) && PySequence_Fast_GET_SIZE(wrapped) == count &&
           std::equal(items, items + count, PySequence_Fast_ITEMS(wrapped),
                      [&](PyObject* a, PyObject* b) { return remember(a, b, call, memo); });
  }
  if (!dtensors->holds(wrapped) || dtensors->local(wrapped).ptr() != results) {
    return false;
  }
  const auto* operand = std::ranges::find(call.operands, wrapped);
  memo.wraps.push_back(operand == call.operands.end() ? dtensors->spec(wrapped)
                                                      : py::int_(operand - call.operands.begin()));
  // The same tensor passed twice says nothing of which argument the next call returns.
  return std::ranges::count(call.operands, wrapped) <= 1;
}

using Versions = c10::SmallVector<int64_t, 8>;

Versions versions_of(const Reading& call) {
  Versions versions;
  for (const py::object& local : call.locals) {
    const at::Tensor& tensor = THPVariable_Unpack(local.ptr());
    versions.push_back(tensor.is_inference() ? 0 : tensor._version());
  }
  return versions;
}

// The positions of the operands that were written to since their versions were `before`.
std::vector<size_t> changed_since(const Versions& before, const Reading& call) {
  std::vector<size_t> changed;
  const Versions after = before.empty() ? Versions() : versions_of(call);
  for (size_t i = 0; i < after.size(); ++i) {
    if (before[i] != after[i]) {
      changed.push_back(i);
    }
  }
  return changed;
}

class Calls {
 public:
  explicit Calls(bool above_autograd) : above_autograd_(above_autograd) {}

  // Says which arguments' values a route depends on. It depends on the types of all.
  void key_by(std::vector<Py_ssize_t> positions, py::frozenset names) {
    keyed_positions_ = std::move(positions);
    keyed_names_ = std::move(names);
    clear();
  }

  // Keeps neither `owner` nor `kernel`, so it is in no cycle that Python cannot collect.
  py::object run(py::handle owner, py::handle kernel, PyObject* args, PyObject* kwargs) {
    if (kwargs == Py_None || (kwargs != nullptr && PyDict_GET_SIZE(kwargs) == 0)) {
      kwargs = nullptr;
    }
    Reading call = read(args, kwargs);
    if (call.operands.empty() && !call.nested) {
      return checked(PyObject_Call(kernel.ptr(), args, kwargs));
    }
    const auto keywords = [&] {
      return kwargs == nullptr ? py::dict() : py::reinterpret_borrow<py::dict>(kwargs);
    };
    const std::shared_ptr<Route>* found = call.cacheable ? routes_.find(call.key) : nullptr;
    if (found == nullptr) {
      const size_t generation = generation_;
      const py::tuple first = owner.attr("run_new")(py::handle(args), keywords());
      if (call.cacheable && generation == generation_ && !first[0].is_none()) {
        Route made{first[0], first[0].attr("direct").cast<bool>(), first[0].attr("entries"), {}};
        routes_.insert(std::move(call.key), std::make_shared<Route>(std::move(made)));
      }
      return first[1];
    }
    // The kernel may release the GIL or call back, and the cache may change meanwhile.
    const std::shared_ptr<Route> route = *found;
    const bool records = !route->entries.empty();
    if (!route->direct || !call.ordinary || (call.history && !records) || dtensors->observed) {
      return attribute(owner, run_name_)(route->object, py::handle(args), keywords());
    }
    for (size_t i = 0; records && i < call.operands.size(); ++i) {
      call.locals[i] = route->entries[i](py::handle(call.operands[i]));
    }
    const Versions versions = above_autograd_ ? versions_of(call) : Versions();
    const py::object results = run_kernel(kernel, call, args, kwargs);
    const std::vector<size_t> mutated = changed_since(versions, call);
    CacheKey signature;
    signature.reserve(16);
    const bool signable = sign(results.ptr(), signature) && mutated.empty();
    if (const auto memo = route->memo; signable && memo && memo->signature == signature) {
      size_t next = 0;
      return rewrap(results.ptr(), call, *memo, next);
    }
    py::object wrapped = attribute(owner, finish_name_)(route->object, py::handle(args), keywords(),
                                                        results, mutated);
    Memo memo{std::move(signature), {}};
    if (signable && remember(results.ptr(), wrapped.ptr(), call, memo)) {
      route->memo = std::make_shared<const Memo>(std::move(memo));
    }
    return wrapped;
  }

  void clear() {
    ++generation_;
    routes_.clear();
  }
  [[nodiscard]] size_t size() const { return routes_.size(); }

 private:
  Reading read(PyObject* args, PyObject* kwargs) {
    Reading call;
    call.key.reserve(48);
    call.key.push_back(at::get_dtensor_allow_implicit_replication() ? 1 : 0);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); ++i) {
      const bool keyed = std::ranges::find(keyed_positions_, i) != keyed_positions_.end();
      read_value(PyTuple_GET_ITEM(args, i), keyed, 0, call);
    }
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; kwargs != nullptr && PyDict_Next(kwargs, &at, &name, &value) != 0;) {
      call.key.push_back(kList);
      read_constant(name, call);
      read_value(value, keyed_names_.contains(py::handle(name)), 0, call);
    }
    return call;
  }

  void read_value(PyObject* value, bool keyed, int depth, Reading& call) {
    if (value == Py_None) {
      call.key.push_back(kNone);
    } else if (PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value)) {
      read_number(value, keyed, call);
    } else if (depth < 2 && THPVariable_Check(value)) {
      read_tensor(value, call);
    } else if (depth == 0 && is_sequence(value)) {
      call.key.insert(call.key.end(), {kList, PySequence_Fast_GET_SIZE(value)});
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        read_value(PySequence_Fast_GET_ITEM(value, i), keyed, depth + 1, call);
      }
      call.ordinary = call.ordinary && (PyTuple_CheckExact(value) || PyList_CheckExact(value));
    } else if (is_sequence(value) || PyDict_Check(value)) {
      call.nested = true;
      call.cacheable = false;
    } else if (keyed) {
      read_constant(value, call);
    } else {
      call.key.push_back(kOther);
    }
  }

  void read_number(PyObject* value, bool keyed, Reading& call) {
    const bool is_float = PyFloat_CheckExact(value);
    call.key.push_back(is_float ? kFloat : PyBool_Check(value) ? kBool : kInt);
    if (keyed) {
      int overflow = 0;
      call.key.push_back(is_float ? std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value))
                                  : PyLong_AsLongLongAndOverflow(value, &overflow));
      call.cacheable = call.cacheable && overflow == 0;
    }
  }

  // Only values that cannot change stand in a key: any other might, behind the same hash.
  void read_constant(PyObject* value, Reading& call) {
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

  void read_tensor(PyObject* value, Reading& call) const {
    const at::Tensor& tensor = THPVariable_Unpack(value);
    const bool records = above_autograd_ && c10::GradMode::is_enabled();
    if (dtensors->holds(value)) {
      call.key.insert(call.key.end(), {kSharded, dtensors->distribution(value).second});
      call.operands.push_back(value);
      PyObject* local = call.locals.emplace_back(dtensors->local(value)).ptr();
      call.ordinary = call.ordinary && THPVariable_CheckExact(local);
      call.history =
          call.history || (call.ordinary && records && THPVariable_Unpack(local).requires_grad());
    } else {
      call.key.push_back(kPlain);
      call.ordinary = call.ordinary && THPVariable_CheckExact(value) && !above_autograd_;
    }
    if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || tensor.is_nested()) {
      call.cacheable = false;
      return;
    }
    call.key.push_back(records && tensor.requires_grad() ? 1 : 0);
    append_sizes(call.key, tensor);
  }

  static py::object run_kernel(py::handle kernel, const Reading& call, PyObject* args,
                               PyObject* kwargs) {
    size_t next = 0;
    const auto leaf = [&](PyObject* value) {
      return dtensors->holds(value) ? call.locals[next++]
                                    : py::reinterpret_borrow<py::object>(value);
    };
    const auto argument = [&](PyObject* value) {
      const bool unwraps = is_sequence(value) && next < call.operands.size() &&
                           std::any_of(
                               PySequence_Fast_ITEMS(value),
                               PySequence_Fast_ITEMS(value) + PySequence_Fast_GET_SIZE(value),
                               [](PyObject* item) { return dtensors->holds(item); });
      return unwraps ? map_items(value, leaf) : leaf(value);
    };
    const py::object local_args = map_items(args, argument);
    py::object local_kwargs;
    if (kwargs != nullptr) {
      local_kwargs = py::dict();
      for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(kwargs)) {
        local_kwargs[name] = argument(value.ptr());
      }
    }
    return checked(PyObject_Call(kernel.ptr(), local_args.ptr(), local_kwargs.ptr()));
  }

  std::vector<Py_ssize_t> keyed_positions_;
  py::frozenset keyed_names_{py::tuple()};
  bool above_autograd_;
  py::object run_name_ = interned("run");
  py::object finish_name_ = interned("finish_direct");
  py::dict constants_;
  int64_t constant_count_ = 0;
  size_t generation_ = 0;
  LruCache<std::shared_ptr<Route>> routes_{kMaxRoutes, kMaxKeyWords};
};

// An op's entry for DTensors. `kernel` calls `known`, and dangles once that op is defined anew.
py::object dispatch(Calls& calls, py::handle owner, py::handle kernel, py::handle known,
                    py::handle /*cls*/, py::handle op, py::handle /*types*/, const py::tuple& args,
                    py::handle kwargs) {
  if (!op.is(known)) {
    return owner.attr("run_redefined")(args, kwargs);
  }
  return calls.run(owner, kernel, args.ptr(), kwargs.ptr());
}

// `tensor` without its history, counting its versions together with `twin`. Autograd then notices
// when a shard that it saved is changed through the DTensor, or the other way round.
py::object detach_as(py::handle tensor, py::handle twin) {
  const at::Tensor& source = THPVariable_Unpack(tensor.ptr());
  const at::Tensor& counted = THPVariable_Unpack(twin.ptr());
  if (source.is_inference() || counted.is_inference()) {
    return tensor.attr("detach")();
  }
  return checked(THPVariable_Wrap(at::Tensor(source.unsafeGetTensorImpl()->shallow_copy_and_detach(
      counted.unsafeGetTensorImpl()->version_counter(), /*allow_tensor_metadata_change=*/true))));
}

void count_versions_with(py::handle tensor, py::handle twin) {
  const at::Tensor& target = THPVariable_Unpack(tensor.ptr());
  const at::Tensor& counted = THPVariable_Unpack(twin.ptr());
  if (!target.is_inference() && !counted.is_inference()) {
    target.unsafeGetTensorImpl()->set_version_counter(
        counted.unsafeGetTensorImpl()->version_counter());
  }
}

bool is_divided_dtensor(const at::Tensor& tensor) {
  const py::gil_scoped_acquire gil;
  const py::object value = checked(THPVariable_Wrap(tensor));
  return dtensors->holds(value.ptr()) &&
         dtensors->distribution(value).first.attr("divided").cast<bool>();
}

}  // namespace

void bind_calls(py::module_& m) {
  m.def("use_dtensor", [](py::object type, py::object identify) {
    dtensors = new DTensors(std::move(type), std::move(identify));
    ops::is_divided_dtensor = is_divided_dtensor;
  });
  m.def("distribution", [](py::handle dtensor) { return dtensors->distribution(dtensor).first; });
  m.def("set_observed", [](bool observed) { dtensors->observed = observed; });
  m.def("detach_as", &detach_as);
  m.def("count_versions_with", &count_versions_with);
  py::class_<Calls>(m, "Calls")
      .def(py::init<bool>())
      .def("key_by", &Calls::key_by)
      .def(
          "call",
          [](Calls& calls, py::handle owner, py::handle kernel, const py::tuple& args,
             const py::dict& kwargs) { return calls.run(owner, kernel, args.ptr(), kwargs.ptr()); })
      .def("dispatch", &dispatch, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg(), py::arg() = py::none())
      .def("clear", &Calls::clear)
      .def("__len__", &Calls::size);
}

}  // namespace dtensor_rules
