#include "ops/tiled_losses.h"

#include <torch/library.h>

#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace dtensor_rules::ops {
namespace {

at::Tensor largest_finite(const at::Tensor& values) {
  return values.nan_to_num(0, 0, 0).abs().amax().to(at::kDouble);
}

template <typename Backend>
at::Tensor measure_projection(const at::Tensor& hidden, const at::Tensor& weight,
                              const at::Tensor& target, const OptionalTensor& bias,
                              c10::SymInt start, c10::SymInt classes, std::int64_t ignore_index,
                              std::optional<double> softcap, double label_smoothing, double z_loss,
                              double temperature, bool log_probs, std::string_view op) {
  const std::string name(op);
  const ProjectionOperands operands{hidden, weight, target, bias};
  const LossOptions options{classes, ignore_index, softcap,  label_smoothing,
                            z_loss,  temperature,  log_probs};
  operands.validate(Checks(name.c_str()));
  options.validate(Checks(name.c_str()));
  return measure_tiles<Backend>(operands, start, options, {.mixed = mixes<Backend>(operands)});
}

}  // namespace

void fit_float16(const LossOptions& options, Upstream& upstream, GradientSums& sums) {
  constexpr double kTop = 1 << 15;
  const double log_classes = std::log(static_cast<double>(options.classes.expect_int()));
  // The most that each result's gradient is multiplied by on the way to a logit's.
  const std::array<double, 3> reach{1, 1 + log_classes, 1};
  at::Tensor bound = new_result(upstream.normalizers, {}, at::kDouble).zero_();
  for (std::size_t i = 0; i < reach.size(); ++i) {
    if (const OptionalTensor& grad = upstream.grads.at(i)) {
      bound.add_(largest_finite(*grad), reach.at(i) / options.temperature);
    }
  }
  if (options.z_loss > 0) {
    const at::Tensor peak = largest_finite(upstream.normalizers.select(1, 0));
    const at::Tensor logsumexp = peak.mul(options.softcap.value_or(1)).add(log_classes);
    bound.mul_(logsumexp.mul(2 * options.z_loss).add(1));
  }
  const at::Tensor divisor = bound.div(kTop).clamp_min(std::numeric_limits<float>::min());
  sums.scale_by(upstream.count ? divisor.div(upstream.count->clamp_min(1)) : divisor);
  upstream.count = divisor;
}

Values call_projection_backward(const char* name, Arguments args, const at::Tensor& weight,
                                ArgumentSet wanted) {
  c10::List<bool> mask;
  for (const std::size_t place : kTrainedOperands) {
    mask.push_back(wanted.test(place));
  }
  const Values grads = call_op(name, joined({args, {weight.sym_size(0), 0, mask}}));
  return {grads[0], grads[1], c10::IValue(), grads[2]};
}

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library,
         c10::str("measure_projection(Tensor hidden, Tensor weight, Tensor target, Tensor? bias,"
                  " SymInt start, ",
                  kLossOptionsSchema, ", str op) -> Tensor"),
         DTENSOR_RULES_KERNELS(measure_projection));
}

}  // namespace dtensor_rules::ops
