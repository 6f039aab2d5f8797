#include "kernels/rms_norm.h"

#include <torch/library.h>

#include <optional>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::rms_norm_op {
namespace {

constexpr Checks kCheck("dtensor_rules::rms_norm");
constexpr Checks kCheckAdd("dtensor_rules::add_rms_norm");
constexpr Checks kCheckBackward("dtensor_rules::rms_norm_backward");

using Results = std::tuple<at::Tensor, OptionalTensor>;

void check_inputs(const Checks& check, const at::Tensor& x, const OptionalTensor& residual,
                  const OptionalTensor& weight) {
  check.rows({"x", x});
  if (residual) {
    check.alike({"residual", *residual}, {"x", x});
  }
  if (weight) {
    check.fitting({"weight", *weight}, {"x", x});
    check.shape({"weight", *weight}, {x.sym_size(-1)}, {"x", x});
  }
}

// Which pass runs over rows that may be pieces of longer ones.
struct Stage {
  bool measure = false;
  OptionalTensor given = std::nullopt;
  std::optional<c10::SymInt> width = std::nullopt;
};

// Keeps alive the copies, if any, that `inputs()` points into.
class Operands {
 public:
  Operands(const at::Tensor& x, const OptionalTensor& weight, double eps, const Stage& stage)
      : x_(x, x.dim() - 1),
        weight_(weight ? weight->contiguous() : at::Tensor()),
        inputs_{.dtype = kernel_dtype(x),
                .weight_dtype = kernel_dtype(weight ? *weight : x),
                .rows = x.numel() / x.size(-1),
                .cols = x.size(-1),
                .width = stage.width ? stage.width->expect_int() : x.size(-1),
                .eps = eps,
                .x = x_.input(),
                .weight = weight ? weight_.const_data_ptr() : nullptr} {}

  [[nodiscard]] const kernels::RmsNormInputs& inputs() const { return inputs_; }

 private:
  Rows x_;
  at::Tensor weight_;
  kernels::RmsNormInputs inputs_;
};

// A tensor like x, or under `measure`, the rows' statistics.
at::Tensor stage_result(const Checks& check, const at::Tensor& x, const Stage& stage,
                        c10::SymIntArrayRef statistics_sizes) {
  if (stage.given) {
    check.derived({"statistics", *stage.given}, at::kDouble, statistics_sizes, {"x", x});
  }
  return stage.measure ? new_result(x, statistics_sizes, at::kDouble) : new_result(x);
}

// The second result is x + residual.
template <typename Backend>
Results forward(const at::Tensor& x, const OptionalTensor& residual, const OptionalTensor& weight,
                double eps, const Stage& stage) {
  const Checks& check = residual ? kCheckAdd : kCheck;
  check_inputs(check, x, residual, weight);
  const at::Tensor result = stage_result(check, x, stage, leading_sizes(x));
  const OptionalTensor sum = residual ? OptionalTensor(new_result(x)) : std::nullopt;
  if (has_work<Backend>(x)) {
    const Operands operands(x, weight, eps, stage);
    const Rows residual_rows(residual, x.dim() - 1);
    const Pass pass(result, stage.measure, stage.given);
    Backend::run(x.device(), kernels::RmsNormArgs{
                                 .in = operands.inputs(),
                                 .out = pass.output(x.size(-1)),
                                 .residual = residual_rows.input(),
                                 .sum = sum ? output_rows(*sum, x.size(-1)) : kernels::Output{},
                                 .split = pass.split()});
  } else if (stage.measure) {
    zero<Backend>(result);
  }
  return {result, sum};
}

template <typename Backend>
Results backward(const at::Tensor& grad, const at::Tensor& x, const OptionalTensor& weight,
                 double eps, bool weight_grad, const OptionalTensor& grad_sum, const Stage& stage) {
  check_inputs(kCheckBackward, x, {}, weight);
  kCheckBackward.alike({"grad", grad}, {"x", x});
  if (grad_sum) {
    kCheckBackward.alike({"grad_sum", *grad_sum}, {"x", x});
  }
  const at::Tensor result = stage_result(kCheckBackward, x, stage, leading_sizes(x, {2}));
  const OptionalTensor grad_weight =
      weight && weight_grad ? OptionalTensor(new_result(*weight)) : std::nullopt;
  if (has_work<Backend>(x)) {
    const Operands operands(x, weight, eps, stage);
    const Rows grad_rows(grad, x.dim() - 1);
    const Rows grad_sum_rows(grad_sum, x.dim() - 1);
    const Pass pass(result, stage.measure, stage.given);
    Backend::run(x.device(),
                 kernels::RmsNormBackwardArgs{
                     .in = operands.inputs(),
                     .grad = grad_rows.input(),
                     .grad_x = pass.output(x.size(-1)),
                     .grad_weight = grad_weight ? grad_weight->mutable_data_ptr() : nullptr,
                     .grad_sum = grad_sum_rows.input(),
                     .split = pass.split()});
  } else {
    zero<Backend>(grad_weight.value_or(result));
  }
  return {result, grad_weight};
}

template <typename Backend>
at::Tensor rms_norm(const at::Tensor& x, const OptionalTensor& weight, double eps) {
  return std::get<0>(forward<Backend>(x, {}, weight, eps, {}));
}

template <typename Backend>
std::tuple<at::Tensor, at::Tensor> add_rms_norm(const at::Tensor& x, const at::Tensor& residual,
                                                const OptionalTensor& weight, double eps) {
  const auto [out, sum] = forward<Backend>(x, residual, weight, eps, {});
  return {out, sum.value()};
}

template <typename Backend>
Results rms_norm_backward(const at::Tensor& grad, const at::Tensor& x, const OptionalTensor& weight,
                          double eps, bool weight_grad, const OptionalTensor& grad_sum) {
  return backward<Backend>(grad, x, weight, eps, weight_grad, grad_sum, {});
}

template <typename Backend>
Results measure(const at::Tensor& x, const OptionalTensor& residual) {
  return forward<Backend>(x, residual, {}, 0, {.measure = true});
}

template <typename Backend>
at::Tensor finish(const at::Tensor& statistics, c10::SymInt width, const at::Tensor& x,
                  const OptionalTensor& weight, double eps) {
  return std::get<0>(forward<Backend>(x, {}, weight, eps, {.given = statistics, .width = width}));
}

template <typename Backend>
at::Tensor measure_backward(const at::Tensor& grad, const at::Tensor& x,
                            const OptionalTensor& weight) {
  return std::get<0>(
      backward<Backend>(grad, x, weight, 0, /*weight_grad=*/false, {}, {.measure = true}));
}

template <typename Backend>
Results finish_backward(const at::Tensor& statistics, c10::SymInt width, const at::Tensor& grad,
                        const at::Tensor& x, const OptionalTensor& weight, double eps,
                        bool weight_grad, const OptionalTensor& grad_sum) {
  return backward<Backend>(grad, x, weight, eps, weight_grad, grad_sum,
                           {.given = statistics, .width = width});
}

// Backward reads each row anyway, so it recomputes the statistic and forward saves none.
constexpr Derivative kDerivative{
    .check =
        [](Arguments args) {
          check_inputs(kCheck, args[0].toTensor(), {}, args[1].toOptional<at::Tensor>());
        },
    .save = [](Arguments args, Arguments /*results*/) { return args.vec(); },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet wanted) {
          return call_op(kCheckBackward.op(),
                         {grads[0], saved[0], saved[1], saved[2], wanted.test(1), {}});
        },
};

constexpr Derivative kAddDerivative{
    .check =
        [](Arguments args) {
          check_inputs(kCheckAdd, args[0].toTensor(), args[1].toTensor(),
                       args[2].toOptional<at::Tensor>());
        },
    .save = [](Arguments args, Arguments results) { return Values{results[1], args[2], args[3]}; },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet wanted) {
          if (!grads[0].defined()) {
            return Values{grads[1], grads[1], {}};
          }
          const c10::IValue grad_sum = grads[1].defined() ? grads[1] : c10::IValue();
          const Values both = call_op(kCheckBackward.op(), {grads[0], saved[0], saved[1], saved[2],
                                                            wanted.test(2), grad_sum});
          return Values{both[0], both[0], both[1]};
        },
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library, "rms_norm(Tensor x, Tensor? weight, float eps=1e-06) -> Tensor",
         DTENSOR_RULES_KERNELS(rms_norm), &kDerivative);
  define(library,
         "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps=1e-06)"
         " -> (Tensor, Tensor)",
         DTENSOR_RULES_KERNELS(add_rms_norm), &kAddDerivative);
  define(library,
         "rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps,"
         " bool weight_grad=True, Tensor? grad_sum=None) -> (Tensor, Tensor?)",
         DTENSOR_RULES_KERNELS(rms_norm_backward));
  // Under autocast x has whatever dtype the op before it chose, so any weight must do.
  register_autocast(library, "rms_norm", {Cast::kNone, Cast::kFitting});
  register_autocast(library, "add_rms_norm", {Cast::kWidest, Cast::kWidest, Cast::kFitting});
}

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library, "rms_norm_measure(Tensor x, Tensor? residual) -> (Tensor, Tensor?)",
         DTENSOR_RULES_KERNELS(measure));
  define(library,
         "rms_norm_finish(Tensor statistics, SymInt width, Tensor x, Tensor? weight, float eps)"
         " -> Tensor",
         DTENSOR_RULES_KERNELS(finish));
  define(library, "rms_norm_backward_measure(Tensor grad, Tensor x, Tensor? weight) -> Tensor",
         DTENSOR_RULES_KERNELS(measure_backward));
  define(library,
         "rms_norm_backward_finish(Tensor statistics, SymInt width, Tensor grad, Tensor x,"
         " Tensor? weight, float eps, bool weight_grad, Tensor? grad_sum) -> (Tensor, Tensor?)",
         DTENSOR_RULES_KERNELS(finish_backward));
}

}  // namespace dtensor_rules::ops::rms_norm_op
