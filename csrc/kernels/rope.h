#pragma once

#include "kernels/types.h"

namespace dtensor_rules::kernels {

// Maps each pair (a, b) among a row's first `rotary` elements to (a cos - b sin, b cos + a sin),
// and copies the rest. Rows have no gaps, and `out` is contiguous. `table_dtype` is `dtype`, or
// float32 for a 16-bit x.
struct RopeArgs {
  Dtype dtype;
  Dtype table_dtype;
  bool interleaved;     // A pair is two neighbours, and not one element of each half.
  bool full_tables;     // They have an entry for each element, and not one for each pair.
  bool transposed;      // Applies the transposed map, which gives the gradient.
  std::int64_t rotary;  // Even, and not zero.
  Extents extents;
  Broadcast x;
  Broadcast cos;
  Broadcast sin;
  void* out;
};

template <Isa>
void run_cpu(const RopeArgs& args, Threads threads);
CudaError run_cuda(const RopeArgs& args, CudaContext context);

}  // namespace dtensor_rules::kernels
