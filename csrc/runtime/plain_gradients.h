// A registered op's autograd runs above DTensor, and its backward computes DTensors. Left alone, it
// would hand one to a plain tensor that was passed beside them.
#pragma once

#include <ATen/core/boxing/BoxedKernel.h>

#include <functional>
#include <string>

namespace dtensor_rules {

// Gets a call with DTensors that autograd would record. If it runs the call, it returns true.
using Diversion = std::function<bool(const c10::OperatorHandle&, torch::jit::Stack*)>;

// From now on, such a tensor gets a plain gradient from this op, summed over the ranks. `divert`
// may be empty, and replaces any earlier one.
void keep_gradients_plain(const std::string& op, Diversion divert);

}  // namespace dtensor_rules
