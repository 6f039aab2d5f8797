// Between the plain parts of a call under `local` and DTensors, with gradients.
//
// An op's collective function runs below autograd, and its backward is other ops with rules. Only
// DTensors lead autograd to those.
#pragma once

#include "runtime/frame.h"

namespace dtensor_rules::bridge {

// An operand as a DTensor on the call's mesh. Parts become the chunks that placements can state.
at::Tensor to_dtensor(const Executable& executable, size_t operand, const Sharded& given);

// This rank's part of a result, finished.
at::Tensor to_part(const Executable& executable, size_t index, int element, const Sharded& result);

}  // namespace dtensor_rules::bridge
