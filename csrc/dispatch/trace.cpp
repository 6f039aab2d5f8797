#include "dispatch/trace.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <sstream>
#include <thread>
#include <utility>

#include "dispatch/taps.h"

namespace dtensor_rules::dispatch {
namespace {

void observe_kernel(const c10::KernelFunction& kernel, const c10::OperatorHandle& op,
                    c10::DispatchKeySet keys, c10::Stack* stack);

struct Trace {
  NameHandlers name_handlers;
  std::thread::id thread = std::this_thread::get_id();
  at::CallbackHandle callback = 0;
  Taps taps{&observe_kernel};
  std::mutex mutex;
  std::vector<TraceEvent> events;
};

// An event that has begun on this thread and not ended.
struct Frame {
  int64_t event;
  std::optional<c10::OperatorHandle> op;
};

std::mutex active_mutex;
// Never destroyed: a trace that is still open at exit outlives the dispatcher and Python.
auto& active = *new std::shared_ptr<Trace>();
thread_local std::vector<Frame> frames;

std::shared_ptr<Trace> active_trace() {
  const std::lock_guard lock(active_mutex);
  return active;
}

// Collectives hand the callback on to their worker threads, whose timing would reorder the listing.
bool is_followed(const Trace& trace) {
  return !frames.empty() || trace.thread == std::this_thread::get_id();
}

int64_t add(Trace& trace, std::string kind, std::string name, std::string detail) {
  const int64_t parent = frames.empty() ? -1 : frames.back().event;
  const std::lock_guard lock(trace.mutex);
  trace.events.push_back({std::move(kind), std::move(name), std::move(detail), parent});
  return static_cast<int64_t>(trace.events.size()) - 1;
}

void print(std::ostream& out, const c10::IValue& value);

void print_all(std::ostream& out, std::span<const c10::IValue> values) {
  const char* separator = "";
  for (const c10::IValue& value : values) {
    print(out << std::exchange(separator, ", "), value);
  }
}

void print(std::ostream& out, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    out << c10::getDtypeNames(tensor.scalar_type()).first;
    // The stored sizes: asking a subclass would run Python, and ops that the program never called.
    if (!tensor.is_nested()) {
      out << tensor.unsafeGetTensorImpl()->sym_sizes_default();
    }
  } else if (value.isTensor()) {
    out << "None";
  } else if (value.isList()) {
    const auto items = value.toListRef();
    print_all(out << '[', {items.data(), items.size()});
    out << ']';
  } else if (value.isNone() || value.isScalar() || value.isString() || value.isDevice()) {
    out << value;
  } else {
    out << value.tagKind();
  }
}

struct Begun final : at::ObserverContext {};

std::unique_ptr<at::ObserverContext> begin_call(const at::RecordFunction& call) {
  const auto trace = active_trace();
  if (!trace) {
    return nullptr;
  }
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    frames.push_back({add(*trace, "backward", call.name(), ""), std::nullopt});
    return std::make_unique<Begun>();
  }
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
  if (!op || !is_followed(*trace)) {
    return nullptr;
  }
  // The dispatcher holds a reference into the table, so this very call runs the tap.
  trace->taps.cover(*op);
  // A boxed call passes its whole stack, with the op's arguments on top.
  const auto stack = call.inputs();
  std::ostringstream arguments;
  const std::span<const c10::IValue> all(stack.data(), stack.size());
  print_all(arguments, all.last(std::min(all.size(), call.num_inputs())));
  frames.push_back({add(*trace, "op", c10::toString(*name), arguments.str()), op});
  return std::make_unique<Begun>();
}

void end_call(const at::RecordFunction& /*call*/, at::ObserverContext* begun) {
  if (begun != nullptr && !frames.empty()) {
    frames.pop_back();
  }
}

void collect_tensors(const c10::IValue& value, std::vector<at::TensorBase>& tensors) {
  if (value.isTensor() && value.toTensor().defined()) {
    tensors.push_back(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      collect_tensors(item, tensors);
    }
  }
}

void observe_kernel(const c10::KernelFunction& kernel, const c10::OperatorHandle& op,
                    c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto trace = frames.empty() ? nullptr : active_trace();
  if (!trace) {
    kernel.callBoxed(op, keys, stack);
    return;
  }
  const size_t depth = frames.size();
  const auto leave = c10::make_scope_exit([depth] { frames.resize(depth); });
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (frames.back().op != op) {  // a kernel redispatched to another op
    std::ostringstream text;
    print_all(text, {arguments.data(), arguments.size()});
    frames.push_back({add(*trace, "op", c10::toString(op.operator_name()), text.str()), op});
  }
  const c10::DispatchKey key = keys.highestPriorityTypeId();
  std::string handlers;
  if (key == c10::DispatchKey::Python) {
    std::vector<at::TensorBase> tensors;
    for (const c10::IValue& argument : arguments) {
      collect_tensors(argument, tensors);
    }
    handlers = trace->name_handlers(tensors);
  }
  frames.push_back({add(*trace, "kernel", c10::toString(key), std::move(handlers)), op});
  kernel.callBoxed(op, keys, stack);
}

}  // namespace

void start_trace(NameHandlers name_handlers) {
  const std::lock_guard lock(active_mutex);
  TORCH_CHECK(!active, "trace: another trace is open in this process. End that one first.");
  active = std::make_shared<Trace>();
  active->name_handlers = std::move(name_handlers);
  active->callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback(&begin_call, &end_call)
          .needsInputs(true)
          .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}

void note(std::string kind, std::string name, std::string detail) {
  if (const auto trace = active_trace(); trace && is_followed(*trace)) {
    add(*trace, std::move(kind), std::move(name), std::move(detail));
  }
}

std::vector<TraceEvent> stop_trace() {
  std::shared_ptr<Trace> trace;
  {
    const std::lock_guard lock(active_mutex);
    TORCH_CHECK(active && active->thread == std::this_thread::get_id(),
                "trace: a trace must end on the thread that started it");
    trace = std::exchange(active, nullptr);
  }
  at::removeCallback(trace->callback);
  const std::lock_guard lock(trace->mutex);
  return std::move(trace->events);
}

}  // namespace dtensor_rules::dispatch
