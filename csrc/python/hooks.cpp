// What a registered op does ahead of autograd.

#include <torch/csrc/jit/python/pybind_utils.h>

#include <string>
#include <utility>
#include <vector>

#include "python/bindings.h"
#include "python/boxed.h"
#include "python/dtensors.h"
#include "runtime/plain_gradients.h"

namespace dtensor_rules {
namespace {

// Hands a call that needs gradients to the op's owner, ahead of autograd, if its rule asks for
// that.
bool divert(py::handle owner, const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size();
  const auto [args, kwargs] = python_arguments(schema, *stack);
  if (!owner.attr("calls").attr("runs_on_shards")(owner, args, kwargs).cast<bool>()) {
    return false;
  }
  const py::object results = owner.attr("run_on_shards")(args, kwargs);
  torch::jit::drop(*stack, count);
  const std::vector<c10::Argument>& returns = schema.returns();
  for (size_t i = 0; i < returns.size(); ++i) {
    const py::object result = returns.size() == 1 ? results : results[py::int_(i)];
    stack->push_back(torch::jit::toIValue(result, returns[i].real_type()));
  }
  return true;
}

// With `owner`, some calls may run above autograd.
void hook_op(const std::string& name, py::object owner) {
  if (owner.is_none()) {
    keep_gradients_plain(name, {});
    return;
  }
  keep_gradients_plain(name, [held = keep(std::move(owner))](const c10::OperatorHandle& op,
                                                             torch::jit::Stack* stack) {
    const py::gil_scoped_acquire gil;
    return divert(kept(held), op, stack);
  });
}

}  // namespace

void bind_hooks(py::module_& m) {
  m.def("hook_op", &hook_op);
}

}  // namespace dtensor_rules
