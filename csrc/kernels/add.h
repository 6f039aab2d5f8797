#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace dtensor_rules::kernels {

inline constexpr int kMaxAddDims = 6;

// An operand broadcast to the result's sizes. `strides[0]` is 0 or 1.
struct Broadcast {
  const void* data;
  std::int64_t strides[kMaxAddDims];
};

// out = a + b. Dim 0 is the innermost, and `out` is contiguous.
struct AddArgs {
  Dtype dtype;
  int dims;
  std::int64_t sizes[kMaxAddDims];
  std::int64_t numel;
  Broadcast a;
  Broadcast b;
  void* out;
};

template <Isa>
void run_cpu(const AddArgs& args, Threads threads);
CudaError run_cuda(const AddArgs& args, CudaContext context);

}  // namespace dtensor_rules::kernels
