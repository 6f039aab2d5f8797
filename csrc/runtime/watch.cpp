#include "runtime/watch.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/utils/schema_info.h>

#include <algorithm>
#include <string_view>

#include "runtime/collectives.h"

namespace dtensor_rules {
namespace {

constexpr size_t kMaxFlagValues = 256;

thread_local int64_t draws = 0;
thread_local int64_t messages = 0;
thread_local std::vector<at::Tensor>* writes = nullptr;

class Unseen {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::python_ks |
                                            c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

at::Tensor bytes_of(const at::Tensor& tensor) {
  // The new axis has a stride of one even if the tensor has a single element.
  return tensor.resolve_conj().resolve_neg().contiguous().unsqueeze(-1).view(at::kByte);
}

// aten tags dropout and attention as random, and has batch_norm write, even where these arguments
// switch that off.
bool is_switched_off(const c10::FunctionSchema& schema, c10::ArrayRef<const c10::IValue> inputs) {
  for (size_t i = 0; i < inputs.size() && i < schema.arguments().size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    const c10::IValue& value = inputs[i];
    if (((name == "p" || name == "dropout_p" || name == "dropout") && value.isDouble() &&
         value.toDouble() == 0) ||
        ((name == "train" || name == "training") && value.isBool() && !value.toBool())) {
      return true;
    }
  }
  return false;
}

// SchemaInfo knows the ops whose schemas keep quiet about a write, such as batch_norm.
void note_writes(const c10::FunctionSchema& schema, c10::ArrayRef<const c10::IValue> inputs) {
  torch::utils::SchemaInfo info(schema);
  const size_t count = std::min(inputs.size(), schema.arguments().size());
  for (size_t i = 0; i < count; ++i) {
    if (inputs[i].isBool()) {
      info.addArgumentValue(schema.arguments()[i].name(), inputs[i]);
    }
  }
  for (size_t i = 0; i < count; ++i) {
    if (inputs[i].isTensor() && inputs[i].toTensor().defined() &&
        info.is_mutable({c10::SchemaArgType::input, i})) {
      writes->push_back(inputs[i].toTensor());
    }
  }
}

std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& record) {
  const std::optional<c10::OperatorName> name = record.operator_name();
  if (!name) {
    return nullptr;
  }
  const std::string_view space = name->getNamespace().value_or("");
  if ((space.find("c10d") != std::string_view::npos || space == "_dtensor" ||
       space == "symm_mem") &&
      !collectives::is_running()) {
    ++messages;
  }
  const auto op = c10::Dispatcher::singleton().findSchema(*name);
  if (op && op->hasTag(at::Tag::nondeterministic_seeded) &&
      !is_switched_off(op->schema(), record.inputs())) {
    ++draws;
  }
  if (op && writes != nullptr && !op->hasTag(at::Tag::inplace_view) &&
      !is_switched_off(op->schema(), record.inputs())) {
    note_writes(op->schema(), record.inputs());
  }
  return nullptr;
}

}  // namespace

void AuditSchedule::note_pass(uint64_t flags, bool audited) {
  ++passed_;
  if (audited) {
    if (flags_.size() == kMaxFlagValues) {
      flags_.clear();
    }
    flags_.insert(flags);
  }
}

Snapshot::Snapshot(const at::Tensor& shard) {
  if (is_ordinary(shard) && !shard.is_meta() && shard.layout() == at::kStrided &&
      shard.numel() > 0) {
    const Unseen unseen;
    shard_ = shard.variable_data();
    // An expanded dim holds one element, however long it is.
    for (int64_t dim = 0; dim < shard_.dim(); ++dim) {
      shard_ = shard_.stride(dim) == 0 ? shard_.narrow(dim, 0, 1) : shard_;
    }
    copy_ = shard_.clone(at::MemoryFormat::Contiguous);
  }
}

bool Snapshot::differs() const {
  const Unseen unseen;
  return copy_.defined() && !bytes_of(shard_).equal(bytes_of(copy_));
}

void Snapshot::restore() const {
  if (differs()) {
    const Unseen unseen;
    shard_.copy_(copy_);
  }
}

OpWatch::OpWatch(bool notes_writes)
    : handle_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(&observe).needsInputs(true).scopes(
              {at::RecordScope::FUNCTION}))),
      draws_(draws),
      messages_(messages) {
  writes = notes_writes ? &written_ : writes;
}

OpWatch::~OpWatch() {
  at::removeCallback(handle_);
  writes = writes == &written_ ? nullptr : writes;
}

bool OpWatch::saw_draw() const {
  return draws != draws_;
}

bool OpWatch::saw_communication() const {
  return messages != messages_;
}

std::vector<uint32_t> beside_functions(const at::Tensor& tensor,
                                       const torch::autograd::Node* entry) {
  std::vector<uint32_t> inputs;
  std::vector<const torch::autograd::Node*> stack{tensor.grad_fn().get()};
  ska::flat_hash_set<const torch::autograd::Node*> seen{nullptr, entry};
  bool met_function = false;
  while (!stack.empty()) {
    const torch::autograd::Node* node = stack.back();
    stack.pop_back();
    if (!seen.insert(node).second) {
      continue;
    }
    if (is_custom_function(*node)) {
      met_function = true;
      continue;
    }
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      if (edge.function.get() == entry) {
        inputs.push_back(edge.input_nr);
      }
      stack.push_back(edge.function.get());
    }
  }
  return met_function ? inputs : std::vector<uint32_t>();
}

at::Tensor with_versions(const at::Tensor& tensor) {
  if (!tensor.is_inference() || !is_ordinary(tensor) || tensor.layout() != at::kStrided ||
      tensor.is_quantized()) {
    return tensor;
  }
  const c10::InferenceMode normal(false);
  at::Tensor made = at::detail::make_tensor<at::TensorImpl>(c10::Storage(tensor.storage()),
                                                            tensor.key_set(), tensor.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return made;
}

}  // namespace dtensor_rules
