// The statistics from which a softmax follows.
#pragma once

#include <cfloat>
#include <type_traits>

#include "kernels/cuda/teams.cuh"

namespace dtensor_rules::kernels::gpu {

// The maximum of a line and the sum of e^(x - maximum), taken in one pass that rescales the sum as
// the maximum grows. The maximum starts finite so that a run of -inf adds zeros. As in aten, a NaN
// or a +inf makes the sum NaN. The exponentials are as exact as a result of type Out needs.
template <typename Out>
struct Statistics {
  using A = Acc<Out>;

  A peak = static_cast<A>(std::is_same_v<A, float> ? -FLT_MAX : -DBL_MAX);
  A total = 0;

  template <int N>
  __device__ __forceinline__ void add(const Lanes<A, N>& values) {
    const A before = peak;
    for_lanes<N>([&](int i) { peak = Max{}(peak, values[i]); });
    const A sum = sum_lanes<N>([&](int i) { return exp_term_for<Out>(values[i] - peak); });
    total = (total * exp_term_for<Out>(before - peak)) + sum;
  }

  __device__ __forceinline__ void add_piece(A piece_peak, A piece_total) {
    const A before = peak;
    peak = Max{}(peak, piece_peak);
    total = (total * exp_for<Out>(before - peak)) + (piece_total * exp_for<Out>(piece_peak - peak));
  }

  // From what this thread has added to what its team has.
  template <typename Team>
  __device__ __forceinline__ void reduce() {
    const A own = peak;
    peak = Team::reduce(peak, Max{});
    total = Team::reduce(total * exp_for<Out>(own - peak), Sum{});
  }
};

}  // namespace dtensor_rules::kernels::gpu
