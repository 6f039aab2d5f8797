#include "dispatch/table.h"

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>
#include <utility>

#include "dispatch/amend.h"

namespace dtensor_rules::dispatch {
namespace {
struct EntryAccess;
}  // namespace
}  // namespace dtensor_rules::dispatch

// OperatorHandle keeps its entry from everyone but the specialisations of this template.
template <>
class c10::TypedOperatorHandle<dtensor_rules::dispatch::EntryAccess> final {
 public:
  static impl::OperatorEntry& of(const OperatorHandle& op) { return op.operatorDef_->op; }
};

namespace dtensor_rules::dispatch {
namespace {

using Entry = c10::TypedOperatorHandle<EntryAccess>;

bool same_types(const std::vector<c10::Argument>& a, const std::vector<c10::Argument>& b) {
  return std::ranges::equal(
      a, b, [](const c10::Argument& x, const c10::Argument& y) { return *x.type() == *y.type(); });
}

}  // namespace

const std::vector<c10::DispatchKey>& runtime_keys() {
  static const auto keys = [] {
    std::vector<c10::DispatchKey> all{c10::DispatchKey::Undefined};
    for (c10::DispatchKey key : c10::DispatchKeySet(c10::DispatchKeySet::FULL)) {
      all.push_back(key);
    }
    return all;
  }();
  return keys;
}

c10::KernelFunction* table_entry(const c10::OperatorHandle& op, c10::DispatchKey key) {
  if (!op.hasComputedKernelForDispatchKey(key)) {
    return nullptr;
  }
  return &const_cast<c10::KernelFunction&>(Entry::of(op).lookup(c10::DispatchKeySet(key)));
}

void recompute_table(const std::string& name, const std::string& overload) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(name.c_str(), overload.c_str());
  for (const c10::DispatchKey key : runtime_keys()) {
    Entry::of(op).updateFallback(dispatcher, key);
  }
}

void replace_schema(const std::string& text) {
  c10::FunctionSchema schema = torch::jit::parseSchema(text);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(schema.name().c_str(),
                                                                 schema.overload_name().c_str());
  TORCH_CHECK(same_types(schema.arguments(), op.schema().arguments()) &&
                  same_types(schema.returns(), op.schema().returns()),
              "the kernels of ", op.schema(), " cannot serve ", schema);
  schema.setAliasAnalysis(op.schema().aliasAnalysis());
  const_cast<c10::FunctionSchema&>(op.schema()) = std::move(schema);
}

}  // namespace dtensor_rules::dispatch
