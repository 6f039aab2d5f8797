// The arithmetic that RMS norm does once for each row, the same on both backends.
//
// float32 holds numbers whose squares it does not. Kernels sum in float32, and again in float64
// where that overflowed or underflowed.
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "kernels/both_backends.h"
#include "kernels/rms_norm.h"

namespace dtensor_rules::kernels {

template <typename A>
DTENSOR_RULES_BOTH_BACKENDS bool needs_float64(RmsNormSums<A> sums, const RmsNormInputs& in) {
  if constexpr (std::is_same_v<A, double>) {
    return false;
  } else {
    // Beside a sum or an eps of this size, squares that underflow do not count.
    constexpr float kSmall = 0x1p-80F;
    const bool finite = sums.squares <= FLT_MAX && -FLT_MAX <= sums.dot && sums.dot <= FLT_MAX;
    return !finite || (sums.squares < kSmall && static_cast<float>(in.eps) < kSmall);
  }
}

template <typename A>
struct RowScale {
  A scale;       // 1 / sqrt(mean(x * x) + eps)
  A projection;  // mean(grad * weight * x * scale)
};

template <typename A>
DTENSOR_RULES_BOTH_BACKENDS RowScale<A> row_scale_in(RmsNormSums<A> sums, const RmsNormInputs& in) {
  const auto width = static_cast<A>(in.width);
  const A mean = (sums.squares / width) + static_cast<A>(in.eps);
  A scale = 0;
  if constexpr (std::is_same_v<A, double>) {
    scale = 1 / ::sqrt(mean);
  } else {
    scale = 1 / ::sqrtf(mean);
  }
  return {scale, sums.dot / width * scale};
}

// Stays in A where it can, since most GPUs are slow in float64.
template <typename A>
DTENSOR_RULES_BOTH_BACKENDS RowScale<A> row_scale(RmsNormSums<double> sums,
                                                  const RmsNormInputs& in) {
  const RmsNormSums<A> rounded{static_cast<A>(sums.squares), static_cast<A>(sums.dot)};
  if (!needs_float64(rounded, in)) {
    return row_scale_in(rounded, in);
  }
  const RowScale<double> wide = row_scale_in(sums, in);
  return {static_cast<A>(wide.scale), static_cast<A>(wide.projection)};
}

}  // namespace dtensor_rules::kernels
