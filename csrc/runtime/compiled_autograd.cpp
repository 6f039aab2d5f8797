// Under compiled autograd, our nodes run as they do in eager mode, behind a graph break. The graph
// is cached, so it gets the node's address as an input. The root of the backward pass keeps the
// node alive.

#include <ATen/EmptyTensor.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "runtime/boundary.h"

namespace dtensor_rules {

using torch::autograd::variable_list;

void LinkedNode::compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const {
  if (!address_.defined()) {
    address_ = at::detail::empty_cpu({}, at::kLong);
    *address_.mutable_data_ptr<int64_t>() = reinterpret_cast<intptr_t>(this);
  }
  args.collect(address_);
}

variable_list LinkedNode::apply_with_saved(const variable_list& gradients,
                                           torch::dynamo::autograd::SwapSavedVariables& saved) {
  namespace compiled = torch::dynamo::autograd;
  const auto run = [](const variable_list& arrived, const std::vector<c10::IValue>& arguments) {
    auto* node = reinterpret_cast<LinkedNode*>(arguments[0].toTensor().item<int64_t>());
    variable_list results = node->apply(variable_list(arrived));
    // The graph adds up what arrives where links meet, and cannot add undefined tensors.
    for (size_t i = 0; i < results.size(); ++i) {
      const torch::autograd::Edge& edge = node->next_edge(i);
      const auto* next = dynamic_cast<const LinkedNode*>(edge.function.get());
      if (!results[i].defined() && next != nullptr && next->link_input_ == edge.input_nr) {
        results[i] = next->input_metadata(edge.input_nr).zeros_like();
      }
    }
    return results;
  };
  const auto& compiler = compiled::getPyCompilerInterface();
  const std::string function =
      compiler->bind_function(saved.get_py_compiler(), name(), run, {at::TensorType::get()},
                              /*is_custom_function=*/true, /*is_traceable=*/false);
  saved.before(address_);
  variable_list results = compiler->call_function(
      saved.get_py_compiler(), "apply_functional", function, gradients, {address_},
      compiled::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
          compiled::get_input_metadata(next_edges())));
  saved.after(address_);
  return results;
}

}  // namespace dtensor_rules
