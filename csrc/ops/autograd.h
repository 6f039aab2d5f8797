// The kernels that run above the device: autograd and autocast.
//
// One boxed autograd function serves every op, so torch's autograd headers, which take longer to
// compile than an op does, are compiled once.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/library.h>

#include <bitset>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

namespace dtensor_rules::ops {

using Values = std::vector<c10::IValue>;

// By position in the schema.
using ArgumentSet = std::bitset<32>;

using Arguments = c10::ArrayRef<c10::IValue>;

Values joined(std::initializer_list<Arguments> parts);

// These functions may see tensor subclasses and symbolic sizes, so they only call dispatcher ops.
struct Derivative {
  // Runs before a tensor subclass takes the call. Shards can fit together on some ranks and not on
  // others, so shapes that must be equal are compared while they are whole.
  void (*check)(Arguments args) = nullptr;

  // Runs in place of the op when a gradient is wanted. It gives the op's results, and after them
  // whatever else `save` picks from.
  Values (*forward)(Arguments args) = nullptr;

  // Picks the tensors and other values that `backward` needs.
  Values (*save)(Arguments args, Arguments results);

  // Gives the gradients of the leading arguments, None where there is none. `grads` has an entry
  // for each tensor that the op returned, of which at least one is defined. Autograd sums the
  // gradient of a broadcast argument down to its shape.
  Values (*backward)(at::TensorList grads, const Values& saved, ArgumentSet wanted);
};

// Registers the autograd kernel of `name`, which records `derivative`, if any, and redispatches.
void register_autograd(torch::Library& library, const std::string& name,
                       const Derivative* derivative);

// Whether the running backward pass may be run again, and so must leave saved tensors as they are.
bool graph_is_kept();

// What autocast does to a floating-point argument.
enum class Cast : std::uint8_t {
  kNone,
  kWidest,   // To the widest dtype among the arguments of this kind.
  kFitting,  // To the dtype of the first argument's arithmetic, unless it has that argument's own.
  kLower,    // To autocast's dtype, as for a matrix product.
};

// `casts` covers the leading arguments.
void register_autocast(torch::Library& library, const char* name, std::vector<Cast> casts);

// Calls the op with this qualified name through the dispatcher, from the top.
Values call_op(const char* name, Values args);

}  // namespace dtensor_rules::ops
