#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>
#include <unordered_map>

namespace dtensor_rules::dispatch {

// Puts an observer in front of every kernel of chosen ops, until it is destroyed.
//
// A release build of torch reports calls but no redispatch, so the only way to learn which kernels
// ran is to stand in the dispatch table. Registering kernels would do that too, but it changes how
// alias keys resolve and what tracing decomposes. Only the computed table is touched here, and
// like a registration that is not synchronised with other threads that call the same op.
class Taps {
 public:
  // Must call `kernel` with the other arguments, once.
  using Observer = void (*)(const c10::KernelFunction& kernel, const c10::OperatorHandle& op,
                            c10::DispatchKeySet keys, c10::Stack* stack);

  explicit Taps(Observer observer) : observer_(observer) {}
  Taps(const Taps&) = delete;
  Taps& operator=(const Taps&) = delete;
  ~Taps();

  // Call before each dispatch: a registration rewrites entries of the table.
  void cover(const c10::OperatorHandle& op);

 private:
  class Tap;
  struct Slot {
    c10::KernelFunction original;
    c10::KernelFunction tap;
  };

  Observer observer_;
  std::mutex mutex_;
  // By name, because an op may be unloaded while it is covered.
  std::unordered_map<c10::OperatorName, std::unordered_map<c10::DispatchKey, Slot>> slots_;
};

}  // namespace dtensor_rules::dispatch
