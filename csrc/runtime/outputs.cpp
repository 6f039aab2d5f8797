// The members of Frame that turn what a kernel has written and returned into what the caller gets.

#include <ATen/MemoryOverlap.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "runtime/frame.h"
#include "runtime/symbols.h"
#include "runtime/views.h"

namespace dtensor_rules {
namespace {

constexpr size_t kMaxScanned = 8;

const void* storage_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()
                                                  : nullptr;
}

// Makes the backward pass through `result` fail if `other` has been written to by then.
void forbid_writes(const at::Tensor& result, const at::Tensor& other, const std::string& name) {
  using torch::autograd::variable_list;
  const c10::VariableVersion counter = torch::autograd::impl::version_counter(other);
  result.grad_fn()->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [counter, name, version = counter.current_version()](const variable_list& sent,
                                                           const variable_list& arrived) {
        if (arrived[0].defined() && counter.current_version() != version) {
          host->with_lock([&] {
            throw ShardingError(
                concat(name,
                       " returned two results that share memory, and one was written "
                       "to. Clone it first, or take the view outside the function."));
          });
        }
        return sent;
      }));
}

// Autograd takes results for separate tensors, and would miss a write that reaches one through
// another.
void guard_overlaps(const Sharded& result, c10::SmallVectorImpl<Sharded>& earlier,
                    const std::string& name) {
  for (const Sharded& other : earlier) {
    if (may_overlap(result.local, other.local) && result.tensor.grad_fn() &&
        other.tensor.grad_fn()) {
      forbid_writes(result.tensor, other.tensor, name);
      forbid_writes(other.tensor, result.tensor, name);
    }
  }
  earlier.push_back(result);
}

// Whether it is contiguous but for gaps, which a slice may have on only some ranks.
bool is_row_major(const at::Tensor& tensor) {
  if (tensor.is_contiguous_or_false()) {
    return true;
  }
  c10::SmallVector<int64_t, 8> strides;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (example(tensor.sym_size(dim)) > 1) {
      strides.push_back(example(tensor.sym_stride(dim)));
    }
  }
  return std::ranges::is_sorted(strides, std::greater());
}

void note_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

void Frame::finish(std::span<Result> results) {
  for (size_t i = 0; carrier_ && i < results.size(); ++i) {
    const auto is_it = [&](const Result& other) {
      return other.index == results[i].index && other.element == results[i].element;
    };
    if (results[i].index != Result::kUnlisted) {
      results[i].tensor = std::ranges::find_if(carrier_->results, is_it)->tensor;
    }
  }
  check_captured(results);
  if (program().leaves_ranks_idle()) {
    drop_idle_work(results);
  }
  const std::vector<OperandSteps>& operands = program().operands();
  c10::SmallVector<std::optional<size_t>, 4> holders;
  c10::SmallVector<bool, 16> returned(shards_.size(), false);
  for (const Result& result : results) {
    const std::optional<size_t> holder = holders.emplace_back(operand_holding(result.tensor));
    if (holder && result.tensor.is_same(*shards_[*holder])) {
      returned[*holder] = true;
    }
  }
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (shards_[i] == nullptr || operands[i].access == Access::kConst ||
        operands[i].access == Access::kScratch) {
      continue;
    }
    if (before_[i].reshaped) {
      adopt_shape(i, results);
    } else if (before_[i].written || operands[i].access == Access::kMutate ||
               operands[i].write_back) {
      write_back(i, returned[i]);
    }
  }
  c10::SmallVector<Sharded, 4> made;  // the results with memory of their own, if there are several
  std::unordered_set<const void*> returned_before;
  for (size_t i = 0; i < results.size(); ++i) {
    // An idle rank may return one tensor of zeros for several results.
    if (results.size() > 1 && !holders[i] && ranks_may_diverge() && !is_op() &&
        !returned_before.insert(results[i].tensor.unsafeGetTensorImpl()).second) {
      results[i].tensor = results[i].tensor.clone();
    }
    at::Tensor wrapped = wrap_result(results[i], holders[i]);
    if (results.size() > 1 && !holders[i] && results[i].element == kNotInList && !is_op() &&
        wrapped.requires_grad()) {
      guard_overlaps(host->unwrap(wrapped), made, executable_->site->name);
    }
    results[i].tensor = std::move(wrapped);
  }
  // A checkpointed graph repeats only what its backward pass uses, and no rank uses every exchange.
  if (const auto& witness = executable_->site->mesh->witness; witness && !program().exchanges()) {
    witness->reset();
  }
}

// Whether a kernel with no result has left alone the operand that it delivers its values in.
bool Frame::is_idle_output(size_t operand) const {
  const Plan& plan = program().plan();
  return !before_[operand].written && plan.rule().results.empty() &&
         std::ranges::any_of(plan.call().tensors, [](const TensorArgument& tensor) {
           return tensor.derives_gradient && !tensor.mutated();
         });
}

void Frame::write_back(size_t operand, bool returned) {
  const OperandSteps& steps = program().operands()[operand];
  const Sharded& target = operands_[operand];
  const at::Tensor& shard = *shards_[operand];
  const bool declared = steps.access == Access::kMutate;
  const bool written = declared || before_[operand].written;
  if (steps.write_back) {
    // All ranks send, but what cannot take a write has only been read.
    const bool writable =
        written || (at::has_internal_overlap(target.local) != at::MemOverlap::Yes &&
                    !(executable_->traced && target.tensor.requires_grad()) &&
                    (!target.local.is_inference() || c10::InferenceMode::is_enabled()));
    const at::Tensor sink =
        writable ? target.local : target.local.new_empty_symint(target.local.sym_sizes());
    const Sharded home{target.tensor, sink, nullptr};
    executable_->write_back(operand)->leave(shard, &home);
  } else if (const auto& witness = executable_->site->mesh->witness;
             written && witness && witness->defined()) {
    executable_->write_back(operand)->leave(shard, &target);
  }
  if (is_op() || !written) {
    return;
  }
  // A shard with a history counts its versions with the operand, and the kernel may have saved it.
  if (steps.write_back || (!executable_->records && !target.tensor.is_same(shard))) {
    note_write(target.tensor);
  }
  if (!c10::GradMode::is_enabled()) {
    return;
  }
  const bool changed = shard.grad_fn().get() != before_[operand].history;
  // Other ranks' kernels may have given it a history where this one's has not.
  const bool in_step = declared && !links_.empty() && is_differentiable(shard) &&
                       (target.tensor.requires_grad() ? !target.tensor.is_leaf()
                                                      : returned || is_idle_output(operand));
  if (changed || in_step) {
    if (!declared) {
      refuse_overlap(operand);
    }
    adopt_history(executable_->write_back(operand), target.tensor, shard, links_, declared);
  }
}

// The rule says how a shard lies after `resize_` or `unsqueeze_` only if it is also a result.
void Frame::adopt_shape(size_t operand, std::span<const Result> results) {
  const Sharded& target = operands_[operand];
  const at::Tensor& shard = *shards_[operand];
  const auto result = std::ranges::find_if(results, [&](const Result& found) {
    return found.index != Result::kUnlisted && found.tensor.is_same(shard);
  });
  const bool tracked = shard.requires_grad() && c10::GradMode::is_enabled();
  if (result == results.end() || executable_->traced || !target.distribution ||
      program().plan().call().local ||
      (tracked && target.tensor.requires_grad() &&
       (target.tensor.is_view() || target.tensor.is_leaf()))) {
    const at::IntArrayRef geometry = before_[operand].geometry;
    if (shard.is_same(target.local) && !executable_->traced) {
      shard.unsafeGetTensorImpl()->set_sizes_and_strides(geometry.slice(0, geometry.size() / 2),
                                                         geometry.slice(geometry.size() / 2));
    }
    throw ContractError(concat("changed the shape or the strides of ",
                               program().operands()[operand].entry.label,
                               " in place. Return a new tensor instead. Outside torch.compile, you "
                               "can also return that DTensor as a result of the rule."));
  }
  const at::Tensor made = wrap_result({shard, result->index, result->element}, std::nullopt);
  host->assign(target.tensor, made);
  note_write(target.tensor);
  if (made.requires_grad()) {
    torch::autograd::impl::set_gradient_edge(target.tensor,
                                             torch::autograd::impl::gradient_edge(made));
  }
}

// The operand whose shard is `tensor`, or else one that has all of its memory.
std::optional<size_t> Frame::operand_holding(const at::Tensor& tensor) {
  const void* storage = storage_of(tensor);
  std::optional<size_t> found;
  const auto is_it = [&](size_t i) {
    const bool same = shards_[i]->is_same(tensor);
    found = same || (!found && lies_within(tensor, *shards_[i])) ? i : found;
    return same;
  };
  if (shards_.size() <= kMaxScanned) {
    for (size_t i = 0; i < shards_.size() &&
                       !(shards_[i] != nullptr && storage_of(*shards_[i]) == storage && is_it(i));
         ++i) {
    }
    return found;
  }
  if (by_storage_.empty()) {
    for (size_t i = 0; i < shards_.size(); ++i) {
      if (shards_[i] != nullptr) {
        by_storage_.emplace(storage_of(*shards_[i]), i);
      }
    }
  }
  for (auto [match, end] = by_storage_.equal_range(storage); match != end && !is_it(match->second);
       ++match) {
  }
  return found;
}

// Whether the kernel can tell the ranks apart, or route by an integer tensor, and so may take
// another branch on an idle rank.
bool Frame::ranks_may_diverge() const {
  const auto routes = [](const Sharded& operand) { return !is_differentiable(operand.local); };
  if (!may_diverge_) {
    may_diverge_ = program().divided() && (program().tells_ranks_apart() ||
                                           (!is_op() && std::ranges::any_of(operands_, routes)));
  }
  return may_diverge_.value_or(false);
}

// The order of a result's dims in memory. All ranks must find the same, and none sees another's.
//
// A kernel's order does not count if ranks may diverge, as an idle one may return zeros.
// Otherwise an op's strides follow from its arguments' sizes. A function may pick them by values,
// so its order counts only if an operand has that too. Where a dim has size 1 on some ranks alone,
// their strides do not show its place, so an operand's global strides decide.
std::vector<int64_t> Frame::dim_order(const Result& result, const at::Tensor& local) const {
  const bool alike = !program().divided() || executable_->shards_are_alike(result.element);
  if ((alike && is_row_major(local)) || ranks_may_diverge()) {
    return {};
  }
  if (alike && (is_op() || !program().divided())) {
    return order_by(local.sym_strides());
  }
  const Plan& plan = program().plan();
  const Layout layout = alike ? Layout()
                              : plan.result(result.index, result.element, nullptr,
                                            program().rank(result.element).coordinate)
                                    .layout;
  // Merging such a dim into another is a view on some ranks, and a copy on the rest.
  if (std::ranges::any_of(layout.cuts, [](const Cut& cut) { return cut.pieces > 1; })) {
    return {};
  }
  for (const auto& [operand, dims] : plan.counterparts(result.index, result.element)) {
    if (std::ssize(dims) != local.dim()) {
      continue;
    }
    const Sharded& model = operands_[operand];
    const bool moved = program().operands()[operand].entry.moves();  // and so became contiguous
    at::SymDimVector strides;
    for (const int dim : dims) {
      strides.push_back(moved ? c10::SymInt(-dim) : model.tensor.sym_stride(dim));
    }
    const std::vector<int64_t> order = order_by(strides);
    std::vector<int64_t> seen;
    for (const int64_t dim : order) {
      if (example(local.sym_size(dim)) > 1 &&
          std::ranges::count(layout.cuts, dim, &Cut::dim) == 0) {
        seen.push_back(example(local.sym_stride(dim)));
      }
    }
    if (std::ranges::is_sorted(seen, std::greater())) {
      return std::ranges::is_sorted(order) ? std::vector<int64_t>() : order;
    }
  }
  return {};
}

// An idle rank may hand back an operand where the others return a new tensor. Any other operand
// that is split could tell it that it is idle.
bool Frame::may_be_passed_on(size_t operand, const Path& exit) const {
  const Path& entry = program().operands()[operand].entry;
  const bool steered =
      ranks_may_diverge() || executable_->split_operands > (executable_->is_split(operand) ? 1 : 0);
  return !is_op() && steered && exit.shape == entry.shape &&
         exit.redistribution().place.layout.cuts == entry.redistribution().place.layout.cuts;
}

at::Tensor Frame::wrap_result(const Result& result, std::optional<size_t> holder) {
  const at::Tensor& local = result.tensor;
  const OperandSteps* operand = holder ? &program().operands()[*holder] : nullptr;
  const bool scratch = operand != nullptr && operand->access == Access::kScratch;
  if (operand != nullptr && local.is_same(*shards_[*holder]) &&
      (result.index == Result::kUnlisted ||
       (!scratch && (operand->access == Access::kMutate ||
                     (before_[*holder].written && operand->access == Access::kRead))))) {
    return operands_[*holder].tensor;
  }
  if (result.index == Result::kUnlisted) {
    throw ContractError("returned a tensor, but the rule has no result. Write its dims after ->.");
  }
  if (local.layout() != at::kStrided) {
    return wrap_result({local.to_dense(), result.index, result.element}, std::nullopt);
  }
  const std::shared_ptr<BoundPath> path = executable_->result_path(
      result.index, result.element, local, dim_order(result, local), whole_gradient_);
  if (program().is_idle(result.element)) {
    const at::Tensor blank = blank_for(result);
    return is_op() ? path->leave(blank) : leave(path, blank, links_);
  }
  check_late_use(local, path->path().redistribution().place.layout);
  if (operand != nullptr && !scratch && !operand->entry.moves() && !before_[*holder].reshaped) {
    const std::shared_ptr<BoundPath>& entry = (*executable_->entries)[*holder];
    if (!may_be_passed_on(*holder, path->path()) && can_be_view(*entry, *path) &&
        !program().plan().leaves_a_rank_idle(program().plan().problem_of(result.element))) {
      return wrap_view(
          operands_[*holder], entry, local, path, links_,
          !is_op() && c10::GradMode::is_enabled() && is_view_of(local, *shards_[*holder]));
    }
    if (!path->moves()) {
      return wrap_result({local.clone(at::MemoryFormat::Contiguous), result.index, result.element},
                         std::nullopt);
    }
  }
  return is_op() ? path->leave(local) : leave(path, local, links_);
}

}  // namespace dtensor_rules
