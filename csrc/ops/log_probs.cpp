// Each token's log-prob, entropy and logsumexp, from its logits or from their projection.

#include <torch/library.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/losses.h"
#include "ops/projection.h"
#include "ops/tensors.h"
#include "ops/tiled_losses.h"

namespace dtensor_rules::ops::log_probs_op {
namespace {

constexpr Checks kCheck("dtensor_rules::token_log_probs");
constexpr Checks kCheckBackward("dtensor_rules::token_log_probs_backward");
constexpr Checks kCheckLinear("dtensor_rules::linear_token_log_probs");
constexpr Checks kCheckLinearBackward("dtensor_rules::linear_token_log_probs_backward");

using Results = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

Results without_normalizers(const LogProbResults& all) {
  return {std::get<0>(all), std::get<1>(all), std::get<2>(all)};
}

template <typename Backend>
LogProbResults forward(const at::Tensor& logits, const at::Tensor& target, double temperature,
                       std::optional<double> softcap, std::int64_t ignore_index) {
  kCheck.rows({"logits", logits});
  const auto options = log_prob_options(logits.sym_size(-1), temperature, softcap, ignore_index);
  return finish_log_probs<Backend>(
      kCheck, measure_logits<Backend>(kCheck, logits, target, 0, options), target, options);
}

template <typename Backend>
Results token_log_probs(const at::Tensor& logits, const at::Tensor& target, double temperature,
                        std::optional<double> softcap, std::int64_t ignore_index) {
  return without_normalizers(forward<Backend>(logits, target, temperature, softcap, ignore_index));
}

template <typename Backend>
at::Tensor backward(const OptionalTensor& grad_log_probs, const OptionalTensor& grad_entropy,
                    const OptionalTensor& grad_logsumexp, const at::Tensor& logits,
                    const at::Tensor& target, double temperature, std::optional<double> softcap,
                    std::int64_t ignore_index, const at::Tensor& normalizers, c10::SymInt classes,
                    c10::SymInt start) {
  return differentiate_logits<Backend>(
      kCheckBackward, logits, target, start,
      log_prob_options(classes, temperature, softcap, ignore_index),
      {{grad_log_probs, grad_entropy, grad_logsumexp}, normalizers, std::nullopt});
}

template <typename Backend>
LogProbResults linear_forward(const at::Tensor& hidden, const at::Tensor& weight,
                              const at::Tensor& target, const OptionalTensor& bias,
                              double temperature, std::optional<double> softcap,
                              std::int64_t ignore_index) {
  const ProjectionOperands operands{hidden, weight, target, bias};
  operands.validate(kCheckLinear);
  const auto options = log_prob_options(weight.sym_size(0), temperature, softcap, ignore_index);
  options.validate(kCheckLinear);
  const at::Tensor statistics =
      measure_tiles<Backend>(operands, 0, options, {.mixed = mixes<Backend>(operands)});
  return finish_log_probs<Backend>(kCheckLinear, statistics, target, options);
}

template <typename Backend>
Results linear_token_log_probs(const at::Tensor& hidden, const at::Tensor& weight,
                               const at::Tensor& target, const OptionalTensor& bias,
                               double temperature, std::optional<double> softcap,
                               std::int64_t ignore_index) {
  return without_normalizers(
      linear_forward<Backend>(hidden, weight, target, bias, temperature, softcap, ignore_index));
}

// `kMixed` forces mixed products, so that a test can run on the CPU what otherwise only a GPU does.
template <typename Backend, bool kMixed = false>
ProjectionGradients linear_backward(const OptionalTensor& grad_log_probs,
                                    const OptionalTensor& grad_entropy,
                                    const OptionalTensor& grad_logsumexp, const at::Tensor& hidden,
                                    const at::Tensor& weight, const at::Tensor& target,
                                    const OptionalTensor& bias, double temperature,
                                    std::optional<double> softcap, std::int64_t ignore_index,
                                    const at::Tensor& normalizers, c10::SymInt classes,
                                    c10::SymInt start, WantedGradients wanted) {
  const ProjectionOperands operands{hidden, weight, target, bias};
  return differentiate_tiles<Backend>(
      kCheckLinearBackward, operands, start,
      log_prob_options(classes, temperature, softcap, ignore_index),
      {{grad_log_probs, grad_entropy, grad_logsumexp}, normalizers, std::nullopt}, wanted,
      kMixed || mixes<Backend>(operands));
}

template <typename Backend>
constexpr auto& kMixedBackward = linear_backward<Backend, true>;

// `options` are the last three arguments.
void check_options(const Checks& check, Arguments options) {
  log_prob_options(0, options[0].toDouble(), options[1].toOptional<double>(), options[2].toInt())
      .validate(check);
}

Values save(Arguments args, Arguments results) {
  return joined({args, results.slice(3)});
}

// A result that was not used has the gradient None.
Values with_gradients(at::TensorList grads, const Values& saved) {
  Values given;
  for (const at::Tensor& grad : grads) {
    given.push_back(grad.defined() ? c10::IValue(grad) : c10::IValue());
  }
  return joined({given, saved});
}

constexpr Derivative kDerivative{
    .check =
        [](Arguments args) {
          check_target(kCheck, {"logits", args[0].toTensor()}, args[1].toTensor());
          check_options(kCheck, args.slice(2));
        },
    .forward =
        [](Arguments args) {
          return call_op("dtensor_rules::token_log_probs_forward", args.vec());
        },
    .save = save,
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet /*wanted*/) {
          const c10::SymInt classes = saved[0].toTensor().sym_size(-1);
          return call_op(kCheckBackward.op(), joined({with_gradients(grads, saved), {classes, 0}}));
        },
};

constexpr Derivative kLinearDerivative{
    .check =
        [](Arguments args) {
          ProjectionOperands::of(args).validate(kCheckLinear);
          check_options(kCheckLinear, args.slice(4));
        },
    .forward =
        [](Arguments args) {
          return call_op("dtensor_rules::linear_token_log_probs_forward", args.vec());
        },
    .save = save,
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet wanted) {
          return call_projection_backward(kCheckLinearBackward.op(), with_gradients(grads, saved),
                                          saved[1].toTensor(), wanted);
        },
};

constexpr const char* kLogits = "Tensor logits, Tensor target, ";
constexpr const char* kProjection = "Tensor hidden, Tensor weight, Tensor target, Tensor? bias";
constexpr const char* kPublic =
    "*, float temperature=1.0, float? softcap=None, int ignore_index=-100)"
    " -> (Tensor log_probs, Tensor entropy, Tensor logsumexp)";
constexpr const char* kForward =
    "float temperature, float? softcap, int ignore_index) -> (Tensor, Tensor, Tensor, Tensor)";
constexpr const char* kGradients =
    "(Tensor? grad_log_probs, Tensor? grad_entropy, Tensor? grad_logsumexp, ";
constexpr const char* kSaved =
    "float temperature, float? softcap, int ignore_index, Tensor normalizers, SymInt classes,"
    " SymInt start";

std::string linear_backward_schema(const char* name) {
  return c10::str(name, kGradients, kProjection, ", ", kSaved,
                  ", bool[3] wanted) -> (Tensor?, Tensor?, Tensor?)");
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library, c10::str("token_log_probs(", kLogits, kPublic),
         DTENSOR_RULES_KERNELS(token_log_probs), &kDerivative);
  define(library, c10::str("token_log_probs_forward(", kLogits, kForward),
         DTENSOR_RULES_KERNELS(forward));
  define(library, c10::str("token_log_probs_backward", kGradients, kLogits, kSaved, ") -> Tensor"),
         DTENSOR_RULES_KERNELS(backward));
  define(library, c10::str("linear_token_log_probs(", kProjection, "=None, ", kPublic),
         DTENSOR_RULES_KERNELS(linear_token_log_probs), &kLinearDerivative);
  define(library, c10::str("linear_token_log_probs_forward(", kProjection, ", ", kForward),
         DTENSOR_RULES_KERNELS(linear_forward));
  define(library, linear_backward_schema("linear_token_log_probs_backward"),
         DTENSOR_RULES_KERNELS(linear_backward));
  register_autocast(library, "linear_token_log_probs", projection_casts());
}

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library, linear_backward_schema("linear_token_log_probs_mixed_backward"),
         DTENSOR_RULES_KERNELS(kMixedBackward));
}

}  // namespace dtensor_rules::ops::log_probs_op
