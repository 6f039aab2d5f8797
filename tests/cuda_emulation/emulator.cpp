#include "emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

// From ASan's interface, whose header not every compiler ships.
extern "C" void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
extern "C" void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom,
                                                size_t* size);

namespace dtensor_rules::emulation {

dim3 threadIdx;
dim3 blockIdx;
dim3 blockDim;
dim3 gridDim;

namespace {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 1024;
constexpr std::size_t kStackBytes = std::size_t{64} * 1024;

struct Copy {
  void* to;
  std::array<unsigned char, 16> bytes;
  int group;
};

struct Fiber {
  ucontext_t context{};
  std::unique_ptr<char[]> memory;
  const void* stack = nullptr;
  std::size_t stack_bytes = 0;
  // A lane may offer its next value before a slower one has read the last, so there are two.
  std::array<double, 2> offered{};
  unsigned shuffles = 0;
  std::vector<Copy> copies;
  int groups = 0;
};

// Fibers outlive a block, and run each later one from the top of their loop.
std::array<Fiber, kMaxThreads> fibers;
Fiber scheduler;
std::mt19937 generator(0);

struct Block {
  const std::function<void()>* kernel = nullptr;
  int threads = 0;
  int current = 0;
  int finished = 0;
  std::vector<int> ready;
  std::vector<int> at_barrier;
  std::array<std::vector<int>, kMaxThreads / kWarpSize> at_shuffle;
  std::vector<unsigned char> shared;
} block;

void resumed(void* fake_stack, bool by_scheduler) {
  __sanitizer_finish_switch_fiber(fake_stack, by_scheduler ? &scheduler.stack : nullptr,
                                  by_scheduler ? &scheduler.stack_bytes : nullptr);
}

// ASan's wrapper of swapcontext forgets the red zones of the stack that it enters, and this pair
// of calls is not wrapped.
void switch_fiber(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  volatile bool returned = false;
  getcontext(&from.context);
  if (!returned) {
    returned = true;
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
    setcontext(&to.context);
  }
  resumed(fake_stack, &from != &scheduler);
}

void yield() {
  switch_fiber(fibers[block.current], scheduler);
}

void fiber_main() {
  resumed(nullptr, true);
  while (true) {
    (*block.kernel)();
    if (!fibers[block.current].copies.empty()) {
      fail("a thread ends with a copy in flight");
    }
    ++block.finished;
    yield();
  }
}

void create(Fiber& fiber) {
  fiber.memory.reset(new char[kStackBytes]);
  fiber.stack = fiber.memory.get();
  fiber.stack_bytes = kStackBytes;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.memory.get();
  fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, fiber_main, 0);
}

void release(std::vector<int>& waiting) {
  std::shuffle(waiting.begin(), waiting.end(), generator);
  block.ready.insert(block.ready.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

void wait_for(std::vector<int>& waiting, std::size_t count) {
  waiting.push_back(block.current);
  if (waiting.size() == count) {
    release(waiting);
  }
  yield();
}

// Sorts the ready threads so that each warp runs together, the warps in a random order.
void group_by_warp() {
  std::array<int, kMaxThreads / kWarpSize> order{};
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  std::stable_sort(block.ready.begin(), block.ready.end(),
                   [&](int a, int b) { return order[a / kWarpSize] < order[b / kWarpSize]; });
}

void run_block(std::size_t shared_bytes) {
  block.shared = std::vector<unsigned char>(shared_bytes, 0xff);
  block.finished = 0;
  for (int thread = 0; thread < block.threads; ++thread) {
    if (!fibers[thread].memory) {
      create(fibers[thread]);
    }
    fibers[thread].shuffles = 0;
    block.at_barrier.push_back(thread);
  }
  while (static_cast<int>(block.at_barrier.size()) == block.threads) {
    release(block.at_barrier);
    group_by_warp();
    while (!block.ready.empty()) {
      block.current = block.ready.back();
      block.ready.pop_back();
      threadIdx = dim3(block.current % blockDim.x, block.current / blockDim.x);
      switch_fiber(scheduler, fibers[block.current]);
    }
  }
  if (block.finished != block.threads) {
    fail("some threads wait at a barrier or shuffle that others never reach");
  }
}

}  // namespace

void run_grid(std::int64_t blocks, dim3 threads, std::size_t shared_bytes,
              const std::function<void()>& kernel) {
  block.kernel = &kernel;
  block.threads = static_cast<int>(threads.x * threads.y);
  if (blocks < 1 || block.threads < 1 || block.threads > kMaxThreads ||
      shared_bytes > static_cast<std::size_t>(device.shared_bytes)) {
    fail("CUDA refuses a launch of this geometry");
  }
  gridDim = dim3(static_cast<unsigned>(blocks));
  blockDim = threads;
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (const unsigned index : order) {
    blockIdx = dim3(index, 0);
    run_block(shared_bytes);
  }
}

void sync_block() {
  block.at_barrier.push_back(block.current);
  yield();
}

double shuffle_xor(double value, int mask) {
  Fiber& self = fibers[block.current];
  const unsigned turn = self.shuffles++ % 2;
  self.offered[turn] = value;
  wait_for(block.at_shuffle[block.current / kWarpSize], kWarpSize);
  return fibers[block.current ^ (mask % kWarpSize)].offered[turn];
}

void delay_copy(void* to) {
  Fiber& self = fibers[block.current];
  if (std::ranges::count(self.copies, to, &Copy::to) != 0) {
    fail("two copies to one place are in flight");
  }
  Copy& copy = self.copies.emplace_back(Copy{to, {}, self.groups});
  std::memcpy(copy.bytes.data(), to, copy.bytes.size());
  std::memset(to, 0xff, copy.bytes.size());
  ++traffic.copies;
  traffic.most_in_flight = std::max(traffic.most_in_flight, std::ssize(self.copies));
}

void commit_copies() {
  ++fibers[block.current].groups;
}

void await_copies(int pending_groups) {
  Fiber& self = fibers[block.current];
  std::erase_if(self.copies, [&](const Copy& copy) {
    const bool arrives = copy.group < self.groups - pending_groups;
    if (arrives) {
      std::memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
    }
    return arrives;
  });
}

void* shared_memory() {
  return block.shared.data();
}

void fail(const char* reason) {
  std::fprintf(stderr, "FAILED: %s\n", reason);
  std::abort();
}

}  // namespace dtensor_rules::emulation
