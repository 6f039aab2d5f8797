// The parts of an op's entry in the dispatcher that torch's API does not reach. Like a
// registration, none of this is synchronised with other threads that call the same op.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

namespace dtensor_rules::dispatch {

// Every key that has an entry in a dispatch table.
const std::vector<c10::DispatchKey>& runtime_keys();

// The entry that serves `key`, or null where the op has no kernel for it.
c10::KernelFunction* table_entry(const c10::OperatorHandle& op, c10::DispatchKey key);

}  // namespace dtensor_rules::dispatch
