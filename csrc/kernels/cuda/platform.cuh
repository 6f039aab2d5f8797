// All that the kernels need from CUDA. The tests replace this one header with an emulation.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "kernels/types.h"

// Device assertions guard against bad data, so they stay on in release builds.
#undef NDEBUG
#include <cassert>

namespace dtensor_rules::kernels::gpu {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;
using Bytes16 = uint4;

// Kernels loop over the work that a grid of this many blocks does not cover.
inline constexpr std::int64_t kMaxBlocks = 0x7fffffff;

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), std::int64_t blocks, dim3 block, std::size_t shared_bytes,
            CudaContext context, const Args&... args) {
  kernel<<<static_cast<unsigned>(blocks), block, shared_bytes,
           static_cast<cudaStream_t>(context.stream)>>>(args...);
}

inline CudaError launch_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

__device__ __forceinline__ void sync_block() {
  __syncthreads();
}

// The value held by the lane whose number differs by `mask`. The whole warp takes part.
template <typename T>
__device__ __forceinline__ T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(0xffffffffU, value, mask);
}

template <typename T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) unsigned char shared[];
  return reinterpret_cast<T*>(shared);
}

// The compiler sometimes cuts a plain assignment into narrower stores.
__device__ __forceinline__ void store_global(Bytes16* to, Bytes16 value) {
  __stwb(to, value);
}

__device__ __forceinline__ void assert_target_in_range(bool in_range) {
  assert(in_range && "dtensor_rules: a target of the loss is neither a class nor ignore_index");
}

__device__ __forceinline__ void assert_target_agreed(bool agreed) {
  assert(agreed && "dtensor_rules: the loss's target differs among ranks that split the classes");
}

// Their error is far below the rounding of a 16-bit result.
__device__ __forceinline__ float fast_exp(float x) {
  return __expf(x);
}

__device__ __forceinline__ float fast_divide(float a, float b) {
  return __fdividef(a, b);
}

}  // namespace dtensor_rules::kernels::gpu
