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

// What both passes share. `out_dtype` is `x_dtype`, or float32 for a 16-bit x.
struct SoftmaxKind {
  Dtype x_dtype;
  Dtype out_dtype;
  bool log;
  SoftmaxShape shape;
};

// A piece's statistics are [2, outer, inner]: its maximum, and the sum of e^(x - maximum). Those of
// all the pieces are given one after another.
struct SoftmaxArgs {
  SoftmaxKind kind;
  Input x;
  Output out;
  Split split;
  std::int64_t pieces;
};

// grad_x = out * (grad - sum(grad * out)), or under `log`, grad - e^out * sum(grad). The statistics
// are those sums, [outer, inner], and are given added up.
struct SoftmaxBackwardArgs {
  SoftmaxKind kind;
  Input grad;
  Input out;
  Output grad_x;
  Split split;
};

template <Isa>
void run_cpu(const SoftmaxArgs& args, Threads threads);
template <Isa>
void run_cpu(const SoftmaxBackwardArgs& args, Threads threads);

CudaError run_cuda(const SoftmaxArgs& args, CudaContext context);
CudaError run_cuda(const SoftmaxBackwardArgs& args, CudaContext context);

}  // namespace dtensor_rules::kernels
