#include "plan/split.h"

#include <algorithm>
#include <numeric>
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

// The steps of `h` that other mesh dims have left a rank, if `cut` is a joint one of `(h g)`.
int64_t outer_steps(const Problem& problem, const Mesh& mesh, const Split& split, const Cut& cut) {
  if (!split.choices[cut.mesh_dim].joint) {
    return 1;
  }
  const int outer = problem.factors[cut.dim].outer;
  return local_length(problem.factors[outer].size.value_or(1), outer, split.cuts, mesh,
                      Coordinate(mesh.size()))
      .pin();
}

// Each step of `h` must get equally many ranks, and more than one, and each of those equally much.
Obstacle find_joint_obstacle(const Problem& problem, const Mesh& mesh, const Split& split,
                             const std::vector<Cut>& own) {
  const Factor& inner = problem.factors[own[0].dim];
  const Size outer = problem.factors[inner.outer].size.value_or(0);
  const auto is_plain = [&](const Cut& cut) {
    return (cut.dim != inner.outer && cut.dim != own[0].dim) ||
           (cut.pieces == 1 && !cut.parts && (cut == own[0] || !split.choices[cut.mesh_dim].joint));
  };
  if (!std::ranges::all_of(split.cuts, is_plain) ||
      !divides_evenly(outer, inner.outer, split.cuts, mesh)) {
    return Obstacle::kUneven;
  }
  const int64_t steps = outer_steps(problem, mesh, split, own[0]);
  const int64_t ranks = mesh[own[0].mesh_dim];
  const Size size = inner.size.value_or(0);
  const bool fits = steps > 1 && ranks > steps && ranks % steps == 0 && size > 0 &&
                    divides_evenly(size * steps, own[0].dim, own, mesh);
  return fits ? Obstacle::kNone : Obstacle::kUneven;
}

// Follows every distinct length that a rank can be left with.
struct Lengths {
  const Factor* factor;
  const Mesh* mesh;
  const std::vector<Cut>* cuts;
  bool even;
  bool may_be_empty;

  // `at_end` says that the part holds the last block.
  [[nodiscard]] Obstacle follow(size_t step, const Size& length, bool at_end) const {
    if (step == cuts->size()) {
      return Obstacle::kNone;
    }
    const int64_t pieces = (*cuts)[step].pieces;
    const int64_t ranks = (*mesh)[(*cuts)[step].mesh_dim];
    if (pieces > 1 && !(length % pieces == 0)) {
      return Obstacle::kUneven;
    }
    const Size piece = length / pieces;
    const Size full = ceil_div(piece, ranks);
    Size last = piece - full * (ranks - 1);
    if (!(last > 0)) {
      if (!may_be_empty || !piece.example() || !(piece > 0)) {
        return Obstacle::kEmptyShard;
      }
      last = (piece - 1) % full + 1;
    }
    if (even && !(piece % ranks == 0)) {
      return Obstacle::kUneven;
    }
    for (const Block& block : factor->blocks) {
      const Size elements = piece * block.size - (at_end ? block.shortfall : 0);
      if (!(ceil_div(elements, ranks) == full * block.size) ||
          (block.shortfall > 0 && (even || pieces > 1))) {
        return Obstacle::kInsideBlock;
      }
    }
    if (step + 1 == cuts->size()) {
      return Obstacle::kNone;
    }
    const Obstacle obstacle = follow(step + 1, last * pieces, at_end);
    return obstacle != Obstacle::kNone || (last == full && !at_end)
               ? obstacle
               : follow(step + 1, full * pieces, false);
  }
};

// The elements that `dim` has for each step of `factor`, in each piece.
Size block_after(const BoundDim& dim, int factor) {
  Size block = 1;
  for (auto extent = dim.extents.rbegin(); extent->factor != factor; ++extent) {
    block = block * extent->size.value_or(extent->guess);
  }
  return block;
}

Shape in_elements(Shape steps, const Size& block, const Size& shortfall) {
  bool last = true;
  for (auto length = steps.rbegin(); length != steps.rend(); ++length) {
    const bool is_short = *length > 0 && std::exchange(last, false);
    *length = *length * block - (is_short ? shortfall : 0);
  }
  return steps;
}

// Null if they are chunks after all, so that such a layout equals that of a DTensor.
std::shared_ptr<const Parts> parts_in(const BoundDim& dim, const Cut& cut, int64_t pieces,
                                      const Mesh& mesh) {
  if (!cut.parts || pieces == 0) {
    return nullptr;
  }
  Shape lengths = in_elements(cut.parts->lengths, block_after(dim, cut.dim), dim.shortfall);
  const Size total = std::accumulate(lengths.begin(), lengths.end(), Size(0));
  const Line line{cut.parts->mesh_dims};
  bool chunks = pieces == 1;
  for (int64_t rank = 0; rank < std::ssize(lengths); ++rank) {
    chunks = chunks && line.part(total, mesh, rank).length() == lengths[rank];
  }
  return chunks ? nullptr : std::make_shared<Parts>(Parts{line.mesh_dims, std::move(lengths)});
}

// The caller's parts serve as they are, or not at all.
Obstacle find_parts_obstacle(const Problem& problem, const Split& split,
                             const std::vector<Cut>& own, bool may_be_empty) {
  const Parts& parts = *own[0].parts;
  const auto shares = [&](const BoundPattern& bound) {
    return shares_dim_with_split_factor(bound, split, own[0].dim);
  };
  if (!std::ranges::equal(own, parts.mesh_dims, {}, &Cut::mesh_dim) || !own.back().parts ||
      std::ranges::any_of(problem.operands, shares) ||
      std::ranges::any_of(problem.results, shares)) {
    return Obstacle::kUneven;
  }
  return may_be_empty || std::ranges::count(parts.lengths, Size(0)) == 0 ? Obstacle::kNone
                                                                         : Obstacle::kEmptyShard;
}

Obstacle obstacle_to(const Problem& problem, const Mesh& mesh, const Split& split, int factor,
                     bool may_be_empty) {
  const Factor& facts = problem.factors[factor];
  std::vector<Cut> own;
  std::ranges::copy_if(split.cuts, std::back_inserter(own),
                       [&](const Cut& cut) { return cut.dim == factor; });
  if (std::ranges::any_of(own, [&](const Cut& cut) { return split.choices[cut.mesh_dim].joint; })) {
    return find_joint_obstacle(problem, mesh, split, own);
  }
  if (!own.empty() && own[0].parts) {
    return find_parts_obstacle(problem, split, own, may_be_empty && !facts.packed);
  }
  const bool strided = std::ranges::any_of(own, [](const Cut& cut) { return cut.pieces > 1; });
  if (strided && (facts.contiguous || !in_mesh_order(own, mesh))) {
    return Obstacle::kNotContiguous;
  }
  const Lengths lengths{&facts, &mesh, &own, must_be_even(problem, split, own, factor),
                        may_be_empty && !facts.packed && !strided};
  return lengths.follow(0, facts.size.value_or(0), facts.ends_short());
}

}  // namespace

Obstacle find_obstacle(const Problem& problem, const Mesh& mesh, const Split& split, int factor) {
  // What a collective function or a carry makes of stand-ins could reach other ranks.
  const auto is_collective = [&](const Cut& cut) {
    return problem.factors[cut.dim].collective || cut.dim == problem.carry.factor;
  };
  return obstacle_to(problem, mesh, split, factor,
                     problem.factors[factor].filled_because.empty() &&
                         std::ranges::none_of(split.cuts, is_collective));
}

bool leaves_a_shard_empty(const Problem& problem, const Mesh& mesh, const Split& split,
                          int factor) {
  return problem.factors[factor].filled_because.empty() &&
         obstacle_to(problem, mesh, split, factor, /*may_be_empty=*/false) != Obstacle::kNone;
}

Range range_of(const Problem& problem, const Mesh& mesh, const Split& split, int factor,
               const Coordinate& coordinate) {
  Range range{0, problem.factors[factor].size.value_or(0), {}};
  const auto take = [&](const Cut& cut, int64_t parts, int64_t part) {
    range.offset = range.offset + ceil_div(range.length, parts) * part;
    range.length = local_length(range.length, 0, {{0, 0, cut.pieces}}, {parts}, {part});
    range.mesh_dims.push_back(cut.mesh_dim);
  };
  for (const Cut& cut : split.cuts) {
    if (cut.dim == factor && cut.parts) {
      const Interval held = cut.parts->held(cut.mesh_dim, mesh, coordinate);
      range.offset = held.begin;
      range.length = held.length();
      range.mesh_dims.push_back(cut.mesh_dim);
    } else if (cut.dim == factor) {
      const int64_t parts = mesh[cut.mesh_dim] / outer_steps(problem, mesh, split, cut);
      take(cut, parts, coordinate[cut.mesh_dim] % parts);
    }
  }
  for (const Cut& cut : split.cuts) {
    if (split.choices[cut.mesh_dim].joint && problem.factors[cut.dim].outer == factor) {
      const int64_t steps = outer_steps(problem, mesh, split, cut);
      take(cut, steps, coordinate[cut.mesh_dim] * steps / mesh[cut.mesh_dim]);
    }
  }
  return range;
}

Range widened(Range range, const Problem& problem, const std::optional<Reach>& reach) {
  if (reach && !range.mesh_dims.empty()) {
    const Interval wide = widen({range.offset, range.offset + range.length}, reach->before,
                                reach->after, problem.factors[reach->factor].size.value_or(0));
    range.offset = wide.begin;
    range.length = wide.length();
  }
  return range;
}

Line line_of(const Split& split, int factor) {
  Line line;
  for (const Cut& cut : split.cuts) {
    if (cut.dim == factor) {
      line.mesh_dims.push_back(cut.mesh_dim);
      line.lengths = cut.parts ? cut.parts->lengths : Shape();
    }
  }
  return line;
}

std::vector<Halo> halos_of(const Split& split, const BoundPattern& bound, const Shape& shape) {
  std::vector<Halo> halos;
  for (const Reach& reach : bound.reaches) {
    if (const auto dim = bound.dim_of(reach.factor); dim && is_split(split, reach.factor)) {
      Size block = 1;
      for (const Extent& extent : bound.dims[*dim].extents) {
        block = extent.factor == reach.factor ? block : block * extent.size.value_or(extent.guess);
      }
      Line line = line_of(split, reach.factor);
      line.lengths = in_elements(std::move(line.lengths), block, bound.dims[*dim].shortfall);
      halos.push_back(
          {*dim, shape[*dim], reach.before * block, reach.after * block, std::move(line)});
    }
  }
  return halos;
}

std::vector<Cut> selections(const Problem& problem, const Mesh& mesh, const Split& split,
                            const BoundPattern& bound) {
  std::vector<Cut> found;
  for (const Cut& cut : split.cuts) {
    if (split.choices[cut.mesh_dim].joint && !bound.dim_of(cut.dim)) {
      if (const auto dim = bound.dim_of(problem.factors[cut.dim].outer)) {
        found.push_back({*dim, cut.mesh_dim, outer_steps(problem, mesh, split, cut)});
      }
    }
  }
  return found;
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
    case Combine::kLast:
      return problem.carry.ends_everywhere() ? Pending::kNone : Pending::kSum;
    default:
      return Pending::kNone;
  }
}

Layout cut_layout(const Problem& problem, const Mesh& mesh, const Split& split,
                  const BoundPattern& bound) {
  Layout layout;
  for (int dim = 0; std::cmp_less(dim, bound.dims.size()); ++dim) {
    Size outer = 1;  // what a rank holds of the parts in front
    for (const Extent& extent : bound.dims[dim].extents) {
      Size local = extent.size.value_or(1);
      for (const Cut& cut : split.cuts) {
        if (cut.dim == extent.factor) {
          if (const int64_t steps = outer_steps(problem, mesh, split, cut); steps > 1) {
            outer = outer / steps;
            local = local * steps;
          }
          const int64_t pieces = outer.pin() * cut.pieces;
          // A part in front that turns out empty leaves no pieces.
          layout.cuts.push_back({dim, cut.mesh_dim, std::max<int64_t>(pieces, 1),
                                 parts_in(bound.dims[dim], cut, pieces, mesh)});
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
  return layout;
}

Layout operand_layout(const Problem& problem, const Mesh& mesh, const Split& split, int operand) {
  Layout layout = cut_layout(problem, mesh, split, problem.operands[operand]);
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    if (stays_partial(problem, split.choices[mesh_dim], operand)) {
      layout.pending[mesh_dim] = Pending::kSum;
    }
  }
  return layout;
}

Layout result_layout(const Problem& problem, const Mesh& mesh, const Split& split,
                     const BoundPattern& result) {
  Layout layout = cut_layout(problem, mesh, split, result);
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
    size = dim.shortfall > 0 ? size - dim.shortfall : size;
  }
  return shape;
}

}  // namespace dtensor_rules
