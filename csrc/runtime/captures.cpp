#include "runtime/captures.h"

#include <ATen/Context.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <utility>

#include "runtime/boundary.h"
#include "runtime/symbols.h"
#include "runtime/views.h"

namespace dtensor_rules {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

thread_local CaptureWatch* innermost_watch = nullptr;

// Visits the nodes behind `tensors`, some perhaps twice, and stops at `entry`.
template <typename Visit>
void for_each_node(c10::ArrayRef<at::Tensor> tensors, const Node* entry, const Visit& visit) {
  c10::SmallVector<Node*, 16> stack;
  ska::flat_hash_set<const Node*> seen;
  size_t forks = 0;  // revisiting a few nodes costs less than the set
  for (const at::Tensor& tensor : tensors) {
    stack.push_back(tensor.grad_fn().get());
  }
  while (!stack.empty()) {
    Node* node = stack.pop_back_val();
    if (node == nullptr || node == entry ||
        (node->num_outputs() > 1 && ++forks > 32 && !seen.insert(node).second)) {
      continue;
    }
    visit(*node);
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      stack.push_back(edge.function.get());
    }
  }
}

template <typename Visit>
void for_each_leaf(c10::ArrayRef<at::Tensor> tensors, const Node* entry, const Visit& visit) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.requires_grad() && !tensor.grad_fn()) {
      visit(tensor);
    }
  }
  for_each_node(tensors, entry, [&](const Node& node) {
    if (node.num_outputs() == 0) {
      if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(&node)) {
        visit(leaf->variable);
      }
    }
  });
}

[[noreturn]] void refuse_leaf(const at::Tensor& leaf) {
  throw ContractError(
      concat("uses a tensor of shape ", to_shape(leaf.sym_sizes()),
             " that needs a gradient and is not an argument, so each rank would "
             "get only its own part of that gradient. Pass the tensor as an argument. For a "
             "module, checkpoint around it and not inside its forward."));
}

// The gradients that some leaves had when a node's backward began.
class GradientMarks final : public torch::autograd::FunctionPreHook {
 public:
  explicit GradientMarks(const std::vector<at::Tensor>& leaves)
      : leaves_(leaves), marks_(leaves.size()) {}

  variable_list operator()(const variable_list& gradients) override {
    std::ranges::transform(leaves_, marks_.begin(), &mark_of);
    return gradients;
  }

  void refuse_changes() const {
    for (size_t i = 0; i < leaves_.size(); ++i) {
      if (mark_of(leaves_[i]) != marks_[i]) {
        refuse_leaf(leaves_[i]);
      }
    }
  }

 private:
  using Mark = std::pair<const void*, int64_t>;

  static Mark mark_of(const at::Tensor& leaf) {
    const at::Tensor& gradient = leaf.grad();
    return {gradient.unsafeGetTensorImpl(), gradient.defined() ? gradient._version() : 0};
  }

  std::vector<at::Tensor> leaves_;
  std::vector<Mark> marks_;
};

}  // namespace

void refuse_captured(c10::ArrayRef<at::Tensor> tensors, const Node* entry,
                     c10::ArrayRef<const at::Tensor*> shards) {
  for_each_leaf(tensors, entry, [&](const at::Tensor& leaf) {
    // from_local gives a shard the memory of a parameter.
    const bool made =
        !host->is_parameter(leaf) && std::ranges::any_of(shards, [&](const at::Tensor* shard) {
          return shard != nullptr && (leaf.is_same(*shard) || lies_within(leaf, *shard));
        });
    if (!made) {
      refuse_leaf(leaf);
    }
  });
}

void forbid_gradients(const std::vector<at::Tensor>& leaves, c10::ArrayRef<at::Tensor> tensors,
                      const Node* entry, const std::string& name) {
  for_each_node(tensors, entry, [&](Node& node) {
    if (!is_custom_function(node)) {
      return;
    }
    auto marks = std::make_unique<GradientMarks>(leaves);
    node.add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [before = marks.get(), name](const variable_list& sent, const variable_list& /*arrived*/) {
          host->with_lock([&] { naming(name, [&] { before->refuse_changes(); }); });
          return sent;
        }));
    node.add_pre_hook(std::move(marks));
  });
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
  const bool tensors = watch->entry_ != nullptr && runs_function_forward();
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
      std::ranges::none_of(generators_, [&](const auto& seen) {
        return seen._unsafe_get_target() == generator.unsafeGetGeneratorImpl();
      })) {
    generators_.emplace_back(generator.getIntrusivePtr());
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
  } else {
    for_each_leaf(whole, entry_, [&](const at::Tensor& leaf) {
      untracked_.emplace(leaf.unsafeGetTensorImpl(), leaf);
    });
  }
}

std::vector<at::Tensor> CaptureWatch::leaves() const {
  std::vector<at::Tensor> found;
  for (const auto& [address, leaf] : untracked_) {
    if (tracked_.count(address) == 0) {
      found.push_back(leaf);
    }
  }
  return found;
}

void CaptureWatch::refuse_generators(const std::vector<at::Generator>& arguments) const {
  // One that the function has made and dropped carries no state from call to call.
  for (const auto& seen : generators_) {
    if (!seen.expired() && std::ranges::count(arguments, seen._unsafe_get_target(),
                                              &at::Generator::unsafeGetGeneratorImpl) == 0) {
      throw ContractError(
          "drew random numbers from a torch.Generator that is not an argument, so equal seeds "
          "would repeat them in every shard. Add '; random' to the rule, and use the default "
          "generator or pass this one as an argument. For fixed numbers, make the generator inside "
          "the function.");
    }
  }
}

}  // namespace dtensor_rules
