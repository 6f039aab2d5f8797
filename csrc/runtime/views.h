// Results that are views of an operand's own shard.
#pragma once

#include <memory>

#include "runtime/boundary.h"

namespace dtensor_rules {

// The dims from the longest stride to the shortest.
std::vector<int64_t> order_by(c10::SymIntArrayRef strides);

// Whether all of `part` lies in the stretch of memory that `whole` spans.
bool lies_within(const at::Tensor& part, const at::Tensor& whole);
// False only if the two surely have no element in common.
bool may_overlap(const at::Tensor& a, const at::Tensor& b);

// Whether autograd takes `part` for `whole` or a view of it, as it does not after `detach`.
bool is_view_of(const at::Tensor& part, const at::Tensor& whole);

// Whether a result at the end of `exit` can be a view of an operand that took `entry`.
bool can_be_view(const BoundPath& entry, const BoundPath& exit);

// Wraps `local`, a view of the shard of `operand`, as a view of `operand`. If autograd is
// `tracking` views, a write to either then enters the history of both.
at::Tensor wrap_view(const Sharded& operand, const std::shared_ptr<BoundPath>& entry,
                     const at::Tensor& local, const std::shared_ptr<BoundPath>& exit,
                     const Links& links, bool tracking);

}  // namespace dtensor_rules
