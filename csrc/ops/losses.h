// What the cross entropies and the log-probs share.
//
// Logits, whole or in pieces, are measured. `finish_loss` or `finish_log_probs` merges the pieces'
// statistics. Ranks exchange values between those steps.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include "kernels/cross_entropy.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops {

// kernels::LossOptions as the schemas spell them.
struct LossOptions {
  c10::SymInt classes;
  std::int64_t ignore_index;
  std::optional<double> softcap;
  double label_smoothing = 0;
  double z_loss = 0;
  double temperature = 1;
  bool log_probs = false;

  void validate(const Checks& check) const;
  [[nodiscard]] kernels::LossOptions for_kernel() const;
  [[nodiscard]] std::int64_t statistics_size() const {
    return log_probs ? kernels::kLogProbStatistics : kernels::kLossStatistics;
  }
};

inline LossOptions log_prob_options(const c10::SymInt& classes, double temperature,
                                    std::optional<double> softcap, std::int64_t ignore_index) {
  return {.classes = classes,
          .ignore_index = ignore_index,
          .softcap = softcap,
          .temperature = temperature,
          .log_probs = true};
}

// The fields of LossOptions, in the schema of a step that serves every op of the family.
inline constexpr const char* kLossOptionsSchema =
    "SymInt classes, *, int ignore_index, float? softcap, float label_smoothing=0.0,"
    " float z_loss=0.0, float temperature=1.0, bool log_probs=False";

// The loss, each token's Normalizer and, for a mean, the number of tokens that count.
using LossResults = std::tuple<at::Tensor, at::Tensor, OptionalTensor>;
// The log-probs, the entropy, the logsumexp, and each token's Normalizer.
using LogProbResults = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// What backward gets besides the operands.
struct Upstream {
  std::array<OptionalTensor, 3> grads;  // Of the results: one number, or one for each token.
  at::Tensor normalizers;
  OptionalTensor count;  // What the gradients are divided by.

  // `rows` has a row for each token.
  void validate(const Checks& check, Named rows) const;
  // Contiguous, and with the tokens in one dim.
  [[nodiscard]] Upstream flattened() const;
  // Of a flattened one.
  [[nodiscard]] Upstream narrowed(std::int64_t first, std::int64_t tokens) const;
};

// `rows` has a row for each token.
void check_target(const Checks& check, Named rows, const at::Tensor& target);
void check_reduction(const Checks& check, std::string_view reduction);
// `options` are the arguments of a cross entropy from ignore_index on.
void check_loss_arguments(const Checks& check, Arguments options);

// For each token, the LogitStatistics of no logits.
template <typename Backend>
at::Tensor new_statistics(const at::Tensor& rows, const LossOptions& options) {
  at::Tensor statistics = new_result(rows, leading_sizes(rows, {options.statistics_size()}),
                                     widened(rows.scalar_type()));
  zero<Backend>(statistics);
  return statistics;
}

// The logits of the classes from `start` on.
class Piece {
 public:
  Piece(const at::Tensor& logits, const at::Tensor& target, std::int64_t start);

  // Merges the piece into the tokens' contiguous `statistics`.
  template <typename Backend>
  void measure(const LossOptions& options, const at::Tensor& statistics) const {
    Backend::run(statistics.device(), kernels::LogitStatisticsArgs{piece_, options.for_kernel(),
                                                                   statistics.mutable_data_ptr()});
  }

  // `upstream` is flattened, and `out` is contiguous. It may be the logits.
  template <typename Backend>
  void differentiate(const LossOptions& options, const Upstream& upstream,
                     const at::Tensor& out) const {
    Backend::run(out.device(), backward_args(options, upstream, out));
  }

 private:
  [[nodiscard]] kernels::CrossEntropyBackwardArgs backward_args(const LossOptions& options,
                                                                const Upstream& upstream,
                                                                const at::Tensor& out) const;

  Rows logits_;
  at::Tensor target_;
  kernels::LogitPiece piece_;
};

// The statistics of `logits`, which are those of the classes from `start` on.
template <typename Backend>
at::Tensor measure_logits(const Checks& check, const at::Tensor& logits, const at::Tensor& target,
                          const c10::SymInt& start, const LossOptions& options) {
  check_target(check, {"logits", logits}, target);
  options.validate(check);
  at::Tensor statistics = new_statistics<Backend>(logits, options);
  if (has_work<Backend>(logits)) {
    Piece(logits, target, start.expect_int()).measure<Backend>(options, statistics);
  }
  return statistics;
}

template <typename Backend>
at::Tensor differentiate_logits(const Checks& check, const at::Tensor& logits,
                                const at::Tensor& target, const c10::SymInt& start,
                                const LossOptions& options, const Upstream& upstream) {
  check_target(check, {"logits", logits}, target);
  upstream.validate(check, {"logits", logits});
  at::Tensor grad_logits = new_result(logits);
  if (has_work<Backend>(logits)) {
    Piece(logits, target, start.expect_int())
        .differentiate<Backend>(options, upstream.flattened(), grad_logits);
  }
  return grad_logits;
}

// From the statistics of whole rows. These raise on CPU if a target is out of range.
template <typename Backend>
LossResults finish_loss(const Checks& check, const at::Tensor& statistics, const at::Tensor& target,
                        const LossOptions& options, std::string_view reduction);
template <typename Backend>
LogProbResults finish_log_probs(const Checks& check, const at::Tensor& statistics,
                                const at::Tensor& target, const LossOptions& options);

}  // namespace dtensor_rules::ops
