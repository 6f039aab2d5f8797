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

inline constexpr int kMaxDims = 6;

// The sizes of a result, innermost first. Dim 0 makes a row, and the others hold `rows` of them.
struct Extents {
  int dims;
  std::int64_t sizes[kMaxDims];
  std::int64_t rows;
};

// An operand broadcast to Extents. `strides[0]` is 0 or 1.
struct Broadcast {
  const void* data;
  std::int64_t strides[kMaxDims];
};

// Where ranks hold pieces of each line, a kernel that reduces lines runs twice: once to write the
// statistics of its pieces, and nothing else, and once to finish from those of all ranks.
// Statistics are contiguous, and in the type of the arithmetic unless the kernel says otherwise.
// For whole lines both are null.
struct Split {
  void* measured;
  const void* given;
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
