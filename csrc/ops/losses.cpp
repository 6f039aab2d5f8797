#include "ops/losses.h"

#include <torch/library.h>

#include <cmath>
#include <type_traits>

namespace dtensor_rules::ops {
namespace {

constexpr Checks kCheckTokens("dtensor_rules_local::token_losses");
constexpr Checks kCheckReduce("dtensor_rules_local::reduce_losses");

[[noreturn]] void refuse_target(std::string_view op, const at::Tensor& target, std::int64_t classes,
                                std::int64_t ignore_index) {
  const at::Tensor bad = target.masked_select(
      target.lt(0).logical_or(target.ge(classes)).logical_and(target.ne(ignore_index)));
  const std::string found = bad.numel() == 0 ? "another rank's part of target holds a value"
                                             : c10::str("target holds ", bad[0].item().toLong());
  TORCH_CHECK_INDEX(false, op, ": ", found, ", which is out of range for ", classes,
                    " classes. Use a class from 0 to ", classes - 1, ", or ignore_index, which is ",
                    ignore_index, ".");
}

// From statistics of shape [pieces, ..., kLogitStatistics] to the losses, the normalizers, and the
// totals: the sum of the losses and the number of tokens that count, which is not finite after a
// bad target.
template <typename Backend>
std::tuple<at::Tensor, at::Tensor, at::Tensor> token_losses(const at::Tensor& statistics,
                                                            const at::Tensor& target,
                                                            c10::SymInt classes,
                                                            std::int64_t ignore_index,
                                                            double label_smoothing) {
  kCheckTokens.rows({"statistics", statistics});
  const at::ScalarType dtype = widened(statistics.scalar_type());
  c10::SymDimVector sizes{statistics.sym_size(0)};
  sizes.append(target.sym_sizes().begin(), target.sym_sizes().end());
  sizes.push_back(kernels::kLogitStatistics);
  kCheckTokens.derived({"statistics", statistics}, dtype, sizes, {"target", target});
  sizes.back() = 2;
  const at::Tensor losses = new_result(target, target.sym_sizes(), dtype);
  const at::Tensor normalizers = new_result(target, c10::SymIntArrayRef(sizes).slice(1), dtype);
  if (!has_work<Backend>(target)) {
    const at::Tensor totals = new_result(target, {2}, at::kDouble);
    zero<Backend>(totals);
    return {losses, normalizers, totals};
  }
  const at::Tensor terms = new_result(target, {2, target.numel()}, at::kDouble);
  const at::Tensor pieces = statistics.contiguous();
  const at::Tensor targets = target.contiguous();
  Backend::run(
      target.device(),
      kernels::TokenLossArgs{.dtype = kernel_dtype(losses),
                             .rows = target.numel(),
                             .pieces = pieces.size(0),
                             .options = {classes.expect_int(), ignore_index, label_smoothing},
                             .statistics = pieces.const_data_ptr(),
                             .target = targets.const_data_ptr<std::int64_t>(),
                             .losses = losses.mutable_data_ptr(),
                             .normalizers = normalizers.mutable_data_ptr(),
                             .terms = terms.mutable_data_ptr<double>()});
  return {losses, normalizers, terms.sum(1)};
}

// Gives the loss and, for a mean, the count. Raises on CPU if a target was bad.
template <typename Backend>
std::tuple<at::Tensor, OptionalTensor> reduce_losses(const at::Tensor& losses,
                                                     const at::Tensor& totals,
                                                     const at::Tensor& target, c10::SymInt classes,
                                                     std::int64_t ignore_index,
                                                     std::string_view reduction,
                                                     std::string_view op) {
  check_options(kCheckReduce, 0, reduction);
  kCheckReduce.derived({"totals", totals}, at::kDouble, {2}, {"losses", losses});
  const bool mean = reduction == "mean";
  const at::Tensor loss =
      reduction == "none" ? new_result(losses) : new_result(losses, {}, losses.scalar_type());
  const OptionalTensor count =
      mean ? OptionalTensor(new_result(losses, {}, at::kDouble)) : std::nullopt;
  if constexpr (!std::is_same_v<Backend, Meta>) {
    const at::Tensor tokens = totals[1];
    if constexpr (std::is_same_v<Backend, Cpu>) {
      const double counted = *tokens.const_data_ptr<double>();
      if (std::isnan(counted)) {
        refuse_target(op, target, classes.expect_int(), ignore_index);
      }
      TORCH_CHECK(!std::isinf(counted), op,
                  ": target differs among the ranks that split the classes. Give all of them the "
                  "same target. If each has its own tokens, say so with "
                  "DTensor.from_local(target, mesh, [Shard(0)]).");
    }
    if (count) {
      count->copy_(tokens);
      loss.copy_(totals[0].div(tokens));
    } else {
      loss.copy_(reduction == "sum" ? totals[0] : losses);
    }
  }
  return {loss, count};
}

}  // namespace

void check_target(const Checks& check, Named rows, const at::Tensor& target) {
  check.rows(rows);
  check.derived({"target", target}, at::kLong, leading_sizes(rows.tensor), rows);
}

void check_options(const Checks& check, double label_smoothing, std::string_view reduction) {
  TORCH_CHECK_VALUE(0 <= label_smoothing && label_smoothing <= 1, check.op(),
                    ": label_smoothing is ", label_smoothing, ". Pass a number from 0 to 1.");
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", check.op(),
                    ": reduction is '", reduction, "'. Pass 'mean', 'sum' or 'none'.");
}

void check_saved(const Checks& check, Named rows, const at::Tensor& grad,
                 const at::Tensor& normalizers, const OptionalTensor& count) {
  const at::ScalarType wide = widened(rows.tensor.scalar_type());
  check.derived({"grad", grad}, wide,
                grad.dim() == 0 ? c10::SymDimVector() : leading_sizes(rows.tensor), rows);
  check.derived({"normalizers", normalizers}, wide, leading_sizes(rows.tensor, {2}), rows);
  if (count) {
    check.derived({"count", *count}, at::kDouble, {}, rows);
  }
}

Piece::Piece(const at::Tensor& logits, const at::Tensor& target, std::int64_t start)
    : logits_(logits, logits.dim() - 1),
      target_(target.contiguous()),
      piece_{.dtype = kernel_dtype(logits),
             .rows = target.numel(),
             .cols = logits.size(-1),
             .start = start,
             .logits = logits_.input(),
             .target = target_.const_data_ptr<std::int64_t>()} {}

template <typename Backend>
LossResults finish_loss(const Checks& check, const at::Tensor& statistics, const at::Tensor& target,
                        const c10::SymInt& classes, std::int64_t ignore_index,
                        double label_smoothing, std::string_view reduction) {
  const auto [losses, normalizers, totals] = token_losses<Backend>(
      statistics.unsqueeze(0), target, classes, ignore_index, label_smoothing);
  const auto [loss, count] =
      reduce_losses<Backend>(losses, totals, target, classes, ignore_index, reduction, check.op());
  return {loss, normalizers, count};
}

template decltype(finish_loss<Meta>) finish_loss<Meta>;
template decltype(finish_loss<Cpu>) finish_loss<Cpu>;
#ifdef DTENSOR_RULES_WITH_CUDA
template decltype(finish_loss<Cuda>) finish_loss<Cuda>;
#endif

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library,
         "token_losses(Tensor statistics, Tensor target, SymInt classes, int ignore_index,"
         " float label_smoothing) -> (Tensor, Tensor, Tensor)",
         DTENSOR_RULES_KERNELS(token_losses));
  define(library,
         "reduce_losses(Tensor losses, Tensor totals, Tensor target, SymInt classes,"
         " int ignore_index, str reduction, str op) -> (Tensor, Tensor?)",
         DTENSOR_RULES_KERNELS(reduce_losses));
}

}  // namespace dtensor_rules::ops
