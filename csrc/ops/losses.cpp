#include "ops/losses.h"

#include <torch/library.h>

#include <cmath>
#include <string>
#include <type_traits>
#include <vector>

namespace dtensor_rules::ops {
namespace {

constexpr Checks kCheckMerge("dtensor_rules_local::merge_statistics");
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

// Raises on CPU if the count in `totals` tells of a bad target.
template <typename Backend>
void check_count(std::string_view op, const at::Tensor& totals, const at::Tensor& target,
                 const c10::SymInt& classes, std::int64_t ignore_index) {
  if constexpr (std::is_same_v<Backend, Cpu>) {
    const double counted = *totals[1].const_data_ptr<double>();
    if (std::isnan(counted)) {
      refuse_target(op, target, classes.expect_int(), ignore_index);
    }
    TORCH_CHECK(!std::isinf(counted), op,
                ": target differs among the ranks that split the classes. Give all of them the "
                "same target. If each has its own tokens, say so with "
                "DTensor.from_local(target, mesh, [Shard(0)]).");
  }
}

struct Merged {
  std::vector<at::Tensor> results;
  at::Tensor normalizers;
  // The sum of the losses, and the number of tokens that count, which is not finite after a bad
  // target.
  at::Tensor totals;
};

// `statistics` has a first dim for the pieces.
template <typename Backend>
Merged merge(const at::Tensor& statistics, const at::Tensor& target, const LossOptions& options) {
  kCheckMerge.rows({"statistics", statistics});
  const at::ScalarType dtype = widened(statistics.scalar_type());
  c10::SymDimVector sizes{statistics.sym_size(0)};
  sizes.append(target.sym_sizes().begin(), target.sym_sizes().end());
  sizes.push_back(options.statistics_size());
  kCheckMerge.derived({"statistics", statistics}, dtype, sizes, {"target", target});
  sizes.back() = kernels::kNormalizerSize;
  std::vector<at::Tensor> results(options.log_probs ? 3 : 1);
  for (at::Tensor& result : results) {
    result = new_result(target, target.sym_sizes(), dtype);
  }
  const at::Tensor normalizers = new_result(target, c10::SymIntArrayRef(sizes).slice(1), dtype);
  if (!has_work<Backend>(target)) {
    const at::Tensor totals = new_result(target, {2}, at::kDouble);
    zero<Backend>(totals);
    return {results, normalizers, totals};
  }
  const at::Tensor terms = new_result(target, {2, target.numel()}, at::kDouble);
  const at::Tensor pieces = statistics.contiguous();
  const at::Tensor targets = target.contiguous();
  const auto memory = [&](std::size_t i) {
    return i < results.size() ? results[i].mutable_data_ptr() : nullptr;
  };
  Backend::run(target.device(),
               kernels::TokenLossArgs{.dtype = kernel_dtype(normalizers),
                                      .rows = target.numel(),
                                      .pieces = pieces.size(0),
                                      .options = options.for_kernel(),
                                      .statistics = pieces.const_data_ptr(),
                                      .target = targets.const_data_ptr<std::int64_t>(),
                                      .results = {memory(0), memory(1), memory(2)},
                                      .normalizers = normalizers.mutable_data_ptr(),
                                      .terms = terms.mutable_data_ptr<double>()});
  return {results, normalizers, terms.sum(1)};
}

template <typename Backend>
LogProbResults merge_log_probs(std::string_view op, const at::Tensor& statistics,
                               const at::Tensor& target, const LossOptions& options) {
  const auto [results, normalizers, totals] = merge<Backend>(statistics, target, options);
  check_count<Backend>(op, totals, target, options.classes, options.ignore_index);
  return {results[0], results[1], results[2], normalizers};
}

// Gives the loss and, for a mean, the count.
template <typename Backend>
std::tuple<at::Tensor, OptionalTensor> reduce_losses(const at::Tensor& losses,
                                                     const at::Tensor& totals,
                                                     const at::Tensor& target, c10::SymInt classes,
                                                     std::int64_t ignore_index,
                                                     std::string_view reduction,
                                                     std::string_view op) {
  check_reduction(Checks(std::string(op).c_str()), reduction);
  kCheckReduce.derived({"totals", totals}, at::kDouble, {2}, {"losses", losses});
  check_count<Backend>(op, totals, target, classes, ignore_index);
  const bool mean = reduction == "mean";
  const at::Tensor loss =
      reduction == "none" ? new_result(losses) : new_result(losses, {}, losses.scalar_type());
  const OptionalTensor count =
      mean ? OptionalTensor(new_result(losses, {}, at::kDouble)) : std::nullopt;
  if constexpr (!std::is_same_v<Backend, Meta>) {
    if (count) {
      count->copy_(totals[1]);
      loss.copy_(totals[0].div(totals[1]));
    } else {
      loss.copy_(reduction == "sum" ? totals[0] : losses);
    }
  }
  return {loss, count};
}

template <typename Backend>
at::Tensor measure_step(const at::Tensor& logits, const at::Tensor& target, c10::SymInt start,
                        c10::SymInt classes, std::int64_t ignore_index,
                        std::optional<double> softcap, double label_smoothing, double z_loss,
                        double temperature, bool log_probs, std::string_view op) {
  return measure_logits<Backend>(
      Checks(std::string(op).c_str()), logits, target, start,
      {classes, ignore_index, softcap, label_smoothing, z_loss, temperature, log_probs});
}

template <typename Backend>
std::tuple<at::Tensor, at::Tensor, at::Tensor> token_losses_step(
    const at::Tensor& statistics, const at::Tensor& target, c10::SymInt classes,
    std::int64_t ignore_index, std::optional<double> softcap, double z_loss) {
  const auto [results, normalizers, totals] = merge<Backend>(
      statistics, target,
      {.classes = classes, .ignore_index = ignore_index, .softcap = softcap, .z_loss = z_loss});
  return {results[0], normalizers, totals};
}

template <typename Backend>
LogProbResults log_probs_step(const at::Tensor& statistics, const at::Tensor& target,
                              c10::SymInt classes, double temperature,
                              std::optional<double> softcap, std::int64_t ignore_index,
                              std::string_view op) {
  return merge_log_probs<Backend>(op, statistics, target,
                                  log_prob_options(classes, temperature, softcap, ignore_index));
}

}  // namespace

void LossOptions::validate(const Checks& check) const {
  // Within these, the quotient of any two is far inside the range of float32.
  const auto is_scale = [](double value) { return 1e-9 <= value && value <= 1e9; };
  TORCH_CHECK_VALUE(is_scale(temperature), check.op(), ": temperature is ", temperature,
                    ". Pass a positive number, from 1e-9 to 1e9.");
  TORCH_CHECK_VALUE(is_scale(softcap.value_or(1)), check.op(), ": softcap is ", softcap.value_or(1),
                    ". Pass a positive number, from 1e-9 to 1e9, or None for no cap.");
  TORCH_CHECK_VALUE(0 <= label_smoothing && label_smoothing <= 1, check.op(),
                    ": label_smoothing is ", label_smoothing, ". Pass a number from 0 to 1.");
  TORCH_CHECK_VALUE(0 <= z_loss && std::isfinite(z_loss), check.op(), ": z_loss is ", z_loss,
                    ". Pass a finite number that is 0 or more.");
}

kernels::LossOptions LossOptions::for_kernel() const {
  return {classes.expect_int(), ignore_index, softcap.value_or(0), label_smoothing, z_loss,
          temperature,          log_probs};
}

void Upstream::validate(const Checks& check, Named rows) const {
  const at::ScalarType wide = widened(rows.tensor.scalar_type());
  for (const OptionalTensor& grad : grads) {
    if (grad) {
      check.derived({"grad", *grad}, wide,
                    grad->dim() == 0 ? c10::SymDimVector() : leading_sizes(rows.tensor), rows);
    }
  }
  check.derived({"normalizers", normalizers}, wide,
                leading_sizes(rows.tensor, {kernels::kNormalizerSize}), rows);
  if (count) {
    check.derived({"count", *count}, at::kDouble, {}, rows);
  }
}

Upstream Upstream::flattened() const {
  Upstream flat{grads, normalizers.contiguous().view({-1, kernels::kNormalizerSize}), count};
  for (OptionalTensor& grad : flat.grads) {
    if (grad && grad->dim() > 0) {
      grad = grad->contiguous().view(-1);
    }
  }
  return flat;
}

Upstream Upstream::narrowed(std::int64_t first, std::int64_t tokens) const {
  Upstream part{grads, normalizers.narrow(0, first, tokens), count};
  for (OptionalTensor& grad : part.grads) {
    if (grad && grad->dim() > 0) {
      grad = grad->narrow(0, first, tokens);
    }
  }
  return part;
}

void check_target(const Checks& check, Named rows, const at::Tensor& target) {
  check.rows(rows);
  check.derived({"target", target}, at::kLong, leading_sizes(rows.tensor), rows);
}

void check_reduction(const Checks& check, std::string_view reduction) {
  TORCH_CHECK_VALUE(reduction == "mean" || reduction == "sum" || reduction == "none", check.op(),
                    ": reduction is '", reduction, "'. Pass 'mean', 'sum' or 'none'.");
}

void check_loss_arguments(const Checks& check, Arguments options) {
  LossOptions{0, options[0].toInt(), options[1].toOptional<double>(), options[2].toDouble(),
              options[3].toDouble()}
      .validate(check);
  check_reduction(check, options[4].toStringView());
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

kernels::CrossEntropyBackwardArgs Piece::backward_args(const LossOptions& options,
                                                       const Upstream& upstream,
                                                       const at::Tensor& out) const {
  const auto input = [&](std::size_t i) {
    const OptionalTensor& grad = upstream.grads.at(i);
    return grad ? kernels::Input{grad->const_data_ptr(), grad->dim()} : kernels::Input{};
  };
  return {.piece = piece_,
          .options = options.for_kernel(),
          .grads = {input(0), input(1), input(2)},
          .count = upstream.count ? upstream.count->const_data_ptr<double>() : nullptr,
          .normalizers = upstream.normalizers.const_data_ptr(),
          .grad_logits = output_rows(out, piece_.cols)};
}

template <typename Backend>
LossResults finish_loss(const Checks& check, const at::Tensor& statistics, const at::Tensor& target,
                        const LossOptions& options, std::string_view reduction) {
  const auto [results, normalizers, totals] =
      merge<Backend>(statistics.unsqueeze(0), target, options);
  const auto [loss, count] = reduce_losses<Backend>(results[0], totals, target, options.classes,
                                                    options.ignore_index, reduction, check.op());
  return {loss, normalizers, count};
}

template <typename Backend>
LogProbResults finish_log_probs(const Checks& check, const at::Tensor& statistics,
                                const at::Tensor& target, const LossOptions& options) {
  return merge_log_probs<Backend>(check.op(), statistics.unsqueeze(0), target, options);
}

template decltype(finish_loss<Meta>) finish_loss<Meta>;
template decltype(finish_loss<Cpu>) finish_loss<Cpu>;
template decltype(finish_log_probs<Meta>) finish_log_probs<Meta>;
template decltype(finish_log_probs<Cpu>) finish_log_probs<Cpu>;
#ifdef DTENSOR_RULES_WITH_CUDA
template decltype(finish_loss<Cuda>) finish_loss<Cuda>;
template decltype(finish_log_probs<Cuda>) finish_log_probs<Cuda>;
#endif

// In these steps, `op` is the name under which errors are reported.
TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library,
         c10::str("measure_logits(Tensor logits, Tensor target, SymInt start, ", kLossOptionsSchema,
                  ", str op) -> Tensor"),
         DTENSOR_RULES_KERNELS(measure_step));
  define(library,
         "token_losses(Tensor statistics, Tensor target, SymInt classes, int ignore_index,"
         " float? softcap, float z_loss) -> (Tensor, Tensor, Tensor)",
         DTENSOR_RULES_KERNELS(token_losses_step));
  define(library,
         "reduce_losses(Tensor losses, Tensor totals, Tensor target, SymInt classes,"
         " int ignore_index, str reduction, str op) -> (Tensor, Tensor?)",
         DTENSOR_RULES_KERNELS(reduce_losses));
  define(library,
         "finish_log_probs(Tensor statistics, Tensor target, SymInt classes, float temperature,"
         " float? softcap, int ignore_index, str op) -> (Tensor, Tensor, Tensor, Tensor)",
         DTENSOR_RULES_KERNELS(log_probs_step));
}

}  // namespace dtensor_rules::ops
