// The members of Carrier for a linear recurrence, whose ranks run at once.

#include <ATen/ops/baddbmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/carry.h"
#include "runtime/symbols.h"

namespace dtensor_rules {
namespace {

using Role = Matrices::Role;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A tensor's axes, which turn it into matrices and others like it back.
class Axes {
 public:
  Axes(const Matrices& form, const at::Tensor& tensor) : form_(&form) {
    const Shape shape = to_shape(tensor.sym_sizes());
    const auto refuse = [&] {
      throw ContractError(concat("returned a tensor of shape ", shape,
                                 " for a linear carry, which does not fit the rule. Correct it."));
    };
    if (std::cmp_not_equal(form.axes.empty() ? 0 : form.axes.back().dim + 1, shape.size())) {
      refuse();
    }
    Shape known(shape.size(), 1);
    std::vector<bool> open(shape.size());
    for (const Matrices::Axis& axis : form.axes) {
      known[axis.dim] = known[axis.dim] * axis.size.value_or(1);
      open[axis.dim] = open[axis.dim] || !axis.size;
    }
    for (const Matrices::Axis& axis : form.axes) {
      const Size& size = shape[axis.dim];
      const Size& unit = known[axis.dim];
      if (open[axis.dim] ? !(unit > 0) || size % unit != 0 : size != unit) {
        refuse();
      }
      sizes_.push_back(axis.size ? *axis.size : size / unit);
    }
  }

  [[nodiscard]] at::Tensor to_matrices(const at::Tensor& tensor) const {
    std::array<Size, 3> totals{1, 1, 1};
    for (size_t i = 0; i < sizes_.size(); ++i) {
      Size& total = totals.at(static_cast<size_t>(form_->axes[i].role));
      total = total * sizes_[i];
    }
    return tensor.reshape_symint(to_symints(sizes_))
        .permute(form_->order)
        .reshape_symint(to_symints({totals.begin(), totals.end()}));
  }

  // They may have another number of columns.
  [[nodiscard]] at::Tensor from_matrices(const at::Tensor& matrices) const {
    Shape permuted;
    std::vector<int64_t> inverse(sizes_.size());
    for (const int64_t axis : form_->order) {
      inverse[axis] = std::ssize(permuted);
      const bool column = form_->axes[axis].role == Role::kColumn;
      permuted.push_back(column ? to_size(matrices.sym_size(2)) : sizes_[axis]);
    }
    return join(matrices.reshape_symint(to_symints(permuted)).permute(inverse));
  }

  // The tensor's own columns, if they are `kept`, and then `count` of zeros.
  [[nodiscard]] at::Tensor with_zeros(const at::Tensor& tensor, const Size& count,
                                      bool kept) const {
    Shape shape = sizes_;
    const auto column = std::ranges::find(form_->axes, Role::kColumn, &Matrices::Axis::role);
    const int64_t axis = column - form_->axes.begin();
    if (column != form_->axes.end()) {
      shape[axis] = count;
    }
    const at::Tensor zeros = tensor.new_zeros_symint(to_symints(shape));
    return join(kept ? at::cat({tensor.reshape_symint(to_symints(sizes_)), zeros}, axis) : zeros);
  }

 private:
  [[nodiscard]] at::Tensor join(const at::Tensor& axes) const {
    Shape shape(form_->axes.empty() ? 0 : form_->axes.back().dim + 1, 1);
    for (int64_t i = 0; i < axes.dim(); ++i) {
      Size& size = shape[form_->axes[i].dim];
      size = size * to_size(axes.sym_size(i));
    }
    return axes.reshape_symint(to_symints(shape));
  }

  const Matrices* form_;
  Shape sizes_;
};

at::Tensor wide(const at::Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

// baddbmm, whose backward keeps its dtype too: a compiler traces that under the forward's autocast.
struct AffineMap : torch::autograd::Function<AffineMap> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static at::Tensor forward(AutogradContext* context, const at::Tensor& offset,
                            const at::Tensor& map, const at::Tensor& start) {
    context->save_for_backward({map, start});
    return at::baddbmm(offset, map, start);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const c10::impl::ExcludeDispatchKeyGuard exact(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& gradient = gradients[0];
    return {gradient, gradient.bmm(saved[1].mH()), saved[0].mH().bmm(gradient)};
  }
};

// What a part makes of the state `start`: B + M start.
at::Tensor apply_map(const at::Tensor& offset, const at::Tensor& map, const at::Tensor& start) {
  const at::ScalarType type = c10::promoteTypes(offset.scalar_type(), start.scalar_type());
  return AffineMap::apply(offset.to(type), map.to(type), start.to(type));
}

// The rows of other segments have zeros in `map`, and a start that is not finite must spare them.
at::Tensor apply_map_to_segment(const at::Tensor& offset, const at::Tensor& map,
                                const at::Tensor& start) {
  const at::Tensor finite = start.isfinite();
  const at::Tensor mapped = apply_map(offset, map, start.where(finite, 0));
  const at::Tensor spoiled = start.detach().mul(0).sum(1, /*keepdim=*/true);
  return mapped.add(spoiled.where(map.any(2, /*keepdim=*/true), 0));
}

}  // namespace

// The rank on which a sequence or a segment begins answers for the state that it begins with.
at::Tensor Carrier::own_start(const at::Tensor& state) const {
  if (carried_->bounds) {
    return state.masked_fill(segments(state).continued, 0);
  }
  return index_ == 0 ? state : state.new_zeros_symint(state.sym_sizes());
}

void Carrier::ask_for_map(const at::Tensor& state, bool with_values) {
  const Axes axes(carried_->results[carried_->states[0].result], state);
  const at::Tensor start = axes.to_matrices(with_values ? own_start(state) : state.detach());
  columns_ = start.sym_size(2);
  rows_ = carried_->bounds ? start.sym_size(1) / state.sym_size(0).max(1) : start.sym_size(1);
  at::Tensor identity = at::eye_symint(rows_, start.options());
  if (carried_->bounds) {
    identity = identity.mul(segments(state).continued.reshape({-1, 1, 1})).flatten(0, 1);
  }
  identity = identity.expand_symint({start.sym_size(0), start.sym_size(1), rows_});
  set_state(0, axes.from_matrices(with_values ? at::cat({start, identity}, 2) : identity));
  for (const auto& [operand, form] : carried_->values) {
    const at::Tensor& values = shards_[operand];
    operands[operand] = Axes(form, values).with_zeros(values, to_size(rows_), with_values);
  }
}

void Carrier::fold(Peers& peers) {
  const c10::impl::ExcludeDispatchKeyGuard exact(c10::autocast_dispatch_keyset);
  const bool padded = from_values_.empty();
  if (!padded && from_values_.size() != results.size()) {
    throw ContractError("returned other results for a state than for None. Pass zeros for it.");
  }
  // A result's B and M, as matrices.
  const auto parts_of = [&](size_t i) {
    const Matrices& form = carried_->results.at(results[i].index);
    const at::Tensor& tensor = results[i].tensor;
    const at::Tensor both = Axes(form, tensor).to_matrices(tensor);
    if (to_size(both.sym_size(2)) != to_size(padded ? columns_ + rows_ : rows_)) {
      throw ContractError(concat("returned result ", results[i].index, " with shape ",
                                 to_shape(tensor.sym_sizes()), " when ", carried_->states[0].name,
                                 " was given more columns. Remove it from the linear clause."));
    }
    if (padded) {
      const std::vector<at::Tensor> two = both.split_with_sizes_symint({columns_, rows_}, 2);
      return std::pair(two[0], two[1]);
    }
    const at::Tensor& first = from_values_[i].tensor;
    return std::pair(Axes(form, first).to_matrices(first), both);
  };

  const at::Tensor returned = returned_state(0, results);
  if (const at::Tensor given = given_state(0); given.defined()) {
    if (const std::string fault = misfit(0, given, returned); !fault.empty()) {
      throw ContractError(fault);
    }
  }
  const size_t last =
      std::ranges::find(results, carried_->states[0].result, &Result::index) - results.begin();
  const auto [offset, map] = parts_of(last);
  at::Tensor maps = at::cat({offset, map}, 2);
  if (carried_->bounds) {
    const at::Tensor continuing = segments(returned).continuing.reshape({-1, 1, 1});
    maps = maps.unflatten_symint(1, {returned.sym_size(0), rows_})
               .where(continuing, maps.new_zeros({}))
               .sum(1);
  }
  maps = maps.unsqueeze(0);
  for (const int mesh_dim : carried_->line.innermost_first()) {
    maps = peers.all_gather(maps, mesh_dim).flatten(0, 1);
  }

  const auto apply = carried_->bounds ? apply_map_to_segment : apply_map;
  at::Tensor start;  // of this rank's part; undefined for the first
  at::Tensor state;
  const std::vector<at::Tensor> parts = wide(maps).unbind(0);
  for (int64_t rank = 0; rank < (carried_->bounds ? index_ : count_); ++rank) {
    const std::vector<at::Tensor> two = parts[rank].split_with_sizes_symint({columns_, rows_}, 2);
    state = rank == 0 ? two[0] : apply(two[0], two[1], state);
    start = rank + 1 == index_ ? state : start;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor& result = results[i].tensor;
    at::Tensor matrices = state;
    if (i != last || carried_->bounds) {
      const auto [own, gain] = parts_of(i);
      matrices = start.defined() ? apply(own, gain, start) : own;
    }
    const at::ScalarType type = (padded ? result : from_values_[i].tensor).scalar_type();
    result = Axes(carried_->results[results[i].index], result).from_matrices(matrices.to(type));
    if (i == last && carried_->bounds) {
      result = result.where(segments(result).ending, result.new_zeros({}));
    }
  }
}

}  // namespace dtensor_rules
