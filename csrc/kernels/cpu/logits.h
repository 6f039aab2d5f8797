// The statistics from which a softmax follows.
#pragma once

#include <type_traits>

#include "kernels/cpu/exp.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"

namespace dtensor_rules::kernels::CPU_CAPABILITY {

template <typename T>
inline constexpr Acc<T> kLowest = std::is_same_v<T, double> ? -__DBL_MAX__ : -__FLT_MAX__;

// The maximum of a line and the sum of e^(x - maximum). The maximum is never -inf, so a piece that
// holds nothing else adds zero. As in aten, a NaN or a +inf makes the sum NaN.
template <typename T>
struct Statistics {
  Vec<T> peak;
  Vec<T> total;
};

template <typename T, typename Line>
Vec<T> peak_of(const Line& line, const T* x) {
  return max(splat<T>(kLowest<T>),
             max_of<T>(line, [&](int64_t i, auto count) { return load(x + line.at(i), count); }));
}

// Calls `keep(index, exponentials, count)` on the way.
template <typename T, typename Line, typename Keep = Unused>
Statistics<T> line_statistics(const Line& line, const T* x, const Keep& keep = {}) {
  const Vec<T> peak = peak_of(line, x);
  const auto share = [&](int64_t i, auto count) {
    prefetch(x, line.at(i + line.size), count);
    return fill_after<T>(exp_of_drop<T>(load(x + line.at(i), count) - peak), count, 0);
  };
  return {peak, sum_of<T>(line, share, keep)};
}

}  // namespace dtensor_rules::kernels::CPU_CAPABILITY
