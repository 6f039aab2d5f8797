// `like x`: results end up split as `x` arrived, along the factors that they share with it.

#include <algorithm>
#include <utility>

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

// The product of the sizes in front of `factor` in its dim, if they are known.
std::optional<Size> pieces_before(const BoundDim& dim, int factor) {
  Size pieces = 1;
  for (const Extent& extent : dim.extents) {
    if (extent.factor == factor) {
      return pieces;
    }
    if (!extent.size) {
      break;
    }
    pieces = pieces * *extent.size;
  }
  return std::nullopt;
}

// The cut of `result` that corresponds to one of `model`, if it is of a factor that both have.
std::optional<Cut> matching_cut(const Operand& model, const Cut& cut, const BoundPattern& result) {
  const BoundDim& dim = model.dims[cut.dim];
  for (auto extent = dim.extents.rbegin(); extent != dim.extents.rend(); ++extent) {
    const auto outer = pieces_before(dim, extent->factor);
    if (extent->factor == kNoFactor || !outer || !(*outer > 0) ||
        !(Size(cut.pieces) % *outer == 0)) {
      continue;
    }
    const auto there = result.dim_of(extent->factor);
    const auto pieces = there ? pieces_before(result.dims[*there], extent->factor) : std::nullopt;
    if (!there || !pieces || !(*pieces > 0)) {
      return std::nullopt;
    }
    return Cut{*there, cut.mesh_dim, pieces->pin() * (cut.pieces / outer->pin())};
  }
  return std::nullopt;
}

// Placements state interleaved cuts unambiguously only where they divide evenly.
bool can_be_stated(const std::vector<Cut>& cuts, const Shape& shape, const Mesh& mesh) {
  const auto is_strided = [](const Cut& cut) { return cut.pieces > 1; };
  const auto stated = in_mesh_order(cuts, mesh);
  if (!stated || std::ranges::none_of(cuts, is_strided)) {
    return stated.has_value();
  }
  return std::ranges::all_of(*stated, [&](const Cut& cut) {
    return cut.pieces == 1 || divides_evenly(shape[cut.dim], cut.dim, cuts, mesh);
  });
}

Layout destination(const Operand& model, const Mesh& mesh, const BoundPattern& result,
                   const Layout& left) {
  std::vector<Cut> wanted;
  for (const Cut& cut : model.tensor->layout.cuts) {
    if (const auto match = matching_cut(model, cut, result)) {
      wanted.push_back(*match);
    }
  }
  // What the kernel's split has cut stays so only where `x` has no say.
  Layout end{wanted, left.pending};
  for (const Cut& cut : left.cuts) {
    const bool shared =
        std::ranges::any_of(result.dims[cut.dim].extents, [&](const Extent& extent) {
          return extent.factor != kNoFactor && model.dim_of(extent.factor);
        });
    if (!shared && end.cut_on(cut.mesh_dim) == nullptr) {
      end.cuts.push_back(cut);
    }
  }
  const Shape shape = known_shape(result);
  if (!can_be_stated(end.cuts, shape, mesh)) {
    for (Cut& cut : end.cuts) {
      cut.pieces = 1;
    }
    std::ranges::sort(end.cuts, {}, &Cut::mesh_dim);
  }
  for (const Cut& cut : end.cuts) {
    end.pending[cut.mesh_dim] = Pending::kNone;
  }
  return canonical(std::move(end), shape, mesh);
}

// The `_` of a result is likely as long as the `_` of `x` that is equally far from the end.
void guess_sizes(const Operand& model, BoundPattern& result) {
  auto known = model.dims.rbegin();
  for (auto dim = result.dims.rbegin(); dim != result.dims.rend() && known != model.dims.rend();
       ++dim, ++known) {
    if (known->extents.back().factor == kNoFactor) {
      dim->extents.back().guess = known->extents.back().size.value_or(1);
    }
  }
}

class LikeClause final : public ListClause {
 public:
  LikeClause() : ListClause(Mention::Role::kOperand) {}

  void validate(const Rule& rule) const override {
    if (names().size() > 1) {
      rule.fail(names()[1].at, "results can be like only one operand", "Remove all but one.");
    }
  }

  void constrain(const Rule& /*rule*/, const Call& /*call*/, Problem& problem) const override {
    const auto model = std::ranges::find_if(
        problem.operands, [&](const Operand& operand) { return lists(operand.tensor->name); });
    if (model == problem.operands.end() || !problem.ranks_known) {
      return;
    }
    for (BoundPattern& result : problem.results) {
      guess_sizes(*model, result);
    }
    problem.destination = [index = model - problem.operands.begin()](
                              const Problem& bound, const Mesh& mesh, const BoundPattern& result,
                              const Layout& left) {
      return result.shared ? left : destination(bound.operands[index], mesh, result, left);
    };
  }
};

}  // namespace

std::unique_ptr<Clause> make_like_clause() {
  return std::make_unique<LikeClause>();
}

}  // namespace dtensor_rules
