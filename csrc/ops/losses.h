// What the two cross-entropy losses share.
//
// Logits, whole or in pieces, are measured. `token_losses` merges the pieces' statistics, and
// `reduce_losses` finishes. Ranks exchange values between those steps.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>
#include <tuple>

#include "kernels/cross_entropy.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops {

// The loss, each token's Normalizer and, for a mean, the number of tokens that count.
using LossResults = std::tuple<at::Tensor, at::Tensor, OptionalTensor>;

// `rows` has a row for each token.
void check_target(const Checks& check, Named rows, const at::Tensor& target);
void check_options(const Checks& check, double label_smoothing, std::string_view reduction);
void check_saved(const Checks& check, Named rows, const at::Tensor& grad,
                 const at::Tensor& normalizers, const OptionalTensor& count);

// For each token, the LogitStatistics of no logits.
template <typename Backend>
at::Tensor new_statistics(const at::Tensor& rows) {
  at::Tensor statistics = new_result(rows, leading_sizes(rows, {kernels::kLogitStatistics}),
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
  void measure(const kernels::LossOptions& options, const at::Tensor& statistics) const {
    Backend::run(statistics.device(),
                 kernels::LogitStatisticsArgs{piece_, options, statistics.mutable_data_ptr()});
  }

  // `grad` has one element, or is contiguous as `normalizers` and `out` are. `out` may be the
  // logits.
  template <typename Backend>
  void differentiate(const kernels::LossOptions& options, const at::Tensor& grad,
                     const at::Tensor& normalizers, const OptionalTensor& count,
                     const at::Tensor& out) const {
    Backend::run(out.device(), kernels::CrossEntropyBackwardArgs{
                                   .piece = piece_,
                                   .options = options,
                                   .grad = {grad.const_data_ptr(), grad.numel() == 1 ? 0 : 1},
                                   .count = count ? count->const_data_ptr<double>() : nullptr,
                                   .normalizers = normalizers.const_data_ptr(),
                                   .grad_logits = output_rows(out, piece_.cols)});
  }

 private:
  Rows logits_;
  at::Tensor target_;
  kernels::LogitPiece piece_;
};

// From the statistics of whole rows. Raises on CPU if a target is out of range.
template <typename Backend>
LossResults finish_loss(const Checks& check, const at::Tensor& statistics, const at::Tensor& target,
                        const c10::SymInt& classes, std::int64_t ignore_index,
                        double label_smoothing, std::string_view reduction);

}  // namespace dtensor_rules::ops
