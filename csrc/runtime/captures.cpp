#include "runtime/captures.h"

#include <ATen/Context.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "runtime/boundary.h"
#include "runtime/symbols.h"

namespace dtensor_rules {
namespace {

thread_local CaptureWatch* innermost_watch = nullptr;

at::Tensor find_leaf(c10::ArrayRef<at::Tensor> tensors, const torch::autograd::Node* entry) {
  c10::SmallVector<const torch::autograd::Node*, 16> stack;
  ska::flat_hash_set<const torch::autograd::Node*> seen;
  size_t forks = 0;  // revisiting a few nodes costs less than the set
  for (const at::Tensor& tensor : tensors) {
    if (tensor.requires_grad() && !tensor.grad_fn()) {
      return tensor;
    }
    stack.push_back(tensor.grad_fn().get());
  }
  while (!stack.empty()) {
    const torch::autograd::Node* node = stack.pop_back_val();
    if (node == nullptr || node == entry ||
        (node->num_outputs() > 1 && ++forks > 32 && !seen.insert(node).second)) {
      continue;
    }
    if (node->num_outputs() == 0) {
      if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node)) {
        return leaf->variable;
      }
    }
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      stack.push_back(edge.function.get());
    }
  }
  return {};
}

[[noreturn]] void refuse_leaf(const at::Tensor& leaf) {
  throw ContractError(
      concat("uses a tensor of shape ", to_shape(leaf.sym_sizes()),
             " that needs a gradient and is not an argument, so each rank would "
             "get only its own part of that gradient. Pass the tensor as an argument."));
}

}  // namespace

void refuse_captured(const std::vector<at::Tensor>& tensors, const torch::autograd::Node* entry) {
  if (const at::Tensor leaf = find_leaf(tensors, entry); leaf.defined()) {
    refuse_leaf(leaf);
  }
}

CaptureWatch::CaptureWatch(const torch::autograd::Node* entry)
    : entry_(entry),
      outer_(std::exchange(innermost_watch, this)),
      handle_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(&observe).needsInputs(true).scopes(
              {at::RecordScope::FUNCTION}))) {}

CaptureWatch::~CaptureWatch() {
  at::removeCallback(handle_);
  innermost_watch = outer_;
}

// Threads that torch starts inherit the callback, and have no watch.
std::unique_ptr<at::ObserverContext> CaptureWatch::observe(const at::RecordFunction& record) {
  CaptureWatch* watch = innermost_watch;
  if (watch == nullptr) {
    return nullptr;
  }
  const bool tensors = watch->entry_ != nullptr && runs_function_forward() &&
                       std::string_view(record.name()) != "aten::detach";
  for (const c10::IValue& input : record.inputs()) {
    if (input.isGenerator()) {
      watch->note(input.toGenerator());
    } else if (tensors && input.isTensor()) {
      watch->note(input.toTensor());
    } else if (tensors && input.isTensorList()) {
      for (const c10::IValue& item : input.toListRef()) {
        watch->note(item.toTensor());
      }
    }
  }
  return nullptr;
}

void CaptureWatch::note(const at::Generator& generator) {
  if (generator.defined() &&
      generator != at::globalContext().defaultGenerator(generator.device()) &&
      std::ranges::find(generators_, generator) == generators_.end()) {
    generators_.push_back(generator);
  }
}

void CaptureWatch::note(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_ordinary(tensor) || !tensor.requires_grad()) {
    return;
  }
  // A view that was taken without gradients needs one, yet has no history.
  const at::Tensor whole(tensor.is_view() ? tensor._base() : tensor);
  if (c10::GradMode::is_enabled()) {
    tracked_.insert(whole.unsafeGetTensorImpl());
  } else if (at::Tensor leaf = find_leaf(whole, entry_); leaf.defined()) {
    untracked_.push_back(std::move(leaf));
  }
}

void CaptureWatch::check(const std::vector<at::Generator>& arguments) const {
  for (const at::Tensor& leaf : untracked_) {
    if (tracked_.count(leaf.unsafeGetTensorImpl()) == 0) {
      refuse_leaf(leaf);
    }
  }
  // One that the function has made and dropped carries no state from call to call.
  for (const at::Generator& generator : generators_) {
    if (generator.getIntrusivePtr().use_count() > 1 &&
        std::ranges::find(arguments, generator) == arguments.end()) {
      throw ContractError(
          "drew random numbers from a torch.Generator that is not an argument, so equal seeds "
          "would repeat them in every shard. Add '; random' to the rule, and pass the generator as "
          "an argument or use the default one. For fixed numbers, make the generator inside the "
          "function.");
    }
  }
}

}  // namespace dtensor_rules
