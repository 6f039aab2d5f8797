// The arithmetic that cross entropy does once for each token, the same on both backends. Its
// functions are static because they are compiled for several instruction sets.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cross_entropy.h"

#ifdef __CUDACC__
#define DTENSOR_RULES_PER_TOKEN static __device__ __forceinline__
#else
#define DTENSOR_RULES_PER_TOKEN static inline
#endif

namespace dtensor_rules::kernels {

template <typename A, typename B>
DTENSOR_RULES_PER_TOKEN void absorb(LogitStatistics<A>& whole, const LogitStatistics<B>& piece) {
  whole.picked += piece.picked;
  whole.sum += piece.sum;
  if (piece.total == 0) {
    return;
  }
  if (whole.total == 0) {
    whole.peak = piece.peak;
    whole.total = piece.total;
    return;
  }
  const bool higher = piece.peak > whole.peak;
  const double gap = higher ? whole.peak - piece.peak : piece.peak - whole.peak;
  const auto lower = static_cast<A>(::exp(gap));
  whole.total = higher ? (whole.total * lower) + piece.total : whole.total + (piece.total * lower);
  whole.peak = higher ? piece.peak : whole.peak;
}

// Where the row's target lies in the piece, or -1.
DTENSOR_RULES_PER_TOKEN std::int64_t target_column(const LogitPiece& piece, std::int64_t row) {
  const std::int64_t target = piece.target[row];
  return piece.start <= target && target < piece.start + piece.cols ? target - piece.start : -1;
}

// Returns whether the target is in range or ignored.
template <typename A>
DTENSOR_RULES_PER_TOKEN bool write_token_loss(const TokenLossArgs& args, std::int64_t row) {
  const auto* pieces = static_cast<const LogitStatistics<A>*>(args.statistics) + row;
  LogitStatistics<double> whole{};
  for (std::int64_t piece = 0; piece < args.pieces; ++piece) {
    absorb(whole, pieces[piece * args.rows]);
  }
  const auto [classes, ignore_index, smoothing] = args.options;
  // Logits that are all -inf have no distribution.
  const double log_total = whole.total == 0 ? NAN : ::log(whole.total);
  double loss = (whole.peak - whole.picked) + log_total;
  if (smoothing > 0) {
    const double uniform = (whole.peak - (whole.sum / static_cast<double>(classes))) + log_total;
    loss = ((1 - smoothing) * loss) + (smoothing * uniform);
  }
  const std::int64_t target = args.target[row];
  const bool ignored = target == ignore_index;
  const bool valid = ignored || (0 <= target && target < classes);
  loss = ignored ? 0 : loss;
  static_cast<A*>(args.losses)[row] = static_cast<A>(loss);
  static_cast<Normalizer<A>*>(args.normalizers)[row] = {static_cast<A>(whole.peak),
                                                        static_cast<A>(1 / whole.total)};
  args.terms[row] = loss;
  args.terms[args.rows + row] = valid ? static_cast<float>(!ignored) : NAN;
  return valid;
}

// A logit has the gradient e^(logit - peak) * scale - shift, and the target's `pull` less.
template <typename A>
struct TokenGradient {
  A peak;
  A scale;
  A shift;
  A pull;
};

template <typename A>
DTENSOR_RULES_PER_TOKEN TokenGradient<A> token_gradient(const CrossEntropyBackwardArgs& args,
                                                        std::int64_t row) {
  A grad = 0;
  if (args.piece.target[row] != args.options.ignore_index) {
    grad = static_cast<const A*>(args.grad.data)[row * args.grad.stride];
    grad = args.count == nullptr ? grad : grad / static_cast<A>(*args.count);
  }
  const Normalizer<A> normalizer = static_cast<const Normalizer<A>*>(args.normalizers)[row];
  const auto smoothing = static_cast<A>(args.options.label_smoothing);
  return {normalizer.peak, grad * normalizer.scale,
          grad * smoothing / static_cast<A>(args.options.classes), grad * (1 - smoothing)};
}

}  // namespace dtensor_rules::kernels

#undef DTENSOR_RULES_PER_TOKEN
