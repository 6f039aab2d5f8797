// What a carry sends, for the planner's prices and for `explain`.
#pragma once

#include <vector>

#include "plan/moves.h"
#include "plan/split.h"

namespace dtensor_rules {

// The moves of one of the problem's carried states. None unless its factor is split.
std::vector<Move> carry_moves(const Problem& problem, const Mesh& mesh, const Split& split,
                              const Carry::State& state);

}  // namespace dtensor_rules
