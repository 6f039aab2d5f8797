#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace dtensor_rules::kernels {

// What both passes read. `weight_dtype` is `dtype`, or float32 for a 16-bit x.
struct RmsNormInputs {
  Dtype dtype;
  Dtype weight_dtype;
  std::int64_t rows;
  std::int64_t cols;
  double eps;
  Input x;
  const void* weight;  // Null stands for ones.
};

// out = x * rsqrt(mean(x * x) + eps) * weight
struct RmsNormArgs {
  RmsNormInputs in;
  Output out;
};

// `grad_weight` has the same bits on every run, whatever the number of threads.
struct RmsNormBackwardArgs {
  RmsNormInputs in;
  Input grad;
  Output grad_x;
  void* grad_weight;  // Null when it is not wanted.
};

template <Isa>
void run_cpu(const RmsNormArgs& args, Threads threads);
template <Isa>
void run_cpu(const RmsNormBackwardArgs& args, Threads threads);

CudaError run_cuda(const RmsNormArgs& args, CudaContext context);
CudaError run_cuda(const RmsNormBackwardArgs& args, CudaContext context);
std::int64_t cuda_workspace_bytes(const RmsNormBackwardArgs& args);

}  // namespace dtensor_rules::kernels
