// Cross entropy of `hidden @ weight.T`, whose logits exist one tile at a time.

#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <cstdint>
#include <limits>
#include <string_view>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/losses.h"
#include "ops/projection.h"
#include "ops/shards.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::linear_cross_entropy_op {
namespace {

constexpr Checks kCheck("dtensor_rules::linear_cross_entropy");
constexpr Checks kCheckBackward("dtensor_rules::linear_cross_entropy_backward");

void check_inputs(const Checks& check, const at::Tensor& hidden, const at::Tensor& weight,
                  const at::Tensor& target) {
  check_target(check, {"hidden", hidden}, target);
  check.same_device({"weight", weight}, {"hidden", hidden});
  check.same_dtype({"weight", weight}, {"hidden", hidden});
  TORCH_SYM_CHECK(
      weight.dim() == 2 ? weight.sym_size(1).sym_eq(hidden.sym_size(-1)) : c10::SymBool(false),
      check.op(), ": weight has shape ", weight.sym_sizes(), ", and hidden has shape ",
      hidden.sym_sizes(), ". Give weight the shape [classes, ", hidden.sym_size(-1),
      "], as in torch.nn.Linear.");
}

template <typename Backend>
bool has_logits(const at::Tensor& weight, const at::Tensor& target) {
  return has_work<Backend>(target) && weight.size(0) != 0;
}

// Whether forward can compute the gradients too. A 16-bit weight would need a float32 copy of its
// whole gradient, and losses by token have no gradient of their own until backward brings their
// weights.
bool can_differentiate_early(at::ScalarType dtype, std::string_view reduction) {
  return widened(dtype) == dtype && reduction != "none";
}

// Meta kernels get tensors that claim a device which the machine may lack.
template <typename Backend>
bool mixes(const at::Tensor& hidden) {
  return has_work<Backend>(hidden) && has_mixed_product(hidden);
}

template <typename Backend>
at::Tensor measure_tiles(const at::Tensor& hidden, const at::Tensor& weight,
                         const at::Tensor& target, const c10::SymInt& start,
                         const c10::SymInt& classes, std::int64_t ignore_index,
                         double label_smoothing, Tiling tiling) {
  at::Tensor statistics = new_statistics<Backend>(hidden);
  if (has_logits<Backend>(weight, target)) {
    const at::Tensor rows = statistics.view({-1, kernels::kLogitStatistics});
    const kernels::LossOptions options{classes.expect_int(), ignore_index, label_smoothing};
    Projection(hidden, weight, target, tiling).for_each_tile([&](const Projection::Tile& tile) {
      Piece(tile.logits, tile.target, start.expect_int() + tile.cols.begin)
          .measure<Backend>(options, tile.rows.of(rows));
    });
  }
  return statistics;
}

template <typename Backend>
at::Tensor measure(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& target,
                   c10::SymInt start, c10::SymInt classes, std::int64_t ignore_index,
                   double label_smoothing) {
  check_inputs(kCheck, hidden, weight, target);
  return measure_tiles<Backend>(hidden, weight, target, start, classes, ignore_index,
                                label_smoothing, {.mixed = mixes<Backend>(hidden)});
}

// Also fills `sums` with the gradients of the mean or the sum. A tile of whole rows knows its
// normalizers at once, which spares backward a second product for the logits.
template <typename Backend>
at::Tensor measure_and_differentiate(const at::Tensor& hidden, const at::Tensor& weight,
                                     const at::Tensor& target, std::int64_t ignore_index,
                                     double label_smoothing, bool mean, GradientSums& sums) {
  at::Tensor statistics = new_statistics<Backend>(hidden);
  if (!has_logits<Backend>(weight, target)) {
    sums.clear<Backend>();
    return statistics;
  }
  const at::Tensor one = new_result(hidden, {}, statistics.scalar_type()).fill_(1);
  // A mean divides each term, since their sum may overflow.
  const OptionalTensor count =
      mean ? OptionalTensor(target.ne(ignore_index).sum(at::kDouble)) : std::nullopt;
  const Projection projection(hidden, weight, target, {.whole_rows = true});
  const kernels::LossOptions options{projection.classes(), ignore_index, label_smoothing};
  projection.for_each_tile([&](const Projection::Tile& tile) {
    const Piece piece(tile.logits, tile.target, 0);
    const at::Tensor rows = tile.rows.of(statistics.view({-1, kernels::kLogitStatistics}));
    piece.measure<Backend>(options, rows);
    const LossResults results = finish_loss<Backend>(kCheck, rows, tile.target, options.classes,
                                                     ignore_index, label_smoothing, "none");
    piece.differentiate<Backend>(options, one, std::get<1>(results), count, tile.logits);
    sums.add(projection, tile);
  });
  return statistics;
}

// The last two results are the gradients of the loss, where they are asked for.
template <typename Backend>
std::tuple<at::Tensor, at::Tensor, OptionalTensor, OptionalTensor, OptionalTensor> forward(
    const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& target,
    std::int64_t ignore_index, double label_smoothing, std::string_view reduction, bool hidden_grad,
    bool weight_grad) {
  check_inputs(kCheck, hidden, weight, target);
  check_options(kCheck, label_smoothing, reduction);
  GradientSums sums(hidden, weight, hidden_grad, weight_grad);
  // Rounding depends on the tiles, and a checkpoint expects the same loss with and without
  // gradients.
  const at::Tensor statistics =
      hidden_grad || weight_grad
          ? measure_and_differentiate<Backend>(hidden, weight, target, ignore_index,
                                               label_smoothing, reduction == "mean", sums)
          : measure_tiles<Backend>(
                hidden, weight, target, 0, weight.sym_size(0), ignore_index, label_smoothing,
                {.mixed = mixes<Backend>(hidden),
                 .whole_rows = can_differentiate_early(hidden.scalar_type(), reduction)});
  return std::tuple_cat(finish_loss<Backend>(kCheck, statistics, target, weight.sym_size(0),
                                             ignore_index, label_smoothing, reduction),
                        sums.finish());
}

template <typename Backend>
at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                const at::Tensor& target, std::int64_t ignore_index,
                                double label_smoothing, std::string_view reduction) {
  return std::get<0>(forward<Backend>(hidden, weight, target, ignore_index, label_smoothing,
                                      reduction, /*hidden_grad=*/false, /*weight_grad=*/false));
}

// A mixed product takes the logits' gradient in 16 bits, and most of a mean's is too small for
// float16. Dividing by this in place of the count puts it at the top of that range.
at::Tensor float16_divisor(const at::Tensor& grads) {
  constexpr double kTop = 1 << 15;
  const at::Tensor largest = grads.nan_to_num(0, 0, 0).abs().amax().to(at::kDouble);
  return largest.div(kTop).clamp_min(std::numeric_limits<float>::min());
}

// Fills `sums` from the logits, which it computes again.
template <typename Backend>
void differentiate_tiles(const Projection& projection, const at::Tensor& grad,
                         const at::Tensor& normalizers, const OptionalTensor& count,
                         const kernels::LossOptions& options, std::int64_t start,
                         GradientSums& sums) {
  const at::Tensor grads = grad.contiguous().view(-1);
  const at::Tensor rows = normalizers.contiguous().view({-1, 2});
  OptionalTensor divisor = count;
  if (projection.operand_dtype() == at::kHalf) {
    divisor = float16_divisor(grads);
    sums.scale_by(count ? divisor->div(count->clamp_min(1)) : *divisor);
  }
  projection.for_each_tile([&](const Projection::Tile& tile) {
    Piece(tile.logits, tile.target, start + tile.cols.begin)
        .differentiate<Backend>(options, grad.dim() == 0 ? grad : tile.rows.of(grads),
                                tile.rows.of(rows), divisor, tile.logits);
    sums.add(projection, tile);
  });
}

template <typename Backend>
ProjectionGradients backward(const at::Tensor& grad, const at::Tensor& hidden,
                             const at::Tensor& weight, const at::Tensor& target,
                             const at::Tensor& normalizers, const OptionalTensor& count,
                             c10::SymInt classes, std::int64_t ignore_index, double label_smoothing,
                             c10::SymInt start, bool hidden_grad, bool weight_grad) {
  check_inputs(kCheckBackward, hidden, weight, target);
  check_saved(kCheckBackward, {"hidden", hidden}, grad, normalizers, count);
  GradientSums sums(hidden, weight, hidden_grad, weight_grad);
  if (has_logits<Backend>(weight, target)) {
    differentiate_tiles<Backend>(
        Projection(hidden, weight, target, {.mixed = mixes<Backend>(hidden)}), grad, normalizers,
        count, {classes.expect_int(), ignore_index, label_smoothing}, start.expect_int(), sums);
  } else {
    sums.clear<Backend>();
  }
  return sums.finish();
}

// The loss and both gradients by mixed products, on any device. A test that gives the CPU an addmm
// with an out_dtype thus runs the code that otherwise only a GPU does.
template <typename Backend>
std::tuple<at::Tensor, OptionalTensor, OptionalTensor> mixed_passes(
    const at::Tensor& grad, const at::Tensor& hidden, const at::Tensor& weight,
    const at::Tensor& target, std::int64_t ignore_index, double label_smoothing,
    std::string_view reduction) {
  check_inputs(kCheck, hidden, weight, target);
  check_options(kCheck, label_smoothing, reduction);
  const c10::SymInt classes = weight.sym_size(0);
  const at::Tensor statistics = measure_tiles<Backend>(
      hidden, weight, target, 0, classes, ignore_index, label_smoothing, {.mixed = true});
  const auto [loss, normalizers, count] = finish_loss<Backend>(
      kCheck, statistics, target, classes, ignore_index, label_smoothing, reduction);
  check_saved(kCheck, {"hidden", hidden}, grad, normalizers, count);
  GradientSums sums(hidden, weight, /*hidden_grad=*/true, /*weight_grad=*/true);
  sums.clear<Backend>();
  if (has_logits<Backend>(weight, target)) {
    differentiate_tiles<Backend>(Projection(hidden, weight, target, {.mixed = true}), grad,
                                 normalizers, count,
                                 {classes.expect_int(), ignore_index, label_smoothing}, 0, sums);
  }
  return std::tuple_cat(std::tuple(loss), sums.finish());
}

// Where the loss needs a collective, the ranks would also have to sum early gradients, which
// backward can leave Partial.
bool differentiates_early(Arguments args) {
  const std::string_view reduction = args[5].toStringView();
  const auto divided = [&](std::size_t i) { return spans_ranks(args[i].toTensor()); };
  return can_differentiate_early(args[0].toTensor().scalar_type(), reduction) && !divided(1) &&
         (reduction == "sum" || (!divided(0) && !divided(2)));
}

Values record(Arguments args) {
  const bool early = differentiates_early(args);
  Values all = args.vec();
  all.emplace_back(early && args[0].toTensor().requires_grad());
  all.emplace_back(early && args[1].toTensor().requires_grad());
  return call_op("dtensor_rules::linear_cross_entropy_forward", std::move(all));
}

enum Saved : std::uint8_t {
  kHidden,
  kWeight,
  kTarget,
  kIgnoreIndex,
  kLabelSmoothing,
  kNormalizers,
  kCount,
  kHiddenGrad,
  kWeightGrad,
};

Values differentiate(at::TensorList grads, const Values& saved, ArgumentSet wanted) {
  // Under create_graph the backward op must run, since it is what refuses a second derivative.
  if ((saved[kHiddenGrad].isNone() && saved[kWeightGrad].isNone()) || c10::GradMode::is_enabled()) {
    return call_op(kCheckBackward.op(),
                   {grads[0], saved[kHidden], saved[kWeight], saved[kTarget], saved[kNormalizers],
                    saved[kCount], saved[kWeight].toTensor().sym_size(0), saved[kIgnoreIndex],
                    saved[kLabelSmoothing], 0, wanted.test(0), wanted.test(1)});
  }
  Values scaled(2);
  for (std::size_t i = 0; i < scaled.size(); ++i) {
    if (wanted.test(i)) {
      const at::Tensor& sum = saved[kHiddenGrad + i].toTensor();
      scaled[i] = graph_is_kept() ? sum.mul(grads[0]) : sum.mul_(grads[0]);
    }
  }
  return scaled;
}

constexpr Derivative kDerivative{
    .check =
        [](Arguments args) {
          check_inputs(kCheck, args[0].toTensor(), args[1].toTensor(), args[2].toTensor());
          check_options(kCheck, args[4].toDouble(), args[5].toStringView());
        },
    .forward = record,
    .save =
        [](Arguments args, Arguments results) {
          Values saved = args.slice(0, kNormalizers).vec();
          saved.insert(saved.end(), results.begin() + 1, results.end());
          return saved;
        },
    .backward = differentiate,
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library,
         "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor target, *,"
         " int ignore_index=-100, float label_smoothing=0.0, str reduction='mean') -> Tensor",
         DTENSOR_RULES_KERNELS(linear_cross_entropy), &kDerivative);
  define(library,
         "linear_cross_entropy_forward(Tensor hidden, Tensor weight, Tensor target,"
         " int ignore_index, float label_smoothing, str reduction, bool hidden_grad,"
         " bool weight_grad) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
         DTENSOR_RULES_KERNELS(forward));
  define(library,
         "linear_cross_entropy_backward(Tensor grad, Tensor hidden, Tensor weight, Tensor target,"
         " Tensor normalizers, Tensor? count, SymInt classes, int ignore_index,"
         " float label_smoothing, SymInt start, bool hidden_grad, bool weight_grad)"
         " -> (Tensor?, Tensor?)",
         DTENSOR_RULES_KERNELS(backward));
  register_autocast(library, "linear_cross_entropy", {Cast::kLower, Cast::kLower});
}

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library,
         "linear_cross_entropy_measure(Tensor hidden, Tensor weight, Tensor target, SymInt start,"
         " SymInt classes, int ignore_index, float label_smoothing) -> Tensor",
         DTENSOR_RULES_KERNELS(measure));
  define(library,
         "linear_cross_entropy_mixed(Tensor grad, Tensor hidden, Tensor weight, Tensor target, *,"
         " int ignore_index=-100, float label_smoothing=0.0, str reduction='mean')"
         " -> (Tensor, Tensor?, Tensor?)",
         DTENSOR_RULES_KERNELS(mixed_passes));
}

}  // namespace dtensor_rules::ops::linear_cross_entropy_op
