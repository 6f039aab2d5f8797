// Where kernels run. An op's entry is a template over these, so each device gets its own kernel in
// the dispatcher from one piece of code.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>

#include <cstdint>

#include "kernels/types.h"

namespace dtensor_rules::ops {

class Cpu {
 public:
  template <typename Args>
  static void run(c10::Device /*device*/, const Args& args) {
#ifdef DTENSOR_RULES_X86
    if (isa() == kernels::Isa::kAvx512) {
      return run_cpu<kernels::Isa::kAvx512>(args, threads);
    }
    if (isa() == kernels::Isa::kAvx2) {
      return run_cpu<kernels::Isa::kAvx2>(args, threads);
    }
#endif
    run_cpu<kernels::Isa::kPortable>(args, threads);
  }

 private:
  // The instruction set that torch itself uses, which ATEN_CPU_CAPABILITY can lower.
  static kernels::Isa isa();
  static void threads(std::int64_t count, std::int64_t grain, kernels::RangeBody body,
                      const void* context);
};

#ifdef DTENSOR_RULES_WITH_CUDA
class Cuda {
 public:
  template <typename Args>
  static void run(c10::Device device, const Args& args) {
    const c10::DeviceGuard guard(device);
    // The caching allocator reuses the block only for later work on the same stream.
    c10::DataPtr workspace;
    if constexpr (requires { cuda_workspace_bytes(args); }) {
      workspace = c10::GetAllocator(c10::kCUDA)->allocate(cuda_workspace_bytes(args));
    }
    const kernels::CudaError error = run_cuda(args, {current_stream(), workspace.get()});
    TORCH_CHECK(error == nullptr, "dtensor_rules: a CUDA kernel failed to launch: ", error);
  }

 private:
  static void* current_stream();
};
#endif

}  // namespace dtensor_rules::ops
