// The members of Frame for a rank whose shards are empty. A kernel never gets those: a launch with
// no blocks fails, and many divide by a size.

#include <ATen/ops/cat.h>

#include <numeric>
#include <unordered_map>
#include <utility>

#include "runtime/frame.h"
#include "runtime/symbols.h"
#include "runtime/views.h"

namespace dtensor_rules {

// A stand-in is the empty shard, padded, in the memory order of the other ranks' shards. So a
// traced graph keeps whatever that shard came from, and any collective among it.
void Frame::bring_in_stand_ins() {
  const std::vector<OperandSteps>& operands = program().operands();
  for (size_t i = 0; i < shards_.size() && !skips_kernel(); ++i) {
    const std::optional<Shape>& shape = operands[i].stand_in;
    if (shards_[i] == nullptr || !shape) {
      continue;
    }
    const at::Tensor& shard = *shards_[i];
    at::Tensor ones = shard;
    for (int dim = 0; dim < shard.dim(); ++dim) {
      Shape missing = to_shape(ones.sym_sizes());
      missing[dim] = (*shape)[dim] - missing[dim];
      if (missing[dim] > 0) {
        ones = at::cat({ones, ones.new_ones_symint(to_symints(missing))}, dim);
      }
    }
    if (!operands[i].entry.moves() && !operands_[i].tensor.is_contiguous_or_false()) {
      const std::vector<int64_t> order = order_by(operands_[i].tensor.sym_strides());
      std::vector<int64_t> dims(order.size());
      std::iota(dims.begin(), dims.end(), 0);
      ones = ones.permute(order).contiguous().movedim(dims, order);
    }
    stand_ins_.push_back({i, &shard, is_op() ? std::move(ones) : with_versions(ones)});
  }
  for (const StandIn& stand_in : stand_ins_) {
    shards_[stand_in.operand] = &stand_in.ones;
  }
}

// What follows sees the true shards. A stand-in that was written to and returned is its operand.
void Frame::drop_idle_work(std::span<Result> results) {
  std::unordered_map<const void*, const at::Tensor*> written;
  for (const StandIn& stand_in : stand_ins_) {
    Before& before = before_[stand_in.operand];
    const OperandSteps& steps = program().operands()[stand_in.operand];
    if (before.reshaped) {
      throw ContractError(
          concat("changed the shape or the strides of ", steps.entry.label,
                 " in place, of which this rank has no part. Return a new tensor."));
    }
    if (program().plan().rule().results.empty() || steps.access == Access::kMutate ||
        (before.written && steps.access == Access::kRead)) {
      written.emplace(stand_in.ones.unsafeGetTensorImpl(), stand_in.shard);
    }
    shards_[stand_in.operand] = stand_in.shard;
    before.history = executable_->records ? stand_in.shard->grad_fn().get() : nullptr;
  }
  for (Result& result : results) {
    if (const auto found = written.find(result.tensor.unsafeGetTensorImpl());
        found != written.end()) {
      result.tensor = *found->second;
    }
  }
}

// This rank's shard of a result is empty, or a term of zeros. It has no history, since the
// derivative at the ones may be infinite, but a traced graph still sees it come from the kernel.
at::Tensor Frame::blank_for(const Result& result) const {
  const Shape returned = to_shape(result.tensor.sym_sizes());
  const Shape shape = program().idle_shape(result.index, result.element, returned);
  at::Tensor blank = result.tensor.detach();
  for (int dim = 0; dim < blank.dim(); ++dim) {
    blank = blank.narrow_symint(dim, 0, to_symint(shape[dim]));
  }
  return blank.where(blank.new_zeros({}, at::kBool), blank.new_zeros({})).contiguous();
}

}  // namespace dtensor_rules
