// Takes a rank's part out of a tensor, and puts the parts of all ranks together again. `length` is
// that of the cut's dim before it is cut.
#pragma once

#include <ATen/core/Tensor.h>

#include "plan/layout.h"

namespace dtensor_rules::chunks {

at::Tensor take(const at::Tensor& whole, const Cut& cut, int64_t ranks, int64_t rank);
// Lengthens a part to the longest.
at::Tensor pad(const at::Tensor& part, const Size& length, const Cut& cut, int64_t ranks);
at::Tensor unpad(const at::Tensor& padded, const Size& length, const Cut& cut, int64_t ranks,
                 int64_t rank);
// The padded parts of all ranks, along a new first dim.
at::Tensor stack(const at::Tensor& whole, const Cut& cut, int64_t ranks);
// The inverse of `stack`.
at::Tensor join(const at::Tensor& stacked, const Size& length, const Cut& cut, int64_t ranks);

}  // namespace dtensor_rules::chunks
