#pragma once

#include <cstdint>
#include <vector>

#include "plan/halo.h"
#include "plan/problem.h"

namespace dtensor_rules {

// What one mesh dim does in a call.
struct Choice {
  enum class Kind : uint8_t { kReplicate, kSplit, kLinear };

  Kind kind = Kind::kReplicate;
  int index = 0;       // of the factor or the linear group
  bool joint = false;  // the mesh dim splits `(h g)`: the factor, and its `outer` too

  bool operator==(const Choice&) const = default;
  [[nodiscard]] bool splits(int factor) const { return kind == Kind::kSplit && index == factor; }
};

// One way to divide a problem among the ranks.
struct Split {
  std::vector<Choice> choices;  // by mesh dim
  // The cuts of the factors' index ranges, in the order they apply: `dim` is a factor. Mesh dims of
  // one rank have none. That of a joint choice is listed for the inner factor.
  std::vector<Cut> cuts;
};

// One rank's part of a factor.
struct Range {
  Size offset;
  Size length;
  std::vector<int> mesh_dims;  // that cut it, outermost first
};

Range range_of(const Problem& problem, const Mesh& mesh, const Split& split, int factor,
               const Coordinate& coordinate);

// `range` with a halo, if there is one.
Range widened(Range range, const Problem& problem, const std::optional<Reach>& reach);
Line line_of(const Split& split, int factor);
// Of a tensor with this global shape, along the factors that are split.
std::vector<Halo> halos_of(const Split& split, const BoundPattern& bound, const Shape& shape);

// What is left for a joint choice to do in a tensor that has `h` without `g`, and that it therefore
// does not cut: each rank has one of the `pieces` steps of `h`. See Move::Kind::kSelect.
std::vector<Cut> selections(const Problem& problem, const Mesh& mesh, const Split& split,
                            const BoundPattern& bound);

enum class Obstacle : uint8_t { kNone, kEmptyShard, kInsideBlock, kUneven, kNotContiguous };

// Why the cuts of `factor` in `split` cannot be made.
Obstacle find_obstacle(const Problem& problem, const Mesh& mesh, const Split& split, int factor);
// For cuts that can be made.
bool leaves_a_shard_empty(const Problem& problem, const Mesh& mesh, const Split& split, int factor);

// The cuts that `split` makes in a tensor, and no pending reduction.
Layout cut_layout(const Problem& problem, const Mesh& mesh, const Split& split,
                  const BoundPattern& bound);
Layout operand_layout(const Problem& problem, const Mesh& mesh, const Split& split, int operand);
// `result` may have had unknown sizes filled in.
Layout result_layout(const Problem& problem, const Mesh& mesh, const Split& split,
                     const BoundPattern& result);
// Where a result ends up that the kernel has `left` in some layout.
inline Layout destination_of(const Problem& problem, const Mesh& mesh, const BoundPattern& result,
                             const Layout& left) {
  return problem.destination ? problem.destination(problem, mesh, result, left) : left;
}

// Whether `choice` leaves an operand, or a result, to be reduced along its mesh dim.
bool stays_partial(const Problem& problem, Choice choice, int operand);
Pending pending_of(const Problem& problem, Choice choice, const BoundPattern& result);

// The sizes of a result, with a guess for those that are unknown.
Shape known_shape(const BoundPattern& result);

}  // namespace dtensor_rules
