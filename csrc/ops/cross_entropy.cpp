#include "kernels/cross_entropy.h"

#include <torch/library.h>

#include <cstdint>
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

void check_inputs(const at::Tensor& logits, const at::Tensor& target, double label_smoothing,
                  std::string_view reduction) {
  check_target(kCheck, {"logits", logits}, target);
  check_options(kCheck, label_smoothing, reduction);
}

template <typename Backend>
at::Tensor measure(const at::Tensor& logits, const at::Tensor& target, c10::SymInt start,
                   c10::SymInt classes, std::int64_t ignore_index, double label_smoothing) {
  check_target(kCheck, {"logits", logits}, target);
  at::Tensor statistics = new_statistics<Backend>(logits);
  if (has_work<Backend>(logits)) {
    Piece(logits, target, start.expect_int())
        .measure<Backend>({classes.expect_int(), ignore_index, label_smoothing}, statistics);
  }
  return statistics;
}

template <typename Backend>
LossResults forward(const at::Tensor& logits, const at::Tensor& target, std::int64_t ignore_index,
                    double label_smoothing, std::string_view reduction) {
  check_options(kCheck, label_smoothing, reduction);
  const at::Tensor statistics =
      measure<Backend>(logits, target, 0, logits.sym_size(-1), ignore_index, label_smoothing);
  return finish_loss<Backend>(kCheck, statistics, target, logits.sym_size(-1), ignore_index,
                              label_smoothing, reduction);
}

template <typename Backend>
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                         std::int64_t ignore_index, double label_smoothing,
                         std::string_view reduction) {
  return std::get<0>(forward<Backend>(logits, target, ignore_index, label_smoothing, reduction));
}

template <typename Backend>
at::Tensor backward(const at::Tensor& grad, const at::Tensor& logits, const at::Tensor& target,
                    const at::Tensor& normalizers, const OptionalTensor& count, c10::SymInt classes,
                    std::int64_t ignore_index, double label_smoothing, c10::SymInt start) {
  check_target(kCheckBackward, {"logits", logits}, target);
  check_saved(kCheckBackward, {"logits", logits}, grad, normalizers, count);
  at::Tensor grad_logits = new_result(logits);
  if (has_work<Backend>(logits)) {
    Piece(logits, target, start.expect_int())
        .differentiate<Backend>({classes.expect_int(), ignore_index, label_smoothing},
                                grad.contiguous(), normalizers.contiguous(), count, grad_logits);
  }
  return grad_logits;
}

constexpr Derivative kDerivative{
    .check =
        [](Arguments args) {
          check_inputs(args[0].toTensor(), args[1].toTensor(), args[3].toDouble(),
                       args[4].toStringView());
        },
    .forward =
        [](Arguments args) { return call_op("dtensor_rules::cross_entropy_forward", args.vec()); },
    .save =
        [](Arguments args, Arguments results) {
          return Values{args[0], args[1], results[1], results[2], args[2], args[3]};
        },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet /*wanted*/) {
          return call_op(kCheckBackward.op(),
                         {grads[0], saved[0], saved[1], saved[2], saved[3],
                          saved[0].toTensor().sym_size(-1), saved[4], saved[5], 0});
        },
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library,
         "cross_entropy(Tensor logits, Tensor target, *, int ignore_index=-100,"
         " float label_smoothing=0.0, str reduction='mean') -> Tensor",
         DTENSOR_RULES_KERNELS(cross_entropy), &kDerivative);
  define(library,
         "cross_entropy_forward(Tensor logits, Tensor target, int ignore_index,"
         " float label_smoothing, str reduction) -> (Tensor, Tensor, Tensor?)",
         DTENSOR_RULES_KERNELS(forward));
  define(library,
         "cross_entropy_backward(Tensor grad, Tensor logits, Tensor target, Tensor normalizers,"
         " Tensor? count, SymInt classes, int ignore_index, float label_smoothing, SymInt start)"
         " -> Tensor",
         DTENSOR_RULES_KERNELS(backward));
}

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library,
         "cross_entropy_measure(Tensor logits, Tensor target, SymInt start, SymInt classes,"
         " int ignore_index, float label_smoothing) -> Tensor",
         DTENSOR_RULES_KERNELS(measure));
}

}  // namespace dtensor_rules::ops::cross_entropy_op
