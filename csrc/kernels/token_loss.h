// The arithmetic that the losses and log-probs do once for each token, the same on both backends.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/both_backends.h"
#include "kernels/cross_entropy.h"

namespace dtensor_rules::kernels {

// (high - low) / 4, which is finite where both are. A is a number or a vector.
template <typename A>
DTENSOR_RULES_BOTH_BACKENDS A quarter_gap(A high, A low) {
  return (high * 0.25F) - (low * 0.25F);
}

template <typename A>
DTENSOR_RULES_BOTH_BACKENDS A gain_of(const LossOptions& options) {
  return static_cast<A>(options.softcap > 0 ? options.softcap : 1) /
         static_cast<A>(options.temperature);
}

DTENSOR_RULES_BOTH_BACKENDS std::int64_t statistics_size(const LossOptions& options) {
  return options.log_probs ? kLogProbStatistics : kLossStatistics;
}

template <typename A>
DTENSOR_RULES_BOTH_BACKENDS LogitStatistics<A> read_statistics(const void* all, std::int64_t index,
                                                               const LossOptions& options) {
  const A* at = static_cast<const A*>(all) + (index * statistics_size(options));
  return {at[0],
          at[1],
          at[2],
          at[3],
          at[4],
          options.log_probs ? at[5] : 0,
          options.log_probs ? at[6] : 0};
}

template <typename A>
DTENSOR_RULES_BOTH_BACKENDS void write_statistics(void* all, std::int64_t index,
                                                  const LossOptions& options,
                                                  const LogitStatistics<A>& statistics) {
  A* at = static_cast<A*>(all) + (index * statistics_size(options));
  at[0] = statistics.peak;
  at[1] = statistics.total;
  at[2] = statistics.weight;
  at[3] = statistics.gap;
  at[4] = statistics.label;
  if (options.log_probs) {
    at[5] = statistics.spread;
    at[6] = statistics.below;
  }
}

// Restates the statistics from a peak that is no lower than their own.
template <typename A>
DTENSOR_RULES_BOTH_BACKENDS void raise_peak(LogitStatistics<A>& statistics, A peak, double gain) {
  // Logits that are all -inf have no total, and a gap that is 0 or infinite below any peak.
  if (statistics.total != 0 && peak != statistics.peak) {
    const auto rise = quarter_gap<double>(peak, statistics.peak);
    const double drop = -4 * (rise * gain);
    const double fade = ::exp(drop);
    const double spread = fade == 0 ? 0 : fade * (statistics.spread - (drop * statistics.total));
    statistics.spread = static_cast<A>(spread);
    statistics.total = static_cast<A>(fade * statistics.total);
    statistics.below = statistics.total;
    statistics.gap += static_cast<A>(rise * statistics.weight);
  }
}

template <typename A>
DTENSOR_RULES_BOTH_BACKENDS LogitStatistics<A> merged(LogitStatistics<A> whole,
                                                      LogitStatistics<A> piece, double gain) {
  const bool higher = whole.total == 0 || (piece.total != 0 && piece.peak > whole.peak);
  const A peak = higher ? piece.peak : whole.peak;
  raise_peak(whole, peak, gain);
  raise_peak(piece, peak, gain);
  return {
      peak,        whole.total + piece.total,   whole.weight + piece.weight, whole.gap + piece.gap,
      piece.label, whole.spread + piece.spread, whole.below + piece.below};
}

// Where the row's target lies in the piece, or -1.
DTENSOR_RULES_BOTH_BACKENDS std::int64_t target_column(const LogitPiece& piece, std::int64_t row) {
  const std::int64_t target = piece.target[row];
  return piece.start <= target && target < piece.start + piece.cols ? target - piece.start : -1;
}

// Whether the row's logits are left unread.
DTENSOR_RULES_BOTH_BACKENDS bool is_skipped(const LogitPiece& piece, const LossOptions& options,
                                            std::int64_t row) {
  return options.log_probs && piece.target[row] == options.ignore_index;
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

// Merges a row of the piece into its statistics. `line` lacks the weight and the label, and its
// gap is that under the smoothing's weights alone. `score(column)` reads the row.
template <typename A, typename Score>
DTENSOR_RULES_BOTH_BACKENDS void absorb_row(const LogitStatisticsArgs& args, std::int64_t row,
                                            LogitStatistics<A> line, const Score& score) {
  const LossOptions& options = args.options;
  const std::int64_t target = args.piece.target[row];
  const TargetKind kind = kind_of(target, options);
  line.weight = smoothing_weight<A>(options) * static_cast<A>(args.piece.cols);
  if (const std::int64_t column = target_column(args.piece, row);
      column >= 0 && kind == TargetKind::kClass) {
    const auto rest = static_cast<A>(1 - options.label_smoothing);
    line.weight += rest;
    line.gap += rest * quarter_gap<A>(line.peak, score(column));
  }
  constexpr std::int64_t kExactInFloat32 = std::int64_t{1} << 24;
  line.label = static_cast<A>(kind == TargetKind::kClass ? target % kExactInFloat32
                                                         : -static_cast<std::int64_t>(kind));
  const LogitStatistics<A> before = read_statistics<A>(args.statistics, row, options);
  write_statistics(args.statistics, row, options, merged(before, line, gain_of<A>(options)));
}

template <typename A>
DTENSOR_RULES_BOTH_BACKENDS TargetKind write_token_loss(const TokenLossArgs& args,
                                                        std::int64_t row) {
  const LossOptions& options = args.options;
  const double gain = gain_of<A>(options);
  TargetKind kind = kind_of(args.target[row], options);
  LogitStatistics<double> whole{};
  for (std::int64_t index = 0; index < args.pieces; ++index) {
    const auto piece = read_statistics<A>(args.statistics, (index * args.rows) + row, options);
    kind = index == 0 || piece.label == whole.label ? kind : TargetKind::kDisputed;
    whole = merged<double>(
        whole,
        {piece.peak, piece.total, piece.weight, piece.gap, piece.label, piece.spread, piece.below},
        gain);
  }
  // Logits that are all -inf have no distribution.
  double log_total = whole.total == 0 ? NAN : ::log(whole.total);
  // One class is at the peak, and the others are small beside it.
  if (options.log_probs && whole.total < 1.5 && whole.total - whole.below > 0.5) {
    whole.total = 1 + whole.below;
    log_total = ::log1p(whole.below);
  }
  const double spread = whole.spread / whole.total;
  const double logsumexp = whole.total == 0 ? -INFINITY : (whole.peak * gain) + log_total;
  double loss = (4 * (whole.gap * gain)) + log_total;
  loss += options.z_loss > 0 ? options.z_loss * logsumexp * logsumexp : 0;

  const auto result = [&](double value) -> double {
    const double otherwise = kind == TargetKind::kIgnored ? 0 : NAN;
    return kind == TargetKind::kClass ? value : otherwise;
  };
  static_cast<A*>(args.results[0])[row] = static_cast<A>(result(options.log_probs ? -loss : loss));
  if (options.log_probs) {
    static_cast<A*>(args.results[1])[row] = static_cast<A>(result(log_total + spread));
    static_cast<A*>(args.results[2])[row] = static_cast<A>(result(logsumexp));
  }
  const bool skipped = options.log_probs && kind == TargetKind::kIgnored;
  static_cast<Normalizer<A>*>(args.normalizers)[row] =
      skipped ? Normalizer<A>{}
              : Normalizer<A>{static_cast<A>(whole.peak), static_cast<A>(1 / whole.total),
                              static_cast<A>(options.log_probs ? spread : 0)};
  args.terms[row] = result(loss);
  args.terms[args.rows + row] = kind == TargetKind::kDisputed ? INFINITY : result(1);
  return kind;
}

// A logit has the gradient e^drop * (scale + drop * slope) - shift, and the target's `pull` less.
// A soft cap multiplies that by 1 - score^2.
template <typename A>
struct TokenGradient {
  A peak;
  A scale;
  A slope;
  A shift;
  A pull;
};

// Every thread of a row calls this, so it stays in A: most GPUs are slow in float64.
template <typename A>
DTENSOR_RULES_BOTH_BACKENDS TokenGradient<A> token_gradient(const CrossEntropyBackwardArgs& args,
                                                            std::int64_t row) {
  const LossOptions& options = args.options;
  const bool counts = args.piece.target[row] != options.ignore_index;
  const A count = args.count == nullptr ? 1 : static_cast<A>(*args.count);
  const auto upstream = [&](const Input& grad) -> A {
    return counts && grad.data != nullptr ? static_cast<const A*>(grad.data)[row * grad.stride] /
                                                count / static_cast<A>(options.temperature)
                                          : 0;
  };
  const Normalizer<A> normalizer = static_cast<const Normalizer<A>*>(args.normalizers)[row];
  const A by_loss = options.log_probs ? -upstream(args.grads[0]) : upstream(args.grads[0]);
  const A by_entropy = upstream(args.grads[1]);
  A by_logsumexp = upstream(args.grads[2]);
  if (counts && options.z_loss > 0) {
    A logsumexp = normalizer.peak * gain_of<A>(options);
    if constexpr (std::is_same_v<A, double>) {
      logsumexp -= ::log(normalizer.scale);
    } else {
      logsumexp -= ::logf(normalizer.scale);
    }
    by_logsumexp += 2 * static_cast<A>(options.z_loss) * by_loss * logsumexp;
  }
  const A by_share = by_loss + by_logsumexp - (by_entropy * normalizer.spread);
  return {normalizer.peak, by_share * normalizer.scale, -by_entropy * normalizer.scale,
          by_loss * smoothing_weight<A>(options),
          by_loss * static_cast<A>(1 - options.label_smoothing)};
}

}  // namespace dtensor_rules::kernels
