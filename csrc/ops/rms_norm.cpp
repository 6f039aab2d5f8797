#include "kernels/rms_norm.h"

#include <torch/library.h>

#include <optional>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops {
namespace {

constexpr Checks kCheck("dtensor_rules::rms_norm");
constexpr Checks kCheckBackward("dtensor_rules::rms_norm_backward");

using Weight = std::optional<at::Tensor>;
using Gradients = std::tuple<at::Tensor, std::optional<at::Tensor>>;

bool weight_dtype_fits(const at::Tensor& x, const at::Tensor& weight) {
  return weight.scalar_type() == x.scalar_type() ||
         weight.scalar_type() == widened(x.scalar_type());
}

void check_inputs(const Checks& check, const at::Tensor& x, const Weight& weight) {
  check.floating({"x", x});
  TORCH_CHECK(x.dim() > 0, check.op(),
              ": x has shape [], so it has no last dim to normalise. Give it at least one dim.");
  if (!weight) {
    return;
  }
  check.same_device({"weight", *weight}, {"x", x});
  TORCH_CHECK(weight_dtype_fits(x, *weight), check.op(), ": weight has dtype ",
              dtype_name(weight->scalar_type()), " but x has dtype ", dtype_name(x.scalar_type()),
              ". Give weight the dtype of x, or float32 for a 16-bit x.");
  TORCH_CHECK(weight->dim() == 1 &&
                  weight->sym_size(0).sym_eq(x.sym_size(-1)).expect_true(__FILE__, __LINE__),
              check.op(), ": weight has shape ", weight->sym_sizes(), " but x has shape ",
              x.sym_sizes(), ". Give weight the shape [", x.sym_size(-1), "].");
}

at::Tensor rms_norm_meta(const at::Tensor& x, const Weight& weight, double /*eps*/) {
  check_inputs(kCheck, x, weight);
  return new_result(x);
}

Gradients rms_norm_backward_meta(const at::Tensor& grad, const at::Tensor& x, const Weight& weight,
                                 double /*eps*/, bool weight_grad) {
  check_inputs(kCheckBackward, x, weight);
  kCheckBackward.alike({"grad", grad}, {"x", x});
  return {new_result(x), weight && weight_grad ? Weight(new_result(*weight)) : std::nullopt};
}

// Keeps alive the copies, if any, that `inputs()` points into.
class Operands {
 public:
  Operands(const at::Tensor& x, const Weight& weight, double eps)
      : x_(x, x.dim() - 1),
        weight_(weight ? weight->contiguous() : at::Tensor()),
        inputs_{.dtype = kernel_dtype(x),
                .weight_dtype = kernel_dtype(weight ? *weight : x),
                .rows = x.numel() / x.size(-1),
                .cols = x.size(-1),
                .eps = eps,
                .x = x_.input(),
                .weight = weight ? weight_.const_data_ptr() : nullptr} {}

  [[nodiscard]] const kernels::RmsNormInputs& inputs() const { return inputs_; }

 private:
  Rows x_;
  at::Tensor weight_;
  kernels::RmsNormInputs inputs_;
};

template <typename Backend>
at::Tensor rms_norm(const at::Tensor& x, const Weight& weight, double eps) {
  at::Tensor out = rms_norm_meta(x, weight, eps);
  if (x.numel() != 0) {
    const Operands operands(x, weight, eps);
    Backend::run(x.device(), kernels::RmsNormArgs{.in = operands.inputs(),
                                                  .out = output_rows(out, x.size(-1))});
  }
  return out;
}

template <typename Backend>
Gradients rms_norm_backward(const at::Tensor& grad, const at::Tensor& x, const Weight& weight,
                            double eps, bool weight_grad) {
  const auto [grad_x, grad_weight] = rms_norm_backward_meta(grad, x, weight, eps, weight_grad);
  if (x.numel() != 0) {
    const Operands operands(x, weight, eps);
    const Rows grad_rows(grad, grad.dim() - 1);
    Backend::run(x.device(),
                 kernels::RmsNormBackwardArgs{
                     .in = operands.inputs(),
                     .grad = grad_rows.input(),
                     .grad_x = output_rows(grad_x, x.size(-1)),
                     .grad_weight = grad_weight ? grad_weight->mutable_data_ptr() : nullptr});
  } else if (grad_weight) {
    grad_weight->zero_();
  }
  return {grad_x, grad_weight};
}

// Under autocast x has whatever dtype the op before it chose, so any weight must do.
at::Tensor rms_norm_autocast(const at::Tensor& x, const Weight& weight, double eps) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool convert = weight && weight->is_floating_point() && !weight_dtype_fits(x, *weight);
  const Weight fitting = convert ? Weight(weight->to(widened(x.scalar_type()))) : weight;
  return call_op(kCheck.op(), {x, fitting, eps})[0].toTensor();
}

// Backward reads each row anyway, so it recomputes the statistic and forward saves none.
constexpr Derivative kDerivative{
    .save = [](auto args, auto /*results*/) { return args.vec(); },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet wanted) {
          return call_op(kCheckBackward.op(),
                         {grads[0], saved[0], saved[1], saved[2], wanted.test(1)});
        },
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  library.def("rms_norm(Tensor x, Tensor? weight, float eps=1e-06) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def(
      "rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, bool weight_grad=True)"
      " -> (Tensor, Tensor?)",
      {at::Tag::pt2_compliant_tag});
  library.impl("rms_norm", c10::DispatchKey::Meta, TORCH_FN(rms_norm_meta));
  library.impl("rms_norm_backward", c10::DispatchKey::Meta, TORCH_FN(rms_norm_backward_meta));
  library.impl("rms_norm", c10::DispatchKey::CPU, TORCH_FN(rms_norm<Cpu>));
  library.impl("rms_norm_backward", c10::DispatchKey::CPU, TORCH_FN(rms_norm_backward<Cpu>));
#ifdef DTENSOR_RULES_WITH_CUDA
  library.impl("rms_norm", c10::DispatchKey::CUDA, TORCH_FN(rms_norm<Cuda>));
  library.impl("rms_norm_backward", c10::DispatchKey::CUDA, TORCH_FN(rms_norm_backward<Cuda>));
#endif
  library.impl("rms_norm", c10::DispatchKey::AutocastCPU, TORCH_FN(rms_norm_autocast));
  library.impl("rms_norm", c10::DispatchKey::AutocastCUDA, TORCH_FN(rms_norm_autocast));
  register_derivative(library, "rms_norm", kDerivative);
  register_no_derivative(library, "rms_norm_backward");
}

}  // namespace dtensor_rules::ops
