#include "runtime/halos.h"

#include <ATen/ops/cat.h>

#include <vector>

#include "runtime/collectives.h"
#include "runtime/symbols.h"

namespace dtensor_rules {
namespace {

at::Tensor take(const at::Tensor& tensor, int dim, const Interval& part) {
  return tensor.narrow_symint(dim, to_symint(part.begin), to_symint(part.length()));
}

at::Tensor zeros(const at::Tensor& like, int dim, const Size& length) {
  Shape shape = to_shape(like.sym_sizes());
  shape[dim] = length;
  return like.new_zeros_symint(to_symints(shape));
}

// Where a rank's own part lies among its widened one.
Interval middle_of(const Route& route) {
  return {route.own.begin - route.widened.begin, route.own.end - route.widened.begin};
}

// `outer` has the elements before the shard, and then those after it.
at::Tensor surround(const at::Tensor& local, const at::Tensor& outer, const Route& route) {
  const int dim = route.halo.dim;
  const Size before = middle_of(route).begin;
  const Size all = route.widened.length() - route.own.length();
  return at::cat({take(outer, dim, {0, before}), local, take(outer, dim, {before, all})}, dim);
}

at::Tensor extend(const at::Tensor& local, const Route& route, const LocalMesh& mesh) {
  at::Tensor held = local.movedim(route.halo.dim, 0);
  for (const Hop& hop : route.hops) {
    std::vector<at::Tensor> rows{take(held, 0, {0, 0})};
    for (const Interval& part : hop.rows) {
      rows.push_back(take(held, 0, part));
    }
    held = collectives::exchange(at::cat(rows), hop.sent, hop.received, mesh, hop.mesh_dim);
  }
  return surround(local, held.movedim(0, route.halo.dim), route);
}

at::Tensor fold(const at::Tensor& wide, const Route& route, const LocalMesh& mesh) {
  const int dim = route.halo.dim;
  const Interval middle = middle_of(route);
  at::Tensor own = take(wide, dim, middle).clone(at::MemoryFormat::Contiguous);
  at::Tensor held = at::cat({take(wide, dim, {0, middle.begin}),
                             take(wide, dim, {middle.end, route.widened.length()})},
                            dim)
                        .movedim(dim, 0);
  for (size_t i = route.hops.size(); i-- > 0;) {
    const Hop& hop = route.hops[i];
    const at::Tensor back = collectives::exchange(held, hop.received, hop.sent, mesh, hop.mesh_dim);
    held = i == 0 ? own.movedim(dim, 0) : zeros(back, 0, hop.held);
    Size next = 0;
    for (const Interval& part : hop.rows) {
      take(held, 0, part).add_(take(back, 0, {next, next + part.length()}));
      next = next + part.length();
    }
  }
  return own;
}

}  // namespace

at::Tensor move_halo(const at::Tensor& local, const Move& move, const LocalMesh& mesh) {
  const Route& route = *move.route;
  const int dim = route.halo.dim;
  switch (move.kind) {
    case Move::Kind::kExtend:
      return extend(local, route, mesh);
    case Move::Kind::kFold:
      return fold(local, route, mesh);
    case Move::Kind::kNarrow:
      return take(local, dim, route.widened);
    case Move::Kind::kTrim:
      return take(local, dim, middle_of(route));
    default:
      return surround(local, zeros(local, dim, route.widened.length() - route.own.length()), route);
  }
}

}  // namespace dtensor_rules
