#pragma once

#include "kernels/types.h"

namespace dtensor_rules::kernels {

// out = a + b, with `out` contiguous.
struct AddArgs {
  Dtype dtype;
  Extents extents;
  Broadcast a;
  Broadcast b;
  void* out;
};

template <Isa>
void run_cpu(const AddArgs& args, Threads threads);
CudaError run_cuda(const AddArgs& args, CudaContext context);

}  // namespace dtensor_rules::kernels
