#include "ops/backends.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <string>

#ifdef DTENSOR_RULES_WITH_CUDA
#include <c10/cuda/CUDAStream.h>
#endif

namespace dtensor_rules::ops {

kernels::Isa Cpu::isa() {
  static const kernels::Isa chosen = [] {
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") {
      return kernels::Isa::kAvx512;
    }
    return capability == "AVX2" ? kernels::Isa::kAvx2 : kernels::Isa::kPortable;
  }();
  return chosen;
}

void Cpu::threads(std::int64_t count, std::int64_t grain, kernels::RangeBody body,
                  const void* context) {
  at::parallel_for(0, count, grain,
                   [&](std::int64_t begin, std::int64_t end) { body(context, begin, end); });
}

#ifdef DTENSOR_RULES_WITH_CUDA
void* Cuda::current_stream() {
  return c10::cuda::getCurrentCUDAStream().stream();
}
#endif

}  // namespace dtensor_rules::ops
