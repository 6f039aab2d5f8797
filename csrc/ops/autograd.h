// The kernels that run above the device: autograd and autocast.
//
// One boxed autograd function serves every op, so torch's autograd headers, which take longer to
// compile than an op does, are compiled once.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/library.h>

#include <bitset>
#include <vector>

namespace dtensor_rules::ops {

using Values = std::vector<c10::IValue>;

// By position in the schema.
using ArgumentSet = std::bitset<32>;

// Both functions may see tensor subclasses and symbolic sizes, so they only call dispatcher ops.
struct Derivative {
  // Picks the tensors and other values that `backward` needs.
  Values (*save)(c10::ArrayRef<c10::IValue> args, c10::ArrayRef<c10::IValue> results);

  // Gives the gradients of the leading arguments, None where there is none. `grads` has an entry
  // for each tensor that the op returned, of which at least one is defined. Autograd sums the
  // gradient of a broadcast argument down to its shape.
  Values (*backward)(at::TensorList grads, const Values& saved, ArgumentSet wanted);
};

// Registers the autograd kernel of `name`, which records `derivative` and redispatches.
void register_derivative(torch::Library& library, const char* name, Derivative derivative);

// For a backward op: differentiating through it raises.
void register_no_derivative(torch::Library& library, const char* name);

// Under autocast, converts the op's floating-point tensors to the widest dtype among them.
void register_autocast_promotion(torch::Library& library, const char* name);

// Calls the op with this qualified name through the dispatcher, from the top.
Values call_op(const char* name, Values args);

}  // namespace dtensor_rules::ops
