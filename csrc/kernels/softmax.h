#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace dtensor_rules::kernels {

// A tensor seen as [outer, size, inner] and reduced along `size`. An operand's row is one
// [size, inner] slice.
struct SoftmaxShape {
  std::int64_t outer;
  std::int64_t size;
  std::int64_t inner;
};

// In both passes `out_dtype` is `x_dtype`, or float32 for a 16-bit x.
struct SoftmaxArgs {
  Dtype x_dtype;
  Dtype out_dtype;
  SoftmaxShape shape;
  Input x;
  Output out;
};

// grad_x = out * (grad - sum(grad * out))
struct SoftmaxBackwardArgs {
  Dtype x_dtype;
  Dtype out_dtype;
  SoftmaxShape shape;
  Input grad;
  Input out;
  Output grad_x;
};

template <Isa>
void run_cpu(const SoftmaxArgs& args, Threads threads);
template <Isa>
void run_cpu(const SoftmaxBackwardArgs& args, Threads threads);

CudaError run_cuda(const SoftmaxArgs& args, CudaContext context);
CudaError run_cuda(const SoftmaxBackwardArgs& args, CudaContext context);

}  // namespace dtensor_rules::kernels
