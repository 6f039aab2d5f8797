#include "ops/autograd.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>

namespace dtensor_rules::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// By qualified name. It changes only while the library loads.
std::unordered_map<std::string, Derivative>& derivatives() {
  static std::unordered_map<std::string, Derivative> table;
  return table;
}

bool holds_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

// A call on its way through the autograd kernel. Its arguments are on top of the stack.
struct Call {
  const c10::OperatorHandle* op;
  c10::DispatchKeySet keys;
  torch::jit::Stack* stack;

  [[nodiscard]] c10::ArrayRef<c10::IValue> args() const {
    return torch::jit::last(*stack, op->schema().arguments().size());
  }

  [[nodiscard]] c10::ArrayRef<c10::IValue> results() const {
    return torch::jit::last(*stack, op->schema().returns().size());
  }

  void redispatch() const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op->redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
};

// Tensors go through autograd's own saving, for its version checks and hooks. A placeholder keeps
// the other values in position. They are nested in a list since compiled autograd would otherwise
// make numbers symbolic.
void save_values(AutogradContext& context, const Values& values) {
  variable_list tensors;
  c10::impl::GenericList others(c10::AnyType::get());
  for (const c10::IValue& value : values) {
    tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
    others.push_back(value.isTensor() ? c10::IValue() : value);
  }
  context.save_for_backward(std::move(tensors));
  context.saved_data["values"] = others;
}

Values saved_values(AutogradContext& context) {
  const variable_list tensors = context.get_saved_variables();
  Values values = context.saved_data["values"].toListRef().vec();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) {
      values[i] = tensors[i];
    }
  }
  return values;
}

}  // namespace

// Outside the anonymous namespace because its name is what `grad_fn` shows.
struct FusedOp : torch::autograd::Function<FusedOp> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static variable_list forward(AutogradContext* context, at::TensorList /*inputs*/,
                               const Call& call) {
    const Values args = call.args().vec();
    call.redispatch();

    const std::string& name = call.op->schema().name();
    if (const auto found = derivatives().find(name); found != derivatives().end()) {
      save_values(*context, found->second.save(args, call.results()));
    }
    std::vector<std::int64_t> positions;
    for (std::size_t i = 0; i < args.size(); ++i) {
      if (holds_tensor(args[i])) {
        positions.push_back(static_cast<std::int64_t>(i));
      }
    }
    context->saved_data["op"] = name;
    context->saved_data["positions"] = positions;
    // Materialised zeros would be plain tensors, even among DTensors.
    context->set_materialize_grads(false);

    variable_list outputs;
    for (const c10::IValue& result : call.results()) {
      if (holds_tensor(result)) {
        outputs.push_back(result.toTensor());
      }
    }
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const std::vector<std::int64_t> positions = context->saved_data["positions"].toIntVector();
    // One more than the inputs, for the Call.
    variable_list input_grads(positions.size() + 1);
    if (std::ranges::none_of(grads, &at::Tensor::defined)) {
      return input_grads;
    }

    const std::string& name = context->saved_data["op"].toStringRef();
    const auto found = derivatives().find(name);
    TORCH_CHECK_NOT_IMPLEMENTED(found != derivatives().end(), name,
                                " has no derivative, so double backward is not supported. Use "
                                "torch's own ops where a gradient is differentiated again.");
    ArgumentSet wanted;
    for (std::size_t i = 0; i < positions.size(); ++i) {
      wanted[positions[i]] = context->needs_input_grad(i);
    }
    const Values by_position = found->second.backward(grads, saved_values(*context), wanted);
    for (std::size_t i = 0; i < positions.size(); ++i) {
      const auto position = static_cast<std::size_t>(positions[i]);
      if (wanted[position] && holds_tensor(by_position.at(position))) {
        input_grads[i] = by_position[position].toTensor();
      }
    }
    return input_grads;
  }
};

namespace {

void autograd_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const Call call{.op = &op, .keys = keys, .stack = stack};
  c10::SmallVector<at::Tensor, 4> inputs;
  bool requires_grad = false;
  for (const c10::IValue& arg : call.args()) {
    if (holds_tensor(arg)) {
      const at::Tensor& input = inputs.emplace_back(arg.toTensor());
      TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(0).defined(), op.schema().name(),
                                  " does not support forward-mode differentiation. Use backward "
                                  "mode, or torch's own ops.");
      requires_grad = requires_grad || input.requires_grad();
    }
  }
  if (!requires_grad || !at::GradMode::is_enabled()) {
    call.redispatch();
    return;
  }
  variable_list outputs = FusedOp::apply(at::TensorList(inputs), call);
  auto output = outputs.begin();
  for (std::size_t i = stack->size() - call.results().size(); i < stack->size(); ++i) {
    if (holds_tensor((*stack)[i])) {
      (*stack)[i] = std::move(*output++);
    }
  }
}

void promoting_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::vector<c10::IValue*> floating;
  at::ScalarType widest = at::ScalarType::Undefined;
  for (std::size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); ++i) {
    c10::IValue& arg = (*stack)[i];
    if (holds_tensor(arg) && arg.toTensor().is_floating_point()) {
      const at::ScalarType dtype = arg.toTensor().scalar_type();
      widest = floating.empty() ? dtype : c10::promoteTypes(widest, dtype);
      floating.push_back(&arg);
    }
  }
  for (c10::IValue* arg : floating) {
    *arg = arg->toTensor().to(widest);
  }
  op.callBoxed(stack);
}

}  // namespace

void register_derivative(torch::Library& library, const char* name, Derivative derivative) {
  derivatives().emplace(c10::str("dtensor_rules::", name), derivative);
  register_no_derivative(library, name);
}

void register_no_derivative(torch::Library& library, const char* name) {
  library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                     torch::CppFunction::makeFromBoxedFunction<autograd_kernel>()));
}

void register_autocast_promotion(torch::Library& library, const char* name) {
  for (const auto key : {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}) {
    library.impl(
        name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<promoting_kernel>()));
  }
}

Values call_op(const char* name, Values args) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(args);
  return args;
}

}  // namespace dtensor_rules::ops
