// Runs a CUDA grid on the host, one block at a time, with a fiber for each thread.
//
// A fiber runs until it must wait, and a warp runs ahead of the others as far as it may, in an
// order that is random but the same on every run. A missing barrier therefore gives wrong numbers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace dtensor_rules::emulation {

struct dim3 {
  explicit dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x;
  unsigned y;
};

extern dim3 threadIdx;
extern dim3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

// Device assertions are counted, so that a test can expect them.
inline int failed_assertions = 0;

// Aborts on a geometry that CUDA refuses, and when threads wait for others that never arrive.
void run_grid(std::int64_t blocks, dim3 block, std::size_t shared_bytes,
              const std::function<void()>& kernel);

void sync_block();
double shuffle_xor(double value, int mask);

// Exactly as large as the launch asked for, and full of NaN when a block starts.
void* shared_memory();

[[noreturn]] void fail(const char* reason);

}  // namespace dtensor_rules::emulation
