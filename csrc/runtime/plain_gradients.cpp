#include "runtime/plain_gradients.h"

#include <ATen/core/PythonFallbackKernel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "runtime/boundary.h"
#include "runtime/symbols.h"

namespace dtensor_rules {
namespace {

using torch::autograd::variable_list;

// Only tensor subclasses and modes have this key, and it comes before autograd.
constexpr c10::DispatchKey kKey = c10::DispatchKey::PythonTLSSnapshot;

class PlainGradientHook final : public torch::autograd::FunctionPreHook {
 public:
  PlainGradientHook(std::string op, std::string argument, size_t position)
      : op_(std::move(op)), argument_(std::move(argument)), position_(position) {}

  variable_list operator()(const variable_list& gradients) override {
    variable_list results = gradients;
    if (gradients[position_].defined() && !is_ordinary(gradients[position_])) {
      host->with_lock(
          [&] { naming(op_, [&] { results[position_] = to_plain(gradients[position_]); }); });
    }
    return results;
  }

  [[nodiscard]] size_t position() const { return position_; }

 private:
  [[nodiscard]] at::Tensor to_plain(const at::Tensor& gradient) const {
    const Sharded arrival = host->unwrap(gradient);
    if (!arrival.distribution) {
      return gradient;
    }
    const std::shared_ptr<LocalMesh>& mesh = arrival.distribution->mesh;
    if (!mesh->inside) {
      return arrival.local.new_zeros_symint(gradient.sym_sizes());
    }
    const Outside from{arrival.distribution->layout};
    Path path{"the gradient of " + argument_,
              to_shape(gradient.sym_sizes()),
              gradient.element_size(),
              {Unwrap{from}}};
    path.steps.emplace_back(Redistribute(path, *mesh, /*inward=*/true, from, {}));
    const auto site = std::make_shared<Site>(Site{op_, mesh, {}});
    const auto paths = std::make_shared<Paths>(1, std::make_shared<BoundPath>(path, site));
    const at::Tensor whole = enter(paths, {&arrival, 1}).shards[0];
    // A leaf would take the DTensor's own shard for its `.grad`, and add to it.
    return path.moves() ? whole : whole.clone();
  }

  std::string op_;
  std::string argument_;
  size_t position_;  // among the gradients
};

void add_hook(const at::Tensor& tensor, const std::string& op, const std::string& argument) {
  auto& hooks = tensor.grad_fn() ? tensor.grad_fn()->tensor_pre_hooks()
                                 : torch::autograd::impl::hooks(tensor);
  const auto position = static_cast<size_t>(tensor.output_nr());
  const bool present = std::ranges::any_of(hooks, [&](const auto& hook) {
    const auto* own = dynamic_cast<const PlainGradientHook*>(hook.get());
    return own != nullptr && own->position() == position;
  });
  if (!present) {
    hooks.insert(hooks.begin(), std::make_unique<PlainGradientHook>(op, argument, position));
  }
}

// Whether some argument is a DTensor, and one needs a gradient: a plain one, or any.
bool needs_gradient(c10::ArrayRef<c10::IValue> arguments, bool plain) {
  c10::SmallVector<at::Tensor, 8> subclasses;
  bool trainable = false;
  for (const c10::IValue& argument : arguments) {
    for (const c10::IValue& item :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (item.isTensor() && item.toTensor().defined()) {
        trainable = trainable || (item.toTensor().requires_grad() &&
                                  !(plain && host->is_dtensor(item.toTensor())));
        subclasses.push_back(item.toTensor());
      }
    }
  }
  return trainable &&
         std::ranges::any_of(subclasses, [](const at::Tensor& it) { return host->is_dtensor(it); });
}

// The hook goes on an alias, where it sees this op's gradient alone, before autograd adds any plain
// one to it. Inside an autograd.Function nothing is recorded, so there it goes on the tensor.
c10::IValue with_hook(const c10::IValue& value, const std::string& op,
                      const std::string& argument) {
  if (value.isList()) {
    c10::impl::GenericList items = value.toList().copy();
    for (size_t i = 0; i < items.size(); ++i) {
      items.set(i, with_hook(items.get(i), op, argument));
    }
    return items;
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().requires_grad() ||
      host->is_dtensor(value.toTensor())) {
    return value;
  }
  const at::Tensor& given = value.toTensor();
  const at::Tensor hooked = c10::GradMode::is_enabled() ? given.view_as(given) : given;
  add_hook(hooked, op, argument);
  return hooked;
}

void before_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  const size_t first = stack->size() - parameters.size();
  if ((c10::GradMode::is_enabled() || runs_function_forward()) &&
      needs_gradient(torch::jit::last(*stack, parameters.size()), /*plain=*/true)) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].alias_info() == nullptr) {
        (*stack)[first + i] =
            with_hook((*stack)[first + i], op.schema().name(), parameters[i].name());
      }
    }
  }
  // What torch's fallback for this key does.
  const at::impl::MaybeSetTLSOnEntryGuard guard;
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

class Hook final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const std::shared_ptr<const Diversion> current = get();
    if (!current || !c10::GradMode::is_enabled() ||
        !needs_gradient(torch::jit::last(*stack, op.schema().arguments().size()),
                        /*plain=*/false) ||
        !(*current)(op, stack)) {
      before_autograd(op, keys, stack);
    }
  }

  void set(std::shared_ptr<const Diversion> divert) {
    const std::scoped_lock lock(mutex_);
    divert_.swap(divert);
  }

 private:
  [[nodiscard]] std::shared_ptr<const Diversion> get() const {
    const std::scoped_lock lock(mutex_);
    return divert_;
  }

  mutable std::mutex mutex_;  // ops run without the host's lock
  std::shared_ptr<const Diversion> divert_;
};

}  // namespace

// The kernel is boxed and stays for good, so it also serves an op that is defined anew.
void keep_gradients_plain(const std::string& op, Diversion divert) {
  static auto* const hooks = new std::map<std::string, Hook*>();
  static auto* const libraries = new std::map<std::string, torch::Library>();
  const auto [found, added] = libraries->try_emplace(
      op, torch::Library::IMPL, op.substr(0, op.find("::")), kKey, __FILE__, __LINE__);
  if (added) {
    auto hook = std::make_unique<Hook>();
    (*hooks)[op] = hook.get();
    found->second.impl(op.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(hook)));
  }
  hooks->at(op)->set(divert ? std::make_shared<const Diversion>(std::move(divert)) : nullptr);
}

}  // namespace dtensor_rules
