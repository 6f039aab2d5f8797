#include "runtime/peers.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

#include "runtime/collectives.h"

namespace dtensor_rules {
namespace {

using torch::autograd::variable_list;

// Whether a backward pass that records is running a forward pass again, not building a higher
// order.
bool is_recomputing() {
  const auto node = torch::autograd::get_current_node();
  return node && (!torch::autograd::get_current_graph_task_keep_graph() ||
                  node->name().find("Checkpoint") != std::string::npos);
}

class CollectiveBackward final : public LinkedNode {
 public:
  CollectiveBackward(std::shared_ptr<LocalMesh> mesh,
                     std::function<at::Tensor(Peers&, const at::Tensor&)> adjoint, Links&& edges)
      : LinkedNode(std::move(edges)), mesh_(std::move(mesh)), adjoint_(std::move(adjoint)) {}

  [[nodiscard]] std::string name() const override { return "CollectiveBackward"; }

  variable_list apply(variable_list&& gradients) override {
    variable_list results(num_outputs());
    host->with_lock([&] {
      Peers peers(mesh_, /*differentiable=*/true, links_in_backward(gradients[1]));
      results[0] =
          adjoint_(peers, gradients[0].defined() ? gradients[0] : input_metadata(0).zeros_like());
      const Links links = peers.take_links();
      for (size_t i = 1; i < results.size() && !links.empty(); ++i) {
        results[i] = token_for(links[0]);
      }
    });
    return results;
  }

 private:
  std::shared_ptr<LocalMesh> mesh_;
  std::function<at::Tensor(Peers&, const at::Tensor&)> adjoint_;
};

template <typename Send>
at::Tensor untracked(const at::Tensor& tensor, const Send& send) {
  const at::Tensor plain = tensor.requires_grad() ? tensor.detach() : tensor;
  const at::AutoDispatchBelowADInplaceOrView guard;
  return send(plain);
}

}  // namespace

// In a call that needs gradients, another rank's tensor may need one even if this rank's does not.
bool Peers::records(const at::Tensor& tensor, int mesh_dim) {
  const uint32_t bit = 1U << mesh_dim;
  used |= bit;
  used_in_function |= runs_function_forward() ? bit : 0;
  const bool enabled = differentiable_ && c10::GradMode::is_enabled();
  if ((assumed_whole & bit) != 0 && enabled && tensor.requires_grad() && is_recomputing()) {
    throw ShardingError(
        "shard is used in an autograd.Function that runs again in backward, such as a reentrant "
        "checkpoint. Add '; backward term' to the rule, or pass use_reentrant=False.");
  }
  used_with_gradient |= enabled && tensor.requires_grad() ? bit : 0;
  return enabled && (tensor.requires_grad() || (linked_ && is_differentiable(tensor)));
}

at::Tensor Peers::record(const at::Tensor& tensor, const at::Tensor& result, Adjoint adjoint) {
  Links edges{torch::autograd::impl::gradient_edge(tensor)};
  edges.insert(edges.end(), links_.begin(), links_.end());
  const auto node = make_node<CollectiveBackward>(mesh_, std::move(adjoint), std::move(edges));
  torch::autograd::set_history(result, node);
  const torch::autograd::Edge link = node->add_link_input(links_);
  if (!links_.empty()) {
    links_ = {link};
  }
  return result;
}

at::Tensor Peers::all_reduce(const at::Tensor& tensor, Pending op, int mesh_dim) {
  at::Tensor result = untracked(tensor, [&](const at::Tensor& plain) {
    return collectives::all_reduce(plain, op, *mesh_, mesh_dim);
  });
  if (!records(tensor, mesh_dim)) {
    return result;
  }
  if (op == Pending::kSum || op == Pending::kAverage) {
    return record(tensor, result, [op, mesh_dim](Peers& peers, const at::Tensor& gradient) {
      return peers.all_reduce(gradient, op, mesh_dim);
    });
  }
  // The ranks that hold the extreme value share its gradient.
  const at::Tensor won = tensor.eq(result).to(tensor.scalar_type());
  return record(tensor, result, [won, mesh_dim](Peers& peers, const at::Tensor& gradient) {
    const at::Tensor sums = peers.all_reduce(at::stack({gradient, won}), Pending::kSum, mesh_dim);
    return sums.select(0, 0).mul(won).div(sums.select(0, 1));
  });
}

at::Tensor Peers::all_gather(const at::Tensor& tensor, int mesh_dim) {
  at::Tensor result = untracked(tensor, [&](const at::Tensor& plain) {
    return collectives::all_gather(plain, *mesh_, mesh_dim);
  });
  if (!records(tensor, mesh_dim)) {
    return result;
  }
  return record(tensor, result, [mesh_dim](Peers& peers, const at::Tensor& gradient) {
    return peers.reduce_scatter(gradient, mesh_dim);
  });
}

at::Tensor Peers::exchange(const at::Tensor& rows, const Shape& sent, const Shape& received,
                           int mesh_dim) {
  at::Tensor result = untracked(rows, [&](const at::Tensor& plain) {
    return collectives::exchange(plain, sent, received, *mesh_, mesh_dim);
  });
  if (!records(rows, mesh_dim)) {
    return result;
  }
  return record(rows, result, [sent, received, mesh_dim](Peers& peers, const at::Tensor& gradient) {
    return peers.exchange(gradient, /*sent=*/received, /*received=*/sent, mesh_dim);
  });
}

at::Tensor Peers::reduce_scatter(const at::Tensor& stacked, int mesh_dim) {
  at::Tensor result = untracked(stacked, [&](const at::Tensor& plain) {
    return collectives::reduce_scatter(plain, Pending::kSum, *mesh_, mesh_dim);
  });
  if (!records(stacked, mesh_dim)) {
    return result;
  }
  return record(stacked, result, [mesh_dim](Peers& peers, const at::Tensor& gradient) {
    return peers.all_gather(gradient, mesh_dim);
  });
}

}  // namespace dtensor_rules
