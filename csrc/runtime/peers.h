#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "runtime/boundary.h"

namespace dtensor_rules {

// The collectives of a carry, and those that a collective function gets through `shard`. Each
// rank's gradient of a value that all ranks share is one term of a sum, so the backward of each is
// its adjoint.
class Peers {
 public:
  // Below autograd, nothing is `differentiable`.
  Peers(std::shared_ptr<LocalMesh> mesh, bool differentiable, Links links)
      : mesh_(std::move(mesh)),
        differentiable_(differentiable),
        linked_(!links.empty()),
        links_(std::move(links)) {}

  at::Tensor all_reduce(const at::Tensor& tensor, Pending op, int mesh_dim);
  // The tensors of all ranks, along a new first dim.
  at::Tensor all_gather(const at::Tensor& tensor, int mesh_dim);
  at::Tensor reduce_scatter(const at::Tensor& stacked, int mesh_dim);
  // As collectives::exchange.
  at::Tensor exchange(const at::Tensor& rows, const Shape& sent, const Shape& received,
                      int mesh_dim);

  // The end of the chain. A Function's context may keep this object, which must not keep its node.
  Links take_links() { return std::exchange(links_, {}); }

  // A bit for each mesh dim along which something was sent: at all; from inside an
  // autograd.Function, which brings its own backward; and with a gradient that this class computes.
  uint32_t used = 0;
  uint32_t used_in_function = 0;
  uint32_t used_with_gradient = 0;
  uint32_t assumed_whole = 0;  // those where the call took that for `backward whole`

 private:
  using Adjoint = std::function<at::Tensor(Peers&, const at::Tensor&)>;

  [[nodiscard]] bool records(const at::Tensor& tensor, int mesh_dim);
  at::Tensor record(const at::Tensor& tensor, const at::Tensor& result, Adjoint adjoint);

  std::shared_ptr<LocalMesh> mesh_;
  bool differentiable_;
  bool linked_;
  Links links_;
};

}  // namespace dtensor_rules
