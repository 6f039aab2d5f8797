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

// The shared memory that a block may have on any device, without asking.
inline constexpr int kPlainSharedBytes = 48 * 1024;

// These two describe the current device. `launch_error` reports a query that fails.
inline int max_shared_bytes() {
  int device = 0;
  int bytes = kPlainSharedBytes;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  return bytes < kPlainSharedBytes ? kPlainSharedBytes : bytes;
}

inline int multiprocessors() {
  int device = 0;
  int count = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), std::int64_t blocks, dim3 block, std::size_t shared_bytes,
            CudaContext context, const Args&... args) {
  // Each device has its own setting. It is always set to the maximum, so that host threads cannot
  // lower it for each other. This is no work on a stream, so graph capture allows it.
  if (shared_bytes > kPlainSharedBytes) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes());
  }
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

__device__ __forceinline__ int log2_of(int power_of_two) {
  return __ffs(power_of_two) - 1;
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

// Starts a copy from global to shared memory, which takes no register while it is in flight. Before
// sm_80 it is an ordinary copy.
__device__ __forceinline__ void copy_async(Bytes16* to, const Bytes16* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(static_cast<unsigned>(__cvta_generic_to_shared(to))),
                 "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  *to = *from;
#endif
}

// Makes a group, which may be empty, of the copies that this thread has started since the last.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the `kPending` latest.
template <int kPending>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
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

// Gives zero for a subnormal result, which saves three instructions of five.
__device__ __forceinline__ float fast_normal_exp(float x) {
  constexpr float kLog2E = 1.442695041F;
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * kLog2E));
  return power;
}

__device__ __forceinline__ float fast_divide(float a, float b) {
  return __fdividef(a, b);
}

}  // namespace dtensor_rules::kernels::gpu
