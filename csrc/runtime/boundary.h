// The autograd nodes between DTensors and a function's shards.
//
// One node stands for all the operands' entries, and one for each path that leads out. Backward
// runs the adjoint paths, which records nodes again, so higher derivatives need nothing more.
//
// Where ranks do different work, their kernels build different graphs. Each node that leads out
// therefore also has a *link*: an edge that carries no gradient, through every collective of the
// call, to the entry. All ranks then run all these nodes, in one order, and a gradient that a
// rank's kernel did not compute counts as zeros.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "runtime/paths.h"

namespace dtensor_rules {

using Links = torch::autograd::edge_list;
using Paths = std::vector<std::shared_ptr<BoundPath>>;

struct Entered {
  std::vector<at::Tensor> shards;
  torch::autograd::Edge link;  // to the node, if one was recorded
};

// Runs each path on its tensor. A null path leaves that shard undefined.
Entered enter(const std::shared_ptr<const Paths>& paths, std::span<const Sharded> tensors);

// Runs a path that leads out. With links, the result needs a gradient whether `local` does or not.
at::Tensor leave(const std::shared_ptr<BoundPath>& path, const at::Tensor& local,
                 const Links& links, const Shape* strides = nullptr);

// Gives `target`, which was written to through the shard `local`, the history of that shard.
// Without `declared`, other ranks may not have written, so backward must send nothing.
void adopt_history(const std::shared_ptr<BoundPath>& write_back, const at::Tensor& target,
                   const at::Tensor& local, const Links& links, bool declared);

bool is_differentiable(const at::Tensor& tensor);
// Whether this thread is inside the forward of an autograd.Function.
bool runs_function_forward();
// Whether `node` is the backward of one, written in Python or in C++.
bool is_custom_function(const torch::autograd::Node& node);

// torch holds nodes by shared_ptr before 2.13, and by intrusive_ptr from then on.
template <typename Type, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  using Pointer = decltype(torch::autograd::Edge::function);
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Type>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Type>(std::forward<Arguments>(arguments)...);
  }
}

// A node whose last input is the end of links. When backward itself is recorded, what travels along
// a link is a token, whose history leads to the nodes that backward has recorded so far.
class LinkedNode : public torch::autograd::Node {
 public:
  using Node::Node;

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& args) const override;
  torch::autograd::variable_list apply_with_saved(
      const torch::autograd::variable_list& gradients,
      torch::dynamo::autograd::SwapSavedVariables& saved) override;

  // Call it after the other inputs have been added, and after the collectives that the node stands
  // for. `earlier` are the links that lead on from it.
  torch::autograd::Edge add_link_input(const Links& earlier);

 protected:
  // The links for a node that this one's backward records.
  Links links_in_backward(const at::Tensor& token);
  // Undefined if `link` is not valid.
  static at::Tensor token_for(const torch::autograd::Edge& link);

  // Checkpointing recomputes when a saved tensor is first needed, and only up to the last one
  // saved. So that all ranks repeat the same collectives, whatever their kernels saved, a call
  // saves one after each of its own, and its backward starts by asking for the first.
  struct Bookmark;
  void take_bookmark(const Links& links);
  void open_bookmark();

 private:
  std::shared_ptr<Bookmark> bookmark_;
  std::optional<uint32_t> link_input_;
  mutable at::Tensor address_;  // of this node, for compiled autograd
};

}  // namespace dtensor_rules
