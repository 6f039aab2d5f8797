#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/costs.h"

namespace dtensor_rules {

enum class Demand : uint8_t { kAny, kSplit, kReplicate };

// The choices that a mesh dim has. One that holds replicas of every operand keeps them: to split
// there would hand the caller shards that it did not ask for.
std::vector<Choice> open_choices(const Problem& problem, const Costs& costs, int mesh_dim,
                                 Demand demand);

// The cheapest split that meets `demands`, one per mesh dim. There is one unless some are kSplit.
//
// This is branch and bound over the mesh dims, with a fixed budget of candidates. A split that
// moves nothing is always found. Otherwise the answer is the optimum when the budget lasts, as it
// does on small meshes, and a local optimum when it does not. It is the same on every rank either
// way.
std::optional<Split> find_split(const Problem& problem, const Mesh& mesh,
                                const std::vector<Demand>& demands);

}  // namespace dtensor_rules
