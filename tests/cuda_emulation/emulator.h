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

// The shared memory that a block may have, and few multiprocessors, so that blocks loop over rows.
struct Device {
  int shared_bytes;
  int multiprocessors;
};

inline constexpr Device kSm75{64 * 1024, 2};
inline constexpr Device kSm86{99 * 1024, 3};
inline constexpr Device kSm90{227 * 1024, 9};
inline Device device = kSm86;

// Counts since a test last reset them.
struct Traffic {
  // Copies of 16 bytes to shared memory, and the most that a thread has had in flight.
  std::int64_t copies = 0;
  std::int64_t most_in_flight = 0;
};

inline Traffic traffic;

// Device assertions are counted, so that a test can expect them.
inline int failed_assertions = 0;

// Aborts on a geometry that CUDA refuses, and when threads wait for others that never arrive.
void run_grid(std::int64_t blocks, dim3 block, std::size_t shared_bytes,
              const std::function<void()>& kernel);

void sync_block();
double shuffle_xor(double value, int mask);

// Takes the 16 bytes just copied to `to` away again. They are NaN until the thread awaits their
// group, as late as CUDA allows. Aborts when two copies to one place overlap in time, and when a
// thread ends with a copy in flight.
void delay_copy(void* to);
void commit_copies();
void await_copies(int pending_groups);

// Exactly as large as the launch asked for, and full of NaN when a block starts.
void* shared_memory();

[[noreturn]] void fail(const char* reason);

}  // namespace dtensor_rules::emulation
