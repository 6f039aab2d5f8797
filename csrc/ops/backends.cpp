#include "ops/backends.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>

#include <string>

#ifdef DTENSOR_RULES_WITH_CUDA
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#endif

namespace dtensor_rules::ops {

bool has_mixed_product([[maybe_unused]] const at::Tensor& tensor) {
  // Only CUDA has addmm with an out_dtype, and it refuses the two cases below.
#ifdef DTENSOR_RULES_WITH_CUDA
  if (tensor.is_cuda() && tensor.scalar_type() == at::kHalf) {
    return !at::globalContext().allowFP16AccumulationCuBLAS();
  }
  if (tensor.is_cuda() && tensor.scalar_type() == at::kBFloat16) {
    int major = 0;
    C10_CUDA_CHECK(
        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, tensor.device().index()));
    return major >= 8;
  }
#endif
  return false;
}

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
at::Tensor Cuda::new_workspace(c10::Device device, std::int64_t bytes) {
  return at::empty({bytes}, at::TensorOptions(device).dtype(at::kByte));
}

void* Cuda::current_stream() {
  return c10::cuda::getCurrentCUDAStream().stream();
}
#endif

}  // namespace dtensor_rules::ops
