// Where kernels run. An op's entry is a template over these, so each device gets its own kernel in
// the dispatcher from one piece of code.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstdint>
#include <string>
#include <type_traits>

#include "kernels/types.h"
#include "ops/autograd.h"

namespace dtensor_rules::ops {

// Checks the arguments and shapes the results, whose sizes may be symbolic.
struct Meta {
  template <typename Args>
  static void run(c10::Device /*device*/, const Args& /*args*/) {}
};

// Whether a kernel must run on `tensor`. Only then are its sizes and data at hand.
template <typename Backend>
bool has_work(const at::Tensor& tensor) {
  return !std::is_same_v<Backend, Meta> && tensor.numel() != 0;
}

// For a sum over nothing.
template <typename Backend>
void zero(const at::Tensor& result) {
  if (has_work<Backend>(result)) {
    result.zero_();
  }
}

// Whether a matrix product of this 16-bit tensor can give float32, without widening it first.
bool has_mixed_product(const at::Tensor& tensor);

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
    // An allocator reuses the block only for later work on the same stream.
    at::Tensor workspace;
    if constexpr (requires { cuda_workspace_bytes(args); }) {
      workspace = new_workspace(device, cuda_workspace_bytes(args));
    }
    const kernels::CudaError error = run_cuda(
        args, {current_stream(), workspace.defined() ? workspace.mutable_data_ptr() : nullptr});
    TORCH_CHECK(error == nullptr, "dtensor_rules: a CUDA kernel failed to launch: ", error);
  }

 private:
  static at::Tensor new_workspace(c10::Device device, std::int64_t bytes);
  static void* current_stream();
};
#define DTENSOR_RULES_KERNELS(entry)        \
  Kernels {                                 \
    &entry<Meta>, &entry<Cpu>, &entry<Cuda> \
  }
#else
#define DTENSOR_RULES_KERNELS(entry) \
  Kernels {                          \
    &entry<Meta>, &entry<Cpu>        \
  }
#endif

template <typename Function>
struct Kernels {
  Kernels(Function* meta, Function* cpu, Function* cuda = nullptr)
      : meta(meta), cpu(cpu), cuda(cuda) {}

  Function* meta;
  Function* cpu;
  Function* cuda;
};

// Declares an op by its schema alone, and gives each backend, and autograd, its own kernel. Without
// a derivative, differentiating through the op raises.
template <typename Function>
void define(torch::Library& library, const std::string& schema, Kernels<Function> kernels,
            const Derivative* derivative = nullptr) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(), c10::DispatchKey::Meta, kernels.meta);
  library.impl(name.c_str(), c10::DispatchKey::CPU, kernels.cpu);
  if (kernels.cuda != nullptr) {
    library.impl(name.c_str(), c10::DispatchKey::CUDA, kernels.cuda);
  }
  register_autograd(library, name, derivative);
}

}  // namespace dtensor_rules::ops
