// The member of Plan that says in words why a tensor has to move.

#include <algorithm>
#include <cmath>

#include "notation/errors.h"
#include "plan/costs.h"
#include "plan/plan.h"

namespace dtensor_rules {
namespace {

std::string describe(Obstacle obstacle, const Factor& factor, int64_t ranks) {
  const std::string split =
      concat(factor.name, " = ", factor.size.value_or(0), " over ", ranks, " ranks ");
  switch (obstacle) {
    case Obstacle::kEmptyShard:
      return split + "would leave a shard empty" +
             (factor.filled_because.empty() ? "" : ", and " + factor.filled_because);
    case Obstacle::kInsideBlock:
      return split + "would put a shard boundary inside a block";
    case Obstacle::kUneven:
      return split + "is uneven, and this layout needs equal shards";
    default:
      return split + "needs one contiguous range on each rank";
  }
}

// Why `choice`, which would suit the tensor, was not made for this mesh dim.
std::string against(const Problem& problem, const Mesh& mesh, const Split& split, int mesh_dim,
                    Choice choice, const std::string& action) {
  const Costs costs(problem, mesh);
  std::vector<Choice> choices = split.choices;
  choices[mesh_dim] = choice;
  if (const auto other = costs.best_split(choices)) {
    const Cost chosen = costs.price(split);
    if (other->first.gathers > chosen.gathers) {
      return action + " would gather an operand that the rule says to keep";
    }
    const double extra = std::ceil(other->first.bytes - chosen.bytes);
    if (extra < 0) {
      return action + " does not suit the other tensors of the lists";
    }
    return extra == 0 ? action + " would send as much for the other operands"
                      : concat(action, " would send ", static_cast<int64_t>(extra),
                               " bytes more, for the other operands");
  }
  const Split barred = costs.make_split(choices, 0);
  for (const Cut& cut : barred.cuts) {
    const Obstacle obstacle = find_obstacle(problem, mesh, barred, cut.dim);
    if (obstacle != Obstacle::kNone) {
      int64_t ranks = 1;
      for (const Cut& other : barred.cuts) {
        ranks *= other.dim == cut.dim ? mesh[other.mesh_dim] : 1;
      }
      return describe(obstacle, problem.factors[cut.dim], ranks);
    }
  }
  return action + " is not possible";
}

std::string why_reduced(const Problem& problem, const Mesh& mesh, const Split& split, int mesh_dim,
                        int operand) {
  for (int index = 0; index < std::ssize(problem.linear); ++index) {
    const LinearGroup& group = problem.linear[index];
    const Choice choice{Choice::Kind::kLinear, index};
    if (std::ranges::find(group.operands, operand) == group.operands.end()) {
      continue;
    }
    if (!group.closed_because.empty()) {
      return group.closed_because;
    }
    return Costs(problem, mesh).is_open(mesh_dim, choice)
               ? against(problem, mesh, split, mesh_dim, choice, "keeping it Partial")
               : "only Partial(sum) passes through a linear operand";
  }
  return "the rule does not say linear " + problem.operands[operand].tensor->name;
}

}  // namespace

std::string Plan::reason(size_t tensor, int mesh_dim) const {
  const auto [index, position] = indices_.at(tensor);
  const Problem& problem = problems_[index];
  const Split& split = splits_[index];
  const Operand& operand = problem.operands[position];
  const Layout& layout = operand.tensor->layout;
  const Cut* cut = layout.cut_on(mesh_dim);
  if (cut == nullptr && layout.pending.at(mesh_dim) == Pending::kNone) {
    return "to match the other operands";
  }
  if (!call_.whole_because.empty()) {
    return call_.whole_because;
  }
  if (operand.pattern == nullptr) {
    return "the rule omits it, so it is replicated";
  }
  if (!problem.ranks_known) {
    return "the argument after @ points at no dim";
  }
  if (cut == nullptr) {
    return why_reduced(problem, mesh_of(index), split, mesh_dim, position);
  }
  const BoundDim& dim = operand.dims[cut->dim];
  std::string text =
      concat("dim ", cut->dim, dim.broadcasts == kNoFactor ? " is " : " broadcasts as ",
             to_string(*rule_, *dim.written));
  const size_t bare = text.size();
  for (const Extent& extent : dim.extents) {
    if (extent.factor == kNoFactor) {
      continue;
    }
    const Factor& factor = problem.factors[extent.factor];
    text += ", but ";
    if (!factor.whole_because.empty()) {
      text += factor.whole_because;
    } else if (!split.choices[mesh_dim].splits(extent.factor)) {
      text +=
          against(problem, mesh_of(index), split, mesh_dim, {Choice::Kind::kSplit, extent.factor},
                  factor.name.starts_with("...") ? "splitting it" : "splitting " + factor.name);
    } else if (factor.packed) {
      text += "each rank needs its part of every packed piece (_StridedShard)";
    } else {
      text += "its shards are nested or interleaved otherwise than this call needs";
    }
  }
  return text.size() == bare ? text + ", so it stays whole" : text;
}

}  // namespace dtensor_rules
