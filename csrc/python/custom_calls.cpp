// Tells Python of each call of a custom op, ahead of autograd. A dispatch mode cannot: it never
// sees an op whose catch-all or Autograd kernel does the work itself.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <memory>
#include <string_view>
#include <utility>

#include "python/bindings.h"
#include "python/boxed.h"
#include "python/dtensors.h"

namespace dtensor_rules {
namespace {

// Guarded by the GIL. A callback is a plain function, so it cannot hold this.
PyObject* custom_call_observer = nullptr;

struct CustomCall final : at::ObserverContext {
  explicit CustomCall(py::object end) : on_end(keep(std::move(end))) {}
  Handle on_end;
};

std::unique_ptr<at::ObserverContext> begin_custom_call(const at::RecordFunction& call) {
  if (std::string_view(call.name()).starts_with("aten::")) {
    return nullptr;
  }
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
  if (!op || call.inputs().size() < op->schema().arguments().size()) {
    return nullptr;
  }
  const py::gil_scoped_acquire gil;
  if (custom_call_observer == nullptr) {
    return nullptr;
  }
  const at::RecordFunctionGuard unobserved(false);
  const auto observer = py::reinterpret_borrow<py::object>(custom_call_observer);
  const auto [args, kwargs] =
      python_arguments(op->schema(), {call.inputs().data(), call.inputs().size()});
  py::object end = observer(c10::toString(*name), args, kwargs);
  return end.is_none() ? nullptr : std::make_unique<CustomCall>(std::move(end));
}

void end_custom_call(const at::RecordFunction& /*call*/, at::ObserverContext* context) {
  if (const auto* begun = dynamic_cast<const CustomCall*>(context)) {
    const py::gil_scoped_acquire gil;
    kept(begun->on_end)();
  }
}

at::CallbackHandle observe_custom_calls(py::object observer) {
  TORCH_CHECK(custom_call_observer == nullptr, "custom calls have an observer already");
  custom_call_observer = observer.release().ptr();
  return at::addThreadLocalCallback(at::RecordFunctionCallback(&begin_custom_call, &end_custom_call)
                                        .needsInputs(true)
                                        .scopes({at::RecordScope::FUNCTION}));
}

void stop_observing_custom_calls(at::CallbackHandle handle) {
  at::removeCallback(handle);
  Py_XDECREF(std::exchange(custom_call_observer, nullptr));
}

}  // namespace

void bind_custom_calls(py::module_& m) {
  m.def("observe_custom_calls", &observe_custom_calls);
  m.def("stop_observing_custom_calls", &stop_observing_custom_calls);
}

}  // namespace dtensor_rules
