// The arithmetic that cross entropy does once for each token, the same on both backends.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/both_backends.h"
#include "kernels/cross_entropy.h"

namespace dtensor_rules::kernels {

// (high - low) / 4, which is finite where both are. A is a number or a vector.
template <typename A>
DTENSOR_RULES_BOTH_BACKENDS A quarter_gap(A high, A low) {
  return (high * 0.25F) - (low * 0.25F);
}

template <typename A, typename B>
DTENSOR_RULES_BOTH_BACKENDS void absorb(LogitStatistics<A>& whole,
                                        const LogitStatistics<B>& piece) {
  // Logits that are all -inf have no total, and a gap that is 0 or infinite below any peak.
  if (whole.total == 0) {
    whole.peak = piece.peak;
    whole.total = piece.total;
  } else if (piece.total != 0) {
    const bool higher = piece.peak > whole.peak;
    const double rise = quarter_gap<double>(piece.peak, whole.peak) * (higher ? 1 : -1);
    const auto lower = static_cast<A>(::exp(-4 * rise));
    whole.total =
        higher ? (whole.total * lower) + piece.total : whole.total + (piece.total * lower);
    whole.gap += static_cast<A>(rise * (higher ? whole.weight : piece.weight));
    whole.peak = higher ? piece.peak : whole.peak;
  }
  whole.weight += piece.weight;
  whole.gap += piece.gap;
  whole.label = piece.label;
}

// Where the row's target lies in the piece, or -1.
DTENSOR_RULES_BOTH_BACKENDS std::int64_t target_column(const LogitPiece& piece, std::int64_t row) {
  const std::int64_t target = piece.target[row];
  return piece.start <= target && target < piece.start + piece.cols ? target - piece.start : -1;
}

// The weight that label smoothing gives to every class.
template <typename A>
DTENSOR_RULES_BOTH_BACKENDS A smoothing_weight(const LossOptions& options) {
  return static_cast<A>(options.label_smoothing) / static_cast<A>(options.classes);
}

enum class TargetKind : std::uint8_t { kClass, kIgnored, kOutOfRange, kDisputed };

DTENSOR_RULES_BOTH_BACKENDS TargetKind kind_of(std::int64_t target, const LossOptions& options) {
  if (target == options.ignore_index) {
    return TargetKind::kIgnored;
  }
  return 0 <= target && target < options.classes ? TargetKind::kClass : TargetKind::kOutOfRange;
}

// Merges a row of the piece into its statistics. `line` has the peak, the total, and the gap under
// the smoothing's weights alone. `logit(column)` reads the row.
template <typename A, typename Logit>
DTENSOR_RULES_BOTH_BACKENDS void absorb_row(const LogitStatisticsArgs& args, std::int64_t row,
                                            LogitStatistics<A> line, const Logit& logit) {
  line.weight = smoothing_weight<A>(args.options) * static_cast<A>(args.piece.cols);
  if (const std::int64_t column = target_column(args.piece, row); column >= 0) {
    const auto rest = static_cast<A>(1 - args.options.label_smoothing);
    line.weight += rest;
    line.gap += rest * quarter_gap<A>(line.peak, logit(column));
  }
  constexpr std::int64_t kExactInFloat32 = std::int64_t{1} << 24;
  const std::int64_t target = args.piece.target[row];
  const TargetKind kind = kind_of(target, args.options);
  line.label = static_cast<A>(kind == TargetKind::kClass ? target % kExactInFloat32
                                                         : -static_cast<std::int64_t>(kind));
  absorb(static_cast<LogitStatistics<A>*>(args.statistics)[row], line);
}

template <typename A>
DTENSOR_RULES_BOTH_BACKENDS TargetKind write_token_loss(const TokenLossArgs& args,
                                                        std::int64_t row) {
  const auto* pieces = static_cast<const LogitStatistics<A>*>(args.statistics) + row;
  TargetKind kind = kind_of(args.target[row], args.options);
  LogitStatistics<double> whole{};
  for (std::int64_t piece = 0; piece < args.pieces; ++piece) {
    absorb(whole, pieces[piece * args.rows]);
    kind = whole.label == pieces->label ? kind : TargetKind::kDisputed;
  }
  // Logits that are all -inf have no distribution.
  const double log_total = whole.total == 0 ? NAN : ::log(whole.total);
  double loss = NAN;
  double count = kind == TargetKind::kDisputed ? INFINITY : NAN;
  if (kind == TargetKind::kClass) {
    loss = (4 * whole.gap) + log_total;
    count = 1;
  } else if (kind == TargetKind::kIgnored) {
    loss = 0;
    count = 0;
  }
  static_cast<A*>(args.losses)[row] = static_cast<A>(loss);
  static_cast<Normalizer<A>*>(args.normalizers)[row] = {static_cast<A>(whole.peak),
                                                        static_cast<A>(1 / whole.total)};
  args.terms[row] = loss;
  args.terms[args.rows + row] = count;
  return kind;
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
DTENSOR_RULES_BOTH_BACKENDS TokenGradient<A> token_gradient(const CrossEntropyBackwardArgs& args,
                                                            std::int64_t row) {
  A grad = 0;
  if (args.piece.target[row] != args.options.ignore_index) {
    grad = static_cast<const A*>(args.grad.data)[row * args.grad.stride];
    grad = args.count == nullptr ? grad : grad / static_cast<A>(*args.count);
  }
  const Normalizer<A> normalizer = static_cast<const Normalizer<A>*>(args.normalizers)[row];
  return {normalizer.peak, grad * normalizer.scale, grad * smoothing_weight<A>(args.options),
          grad * static_cast<A>(1 - args.options.label_smoothing)};
}

}  // namespace dtensor_rules::kernels
