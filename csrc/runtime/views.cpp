#include "runtime/views.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "runtime/symbols.h"

namespace dtensor_rules {
namespace {

using torch::autograd::ViewFunc;

// The first byte, and the one past the last.
std::pair<int64_t, int64_t> span_of(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (example(tensor.sym_size(dim)) - 1) * example(tensor.sym_stride(dim));
  }
  const int64_t first = example(tensor.sym_storage_offset());
  return {first * tensor.element_size(), (first + last + 1) * tensor.element_size()};
}

bool share_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && b.has_storage() && a.storage().is_alias_of(b.storage()) &&
         example(a.sym_numel()) > 0 && example(b.sym_numel()) > 0;
}

// Each stride of the view is a multiple of one of the operand's, and is so on the whole tensor too.
// A local stride says nothing where the size is 1, so there the rule's factors decide.
Shape view_strides(const Sharded& operand, const Path& entry, const at::Tensor& local,
                   const Path& exit) {
  const at::Tensor& shard = operand.local;
  const Layout& layout = exit.redistribution().place.layout;
  Shape strides(local.dim(), 1);
  for (int dim = 0; dim < local.dim(); ++dim) {
    const Size stride = to_size(local.sym_stride(dim)) * local.element_size();
    const auto cut = std::ranges::find(layout.cuts, dim, &Cut::dim);
    if (example(local.sym_size(dim)) > 1) {
      strides[dim] = stride / local.element_size();
      Size unit = 0;
      for (int own = 0; own < shard.dim(); ++own) {
        const Size step = to_size(shard.sym_stride(own)) * shard.element_size();
        if (example(shard.sym_size(own)) > 1 && step > unit && !(step > stride)) {
          unit = step;
          strides[dim] = stride * to_size(operand.tensor.sym_stride(own)) / step *
                         shard.element_size() / local.element_size();
        }
      }
    }
    if (cut != layout.cuts.end() && exit.shape[dim] > 1) {
      const int own = entry.redistribution().place.layout.cut_on(cut->mesh_dim)->dim;
      if (example(local.sym_size(dim)) <= 1 || example(shard.sym_size(own)) <= 1) {
        strides[dim] = to_size(operand.tensor.sym_stride(own)) * entry.shape[own] /
                       exit.shape[dim] * shard.element_size() / local.element_size();
      }
    }
  }
  return strides;
}

// How to take a view again, of a base with other values.
struct Recipe {
  std::shared_ptr<const ViewFunc> to_operand;  // from the base, if the operand is a view itself
  std::shared_ptr<Distribution> base_distribution;
  at::SymDimVector base_strides;  // of its shard
  std::shared_ptr<BoundPath> entry;
  std::shared_ptr<BoundPath> exit;
  at::SymDimVector sizes;
  at::SymDimVector strides;
  c10::SymInt offset;  // from the operand's shard
};

class ShardView final : public ViewFunc {
 public:
  explicit ShardView(std::shared_ptr<const Recipe> recipe) : recipe_(std::move(recipe)) {}

  at::Tensor operator()(const at::Tensor& base) const override {
    at::Tensor view;
    host->with_lock([&] {
      const Recipe& recipe = *recipe_;
      lay_out_as_recorded(base);
      const at::Tensor whole = recipe.to_operand ? (*recipe.to_operand)(base) : base;
      const Sharded operand = host->unwrap(whole);
      // A trace cannot write through `as_strided` of an alias.
      const at::Tensor shard =
          c10::GradMode::is_enabled()
              ? enter(std::make_shared<Paths>(1, recipe.entry), {&operand, 1}).shards[0]
              : operand.local;
      const at::Tensor local = shard.as_strided_symint(recipe.sizes, recipe.strides,
                                                       shard.sym_storage_offset() + recipe.offset);
      view = wrap_view(operand, recipe.entry, local, recipe.exit, {}, c10::GradMode::is_enabled());
    });
    return view;
  }

  [[nodiscard]] std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> /*symints*/,
      std::optional<std::vector<at::Tensor>> /*tensors*/) const override {
    return std::make_unique<ShardView>(recipe_);
  }

 private:
  // Backward takes the view of its own copy of the base's gradient, which may lie in any way.
  void lay_out_as_recorded(const at::Tensor& base) const {
    const Recipe& recipe = *recipe_;
    const Sharded now = host->unwrap(base);
    const Layout& layout = recipe.base_distribution->layout;
    if (now.distribution->layout == layout &&
        now.local.sym_strides() == c10::SymIntArrayRef(recipe.base_strides)) {
      return;
    }
    const Site& site = recipe.entry->site();
    const Shape shape = to_shape(base.sym_sizes());
    const at::Tensor moved = redistribute(now, shape, layout);
    const at::AutoDispatchBelowADInplaceOrView untracked;
    const at::Tensor local =
        moved.new_empty_strided_symint(moved.sym_sizes(), recipe.base_strides).copy_(moved);
    host->assign(
        base,
        host->wrap(local, host->make_spec(*site.mesh, layout, recipe.base_distribution.get(), shape,
                                          to_shape(base.sym_strides()), base.scalar_type())));
  }

  std::shared_ptr<const Recipe> recipe_;
};

}  // namespace

std::vector<int64_t> order_by(c10::SymIntArrayRef strides) {
  std::vector<int64_t> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t dim) { return example(strides[dim]); });
  return order;
}

bool lies_within(const at::Tensor& part, const at::Tensor& whole) {
  if (!share_storage(part, whole)) {
    return false;
  }
  const auto inner = span_of(part);
  const auto outer = span_of(whole);
  return outer.first <= inner.first && inner.second <= outer.second;
}

bool may_overlap(const at::Tensor& a, const at::Tensor& b) {
  if (!share_storage(a, b)) {
    return false;
  }
  const auto first = span_of(a);
  const auto second = span_of(b);
  if (first.second <= second.first || second.second <= first.first) {
    return false;
  }
  // Slices of one tensor, such as the queries and keys of a packed projection, interleave: each
  // keeps to its own stretch of every row.
  for (const c10::SymInt& stride : a.sym_strides()) {
    const int64_t row = example(stride) * a.element_size();
    const auto width = [&](const at::Tensor& tensor) {
      int64_t bytes = tensor.element_size();
      for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
        const int64_t step = example(tensor.sym_stride(dim)) * tensor.element_size();
        bytes += step % row * (example(tensor.sym_size(dim)) - 1);
      }
      return bytes;
    };
    const int64_t gap = row > 0 ? ((second.first - first.first) % row + row) % row : 0;
    if (gap > 0 && width(a) <= gap && gap + width(b) <= row) {
      return false;
    }
  }
  return true;
}

bool is_view_of(const at::Tensor& part, const at::Tensor& whole) {
  return part.is_same(whole) ||
         (part.is_view() && part._base().is_same(whole.is_view() ? whole._base() : whole));
}

bool can_be_view(const BoundPath& entry, const BoundPath& exit) {
  const Redistribute& in = entry.path().redistribution();
  const Layout& out = exit.path().redistribution().place.layout;
  return !in.outside.plain && !exit.path().redistribution().outside.plain && !exit.moves() &&
         exit.path().steps.size() == 2 && in.place.layout.pending == out.pending &&
         in.place.layout.cuts.size() == out.cuts.size() &&
         std::ranges::all_of(out.cuts, [&](const Cut& cut) {
           return in.place.layout.cut_on(cut.mesh_dim) != nullptr;
         });
}

at::Tensor wrap_view(const Sharded& operand, const std::shared_ptr<BoundPath>& entry,
                     const at::Tensor& local, const std::shared_ptr<BoundPath>& exit,
                     const Links& links, bool tracking) {
  namespace autograd = torch::autograd;
  const Shape strides = view_strides(operand, entry->path(), local, exit->path());
  at::Tensor view = leave(exit, local, links, &strides);
  if (view.is_inference() || operand.tensor.is_inference()) {
    return view;
  }
  autograd::impl::set_version_counter(view, autograd::impl::version_counter(operand.tensor));
  const auto* parent =
      operand.tensor.is_view() ? autograd::impl::get_view_autograd_meta(operand.tensor) : nullptr;
  if (!tracking || local.scalar_type() != operand.local.scalar_type() ||
      (parent != nullptr && !parent->get_backward_view().has_view_fn()) ||
      view.requires_grad() != operand.tensor.requires_grad()) {
    return view;
  }
  const Sharded base =
      parent == nullptr ? operand : host->unwrap(parent->get_backward_view().base_);
  if (!base.distribution) {
    return view;
  }
  const Recipe recipe{
      parent == nullptr ? nullptr : parent->get_backward_view().view_fn().clone_and_set(),
      base.distribution,
      at::SymDimVector(base.local.sym_strides()),
      entry,
      exit,
      at::SymDimVector(local.sym_sizes()),
      at::SymDimVector(local.sym_strides()),
      local.sym_storage_offset() - operand.local.sym_storage_offset()};
  const auto no_inverse = [](const at::Tensor& /*view*/) -> at::Tensor {
    throw ShardingError("a view that a wrapped function returned has no inverse. Clone it first.");
  };
  // A write replaces the view's own backward, so autograd refuses it if that is a Function's.
  const bool custom =
      local.is_view() && autograd::impl::get_view_autograd_meta(local)->get_creation_meta() ==
                             autograd::CreationMeta::IN_CUSTOM_FUNCTION;
  const auto creation =
      custom ? autograd::CreationMeta::IN_CUSTOM_FUNCTION : autograd::CreationMeta::DEFAULT;
  const autograd::Edge history = autograd::impl::gradient_edge(view);
  at::TensorImpl* impl = view.unsafeGetTensorImpl();
  impl->set_autograd_meta(std::make_unique<autograd::DifferentiableViewMeta>(
      impl,
      autograd::ViewInfo(base.tensor, std::make_unique<ShardView>(std::make_shared<Recipe>(recipe)),
                         no_inverse),
      std::nullopt, /*shared_view_info=*/false,
      parent == nullptr
          ? creation
          : autograd::propagate_creation_meta(parent->get_creation_meta(), creation)));
  if (history.is_valid()) {
    autograd::impl::set_gradient_edge(view, history);
  }
  return view;
}

}  // namespace dtensor_rules
