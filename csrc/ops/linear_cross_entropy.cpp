// Cross entropy of `hidden @ weight.T + bias`, whose logits exist one tile at a time.

#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/losses.h"
#include "ops/projection.h"
#include "ops/shards.h"
#include "ops/tensors.h"
#include "ops/tiled_losses.h"

namespace dtensor_rules::ops::linear_cross_entropy_op {
namespace {

constexpr Checks kCheck("dtensor_rules::linear_cross_entropy");
constexpr Checks kCheckBackward("dtensor_rules::linear_cross_entropy_backward");

// The places of the op's arguments. Its saved values have the same up to kReduction.
enum Place : std::uint8_t {
  kHidden,
  kWeight,
  kTarget,
  kBias,
  kIgnoreIndex,
  kSoftcap,
  kLabelSmoothing,
  kZLoss,
  kReduction,
  kNormalizers = kReduction,
  kCount,
  kEarlyGradients,
};

// Whether forward can compute the gradients too. Losses by token have no gradient of their own
// until backward brings their weights. 16-bit operands pay with a float32 gradient of the whole
// weight, and where the products widen them, with a float32 copy of it too. The float16 gradient of
// a z-loss can be scaled to fit only once the logits are known.
bool can_differentiate_early(at::ScalarType dtype, bool mixed, double z_loss,
                             std::string_view reduction) {
  return reduction != "none" &&
         (widened(dtype) == dtype || (mixed && (dtype != at::kHalf || z_loss == 0)));
}

// Also fills `sums` with the gradients of the mean or the sum. A tile of whole rows knows its
// normalizers at once, which spares backward a second product for the logits.
template <typename Backend>
at::Tensor measure_and_differentiate(const ProjectionOperands& operands, const LossOptions& options,
                                     bool mean, bool mixed, GradientSums& sums) {
  at::Tensor statistics = new_statistics<Backend>(operands.hidden, options);
  if (!has_logits<Backend>(operands)) {
    sums.clear<Backend>();
    return statistics;
  }
  const at::Tensor one = new_result(statistics, {}, statistics.scalar_type()).fill_(1);
  Upstream upstream{{one}, one, std::nullopt};
  if (mean) {
    // A mean divides each term, since their sum may overflow.
    upstream.count = operands.target.ne(options.ignore_index).sum(at::kDouble);
  }
  const Projection projection(operands, {.mixed = mixed, .whole_rows = true});
  if (projection.operand_dtype() == at::kHalf) {
    TORCH_CHECK(options.z_loss == 0, kCheck.op(),
                ": a float16 z_loss has no gradients in forward.");
    fit_float16(options, upstream, sums);
  }
  projection.for_each_tile([&](const Projection::Tile& tile) {
    const Piece piece(tile.logits, tile.target, 0);
    const at::Tensor rows = tile.rows.of(statistics.view({-1, options.statistics_size()}));
    piece.measure<Backend>(options, rows);
    upstream.normalizers =
        std::get<1>(finish_loss<Backend>(kCheck, rows, tile.target, options, "none"));
    piece.differentiate<Backend>(options, upstream, tile.logits);
    sums.add(projection, tile);
  });
  return statistics;
}

// LossResults, then the wanted gradients of the loss, in float32 or wider.
using ForwardResults = std::tuple<at::Tensor, at::Tensor, OptionalTensor, OptionalTensor,
                                  OptionalTensor, OptionalTensor>;

// Rounding depends on the tiles, and a checkpoint expects the same loss with and without gradients.
// So `tiling` has whole rows wherever gradients could be wanted.
template <typename Backend>
ForwardResults run_forward(const ProjectionOperands& operands, const LossOptions& options,
                           std::string_view reduction, WantedGradients wanted, Tiling tiling) {
  GradientSums sums(operands, wanted, /*rounded=*/false);
  const at::Tensor statistics =
      wanted == WantedGradients{} ? measure_tiles<Backend>(operands, 0, options, tiling)
                                  : measure_and_differentiate<Backend>(
                                        operands, options, reduction == "mean", tiling.mixed, sums);
  return std::tuple_cat(
      finish_loss<Backend>(kCheck, statistics, operands.target, options, reduction), sums.finish());
}

template <typename Backend>
ForwardResults forward(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& target,
                       const OptionalTensor& bias, std::int64_t ignore_index,
                       std::optional<double> softcap, double label_smoothing, double z_loss,
                       std::string_view reduction, WantedGradients wanted) {
  const ProjectionOperands operands{hidden, weight, target, bias};
  operands.validate(kCheck);
  const LossOptions options{weight.sym_size(0), ignore_index, softcap, label_smoothing, z_loss};
  options.validate(kCheck);
  check_reduction(kCheck, reduction);
  const bool early =
      can_differentiate_early(hidden.scalar_type(), hidden.is_cuda(), z_loss, reduction);
  return run_forward<Backend>(operands, options, reduction, wanted,
                              {.mixed = mixes<Backend>(operands), .whole_rows = early});
}

template <typename Backend>
at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                const at::Tensor& target, const OptionalTensor& bias,
                                std::int64_t ignore_index, std::optional<double> softcap,
                                double label_smoothing, double z_loss, std::string_view reduction) {
  return std::get<0>(forward<Backend>(hidden, weight, target, bias, ignore_index, softcap,
                                      label_smoothing, z_loss, reduction, {}));
}

template <typename Backend>
ProjectionGradients backward(const at::Tensor& grad, const at::Tensor& hidden,
                             const at::Tensor& weight, const at::Tensor& target,
                             const OptionalTensor& bias, std::int64_t ignore_index,
                             std::optional<double> softcap, double label_smoothing, double z_loss,
                             const at::Tensor& normalizers, const OptionalTensor& count,
                             c10::SymInt classes, c10::SymInt start, WantedGradients wanted) {
  const ProjectionOperands operands{hidden, weight, target, bias};
  return differentiate_tiles<Backend>(
      kCheckBackward, operands, start, {classes, ignore_index, softcap, label_smoothing, z_loss},
      {{grad}, normalizers, count}, wanted, mixes<Backend>(operands));
}

// From a gradient of the loss to that of what `grad` is the gradient of.
at::Tensor chain(const at::Tensor& early, const at::Tensor& grad, const at::Tensor& operand,
                 bool in_place) {
  return (in_place ? early.mul_(grad) : early.mul(grad)).to(operand.scalar_type());
}

// The loss and all gradients by mixed products, on any device. A test that gives the CPU an addmm
// with an out_dtype thus runs the code that otherwise only a GPU does.
template <typename Backend>
std::tuple<at::Tensor, OptionalTensor, OptionalTensor, OptionalTensor> mixed_passes(
    const at::Tensor& grad, const at::Tensor& hidden, const at::Tensor& weight,
    const at::Tensor& target, const OptionalTensor& bias, std::int64_t ignore_index,
    std::optional<double> softcap, double label_smoothing, double z_loss,
    std::string_view reduction) {
  const ProjectionOperands operands{hidden, weight, target, bias};
  operands.validate(kCheck);
  const LossOptions options{weight.sym_size(0), ignore_index, softcap, label_smoothing, z_loss};
  const WantedGradients all{true, true, bias.has_value()};
  const bool early = can_differentiate_early(hidden.scalar_type(), true, z_loss, reduction);
  const auto [loss, normalizers, count, by_hidden, by_weight, by_bias] =
      run_forward<Backend>(operands, options, reduction, early ? all : WantedGradients{},
                           {.mixed = true, .whole_rows = early});
  if (!early) {
    return std::tuple_cat(std::tuple(loss),
                          differentiate_tiles<Backend>(kCheck, operands, 0, options,
                                                       {{grad}, normalizers, count}, all, true));
  }
  const auto chained = [&](const OptionalTensor& sum, const OptionalTensor& operand) {
    return sum && operand ? OptionalTensor(chain(*sum, grad, *operand, true)) : std::nullopt;
  };
  return {loss, chained(by_hidden, hidden), chained(by_weight, weight), chained(by_bias, bias)};
}

// Where the loss needs a collective, the ranks would also have to sum early gradients, which
// backward can leave Partial.
bool differentiates_early(Arguments args) {
  const at::Tensor& hidden = args[kHidden].toTensor();
  const std::string_view reduction = args[kReduction].toStringView();
  const auto divided = [&](Place i) {
    return args[i].isTensor() && spans_ranks(args[i].toTensor());
  };
  return can_differentiate_early(hidden.scalar_type(), hidden.is_cuda(), args[kZLoss].toDouble(),
                                 reduction) &&
         !divided(kWeight) && !divided(kBias) &&
         (reduction == "sum" || (!divided(kHidden) && !divided(kTarget)));
}

Values record(Arguments args) {
  const bool early = differentiates_early(args);
  c10::List<bool> wanted;
  for (const std::size_t place : kTrainedOperands) {
    wanted.push_back(early && args[place].isTensor() && args[place].toTensor().requires_grad());
  }
  return call_op("dtensor_rules::linear_cross_entropy_forward", joined({args, {wanted}}));
}

Values differentiate(at::TensorList grads, const Values& saved, ArgumentSet wanted) {
  const Arguments early = Arguments(saved).slice(kEarlyGradients);
  // Under create_graph the backward op must run, since it is what refuses a second derivative.
  if (std::ranges::all_of(early, &c10::IValue::isNone) || c10::GradMode::is_enabled()) {
    return call_projection_backward(
        kCheckBackward.op(), joined({{grads[0]}, Arguments(saved).slice(0, kEarlyGradients)}),
        saved[kWeight].toTensor(), wanted);
  }
  Values by_place(kBias + 1);
  for (std::size_t i = 0; i < early.size(); ++i) {
    if (const std::size_t place = kTrainedOperands.at(i); wanted.test(place)) {
      by_place[place] =
          chain(early[i].toTensor(), grads[0], saved[place].toTensor(), !graph_is_kept());
    }
  }
  return by_place;
}

constexpr Derivative kDerivative{
    .check =
        [](Arguments args) {
          ProjectionOperands::of(args).validate(kCheck);
          check_loss_arguments(kCheck, args.slice(kIgnoreIndex));
        },
    .forward = record,
    .save = [](Arguments args,
               Arguments results) { return joined({args.slice(0, kReduction), results.slice(1)}); },
    .backward = differentiate,
};

constexpr const char* kArguments =
    "Tensor hidden, Tensor weight, Tensor target, Tensor? bias=None, *, int ignore_index=-100,"
    " float? softcap=None, float label_smoothing=0.0, float z_loss=0.0, str reduction='mean'";

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library, c10::str("linear_cross_entropy(", kArguments, ") -> Tensor"),
         DTENSOR_RULES_KERNELS(linear_cross_entropy), &kDerivative);
  define(library,
         "linear_cross_entropy_forward(Tensor hidden, Tensor weight, Tensor target, Tensor? bias,"
         " int ignore_index, float? softcap, float label_smoothing, float z_loss, str reduction,"
         " bool[3] wanted) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
         DTENSOR_RULES_KERNELS(forward));
  define(library,
         "linear_cross_entropy_backward(Tensor grad, Tensor hidden, Tensor weight, Tensor target,"
         " Tensor? bias, int ignore_index, float? softcap, float label_smoothing, float z_loss,"
         " Tensor normalizers, Tensor? count, SymInt classes, SymInt start, bool[3] wanted)"
         " -> (Tensor?, Tensor?, Tensor?)",
         DTENSOR_RULES_KERNELS(backward));
  register_autocast(library, "linear_cross_entropy", projection_casts());
}

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library,
         c10::str("linear_cross_entropy_mixed(Tensor grad, ", kArguments,
                  ") -> (Tensor, Tensor?, Tensor?, Tensor?)"),
         DTENSOR_RULES_KERNELS(mixed_passes));
}

}  // namespace dtensor_rules::ops::linear_cross_entropy_op
