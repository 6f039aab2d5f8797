// The vocabulary of the kernels' pointer API.
//
// Each kernel has a struct of arguments, a `run_cpu` and a `run_cuda`. Callers pass no empty
// problem. Nothing here is a function with a body: this header is compiled for several instruction
// sets, and the linker would keep an arbitrary one of the copies.
#pragma once

#include <cstdint>

namespace dtensor_rules::kernels {

enum class Dtype : std::uint8_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

// Rows of adjacent elements that start `stride` elements apart, aligned to an element only.
struct Input {
  const void* data;
  std::int64_t stride;
};

struct Output {
  void* data;
  std::int64_t stride;
};

enum class Isa : std::uint8_t { kPortable, kAvx2, kAvx512 };

// The caller's thread pool. It covers [0, count) with calls of `body(context, begin, end)`, and
// starts a thread only for `grain` items or more.
using RangeBody = void (*)(const void* context, std::int64_t begin, std::int64_t end);
using Threads = void (*)(std::int64_t count, std::int64_t grain, RangeBody body,
                         const void* context);

struct CudaContext {
  void* stream;
  // As many bytes as the kernel's `cuda_workspace_bytes` asks for, where it has one.
  void* workspace;
};

// Null after a successful launch, else CUDA's description of the failure.
using CudaError = const char*;

}  // namespace dtensor_rules::kernels
