#include "dispatch/taps.h"

#include <memory>
#include <utility>
#include <vector>

#include "dispatch/table.h"

namespace dtensor_rules::dispatch {

class Taps::Tap final : public c10::OperatorKernel {
 public:
  Tap(const c10::KernelFunction& kernel, Observer observer)
      : kernel_(kernel), observer_(observer) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    // Another thread may end the trace while this kernel runs.
    const auto alive = c10::intrusive_ptr<Tap>::reclaim_copy(this);
    observer_(kernel_, op, keys, stack);
  }

 private:
  c10::KernelFunction kernel_;
  Observer observer_;
};

void Taps::cover(const c10::OperatorHandle& op) {
  // Dropping a Python kernel takes the GIL, which must not happen under the lock.
  std::vector<Slot> replaced;
  const std::lock_guard lock(mutex_);
  auto& slots = slots_[op.operator_name()];
  for (const c10::DispatchKey key : runtime_keys()) {
    c10::KernelFunction* entry = table_entry(op, key);
    if (entry == nullptr || entry->isFallthrough()) {
      continue;
    }
    Slot& slot = slots[key];
    if (entry->_equalsBoxedAndUnboxed(slot.tap)) {
      continue;
    }
    replaced.push_back(slot);
    slot.original = *entry;
    slot.tap = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Tap>(*entry, observer_));
    *entry = slot.tap;
  }
}

Taps::~Taps() {
  for (const auto& [name, slots] : slots_) {
    const auto op = c10::Dispatcher::singleton().findOp(name);
    if (!op) {
      continue;
    }
    for (const auto& [key, slot] : slots) {
      c10::KernelFunction* entry = table_entry(*op, key);
      if (entry != nullptr && entry->_equalsBoxedAndUnboxed(slot.tap)) {
        *entry = slot.original;
      }
    }
  }
}

}  // namespace dtensor_rules::dispatch
