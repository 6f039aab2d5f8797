// What an op's autograd may ask about a DTensor, to choose among ways that are all correct.
#pragma once

#include <ATen/core/Tensor.h>

namespace dtensor_rules::ops {

// Only the bindings know DTensor, so they set this when the package is imported.
inline bool (*is_distributed_dtensor)(const at::Tensor&) = nullptr;

// Whether `tensor` is a DTensor with a placement other than Replicate.
inline bool spans_ranks(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) && is_distributed_dtensor != nullptr &&
         is_distributed_dtensor(tensor);
}

}  // namespace dtensor_rules::ops
