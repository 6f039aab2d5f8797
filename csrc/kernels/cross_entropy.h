// Cross entropy and log-probs over logits that come in pieces: a rank's share of the classes, or a
// tile of that. Everything but the logits and their gradient is contiguous, in the type of their
// arithmetic.
//
// A class's score is its logit, or tanh(logit / softcap). Its drop is (score - peak) * gain, where
// the peak is the highest score and the gain is (softcap or 1) / temperature. Probabilities go as
// e^drop. Since the gain comes after the subtraction, it makes no score overflow.
#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace dtensor_rules::kernels {

// What a token's results need to know of some of its logits. All zeros stand for no logits.
//
// The target and the smoothing give each class a weight, and the weights add up to 1. The loss is
// log(total) plus the weighted sum of -drop, and the entropy is log(total) + spread / total. No
// term of them is negative, so nothing cancels, and a quarter of the gap cannot overflow.
template <typename A>
struct LogitStatistics {
  A peak;
  A total;   // Of e^drop.
  A weight;  // Of these classes together.
  A gap;     // The weighted sum of (peak - score) / 4.
  A label;   // Stands for the target, so that ranks can compare theirs.
  A spread;  // The sum of -drop * e^drop.
  A below;   // The total without the classes at the peak, beside which it would be rounded away.
};

// How many of those a token has in memory. A loss does without the last two.
inline constexpr std::int64_t kLossStatistics = 5;
inline constexpr std::int64_t kLogProbStatistics = 7;

// What backward needs to know of all of a token's logits.
template <typename A>
struct Normalizer {
  A peak;
  A scale;   // 1 / total.
  A spread;  // Divided by the total.
};

inline constexpr std::int64_t kNormalizerSize = sizeof(Normalizer<float>) / sizeof(float);

// The logits of the classes from `start` on, with a row and a target for each token.
struct LogitPiece {
  Dtype dtype;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t start;
  Input logits;
  const std::int64_t* target;
};

struct LossOptions {
  std::int64_t classes;
  std::int64_t ignore_index;
  double softcap = 0;  // 0 for none.
  double label_smoothing = 0;
  double z_loss = 0;
  double temperature = 1;
  // A token's results are its log-prob, entropy and logsumexp, in place of its loss. The logits of
  // an ignored token are not read, whereas a loss passes their NaN on to the gradient as aten does.
  bool log_probs = false;
};

// Merges the piece into each row's `statistics`.
struct LogitStatisticsArgs {
  LogitPiece piece;
  LossOptions options;
  void* statistics;
};

// A target that is out of range counts as NaN tokens, and one on which the pieces differ as
// infinitely many. On CUDA both fail an assertion.
struct TokenLossArgs {
  Dtype dtype;  // float32 or float64.
  std::int64_t rows;
  std::int64_t pieces;
  LossOptions options;
  const void* statistics;  // [pieces, rows]
  const std::int64_t* target;
  void* results[3];  // A loss has only the first.
  void* normalizers;
  double* terms;  // [2, rows]: the losses, then how many tokens each row counts as.
};

// `grad_logits` may be the piece's own memory.
struct CrossEntropyBackwardArgs {
  LogitPiece piece;
  LossOptions options;
  Input grads[3];       // Of the results, with an element for each row or a stride of 0, or null.
  const double* count;  // What they are divided by, or null.
  const void* normalizers;
  Output grad_logits;
};

template <Isa>
void run_cpu(const LogitStatisticsArgs& args, Threads threads);
template <Isa>
void run_cpu(const TokenLossArgs& args, Threads threads);
template <Isa>
void run_cpu(const CrossEntropyBackwardArgs& args, Threads threads);

CudaError run_cuda(const LogitStatisticsArgs& args, CudaContext context);
CudaError run_cuda(const TokenLossArgs& args, CudaContext context);
CudaError run_cuda(const CrossEntropyBackwardArgs& args, CudaContext context);

}  // namespace dtensor_rules::kernels
