#include "runtime/boundary.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>
#include <string_view>

#include "runtime/collectives.h"

namespace dtensor_rules {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::variable_list;
using torch::autograd::impl::gradient_edge;

at::Tensor new_token() {
  at::Tensor token = at::detail::empty_cpu({}, at::kFloat);
  *token.mutable_data_ptr<float>() = 0;
  return token;
}

// Runs a node's backward under the host's lock, and puts the op's name in front of its errors.
template <typename Work>
void run_backward(const Site& site, const Work& work) {
  host->with_lock([&] { naming(site.name, work); });
}

class EntryBackward final : public LinkedNode {
 public:
  EntryBackward(std::shared_ptr<const Paths> paths, edge_list&& edges)
      : LinkedNode(std::move(edges)), paths_(std::move(paths)) {}

  [[nodiscard]] std::string name() const override { return "UnwrapBackward"; }

  variable_list apply(variable_list&& gradients) override {
    variable_list results(num_outputs());
    const auto first = std::ranges::find_if(*paths_, [](const auto& path) { return !!path; });
    run_backward((*first)->site(), [&] {
      const Links links = links_in_backward(gradients.back());
      for (size_t i = 0; i < results.size(); ++i) {
        if (task_should_compute_output(i)) {
          results[i] = send_back(i, std::move(gradients[i]), links);
        }
      }
    });
    return results;
  }

 private:
  at::Tensor send_back(size_t i, at::Tensor gradient, const Links& links) {
    BoundPath& path = *(*paths_)[i];
    const bool divided = path.path().redistribution().place.divided != 0;
    if (!gradient.defined() && !divided) {
      return {};
    }
    if (!gradient.defined()) {
      gradient = input_metadata(i).zeros_like();
    } else if (gradient.layout() != at::kStrided) {
      gradient = gradient.to_dense();
    }
    const std::shared_ptr<BoundPath> adjoint = path.adjoint(nullptr);
    // A leaf takes a new DTensor for its `.grad` as it is, so nobody else may hold the shard.
    if (!adjoint->moves() && is_ordinary(gradient) && gradient.use_count() > 1 &&
        dynamic_cast<torch::autograd::AccumulateGrad*>(next_edge(i).function.get()) != nullptr) {
      gradient = gradient.clone(at::MemoryFormat::Contiguous);
    }
    return leave(adjoint, gradient, divided ? links : Links());
  }

  std::shared_ptr<const Paths> paths_;
};

// Its edges lead to what a write replaced, to the shard, and along the links.
class ExitBackward final : public LinkedNode {
 public:
  ExitBackward(std::shared_ptr<BoundPath> path, Edge replaced, const at::Tensor& local,
               const Links& links, bool may_send)
      : LinkedNode(edges(std::move(replaced), local, links)),
        path_(std::move(path)),
        may_send_(may_send) {
    take_bookmark(links);
  }

  [[nodiscard]] std::string name() const override { return "WrapBackward"; }

  variable_list apply(variable_list&& gradients) override {
    variable_list results(num_outputs());
    open_bookmark();
    if (!gradients[0].defined()) {
      return results;
    }
    // Autograd drops the gradient of a view's whole base if that of the view is undefined.
    if (next_edge(0).is_valid()) {
      results[0] = at::zeros_like(gradients[0]);
    }
    run_backward(path_->site(), [&] {
      const Sharded arrival = host->unwrap(gradients[0]);
      if (const LocalMesh& mesh = *path_->site().mesh; mesh.witnesses_gradients) {
        collectives::show_witness(arrival.local, mesh);
      }
      const std::shared_ptr<BoundPath> adjoint = path_->adjoint(arrival.distribution.get());
      if (!may_send_ && adjoint->path().redistribution().communicates()) {
        throw ShardingError(concat("the gradient of ", path_->path().label,
                                   " must be sent to the ranks that wrote to it, and the others "
                                   "know of no write. Name it in wrap(..., mutates=[...])."));
      }
      if (!c10::GradMode::is_enabled()) {
        // The shard itself, so that the entry can tell that it has another holder.
        const bool stays = adjoint->path().steps.size() == 2 && !adjoint->moves();
        results[1] = stays ? arrival.local : adjoint->enter(arrival);
        return;
      }
      Entered entered = enter(std::make_shared<Paths>(1, adjoint), {&arrival, 1});
      results[1] = std::move(entered.shards[0]);
      std::generate(results.begin() + 2, results.end(), [&] { return token_for(entered.link); });
    });
    return results;
  }

 private:
  static edge_list edges(Edge replaced, const at::Tensor& local, const Links& links) {
    edge_list all;
    all.reserve(2 + links.size());
    all.push_back(std::move(replaced));
    all.push_back(gradient_edge(local));
    all.insert(all.end(), links.begin(), links.end());
    return all;
  }

  std::shared_ptr<BoundPath> path_;
  bool may_send_;
};

}  // namespace

bool is_differentiable(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

// Only that and inference mode switch forward-mode AD off.
bool runs_function_forward() {
  return !c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
         !c10::InferenceMode::is_enabled();
}

// The first type is not known outside libtorch_python, and the second is a template.
bool is_custom_function(const torch::autograd::Node& node) {
  const std::string_view type = typeid(node).name();
  return type.find("PyNode") != std::string_view::npos ||
         type.find("CppNode") != std::string_view::npos;
}

struct LinkedNode::Bookmark {
  torch::autograd::SavedVariable saved{new_token(), /*is_output=*/false};
  int opened_by = -1;  // a backward pass may ask only once
};

void LinkedNode::take_bookmark(const Links& links) {
  if (!links.empty()) {
    bookmark_ = static_cast<LinkedNode*>(links[0].function.get())->bookmark_;
  }
}

void LinkedNode::open_bookmark() {
  const int pass = torch::autograd::get_current_graph_task_id();
  if (bookmark_ && std::exchange(bookmark_->opened_by, pass) != pass) {
    bookmark_->saved.unpack();
  }
}

Edge LinkedNode::add_link_input(const Links& earlier) {
  if (at::SavedTensorDefaultHooks::get_hooks()) {
    bookmark_ = std::make_shared<Bookmark>();
  }
  take_bookmark(earlier);
  static const auto* const like = new at::Tensor(new_token());
  const uint32_t input = add_input_metadata(*like);
  link_input_ = input;
  return {getptr(), input};
}

Links LinkedNode::links_in_backward(const at::Tensor& token) {
  Links links;
  if (c10::GradMode::is_enabled()) {
    links.emplace_back(getptr(), num_inputs() - 1);
    if (token.defined() && token.requires_grad()) {
      links.push_back(gradient_edge(token));
    }
  }
  return links;
}

at::Tensor LinkedNode::token_for(const Edge& link) {
  if (!link.is_valid()) {
    return {};
  }
  at::Tensor token = new_token();
  torch::autograd::impl::set_gradient_edge(token, link);
  return token;
}

Entered enter(const std::shared_ptr<const Paths>& paths, std::span<const Sharded> tensors) {
  Entered entered;
  entered.shards.resize(tensors.size());
  edge_list edges(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if ((*paths)[i]) {
      entered.shards[i] = (*paths)[i]->enter(tensors[i]);
      edges[i] = c10::GradMode::is_enabled() ? gradient_edge(tensors[i].tensor) : Edge();
    }
  }
  if (std::ranges::any_of(edges, &Edge::is_valid)) {
    const auto node = make_node<EntryBackward>(paths, std::move(edges));
    for (size_t i = 0; i < tensors.size(); ++i) {
      torch::autograd::set_history(node->next_edge(i).is_valid() ? entered.shards[i] : at::Tensor(),
                                   node);
    }
    entered.link = node->add_link_input({});
  }
  return entered;
}

at::Tensor leave(const std::shared_ptr<BoundPath>& path, const at::Tensor& local,
                 const Links& links, const Shape* strides) {
  at::Tensor result = path->leave(local, nullptr, strides);
  if (c10::GradMode::is_enabled() &&
      (local.requires_grad() || (!links.empty() && is_differentiable(local)))) {
    result = result.is_same(local) ? alias(local, local) : result;
    torch::autograd::set_history(result, make_node<ExitBackward>(path, Edge(), local, links, true));
  }
  return result;
}

void adopt_history(const std::shared_ptr<BoundPath>& write_back, const at::Tensor& target,
                   const at::Tensor& local, const Links& links, bool declared) {
  torch::autograd::check_inplace(target, /*requires_grad=*/true);
  const Edge replaced = target.is_view() ? gradient_edge(target) : Edge();
  const auto node = make_node<ExitBackward>(write_back, replaced, local, links, declared);
  const uint32_t input = node->add_input_metadata(target);
  torch::autograd::impl::rebase_history(target, {node, input});
}

}  // namespace dtensor_rules
