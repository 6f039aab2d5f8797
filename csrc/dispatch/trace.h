#pragma once

#include <ATen/core/TensorBase.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace dtensor_rules::dispatch {

struct TraceEvent {
  std::string kind;    // "op", "kernel", "backward", or what was given to note()
  std::string name;    // of the op, the dispatch key or the autograd node
  std::string detail;  // an op's arguments; for the Python key, who handles it
  int64_t parent;      // the index of the enclosing event, or -1
};

// Names the modes and subclasses whose __torch_dispatch__ gets a call with these tensors.
using NameHandlers = std::function<std::string(const std::vector<at::TensorBase>&)>;

// Records the calling thread, and the backward passes that it starts. One trace runs at a time.
void start_trace(NameHandlers name_handlers);

// Adds an event inside whatever the calling thread is running.
void note(std::string kind, std::string name, std::string detail);

// Call on the thread that started the trace. A parent precedes its children.
std::vector<TraceEvent> stop_trace();

}  // namespace dtensor_rules::dispatch
