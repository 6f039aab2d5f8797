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
  std::int64_t width;  // Of a whole row, which is `cols` unless rows are split.
  double eps;
  Input x;
  const void* weight;  // Null stands for ones.
};

// out = x * rsqrt(mean(x * x) + eps) * weight. With a residual, x + residual is written to `sum`
// and stands for x. The statistics are each row's sum of squares in float64, and are given added
// up.
struct RmsNormArgs {
  RmsNormInputs in;
  Output out;
  Input residual;
  Output sum;
  Split split;
};

// The sums of x * x and of grad * weight * x. In float64 they are a row's statistics in backward.
template <typename A>
struct RmsNormSums {
  A squares;
  A dot;
};

// `grad_weight` has the same bits on every run, whatever the number of threads.
struct RmsNormBackwardArgs {
  RmsNormInputs in;
  Input grad;
  Output grad_x;
  void* grad_weight;  // Null when it is not wanted.
  Input grad_sum;     // Added to `grad_x`, unless it is null.
  Split split;
};

template <Isa>
void run_cpu(const RmsNormArgs& args, Threads threads);
template <Isa>
void run_cpu(const RmsNormBackwardArgs& args, Threads threads);

CudaError run_cuda(const RmsNormArgs& args, CudaContext context);
CudaError run_cuda(const RmsNormBackwardArgs& args, CudaContext context);
std::int64_t cuda_workspace_bytes(const RmsNormBackwardArgs& args);

}  // namespace dtensor_rules::kernels
