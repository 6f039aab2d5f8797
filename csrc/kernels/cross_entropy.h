// Cross entropy over logits that come in pieces: a rank's share of the classes, or a tile of that.
// Everything but the logits and their gradient is contiguous, in the type of their arithmetic.
#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace dtensor_rules::kernels {

// What a token's loss needs to know of some of its logits. All zeros stand for no logits.
//
// The target and the smoothing give each class a weight, and the weights add up to 1. The loss is
// log(total) plus the weighted sum of peak - logit. No term of it is negative, so nothing cancels,
// and a quarter of it cannot overflow.
template <typename A>
struct LogitStatistics {
  A peak;
  A total;   // Of e^(logit - peak).
  A weight;  // Of these classes together.
  A gap;     // The weighted sum of (peak - logit) / 4.
  A label;   // Stands for the target, so that ranks can compare theirs.
};

inline constexpr std::int64_t kLogitStatistics = sizeof(LogitStatistics<float>) / sizeof(float);

// A class has the probability e^(logit - peak) * scale.
template <typename A>
struct Normalizer {
  A peak;
  A scale;
};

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
  double label_smoothing;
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
  void* losses;
  void* normalizers;
  double* terms;  // [2, rows]: the losses, then how many tokens each row counts as.
};

// `grad_logits` may be the piece's own memory.
struct CrossEntropyBackwardArgs {
  LogitPiece piece;
  LossOptions options;
  Input grad;           // One element for each row. The stride may be 0.
  const double* count;  // What a mean divides by, or null.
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
