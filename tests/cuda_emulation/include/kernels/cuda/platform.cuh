// Stands in for csrc/kernels/cuda/platform.cuh, by coming first on the include path.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <bit>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "../../../emulator.h"
#include "kernels/types.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

namespace dtensor_rules::kernels::gpu {

using emulation::blockDim;
using emulation::blockIdx;
using emulation::commit_copies;
using emulation::dim3;
using emulation::gridDim;
using emulation::sync_block;
using emulation::threadIdx;

using BFloat16 = c10::BFloat16;
using Float16 = c10::Half;

// UBSan reports an access to one of these that is not aligned, as a GPU would.
struct alignas(16) Bytes16 {
  unsigned char bytes[16];
};

// Low enough that small problems take the kernels' loops over the grid.
inline constexpr std::int64_t kMaxBlocks = 9;

inline int max_shared_bytes() {
  return emulation::device.shared_bytes;
}

inline int multiprocessors() {
  return emulation::device.multiprocessors;
}

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), std::int64_t blocks, dim3 block, std::size_t shared_bytes,
            CudaContext /*context*/, const Args&... args) {
  emulation::run_grid(blocks, block, shared_bytes, [&] { kernel(args...); });
}

// The emulator aborts on a launch that CUDA would refuse.
inline CudaError launch_error() {
  return nullptr;
}

inline int log2_of(int power_of_two) {
  return std::countr_zero(static_cast<unsigned>(power_of_two));
}

template <typename T>
T shuffle_xor(T value, int mask) {
  return static_cast<T>(emulation::shuffle_xor(value, mask));
}

template <typename T>
T* shared_memory() {
  return static_cast<T*>(emulation::shared_memory());
}

// The sanitizers check both addresses of the assignment.
inline void copy_async(Bytes16* to, const Bytes16* from) {
  *to = *from;
  emulation::delay_copy(to);
}

template <int kPending>
void await_copies() {
  emulation::await_copies(kPending);
}

inline void store_global(Bytes16* to, Bytes16 value) {
  *to = value;
}

inline void assert_target_in_range(bool in_range) {
  emulation::failed_assertions += in_range ? 0 : 1;
}

inline void assert_target_agreed(bool agreed) {
  emulation::failed_assertions += agreed ? 0 : 1;
}

inline float fast_exp(float x) {
  return std::exp(x);
}

inline float fast_normal_exp(float x) {
  const float power = std::exp(x);
  return power < FLT_MIN ? 0 : power;
}

inline float fast_divide(float a, float b) {
  return a / b;
}

}  // namespace dtensor_rules::kernels::gpu
