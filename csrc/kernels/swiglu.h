#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace dtensor_rules::kernels {

// What both passes read.
struct SwigluInputs {
  Dtype dtype;
  std::int64_t rows;
  std::int64_t cols;
  Input gate;
  Input up;
};

// out = gate * sigmoid(gate) * up
struct SwigluArgs {
  SwigluInputs in;
  Output out;
};

struct SwigluBackwardArgs {
  SwigluInputs in;
  Input grad;
  Output grad_gate;
  Output grad_up;
};

template <Isa>
void run_cpu(const SwigluArgs& args, Threads threads);
template <Isa>
void run_cpu(const SwigluBackwardArgs& args, Threads threads);

CudaError run_cuda(const SwigluArgs& args, CudaContext context);
CudaError run_cuda(const SwigluBackwardArgs& args, CudaContext context);

}  // namespace dtensor_rules::kernels
