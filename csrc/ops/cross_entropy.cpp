#include <torch/library.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/losses.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::cross_entropy_op {
namespace {

constexpr Checks kCheck("dtensor_rules::cross_entropy");
constexpr Checks kCheckBackward("dtensor_rules::cross_entropy_backward");

template <typename Backend>
LossResults forward(const at::Tensor& logits, const at::Tensor& target, std::int64_t ignore_index,
                    std::optional<double> softcap, double label_smoothing, double z_loss,
                    std::string_view reduction) {
  kCheck.rows({"logits", logits});
  const LossOptions options{logits.sym_size(-1), ignore_index, softcap, label_smoothing, z_loss};
  return finish_loss<Backend>(kCheck, measure_logits<Backend>(kCheck, logits, target, 0, options),
                              target, options, reduction);
}

template <typename Backend>
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                         std::int64_t ignore_index, std::optional<double> softcap,
                         double label_smoothing, double z_loss, std::string_view reduction) {
  return std::get<0>(
      forward<Backend>(logits, target, ignore_index, softcap, label_smoothing, z_loss, reduction));
}

template <typename Backend>
at::Tensor backward(const at::Tensor& grad, const at::Tensor& logits, const at::Tensor& target,
                    std::int64_t ignore_index, std::optional<double> softcap,
                    double label_smoothing, double z_loss, const at::Tensor& normalizers,
                    const OptionalTensor& count, c10::SymInt classes, c10::SymInt start) {
  return differentiate_logits<Backend>(kCheckBackward, logits, target, start,
                                       {classes, ignore_index, softcap, label_smoothing, z_loss},
                                       {{grad}, normalizers, count});
}

constexpr Derivative kDerivative{
    .check =
        [](Arguments args) {
          check_target(kCheck, {"logits", args[0].toTensor()}, args[1].toTensor());
          check_loss_arguments(kCheck, args.slice(2));
        },
    .forward =
        [](Arguments args) { return call_op("dtensor_rules::cross_entropy_forward", args.vec()); },
    .save =
        [](Arguments args, Arguments results) {
          return joined({args.slice(0, args.size() - 1), results.slice(1)});
        },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet /*wanted*/) {
          return call_op(kCheckBackward.op(),
                         joined({{grads[0]}, saved, {saved[0].toTensor().sym_size(-1), 0}}));
        },
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library,
         "cross_entropy(Tensor logits, Tensor target, *, int ignore_index=-100,"
         " float? softcap=None, float label_smoothing=0.0, float z_loss=0.0, str reduction='mean')"
         " -> Tensor",
         DTENSOR_RULES_KERNELS(cross_entropy), &kDerivative);
  define(library,
         "cross_entropy_forward(Tensor logits, Tensor target, int ignore_index, float? softcap,"
         " float label_smoothing, float z_loss, str reduction) -> (Tensor, Tensor, Tensor?)",
         DTENSOR_RULES_KERNELS(forward));
  define(library,
         "cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, int ignore_index,"
         " float? softcap, float label_smoothing, float z_loss, Tensor normalizers, Tensor? count,"
         " SymInt classes, SymInt start) -> Tensor",
         DTENSOR_RULES_KERNELS(backward));
}

}  // namespace dtensor_rules::ops::cross_entropy_op
