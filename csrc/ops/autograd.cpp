#include "ops/autograd.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>

#include "ops/tensors.h"

namespace dtensor_rules::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// By qualified name. It changes only while the library loads.
std::unordered_map<std::string, Derivative>& derivatives() {
  static std::unordered_map<std::string, Derivative> table;
  return table;
}

const Derivative* find_derivative(const std::string& name) {
  const auto found = derivatives().find(name);
  return found == derivatives().end() ? nullptr : &found->second;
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

  // Leaves the op's results on the stack, and returns all that `forward` gave.
  [[nodiscard]] Values run(const Derivative* derivative) const {
    if (derivative == nullptr || derivative->forward == nullptr) {
      redispatch();
      return results().vec();
    }
    Values all = derivative->forward(args());
    torch::jit::drop(*stack, op->schema().arguments().size());
    stack->insert(stack->end(), all.begin(), all.begin() + std::ssize(op->schema().returns()));
    return all;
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
    const std::string& name = call.op->schema().name();
    const Derivative* derivative = find_derivative(name);
    const Values results = call.run(derivative);
    if (derivative != nullptr) {
      save_values(*context, derivative->save(args, results));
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
    const Derivative* derivative = find_derivative(name);
    TORCH_CHECK_NOT_IMPLEMENTED(derivative != nullptr, name,
                                " has no derivative, so double backward is not supported. Use "
                                "torch's own ops where a gradient is differentiated again.");
    ArgumentSet wanted;
    for (std::size_t i = 0; i < positions.size(); ++i) {
      wanted[positions[i]] = context->needs_input_grad(i);
    }
    const Values by_position = derivative->backward(grads, saved_values(*context), wanted);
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
  if (keys.has(c10::DispatchKey::Python)) {
    const Derivative* derivative = find_derivative(op.schema().name());
    if (derivative != nullptr && derivative->check != nullptr) {
      derivative->check(call.args());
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

class AutocastKernel : public c10::OperatorKernel {
 public:
  AutocastKernel(c10::DeviceType device, std::vector<Cast> casts)
      : device_(device), casts_(std::move(casts)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    c10::IValue* args = &(*stack)[stack->size() - op.schema().arguments().size()];
    for (std::size_t i = 0; i < casts_.size(); ++i) {
      if (is_floating(args[i])) {
        args[i] = args[i].toTensor().to(dtype_for(args, i));
      }
    }
    op.callBoxed(stack);
  }

 private:
  static bool is_floating(const c10::IValue& arg) {
    return holds_tensor(arg) && arg.toTensor().is_floating_point();
  }

  at::ScalarType dtype_for(const c10::IValue* args, std::size_t position) const {
    at::ScalarType dtype = args[position].toTensor().scalar_type();
    const at::ScalarType first = args[0].toTensor().scalar_type();
    switch (casts_[position]) {
      case Cast::kNone:
        break;
      case Cast::kWidest:
        for (std::size_t i = 0; i < casts_.size(); ++i) {
          if (casts_[i] == Cast::kWidest && is_floating(args[i])) {
            dtype = c10::promoteTypes(dtype, args[i].toTensor().scalar_type());
          }
        }
        break;
      case Cast::kFitting:
        return dtype == first ? dtype : widened(first);
      case Cast::kLower:
        return dtype == at::kDouble ? dtype : at::autocast::get_autocast_dtype(device_);
    }
    return dtype;
  }

  c10::DeviceType device_;
  std::vector<Cast> casts_;
};

}  // namespace

Values joined(std::initializer_list<Arguments> parts) {
  Values all;
  for (const Arguments part : parts) {
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

void register_autograd(torch::Library& library, const std::string& name,
                       const Derivative* derivative) {
  if (derivative != nullptr) {
    derivatives().emplace("dtensor_rules::" + name, *derivative);
  }
  library.impl(name.c_str(), c10::DispatchKey::Autograd,
               torch::CppFunction::makeFromBoxedFunction<autograd_kernel>());
}

bool graph_is_kept() {
  return torch::autograd::get_current_graph_task_keep_graph();
}

void register_autocast(torch::Library& library, const char* name, std::vector<Cast> casts) {
  for (const c10::DeviceType device : {c10::kCPU, c10::kCUDA}) {
    library.impl(
        name, at::autocast::get_autocast_dispatch_key_from_device_type(device),
        torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastKernel>(device, casts)));
  }
}

Values call_op(const char* name, Values args) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(args);
  return args;
}

}  // namespace dtensor_rules::ops
