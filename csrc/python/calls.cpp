// The warm call path: it finds a call's program by all that the program depends on, and runs it.
// Python is entered only to make a new program, and for the kernel.

#include <torch/csrc/Exceptions.h>

#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "python/bindings.h"
#include "python/invocation.h"
#include "runtime/bridge.h"

namespace dtensor_rules {
namespace {

constexpr size_t kMaxPrograms = 1024;
constexpr size_t kMaxKeyWords = size_t{1} << 18U;

bool observed = false;  // every call is announced to Python

// A call whose kernel this thread is in.
class Running {
 public:
  explicit Running(py::handle planned) : planned_(planned), outer_(innermost) { innermost = this; }
  Running(const Running&) = delete;
  Running(Running&&) = delete;
  Running& operator=(const Running&) = delete;
  Running& operator=(Running&&) = delete;
  ~Running() { innermost = outer_; }

  static bool any() { return innermost != nullptr; }
  static py::list all() {
    py::list calls;
    for (const Running* call = innermost; call != nullptr; call = call->outer_) {
      calls.append(call->planned_);
    }
    return calls;
  }

 private:
  static inline thread_local const Running* innermost = nullptr;
  py::handle planned_;
  const Running* outer_;
};

// The programs of one op or function, which is their `owner` in Python. This keeps neither the
// owner nor the kernel, so it is in no cycle that Python cannot collect.
class Calls {
 public:
  // With `takes_parts`, a call needs no DTensor to be distributed.
  Calls(bool above_autograd, bool takes_parts)
      : reader_(above_autograd), takes_parts_(takes_parts) {}

  void key_by(std::vector<size_t> positions, py::frozenset names) {
    reader_.key_by(std::move(positions), std::move(names));
    clear();
  }

  py::object call(py::handle owner, py::handle kernel, PyObject* args, PyObject* kwargs) {
    if (kwargs == Py_None || (kwargs != nullptr && PyDict_GET_SIZE(kwargs) == 0)) {
      kwargs = nullptr;
    }
    if (takes_parts_ && Running::any()) {
      owner.attr("refuse_nesting")(Running::all());
    }
    Reading reading = read(owner, args, kwargs);
    if (!reading.distributed && !reading.unusual && !takes_parts_) {
      return checked(PyObject_Call(kernel.ptr(), args, kwargs));
    }
    const bool cacheable = reading.cacheable && !reading.unusual;
    if (const Known* found = cacheable ? known_.find(reading.key) : nullptr) {
      // The kernel may release the GIL or call back, and the cache may change meanwhile.
      const Known known = *found;
      if (must_announce(*known.prepared->executable->program)) {
        owner.attr("announce")(known.planned);
      }
      return run_known(owner, kernel, known, std::move(reading), args, kwargs);
    }
    const size_t generation = generation_;
    const py::dict keywords =
        kwargs == nullptr ? py::dict() : py::reinterpret_borrow<py::dict>(kwargs);
    if (cacheable) {
      if (const py::object planned = attribute(owner, plan_new_)(py::handle(args), keywords);
          !planned.is_none()) {
        const Known known = known_as(planned);
        if (generation == generation_) {
          known_.insert(std::move(reading.key), known);
        }
        return run_known(owner, kernel, known, std::move(reading), args, kwargs);
      }
    }
    const py::tuple first = owner.attr("run_new")(py::handle(args), keywords);
    if (cacheable && generation == generation_ && !first[0].is_none()) {
      known_.insert(std::move(reading.key), known_as(first[0]));
    }
    return first[1];
  }

  py::object execute(py::handle owner, py::handle kernel, const py::object& planned,
                     const py::tuple& args, const py::dict& kwargs) {
    return run(owner, kernel, known_as(planned), read(owner, args.ptr(), kwargs.ptr()));
  }

  std::unique_ptr<Invocation> start(const std::shared_ptr<Prepared>& prepared,
                                    const py::tuple& args, const py::dict& kwargs) {
    return naming(prepared->executable->site->name, [&] {
      return std::make_unique<Invocation>(prepared, reader_.read(args.ptr(), kwargs.ptr()));
    });
  }

  // Whether an op's call is one for the owner's `run_on_shards`. Python is asked once for each key.
  bool runs_on_shards(py::handle owner, const py::tuple& args, const py::dict& kwargs) {
    Reading reading = reader_.read(args.ptr(), kwargs.ptr());
    if (const bool* known = reading.cacheable ? on_shards_.find(reading.key) : nullptr) {
      return *known;
    }
    const size_t generation = generation_;
    const bool answer = owner.attr("needs_shards")(args, kwargs).cast<bool>();
    if (reading.cacheable && generation == generation_) {
      on_shards_.insert(std::move(reading.key), answer);
    }
    return answer;
  }

  void clear() {
    ++generation_;
    known_.clear();
    on_shards_.clear();
  }
  [[nodiscard]] size_t size() const { return known_.size(); }

 private:
  struct Known {
    py::object planned;
    std::shared_ptr<const Prepared> prepared;
  };

  static bool must_announce(const Program& program) {
    return observed || (host->strict && program.communicates()) ||
           ((program.moves_operands() || program.communicates()) &&
            dtensors->wants_explicit_moves());
  }

  static Known known_as(const py::object& planned) {
    return {planned, planned.attr("prepared").cast<std::shared_ptr<Prepared>>()};
  }

  // If a DTensor cannot be read, the owner says which argument that is.
  Reading read(py::handle owner, PyObject* args, PyObject* kwargs) {
    try {
      return reader_.read(args, kwargs);
    } catch (const py::error_already_set&) {
      owner.attr("plan")(py::handle(args), kwargs == nullptr ? py::dict() : py::handle(kwargs));
      throw;
    }
  }

  static py::object run_known(py::handle owner, py::handle kernel, const Known& known,
                              Reading&& reading, PyObject* args, PyObject* kwargs) {
    if (known.prepared->bridged) {
      return owner.attr("execute")(known.planned, py::handle(args),
                                   kwargs == nullptr ? py::dict() : py::handle(kwargs));
    }
    return run(owner, kernel, known, std::move(reading));
  }

  static py::object run(py::handle owner, py::handle kernel, const Known& known,
                        Reading&& reading) {
    return naming(known.prepared->executable->site->name, [&] {
      Invocation invocation(known.prepared, std::move(reading));
      py::object results = py::none();
      while (const CallKernel* step = invocation.run_to_kernel(results)) {
        const Running running(known.planned);
        results = invocation.call(
            step->collective_dims == 0
                ? kernel
                : owner.attr("bind_collective")(known.planned, invocation.frame().peers()));
      }
      return invocation.finish(results);
    });
  }

  Reader reader_;
  bool takes_parts_;
  py::handle plan_new_ = interned("plan_new");
  size_t generation_ = 0;
  LruCache<Known> known_{kMaxPrograms, kMaxKeyWords};
  LruCache<bool> on_shards_{kMaxPrograms, kMaxKeyWords};
};

// The entries of warm calls are plain C functions, as pybind11's dispatch would take a tenth of
// such a call. `self` holds the Calls and its address, the owner, the kernel and, for an op, the
// op.
py::object call_entry(PyObject* self, PyObject* args, PyObject* kwargs) {
  auto* calls = static_cast<Calls*>(PyLong_AsVoidPtr(PyTuple_GET_ITEM(self, 1)));
  if (!PyTuple_Check(args) || (kwargs != Py_None && !PyDict_Check(kwargs))) {
    throw py::type_error("expected the arguments of a call, as a tuple and a dict");
  }
  return calls->call(PyTuple_GET_ITEM(self, 2), PyTuple_GET_ITEM(self, 3), args, kwargs);
}

// For a function it takes `args, kwargs`, and for an op `cls, op, types, args[, kwargs]`.
PyObject* enter_call(PyObject* self, PyObject* const* given, Py_ssize_t count) {
  try {
    PyObject* op = PyTuple_GET_ITEM(self, 4);
    const Py_ssize_t first = op == Py_None ? 0 : 3;
    if (count <= first) {
      throw py::type_error("the arguments of the call are missing");
    }
    PyObject* kwargs = count > first + 1 ? given[first + 1] : Py_None;
    // The kernel dangles once its op is defined anew.
    if (op != Py_None && given[1] != op) {
      const py::handle owner = PyTuple_GET_ITEM(self, 2);
      return owner.attr("run_redefined")(py::handle(given[first]), py::handle(kwargs))
          .release()
          .ptr();
    }
    return call_entry(self, given[first], kwargs).release().ptr();
  } catch (const ShardingError& error) {
    set_error("ShardingError", error.what());
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
  }
  return nullptr;
}

py::object make_entry(const py::object& calls, py::handle owner, py::handle kernel, py::handle op) {
  static PyMethodDef definition{
      "call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&enter_call)),
      METH_FASTCALL, nullptr};
  const py::tuple self =
      py::make_tuple(calls, checked(PyLong_FromVoidPtr(calls.cast<Calls*>())), owner, kernel, op);
  return checked(PyCFunction_New(&definition, self.ptr()));
}

std::shared_ptr<Prepared> prepare(std::shared_ptr<Plan> plan, const std::string& name,
                                  std::vector<std::vector<std::shared_ptr<Distribution>>> by_mesh,
                                  bool traced, size_t count, py::tuple keywords,
                                  const std::vector<std::pair<int, bool>>& returns,
                                  std::map<size_t, Submesh> submeshes) {
  std::vector<Site> sites;
  std::vector<Coordinate> coordinates;
  for (auto& spellings : by_mesh) {
    coordinates.push_back(spellings.at(0)->mesh->coordinate);
    sites.push_back({name, spellings[0]->mesh, std::move(spellings)});
  }
  sites.at(0).submeshes = std::move(submeshes);
  auto prepared = std::make_shared<Prepared>();
  prepared->executable = std::make_shared<Executable>(
      std::make_shared<Program>(std::move(plan), coordinates), std::move(sites), traced);
  prepared->order.resize(count + keywords.size());
  std::iota(prepared->order.begin(), prepared->order.end(), 0);
  prepared->keywords = std::move(keywords);
  for (const auto& [result, is_list] : returns) {
    prepared->returns.push_back({result, is_list});
  }
  return prepared;
}

// For callers that call the kernel themselves.
void bind_invocation(py::module_& m) {
  py::class_<Submesh>(m, "Submesh")
      .def(py::init<std::shared_ptr<LocalMesh>, std::vector<int>>())
      .def_readonly("mesh_dims", &Submesh::mesh_dims)
      .def("extended", &Submesh::extended);
  py::class_<Prepared, std::shared_ptr<Prepared>>(m, "Prepared")
      .def(py::init(&prepare))
      .def_property_readonly(
          "program",
          [](const Prepared& prepared) {
            return std::const_pointer_cast<Program>(prepared.executable->program);
          })
      .def_readwrite("bridged", &Prepared::bridged)
      .def("to_dtensor",
           [](const Prepared& prepared, size_t operand, const at::Tensor& tensor) {
             return naming(prepared.executable->site->name, [&] {
               return bridge::to_dtensor(*prepared.executable, operand, host->unwrap(tensor));
             });
           })
      .def("to_part",
           [](const Prepared& prepared, const at::Tensor& result, size_t index, int element) {
             return naming(prepared.executable->site->name, [&] {
               return bridge::to_part(*prepared.executable, index, element, host->unwrap(result));
             });
           })
      .def("departure",
           [](const Prepared& prepared, size_t index, int element) {
             const Path* path = prepared.executable->latest_result_path(index, element);
             return path == nullptr ? std::nullopt
                                    : std::optional(std::pair(
                                          path->shape, path->redistribution().outside.layout));
           })
      .def("rearrange",
           [](Prepared& prepared, std::vector<py::object> defaults, std::vector<size_t> order,
              py::tuple keywords, std::map<std::string, size_t> rewritten) {
             prepared.defaults = std::move(defaults);
             prepared.order = std::move(order);
             prepared.keywords = std::move(keywords);
             prepared.rewritten = std::move(rewritten);
           })
      .def(
          "map_results",
          [](const Prepared& prepared, py::handle results, const py::function& visit,
             bool as_called) {
            return naming(prepared.executable->site->name, [&] {
              return map_results(
                  prepared, results,
                  [&](py::handle value, int index, int element) {
                    return visit(value, index, element);
                  },
                  as_called);
            });
          },
          py::arg(), py::arg(), py::arg("as_called") = false);
  py::class_<Invocation>(m, "Invocation")
      .def(
          "run_to_kernel",
          [](Invocation& invocation, py::handle results) {
            return naming(invocation.frame().name(),
                          [&] { return invocation.run_to_kernel(results) != nullptr; });
          },
          py::arg("results") = py::none())
      .def("finish",
           [](Invocation& invocation, py::handle results) {
             return naming(invocation.frame().name(), [&] { return invocation.finish(results); });
           })
      .def("arguments", &Invocation::arguments)
      .def_property_readonly(
          "seed", [](const Invocation& invocation) { return invocation.frame().seed(); });
}

}  // namespace

void bind_calls(py::module_& m) {
  bind_invocation(m);
  m.def("set_observed", [](bool value) { observed = value; });
  m.def("running_calls", &Running::all);
  m.def("hides_dtensor", [](py::handle value) { return hides_tensor(value.ptr(), /*any=*/false); });
  py::class_<Snapshot>(m, "Snapshot")
      .def(py::init<const at::Tensor&>())
      .def("differs", &Snapshot::differs);
  py::class_<Calls>(m, "Calls")
      .def(py::init<bool, bool>())
      .def("key_by", &Calls::key_by)
      .def("entry", &make_entry)
      .def("execute", &Calls::execute)
      .def("start", &Calls::start)
      .def("runs_on_shards", &Calls::runs_on_shards)
      .def("clear", &Calls::clear)
      .def("__len__", &Calls::size);
}

}  // namespace dtensor_rules
