#include "plan/carry.h"

#include <algorithm>

namespace dtensor_rules {

std::vector<Move> carry_moves(const Problem& problem, const Mesh& mesh, const Split& split,
                              const Carry::State& state) {
  const Carry& carry = problem.carry;
  const BoundPattern& last = problem.results[state.result];
  int64_t item_bytes = 4;  // kernels keep their state in float32 or wider
  for (const Operand& operand : problem.operands) {
    item_bytes = std::max(item_bytes, operand.tensor->floating ? operand.tensor->item_bytes : 0);
  }
  if (state.operand) {
    item_bytes = problem.operands[*state.operand].tensor->item_bytes;
  }
  Shape shape = known_shape(last);
  if (carry.bounds) {
    shape[0] = 1;
  }
  double bytes =
      local_bytes(shape, item_bytes, result_layout(problem, mesh, split, last).cuts, mesh);
  if (carry.at_once() && bytes > 0) {
    const auto local = [&](int factor) {
      return range_of(problem, mesh, split, factor, Coordinate(mesh.size())).length.weight();
    };
    const double columns = carry.column == kNoFactor ? 1 : local(carry.column);
    double rows = bytes / static_cast<double>(item_bytes) / columns;
    for (const int factor : carry.batch) {
      rows /= local(factor);
    }
    bytes *= (columns + rows) / columns;
  }
  std::vector<Move> moves;
  const Line line = line_of(split, carry.factor);
  for (const int mesh_dim : line.innermost_first()) {
    const auto ranks = static_cast<double>(mesh[mesh_dim]);
    Move& move = moves.emplace_back();
    move.kind = carry.at_once() ? Move::Kind::kAllGather : Move::Kind::kShift;
    move.mesh_dim = mesh_dim;
    move.bytes = carry.at_once() ? bytes * (ranks - 1) : bytes;
    bytes *= carry.at_once() ? ranks : 1;
  }
  return moves;
}

}  // namespace dtensor_rules
