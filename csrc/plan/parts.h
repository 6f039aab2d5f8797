// Calls under `local`, where a plain tensor is a rank's part of a whole that no object stands for.
//
// For `x[b (s 2)], w[_] -> [b s]` with s split on 2 ranks, whose `x` have 6 and 2 columns:
//
//   s         parts of 3 and 1 steps
//   x         global shape (b, 8), dim 1 cut into 6 and 2
//   w         a replica
//   result 0  ends up with dim 1 cut into 3 and 1
#pragma once

#include <vector>

#include "plan/split.h"

namespace dtensor_rules {

// Gives the plain tensors of a problem their global shapes and their layouts. Returns how the
// caller has split the factors. Throws ShardingError if the parts make up no whole.
Split place_parts(const Rule& rule, Call& call, const std::vector<size_t>& tensors);

// Decides along which mesh dims the gradient of each replica stays a term, once all are placed.
void settle_gradients(Call& call);

// Makes the results end up split as `given`, and finished.
void follow_parts(Split given, Problem& problem);

}  // namespace dtensor_rules
