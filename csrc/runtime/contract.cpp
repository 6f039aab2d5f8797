// The members of Frame that hold a kernel to what its rule and `mutates=` declare.

#include <algorithm>

#include "runtime/frame.h"
#include "runtime/symbols.h"
#include "runtime/views.h"

namespace dtensor_rules {
namespace {

uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

c10::SmallVector<int64_t, 10> geometry_of(const at::Tensor& tensor) {
  c10::SmallVector<int64_t, 10> geometry;
  if (tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    for (const c10::SymIntArrayRef numbers : {tensor.sym_sizes(), tensor.sym_strides()}) {
      std::ranges::transform(numbers, std::back_inserter(geometry), &example);
    }
  } else if (tensor.layout() == at::kStrided) {
    geometry.append(tensor.sizes().begin(), tensor.sizes().end());
    geometry.append(tensor.strides().begin(), tensor.strides().end());
  }
  return geometry;
}

}  // namespace

// The kernel would not see its own write in the other operand, or autograd would not.
void Frame::refuse_overlap(size_t written) const {
  const Paths& entries = *executable_->entries;
  if (!program().moves_operands() && !executable_->records) {
    return;
  }
  const at::Tensor& local = operands_[written].local;
  if (!local.has_storage() || local.storage().use_count() == 1) {
    return;
  }
  const auto& tensors = program().plan().call().tensors;
  for (size_t i = 0; i < operands_.size(); ++i) {
    // Under zip, only one element of the lists meets another.
    const bool meets =
        !program().plan().call().zipped || tensors[i].index == tensors[written].index;
    if (meets && i != written && entries[i] &&
        (entries[i]->moves() || entries[written]->moves() || tensors[i].derives_gradient) &&
        may_overlap(local, operands_[i].local)) {
      throw ShardingError(concat(tensors[written].label(), " is written to and shares memory with ",
                                 tensors[i].label(),
                                 ", which the write would not reach once they move or carry "
                                 "gradients. Pass the same tensor for both, or a clone for one."));
    }
  }
}

void Frame::watch_kernel(const Arguments& arguments) {
  const std::vector<OperandSteps>& operands = program().operands();
  audited_ = (executable_->compares || executable_->watches_captures) &&
             executable_->schedule.is_due(flags_) &&
             !(device().is_cuda() && host->captures_cuda_graph());
  const bool compares = audited_ && executable_->compares;
  before_.resize(shards_.size());
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (shards_[i] == nullptr || (is_op() && operands[i].access != Access::kMutate)) {
      continue;
    }
    const at::Tensor& shard = *shards_[i];
    before_[i].version = version_of(shard);
    before_[i].history = executable_->records ? shard.grad_fn().get() : nullptr;
    before_[i].geometry = geometry_of(shard);
    if (compares && operands[i].read_only) {
      snapshots_.emplace_back(i, Snapshot(shard));
    }
  }
  if (executable_->watches_draws && !executable_->traced) {
    mark_ = generator_mark(device(), arguments.generators());
  }
  const bool traces_function = executable_->traced && !is_op();
  if (traces_function || (peers_ && executable_->records)) {
    ops_.emplace(/*notes_writes=*/traces_function);
  }
  if (audited_ && executable_->watches_captures) {
    captures_ = std::make_unique<CaptureWatch>(links_.empty() ? nullptr : entry_.function.get());
  }
}

void Frame::check_kernel(const Arguments& arguments) {
  const std::unique_ptr<CaptureWatch> captures = std::move(captures_);
  seeded_.reset();
  const bool drew =
      executable_->watches_draws &&
      (executable_->traced ? ops_ && ops_->saw_draw()
                           : mark_ != generator_mark(device(), arguments.generators()));
  if (peers_) {
    links_ = peers_->take_links();
    if (executable_->records) {
      settle_shared_gradients(*running_);
    }
  }
  const std::vector<at::Tensor> written = ops_ ? ops_->written() : std::vector<at::Tensor>();
  ops_.reset();
  check_writes(written);
  if (drew) {
    throw ContractError(
        "drew random numbers, so equal seeds would repeat them in every shard, and unequal seeds "
        "would make replicas differ. Add '; random' to the rule. If another thread drew them, give "
        "that thread a torch.Generator of its own.");
  }
  if (captures) {
    captures->refuse_generators(arguments.generators());
    unseen_leaves_ = captures->leaves();
    // A module that recomputes in backward finds its own parameters there, in place of the shards.
    for (const Sharded& operand : operands_) {
      if (!operand.distribution && operand.tensor.requires_grad() && operand.tensor.is_leaf()) {
        unseen_leaves_.push_back(operand.tensor);
      }
    }
  }
  executable_->schedule.note_pass(flags_, audited_);
}

void Frame::check_writes(const std::vector<at::Tensor>& written) {
  const std::vector<OperandSteps>& operands = program().operands();
  const auto refuse = [&](size_t i) {
    const TensorArgument& tensor = program().plan().call().tensors[i];
    const bool moves = operands[i].entry.moves();
    std::string mutates;
    for (const TensorArgument& other : program().plan().call().tensors) {
      mutates += other.mutated() && other.index <= 0 ? "'" + other.parameter + "', " : "";
    }
    const char* const shared = carrier_ ? "a carry may pass to more than one call"
                                        : "ranks with other shards of the work hold too";
    throw ContractError(concat(
        "wrote to ", tensor.label(), ", which ",
        moves || substitutes_.contains(i) ? "it got as a moved copy" : shared,
        ". Say so: wrap(..., mutates=[", mutates, "'", tensor.parameter, "']), or add '; scratch ",
        tensor.name, "' to the rule if nobody reads it afterwards."));
  };
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (shards_[i] != nullptr && (!is_op() || operands[i].access == Access::kMutate)) {
      before_[i].written = version_of(*shards_[i]) != before_[i].version;
      before_[i].reshaped =
          (before_[i].written || is_op()) && geometry_of(*shards_[i]) != before_[i].geometry;
    }
  }
  std::optional<size_t> culprit;
  for (const auto& [i, snapshot] : snapshots_) {
    culprit = !culprit && snapshot.differs() ? i : culprit;
  }
  for (size_t i = 0; i < shards_.size() && !written.empty(); ++i) {
    const auto hits = [&](const at::Tensor& target) { return lies_within(target, *shards_[i]); };
    if (!culprit && shards_[i] != nullptr && operands[i].read_only &&
        std::ranges::any_of(written, hits)) {
      culprit = i;
    }
  }
  for (size_t i = 0; i < shards_.size() && !culprit; ++i) {
    // Views of one tensor share a version counter, so a write to one shows in the other too.
    const auto explains = [&](size_t other) {
      return before_[other].written && !operands[other].read_only && !before_[i].reshaped &&
             operands_[i].local.is_alias_of(operands_[other].local) &&
             !may_overlap(*shards_[i], *shards_[other]);
    };
    bool unexplained = operands[i].read_only && before_[i].written;
    for (size_t other = 0; unexplained && other < shards_.size(); ++other) {
      unexplained = !explains(other);
    }
    culprit = unexplained ? std::optional(i) : std::nullopt;
  }
  if (culprit) {
    for (const auto& [i, snapshot] : snapshots_) {
      snapshot.restore();
    }
    refuse(*culprit);
  }
  snapshots_.clear();
}

void Frame::check_captured(std::span<const Result> results) const {
  if (is_op() || !program().divided() || !c10::GradMode::is_enabled()) {
    return;
  }
  std::vector<at::Tensor> ends;
  for (const Result& result : results) {
    if (result.tensor.requires_grad()) {
      ends.push_back(result.tensor);
    }
  }
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (before_[i].written && shards_[i]->requires_grad()) {
      ends.push_back(*shards_[i]);
    }
  }
  // A trainable plain operand may be captured too, and then looks like a leaf made of its shard.
  c10::SmallVector<const at::Tensor*, 8> detachable;
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (operands_[i].distribution || !operands_[i].tensor.requires_grad() ||
        !program().plan().call().tensors[i].layout.cuts.empty()) {
      detachable.push_back(shards_[i]);
    }
  }
  refuse_captured(ends, entry_.function.get(), detachable);
  if (!unseen_leaves_.empty()) {
    forbid_gradients(unseen_leaves_, ends, entry_.function.get(), name());
  }
}

// The backward of `shard`'s collectives expects one term of a shared result's gradient, and that of
// an autograd.Function around them the whole. What else a function does, only the rule can tell.
void Frame::settle_shared_gradients(const CallKernel& step) {
  if (step.expects != Expectation::kUnstated) {
    whole_gradient_ = step.expects == Expectation::kWhole ? step.collective_dims : 0;
    return;
  }
  const bool mixed = (peers_->used_in_function & peers_->used_with_gradient) != 0;
  if (ops_->saw_communication() || mixed) {
    throw ShardingError(concat(
        "the collective function ",
        mixed ? "uses shard both inside and outside an autograd.Function"
              : "reaches other ranks without shard",
        ", so the rule must say what its backward pass expects for a result that the ranks share. "
        "Add '; backward whole' if each rank takes the whole gradient, as vocabulary-parallel "
        "losses "
        "do, or '; backward term' if backward sums it over the ranks."));
  }
  whole_gradient_ = peers_->assumed_whole = peers_->used_in_function;
}

// An operand's gradient is summed over the ranks that hold the same of it. Each has the whole of it
// already if the operand joins a shared result after the Function that reduces. Where a split
// operand joins in the same way, the reduction is still to come.
void Frame::check_late_use(const at::Tensor& result, const Layout& layout) const {
  if (whole_gradient_ == 0 || !entry_.is_valid() || executable_->traced) {
    return;
  }
  const std::vector<uint32_t> late = beside_functions(result, entry_.function.get());
  const auto entry = [&](uint32_t i) -> const Path& { return program().operands()[i].entry; };
  for (int mesh_dim = 0; std::cmp_less(mesh_dim, kMaxMeshDims) && !late.empty(); ++mesh_dim) {
    const auto shared = [&](const Layout& of) {
      return of.cut_on(mesh_dim) == nullptr && of.pending.at(mesh_dim) == Pending::kNone;
    };
    if ((whole_gradient_ >> mesh_dim & 1U) != 0 && shared(layout) &&
        std::ranges::all_of(
            late, [&](uint32_t i) { return shared(entry(i).redistribution().place.layout); })) {
      throw ContractError(
          concat("uses ", entry(late[0]).label,
                 " after a reduction whose backward takes the whole gradient, so each "
                 "rank would count its gradient once. Apply it outside the function, or "
                 "reduce with shard.all_reduce outside any autograd.Function."));
    }
  }
}

}  // namespace dtensor_rules
