// Converts between the planner's sizes and torch's, which torch.compile may leave open.
#pragma once

#include <ATen/core/DimVector.h>
#include <c10/core/SymIntArrayRef.h>

#include "plan/size.h"

namespace dtensor_rules {

Size to_size(const c10::SymInt& size);
c10::SymInt to_symint(const Size& size);
Shape to_shape(c10::SymIntArrayRef sizes);
at::SymDimVector to_symints(const Shape& shape);
// The value in the call being traced, without a guard. One that depends on data counts as large.
inline int64_t example(const c10::SymInt& size) {
  return to_size(size).example().value_or(int64_t{1} << 24);
}

}  // namespace dtensor_rules
