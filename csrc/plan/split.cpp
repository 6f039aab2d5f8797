#include "plan/split.h"

#include <algorithm>
#include <utility>

namespace dtensor_rules {
namespace {

bool is_split(const Split& split, int factor) {
  return std::ranges::find(split.cuts, factor, &Cut::dim) != split.cuts.end();
}

bool shares_dim_with_split_factor(const BoundPattern& bound, const Split& split, int factor) {
  const auto dim = bound.dim_of(factor);
  return dim && std::ranges::any_of(bound.dims[*dim].extents, [&](const Extent& extent) {
           return extent.factor != factor && is_split(split, extent.factor);
         });
}

// Placements state interleaved cuts unambiguously only where they divide evenly: an uneven
// _StridedShard means one thing as a shard order and another as pieces.
bool must_be_even(const Problem& problem, const Split& split, const std::vector<Cut>& own,
                  int factor) {
  const auto is_strided = [&](const Cut& cut) {
    return cut.pieces > 1 || problem.factors[cut.dim].packed;
  };
  const auto shares = [&](const BoundPattern& bound) {
    return shares_dim_with_split_factor(bound, split, factor);
  };
  const bool reordered = !std::ranges::is_sorted(own, {}, &Cut::mesh_dim);
  return problem.factors[factor].only_even ||
         (own.size() > 1 && std::ranges::any_of(reordered ? split.cuts : own, is_strided)) ||
         (split.cuts.size() > own.size() && (std::ranges::any_of(problem.operands, shares) ||
                                             std::ranges::any_of(problem.results, shares)));
}

// Follows every distinct length that a rank can be left with.
Obstacle follow(const Factor& factor, const Mesh& mesh, const std::vector<Cut>& cuts, size_t step,
                const Size& length, bool even) {
  if (step == cuts.size()) {
    return Obstacle::kNone;
  }
  const int64_t pieces = cuts[step].pieces;
  const int64_t ranks = mesh[cuts[step].mesh_dim];
  if (pieces > 1 && !(length % pieces == 0)) {
    return Obstacle::kUneven;
  }
  const Size piece = length / pieces;
  const Size full = ceil_div(piece, ranks);
  const Size last = piece - full * (ranks - 1);
  if (!(last > 0)) {
    return Obstacle::kEmptyShard;
  }
  if (even && !(piece % ranks == 0)) {
    return Obstacle::kUneven;
  }
  for (const Size& block : factor.blocks) {
    if (!(ceil_div(piece * block, ranks) == full * block)) {
      return Obstacle::kInsideBlock;
    }
  }
  const Obstacle obstacle = follow(factor, mesh, cuts, step + 1, full * pieces, even);
  if (obstacle != Obstacle::kNone || step + 1 == cuts.size() || last == full) {
    return obstacle;
  }
  return follow(factor, mesh, cuts, step + 1, last * pieces, even);
}

void add_cuts(const BoundPattern& bound, const Mesh& mesh, const Split& split, Layout& layout) {
  for (int dim = 0; std::cmp_less(dim, bound.dims.size()); ++dim) {
    Size outer = 1;  // what a rank holds of the parts in front
    for (const Extent& extent : bound.dims[dim].extents) {
      Size local = extent.size.value_or(1);
      for (const Cut& cut : split.cuts) {
        if (cut.dim == extent.factor) {
          layout.cuts.push_back({dim, cut.mesh_dim, outer.pin() * cut.pieces});
          local = &extent == &bound.dims[dim].extents.back() ? local : local / mesh[cut.mesh_dim];
        }
      }
      if (&extent != &bound.dims[dim].extents.back()) {
        outer = outer * local;
      }
    }
  }
  for (int mesh_dim = 0; std::cmp_less(mesh_dim, mesh.size()); ++mesh_dim) {
    const Choice choice = split.choices[mesh_dim];
    if (mesh[mesh_dim] == 1 && choice.kind == Choice::Kind::kSplit) {
      if (const auto dim = bound.dim_of(choice.index)) {
        layout.cuts.push_back({*dim, mesh_dim, 1});
      }
    }
  }
}

}  // namespace

Obstacle find_obstacle(const Problem& problem, const Mesh& mesh, const Split& split, int factor) {
  const Factor& facts = problem.factors[factor];
  std::vector<Cut> own;
  std::ranges::copy_if(split.cuts, std::back_inserter(own),
                       [&](const Cut& cut) { return cut.dim == factor; });
  const bool strided = std::ranges::any_of(own, [](const Cut& cut) { return cut.pieces > 1; });
  if (strided && (facts.contiguous || !in_mesh_order(own, mesh))) {
    return Obstacle::kNotContiguous;
  }
  return follow(facts, mesh, own, 0, facts.size.value_or(0),
                must_be_even(problem, split, own, factor));
}

bool stays_partial(const Problem& problem, Choice choice, int operand) {
  const Operand& bound = problem.operands[operand];
  if (choice.kind == Choice::Kind::kLinear) {
    const std::vector<int>& members = problem.linear[choice.index].operands;
    return bound.once || std::ranges::find(members, operand) != members.end();
  }
  return choice.kind == Choice::Kind::kSplit && bound.once &&
         problem.factors[choice.index].summed && !bound.dim_of(choice.index) &&
         std::ranges::find(bound.dims, choice.index, &BoundDim::broadcasts) == bound.dims.end();
}

Pending pending_of(const Problem& problem, Choice choice, const BoundPattern& result) {
  if (choice.kind != Choice::Kind::kSplit) {
    return choice.kind == Choice::Kind::kLinear ? Pending::kSum : Pending::kNone;
  }
  if (problem.factors[choice.index].collective || result.dim_of(choice.index)) {
    return Pending::kNone;
  }
  switch (result.pattern->combine) {
    case Combine::kSum:
    case Combine::kMean:  // each rank weighs its mean by its share
      return Pending::kSum;
    case Combine::kMax:
      return Pending::kMax;
    case Combine::kMin:
      return Pending::kMin;
    default:
      return Pending::kNone;
  }
}

Layout operand_layout(const Problem& problem, const Mesh& mesh, const Split& split, int operand) {
  Layout layout;
  add_cuts(problem.operands[operand], mesh, split, layout);
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    if (stays_partial(problem, split.choices[mesh_dim], operand)) {
      layout.pending[mesh_dim] = Pending::kSum;
    }
  }
  return layout;
}

Layout result_layout(const Problem& problem, const Mesh& mesh, const Split& split,
                     const BoundPattern& result) {
  Layout layout;
  add_cuts(result, mesh, split, layout);
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    layout.pending[mesh_dim] = pending_of(problem, split.choices[mesh_dim], result);
  }
  return layout;
}

Shape known_shape(const BoundPattern& result) {
  Shape shape;
  for (const BoundDim& dim : result.dims) {
    Size& size = shape.emplace_back(1);
    for (const Extent& extent : dim.extents) {
      size = size * extent.size.value_or(extent.guess);
    }
  }
  return shape;
}

}  // namespace dtensor_rules
