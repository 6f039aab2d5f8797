#include <c10/core/StorageImpl.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <vector>

#include "dispatch/amend.h"
#include "dispatch/declared_rules.h"
#include "dispatch/trace.h"
#include "python/bindings.h"

// From torch/csrc/autograd/python_variable.h, which is slow to compile.
C10_IMPORT PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace py = pybind11;

namespace dtensor_rules {
namespace {

void start_trace(py::handle name_handlers) {
  // The caller keeps `name_handlers` alive, so that no thread needs the GIL to drop the trace.
  dispatch::start_trace([name_handlers](const std::vector<at::TensorBase>& tensors) {
    const py::gil_scoped_acquire gil;
    py::list objects;
    for (const at::TensorBase& tensor : tensors) {
      objects.append(py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor)));
    }
    return name_handlers(objects).cast<std::string>();
  });
}

py::list stop_trace() {
  py::list events;
  for (const auto& event : dispatch::stop_trace()) {
    // A string argument of an op may hold any bytes.
    events.append(py::make_tuple(event.kind, event.name, py::bytes(event.detail), event.parent));
  }
  return events;
}

PyObject* on_declared_rules = nullptr;

int call_on_declared_rules(void* /*unused*/) {
  PyObject* result = PyObject_CallNoArgs(on_declared_rules);
  Py_XDECREF(result);
  return result == nullptr ? -1 : 0;
}

// A library defines its ops inside dlopen, where Python must not run. A pending call runs before
// the main thread's next bytecode, which is as soon as the loading call has returned.
void watch_declared_rules(py::object callback) {
  on_declared_rules = callback.release().ptr();
  dispatch::watch_declared_rules([] {
    if (Py_IsInitialized() != 0) {
      Py_AddPendingCall(&call_on_declared_rules, nullptr);
    }
  });
}

py::list take_declared_rules() {
  py::list rules;
  for (const auto& declared : dispatch::take_declared_rules()) {
    rules.append(py::make_tuple(declared.op, py::bytes(declared.rule), py::bytes(declared.source)));
  }
  return rules;
}

// Torch binds this only in its CUDA builds.
void refuse_data_pointer(std::uintptr_t storage, const std::string& message) {
  reinterpret_cast<c10::StorageImpl*>(storage)
      ->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

}  // namespace

void bind_dispatch(py::module_& m) {
  m.def("recompute_table", &dispatch::recompute_table);
  m.def("replace_schema", &dispatch::replace_schema);
  m.def("refuse_data_pointer", &refuse_data_pointer);
  m.def("start_trace", &start_trace);
  m.def("note_in_trace", &dispatch::note);
  m.def("stop_trace", &stop_trace);
  m.def("watch_declared_rules", &watch_declared_rules);
  m.def("take_declared_rules", &take_declared_rules);
}

}  // namespace dtensor_rules
