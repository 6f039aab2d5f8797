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

}  // namespace dtensor_rules
