#include "runtime/paths.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/chunks.h"
#include "runtime/collectives.h"
#include "runtime/halos.h"
#include "runtime/symbols.h"

namespace dtensor_rules {
namespace {

// Rank 0 keeps the value. Dividing it instead would round, and turn integers into floats.
at::Tensor to_partial(const at::Tensor& local, Pending op, int64_t rank) {
  if (op == Pending::kForeign) {
    throw ShardingError(
        "a mutated tensor has a Partial placement that only DTensor can make. Redistribute it to "
        "Replicate first.");
  }
  if (rank == 0 || (op != Pending::kSum && op != Pending::kProduct)) {
    return local;
  }
  return op == Pending::kSum ? at::zeros_like(local) : at::ones_like(local);
}

at::Tensor recut(const at::Tensor& local, const Move& move, const LocalMesh& mesh) {
  const int64_t ranks = mesh.mesh[move.mesh_dim];
  const auto rows = [&](int64_t from, int64_t to) {
    return overlap(part_of(move.undone, move.joined_length, ranks, from),
                   part_of(move.made, move.joined_length, ranks, to));
  };
  Shape sent;
  Shape received;
  for (int64_t peer = 0; peer < ranks; ++peer) {
    sent.push_back(rows(mesh.coordinate[move.mesh_dim], peer));
    received.push_back(rows(peer, mesh.coordinate[move.mesh_dim]));
  }
  return collectives::exchange(local.movedim(move.made.dim, 0), sent, received, mesh, move.mesh_dim)
      .movedim(0, move.made.dim);
}

at::Tensor run_move(at::Tensor local, const Move& move, const LocalMesh& mesh) {
  using Kind = Move::Kind;
  if (move.route) {
    return move_halo(local, move, mesh);
  }
  const int64_t ranks = mesh.mesh[move.mesh_dim];
  const int64_t rank = mesh.coordinate[move.mesh_dim];
  switch (move.kind) {
    case Kind::kSlice:
      return chunks::take(local, move.made, ranks, rank);
    case Kind::kToPartial:
      return to_partial(local, move.pending, rank);
    case Kind::kSelect:
      return chunks::take(local, {move.made.dim}, move.made.pieces,
                          rank * move.made.pieces / ranks);
    case Kind::kPad: {
      std::vector<at::Tensor> parts(move.made.pieces, at::zeros_like(local));
      parts[rank * move.made.pieces / ranks] = local;
      return at::cat(parts, move.made.dim);
    }
    case Kind::kAllReduce:
      return collectives::all_reduce(local, move.pending, mesh, move.mesh_dim);
    case Kind::kAllGather:
      local = chunks::pad(local, move.joined_length, move.undone, ranks);
      local = collectives::all_gather(local, mesh, move.mesh_dim);
      return chunks::join(local, move.joined_length, move.undone, ranks);
    case Kind::kEmbed: {
      local = chunks::pad(local, move.joined_length, move.undone, ranks);
      std::vector<at::Tensor> parts(ranks, at::zeros_like(local));
      parts[rank] = local;
      return chunks::join(at::stack(parts), move.joined_length, move.undone, ranks);
    }
    default:
      break;
  }
  if (move.kind == Kind::kAllToAll && move.made.dim == move.undone.dim) {
    return recut(local, move, mesh);
  }
  const Size length = to_size(local.sym_size(move.made.dim));
  if (move.kind == Kind::kReduceScatter) {
    local = chunks::stack(local, move.made, ranks);
    local = collectives::reduce_scatter(local, move.pending, mesh, move.mesh_dim);
  } else {
    local =
        chunks::stack(chunks::pad(local, move.joined_length, move.undone, ranks), move.made, ranks);
    local = collectives::all_to_all(local, mesh, move.mesh_dim);
    local = chunks::join(local, move.joined_length, move.undone, ranks);
  }
  return chunks::unpad(local, length, move.made, ranks, rank);
}

Shape dense_strides(const Shape& shape, std::vector<int64_t> order) {
  if (order.empty()) {
    order.resize(shape.size());
    std::iota(order.begin(), order.end(), 0);
  }
  std::ranges::reverse(order);
  Shape strides(shape.size());
  Size step = 1;
  for (const int64_t dim : order) {
    strides[dim] = step;
    step = step * max(shape[dim], 1);
  }
  return strides;
}

// A compiled graph takes a result's global strides from its shard if the trace found them equal,
// and kernels give any strides to an empty tensor, or to a dim of size 1.
at::Tensor with_pinned_strides(const at::Tensor& local) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const c10::SymIntArrayRef sizes = local.sym_sizes();
  if (example(local.sym_numel()) == 0) {
    return local.as_strided_symint(sizes, local.sym_strides());
  }
  const auto is_known = [](const c10::SymInt& size) { return to_size(size).example().has_value(); };
  const auto is_one = [](const c10::SymInt& size) { return size.maybe_as_int() == 1; };
  const bool loose = std::ranges::all_of(sizes, is_known) && std::ranges::any_of(sizes, is_one) &&
                     local.is_contiguous_or_false();
  return loose ? local.squeeze().view_symint(sizes) : local;
}

// `local` without gaps, and with its dims in that order in memory.
at::Tensor make_dense(const at::Tensor& local, const std::vector<int64_t>& order) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const at::Tensor ordered = order.empty() ? local : local.permute(order);
  if (ordered.is_contiguous_or_false()) {
    return local;
  }
  const at::Tensor dense = ordered.clone(at::MemoryFormat::Contiguous);
  std::vector<int64_t> inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    inverse[order[i]] = i;
  }
  return order.empty() ? dense : dense.permute(inverse);
}

}  // namespace

Layout Submesh::extended(const Layout& layout) const {
  Layout found{layout.cuts};
  for (Cut& cut : found.cuts) {
    cut.mesh_dim = mesh_dims[cut.mesh_dim];
  }
  for (size_t own = 0; own < mesh_dims.size(); ++own) {
    found.pending[mesh_dims[own]] = layout.pending[own];
  }
  return found;
}

Layout Submesh::restricted(const Layout& layout) const {
  Layout found{layout.cuts};
  for (Cut& cut : found.cuts) {
    cut.mesh_dim = static_cast<int>(std::ranges::find(mesh_dims, cut.mesh_dim) - mesh_dims.begin());
  }
  for (size_t own = 0; own < mesh_dims.size(); ++own) {
    found.pending[own] = layout.pending[mesh_dims[own]];
  }
  return found;
}

// One run of a path. `value` is a shard between Unwrap and Wrap.
struct BoundPath::Run {
  BoundPath& bound;
  const Sharded* outside;
  const Shape* strides;
  at::Tensor value;

  void operator()(const Unwrap& /*step*/) {
    const Shape& due = bound.shard_shape_;
    if (bound.moves_ && is_ordinary(outside->local) &&
        to_shape(outside->local.sym_sizes()) != due) {
      throw ShardingError(concat(
          bound.path_.label, " has shape ", bound.path_.shape, ", so this rank's shard should be ",
          due, ", but it is ", to_shape(outside->local.sym_sizes()),
          ". For uneven shards, pass shape= and stride= to DTensor.from_local."));
    }
    const bool fresh = bound.moves_ && !outside->local.requires_grad();
    value = fresh ? outside->local : alias(outside->local, outside->tensor);
  }

  // A shard that has moved is contiguous, aligned, and shares no memory with the one before.
  void operator()(const Redistribute& step) {
    if (step.moves.empty()) {
      return;
    }
    const LocalMesh& mesh = *bound.site_->mesh;
    if (host->strict && step.communicates()) {
      const Layout& from = step.inward ? step.outside.layout : step.place.layout;
      const Layout& to = step.inward ? step.place.layout : step.outside.layout;
      forbid_in_strict_mode(concat(bound.path_.label, " would move from ",
                                   to_string(from, mesh.mesh), " to ", to_string(to, mesh.mesh)));
    }
    const at::AutoDispatchBelowADInplaceOrView untracked;
    for (const Move& move : step.moves) {
      value = move.kind == Move::Kind::kAllReduce && move.pending == Pending::kForeign
                  ? host->reduce_foreign(*outside->distribution, value, move.mesh_dim)
                  : run_move(value, move, mesh);
    }
    value = step.moves.back().communicates() ? value.contiguous()
                                             : value.clone(at::MemoryFormat::Contiguous);
    // A contiguous tensor may have any stride on a dim of size 1, but kernels read those too.
    if (is_ordinary(value) && !host->is_traced(value) && std::ranges::count(value.sizes(), 1) > 0) {
      value = value.as_strided(value.sizes(), c10::contiguous_strides(value.sizes()));
    }
  }

  void operator()(const Scale& step) {
    if (!value.is_floating_point() && !value.is_complex()) {
      throw ShardingError(concat(bound.path_.label,
                                 " holds integers, and rounded means of shards do not make up the "
                                 "mean. Return a float, or keep the averaged dims whole with _."));
    }
    // Where an empty dim is averaged over, each rank's mean is NaN already.
    const c10::SymFloat share = to_symint(step.share);
    const c10::SymFloat total = to_symint(max(step.total, 1));
    const at::AutoDispatchBelowADInplaceOrView untracked;
    value = value.mul(at::Scalar(share / total));
  }

  void operator()(const Wrap& step) {
    if (strides == nullptr && bound.site_->mesh->witness) {
      value = collectives::after_witness(value, *bound.site_->mesh);
    }
    if (step.to.plain) {
      return;
    }
    if (strides == nullptr && !(step.dim_order.empty() && value.is_contiguous_or_false())) {
      value = make_dense(value, step.dim_order);
    }
    if (strides == nullptr && host->is_traced(value)) {
      value = with_pinned_strides(value);
    }
    const Handle spec = strides == nullptr ? dense_spec(step) : make_spec(step, *strides);
    const at::Tensor local = std::exchange(value, host->wrap(value, spec));
    count_versions_with(value, local);
  }

  void operator()(const WriteBack& /*step*/) {
    value = collectives::after_witness(value, *bound.site_->mesh);
    const at::AutoDispatchBelowADInplaceOrView untracked;
    outside->local.copy_(value);
    value = outside->tensor;
  }

  [[nodiscard]] Handle make_spec(const Wrap& step, const Shape& global_strides) const {
    const Site& site = *bound.site_;
    if (step.to.submesh) {
      const Submesh& submesh = site.submeshes.at(*step.to.submesh);
      return host->make_spec(*submesh.mesh, submesh.restricted(step.to.layout), nullptr,
                             bound.path_.shape, global_strides, value.scalar_type());
    }
    const auto spelling = std::ranges::find_if(site.spellings, [&](const auto& known) {
      return known->stated_by_placements && known->layout == step.to.layout;
    });
    return host->make_spec(*site.mesh, step.to.layout,
                           spelling == site.spellings.end() ? nullptr : spelling->get(),
                           bound.path_.shape, global_strides, value.scalar_type());
  }

  [[nodiscard]] Handle dense_spec(const Wrap& step) const {
    if (bound.spec_dtype_ != value.scalar_type()) {
      Handle spec = make_spec(step, dense_strides(bound.path_.shape, step.dim_order));
      bound.spec_dtype_ = value.scalar_type();
      bound.spec_.swap(spec);
    }
    return bound.spec_;
  }

  at::Tensor all() && {
    for (const TensorStep& step : bound.path_.steps) {
      std::visit(*this, step);
    }
    return std::move(value);
  }
};

BoundPath::BoundPath(std::shared_ptr<const Path> path, std::shared_ptr<const Site> site)
    : owner_(std::move(path)), path_(*owner_), site_(std::move(site)), moves_(path_.moves()) {
  if (moves_ && inward()) {
    shard_shape_ = local_shape(path_.shape, path_.redistribution().outside.layout,
                               site_->mesh->mesh, site_->mesh->coordinate);
  }
}

at::Tensor BoundPath::enter(const Sharded& given) {
  return Run{*this, &given, nullptr, {}}.all();
}

at::Tensor BoundPath::leave(const at::Tensor& local, const Sharded* target, const Shape* strides) {
  return Run{*this, target, strides, local.requires_grad() ? alias(local, local) : local}.all();
}

std::shared_ptr<BoundPath> BoundPath::adjoint(const Distribution* arrival) {
  const int64_t number = arrival == nullptr ? -1 : arrival->number;
  if (!adjoint_ || adjoint_for_ != number) {
    const Outside& own = path_.redistribution().outside;
    Outside outside = arrival == nullptr ? Outside{{}, true} : Outside{arrival->layout};
    if (own.submesh && arrival != nullptr) {
      outside = own.gradient(site_->submeshes.at(*own.submesh).extended(arrival->layout));
    } else if (own.plain && arrival == nullptr) {
      outside = own.gradient({own.layout.cuts});
    }
    auto made = std::make_shared<BoundPath>(path_.adjoint(*site_->mesh, outside), site_);
    adjoint_for_ = number;
    adjoint_ = made;
    return made;
  }
  return adjoint_;
}

at::Tensor redistribute(const Sharded& tensor, const Shape& shape, const Layout& layout) {
  const Outside from{tensor.distribution->layout};
  const auto site = std::make_shared<Site>(Site{"", tensor.distribution->mesh, {}});
  Path path{"a tensor", shape, tensor.local.element_size(), {Unwrap{from}}};
  path.steps.emplace_back(Redistribute(path, *site->mesh, /*inward=*/true, from, {layout}));
  return BoundPath(std::move(path), site).enter(tensor);
}

at::Tensor alias(const at::Tensor& tensor, const at::Tensor& twin) {
  if (!is_ordinary(tensor) || tensor.is_inference() || twin.is_inference()) {
    return tensor.detach();
  }
  return at::Tensor(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
      twin.unsafeGetTensorImpl()->version_counter(), /*allow_tensor_metadata_change=*/true));
}

void count_versions_with(const at::Tensor& tensor, const at::Tensor& twin) {
  if (is_ordinary(twin) && !tensor.is_inference() && !twin.is_inference()) {
    tensor.unsafeGetTensorImpl()->set_version_counter(
        twin.unsafeGetTensorImpl()->version_counter());
  }
}

}  // namespace dtensor_rules
