#pragma once

#include "runtime/host.h"

namespace dtensor_rules {

// Runs a move that has a route. The result shares no memory with `local` if the move communicates.
at::Tensor move_halo(const at::Tensor& local, const Move& move, const LocalMesh& mesh);

}  // namespace dtensor_rules
