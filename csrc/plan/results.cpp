// The members of Plan that check what a kernel returned and say how it lies on the mesh.

#include <algorithm>
#include <utility>

#include "notation/errors.h"
#include "plan/plan.h"

namespace dtensor_rules {
namespace {

// Symbolic sizes are compared by their examples, which adds no guard.
bool contradicts(const Size& found, const Size& planned, bool exact) {
  const auto value = found.example();
  const auto unit = planned.example();
  return value && unit && (exact || *unit == 0 ? *value != *unit : *value % *unit != 0);
}

// DTensor's own max and min can lose a NaN, and `item()` would take one term for the whole mean.
bool must_finish(const Pattern& result, bool has_dims, bool floating) {
  return result.combine == Combine::kMean
             ? !has_dims
             : floating && (result.combine == Combine::kMax || result.combine == Combine::kMin);
}

}  // namespace

bool Plan::may_move(size_t result) const {
  const Pattern& pattern = rule_->results.at(result);
  if (pattern.combine == Combine::kLast) {
    return call_.last.wanted;
  }
  return must_finish(pattern, pattern.dims.size() > pattern.ellipses(), /*floating=*/true) ||
         problems_[0].destination != nullptr || !problems_[0].results[result].reaches.empty();
}

ResultPlace Plan::result_of(size_t problem, size_t index, const Shape* local_shape,
                            const Coordinate& coordinate) const {
  const Problem& bound = problems_[problem];
  const Split& split = splits_[problem];
  const Mesh& mesh = mesh_of(problem);
  const auto local_size = [&](int factor) {
    const Range own = range_of(bound, mesh, split, factor, coordinate);
    return widened(own, bound, bound.factors[factor].reach).length;
  };
  BoundPattern result = bound.results.at(index);
  const auto mismatch = [&](const std::string& detail) {
    return ShardingError(concat("result ", index, " has shape ", *local_shape,
                                " on this rank, which does not fit ",
                                to_string(*rule_, *result.pattern), ": ", detail,
                                ". Correct the rule; _ stands for any size."));
  };
  if (local_shape != nullptr && !bound.ranks_known) {
    return {{}, *local_shape, {}};
  }
  if (local_shape != nullptr && local_shape->size() != result.dims.size()) {
    throw mismatch(concat("that has ", result.dims.size(), " dims"));
  }
  for (size_t dim = 0; local_shape != nullptr && dim < result.dims.size(); ++dim) {
    Size known = 1;
    Extent* unknown = nullptr;
    for (Extent& extent : result.dims[dim].extents) {
      if (extent.size) {
        known = known * (extent.factor == kNoFactor ? *extent.size : local_size(extent.factor));
      } else {
        unknown = &extent;
      }
    }
    const Size& found = (*local_shape)[dim];
    BoundDim& sized = result.dims[dim];
    if (const int factor = sized.extents[0].factor;
        factor != kNoFactor && unknown == nullptr && bound.factors[factor].ends_short()) {
      const Size steps = bound.factors[factor].size.value_or(1);
      // Whether a kernel pads its last block is its own affair where all ranks see that block.
      if (std::ranges::count(split.cuts, factor, &Cut::dim) == 0 && !(found > known) &&
          found > known - known / steps) {
        sized.shortfall = known - found;
      }
      if (sized.shortfall > 0) {
        const Shape shape = known_shape(result);
        known = local_length(shape[dim], static_cast<int>(dim),
                             cut_layout(bound, mesh, split, result).cuts, mesh, coordinate);
        for (const Halo& halo : halos_of(split, result, shape)) {
          if (std::cmp_equal(halo.dim, dim)) {
            known = halo.widened(mesh, halo.line.index(mesh, coordinate)).length();
          }
        }
      }
    }
    if (contradicts(found, known, /*exact=*/unknown == nullptr)) {
      throw mismatch(
          concat("dim ", dim, " should be ", unknown == nullptr ? "" : "a multiple of ", known));
    }
    if (unknown != nullptr && known.example() != 0) {
      unknown->size = found / known;
    }
  }
  ResultPlace place{{result_layout(bound, mesh, split, result), divided_mesh_dims(problem),
                     selections(bound, mesh, split, result)},
                    known_shape(result),
                    {}};
  place.halos = halos_of(split, result, place.shape);
  place.destination = destination_of(bound, mesh, result, place.layout);
  for (int factor = 0;
       result.pattern->combine == Combine::kMean && std::cmp_less(factor, bound.factors.size());
       ++factor) {
    const Range range = range_of(bound, mesh, split, factor, coordinate);
    if (!range.mesh_dims.empty() && !result.dim_of(factor) && !bound.factors[factor].collective) {
      place.share = place.share * range.length;
      place.total = place.total * bound.factors[factor].size.value_or(1);
    }
  }
  return place;
}

std::vector<std::pair<size_t, std::vector<int>>> Plan::counterparts(size_t index,
                                                                    int element) const {
  const Problem& problem = problems_[problem_of(element)];
  const BoundPattern& result = problem.results.at(index);
  const auto partner = [](const BoundDim& dim, const BoundPattern& other) -> std::optional<int> {
    for (const Extent& extent : dim.extents) {
      if (const auto found =
              extent.factor == kNoFactor ? std::nullopt : other.dim_of(extent.factor)) {
        return found;
      }
    }
    return std::nullopt;
  };
  std::vector<std::pair<size_t, std::vector<int>>> found;
  for (const Operand& operand : problem.operands) {
    std::vector<int> dims;
    int next = 0;
    for (const BoundDim& dim : result.dims) {
      while (next < std::ssize(operand.dims) && partner(operand.dims[next], result)) {
        ++next;
      }
      const std::optional<int> named = partner(dim, operand);
      dims.push_back(named ? *named : next++);
    }
    if (next <= std::ssize(operand.dims)) {
      found.emplace_back(operand.tensor - call_.tensors.data(), std::move(dims));
    }
  }
  return found;
}

ResultPlace Plan::result(size_t index, int element, const Shape* local_shape,
                         const Coordinate& coordinate, std::optional<bool> floating) const {
  const bool several = call_.zipped && problems_.size() > 1;
  if (several && std::cmp_greater_equal(element, problems_.size())) {
    throw ShardingError(concat("result ", index, " has more than the ", problems_.size(),
                               " tensors of each list, so the rule cannot say zip."));
  }
  const size_t problem = problem_of(element);
  ResultPlace place = several && element == kNotInList
                          ? result_of_all(index, local_shape, coordinate)
                          : result_of(problem, index, local_shape, coordinate);
  // A state with a row for each segment may be large, and is seldom used.
  if (const Carry& carry = problems_[problem].carry;
      rule_->results[index].combine == Combine::kLast && !carry.bounds) {
    for (const int mesh_dim : line_of(splits_[problem], carry.factor).mesh_dims) {
      place.destination.pending.at(mesh_dim) = Pending::kNone;
      place.finished |= 1U << mesh_dim;
    }
  }
  const auto holds_floats = [](const Operand& operand) { return operand.tensor->floating; };
  if (must_finish(
          rule_->results[index], !place.shape.empty(),
          floating.value_or(std::ranges::any_of(problems_[problem].operands, holds_floats)))) {
    for (size_t mesh_dim = 0; mesh_dim < kMaxMeshDims; ++mesh_dim) {
      const Pending owed = std::exchange(place.destination.pending[mesh_dim], Pending::kNone);
      place.finished |= owed == Pending::kNone ? 0 : 1U << mesh_dim;
    }
  }
  return place;
}

ResultPlace Plan::result_of_all(size_t index, const Shape* local_shape,
                                const Coordinate& coordinate) const {
  if (call_.meshes.size() > 1) {
    throw ShardingError(concat("result ", index,
                               " is one tensor for lists that lie on several meshes. Return a "
                               "list, or make one call for each mesh."));
  }
  ResultPlace place = result_of(0, index, local_shape, coordinate);
  for (size_t problem = 0; problem < problems_.size(); ++problem) {
    const ResultPlace other = result_of(problem, index, local_shape, coordinate);
    const auto is_linear = [](Choice choice) { return choice.kind == Choice::Kind::kLinear; };
    if (!other.layout.cuts.empty() || std::ranges::any_of(splits_[problem].choices, is_linear)) {
      throw ShardingError(concat("result ", index,
                                 " is one tensor for all the lists, which were "
                                 "divided one by one. Write _ for its dims, and drop linear."));
    }
    place.divided |= other.divided;
    for (size_t mesh_dim = 0; mesh_dim < kMaxMeshDims; ++mesh_dim) {
      place.layout.pending[mesh_dim] =
          std::max(place.layout.pending[mesh_dim], other.layout.pending[mesh_dim]);
    }
  }
  place.destination = call_.local ? Layout() : place.layout;
  return place;
}

}  // namespace dtensor_rules
