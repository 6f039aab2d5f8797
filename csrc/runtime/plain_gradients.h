// A registered op's autograd runs above DTensor, and its backward computes DTensors. Left alone, it
// would hand one to a plain tensor that was passed beside them.
#pragma once

#include <string>

namespace dtensor_rules {

// From now on, such a tensor gets a plain gradient from this op, summed over the ranks.
void keep_gradients_plain(const std::string& op);

}  // namespace dtensor_rules
