#include "kernels/swiglu.h"

#include <torch/library.h>

#include <cstdint>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::swiglu_op {
namespace {

constexpr Checks kCheck("dtensor_rules::swiglu");
constexpr Checks kCheckBackward("dtensor_rules::swiglu_backward");
constexpr Checks kCheckPacked("dtensor_rules::swiglu_packed");
constexpr Checks kCheckPackedBackward("dtensor_rules::swiglu_packed_backward");

void check_inputs(const Checks& check, const at::Tensor& gate, const at::Tensor& up) {
  check.floating({"gate", gate});
  check.alike({"up", up}, {"gate", gate});
}

// Contiguous operands are one long row. Others, such as the halves of a packed projection, are
// read in place along their last dim.
class Operands {
 public:
  Operands(const at::Tensor& gate, const at::Tensor& up)
      : dim_(gate.is_contiguous() && up.is_contiguous() ? 0 : gate.dim() - 1),
        gate_(gate, dim_),
        up_(up, dim_) {
    const std::int64_t cols = dim_ == 0 ? gate.numel() : gate.size(-1);
    inputs_ = {.dtype = kernel_dtype(gate),
               .rows = gate.numel() / cols,
               .cols = cols,
               .gate = gate_.input(),
               .up = up_.input()};
  }

  [[nodiscard]] const kernels::SwigluInputs& inputs() const { return inputs_; }
  [[nodiscard]] Rows rows(const at::Tensor& tensor) const { return {tensor, dim_}; }
  [[nodiscard]] kernels::Output output(const at::Tensor& result) const {
    return output_rows(result, inputs_.cols);
  }

 private:
  std::int64_t dim_;
  Rows gate_;
  Rows up_;
  kernels::SwigluInputs inputs_{};
};

template <typename Backend>
at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  check_inputs(kCheck, gate, up);
  at::Tensor out = new_result(gate);
  if (has_work<Backend>(gate)) {
    const Operands operands(gate, up);
    Backend::run(gate.device(),
                 kernels::SwigluArgs{.in = operands.inputs(), .out = operands.output(out)});
  }
  return out;
}

template <typename Backend>
std::tuple<at::Tensor, at::Tensor> swiglu_backward(const at::Tensor& grad, const at::Tensor& gate,
                                                   const at::Tensor& up) {
  check_inputs(kCheckBackward, gate, up);
  kCheckBackward.alike({"grad", grad}, {"gate", gate});
  const at::Tensor grad_gate = new_result(gate);
  const at::Tensor grad_up = new_result(up);
  if (has_work<Backend>(gate)) {
    const Operands operands(gate, up);
    const Rows grad_rows = operands.rows(grad);
    Backend::run(gate.device(), kernels::SwigluBackwardArgs{.in = operands.inputs(),
                                                            .grad = grad_rows.input(),
                                                            .grad_gate = operands.output(grad_gate),
                                                            .grad_up = operands.output(grad_up)});
  }
  return {grad_gate, grad_up};
}

c10::SymDimVector half_sizes(const Checks& check, const at::Tensor& x) {
  check.rows({"x", x});
  TORCH_SYM_CHECK((x.sym_size(-1) % 2).sym_eq(0), check.op(), ": x has shape ", x.sym_sizes(),
                  ", whose last dim is odd. Pack gate and up along it, in that order.");
  return leading_sizes(x, {x.sym_size(-1) / 2});
}

kernels::SwigluInputs halves(const at::Tensor& x, const Rows& rows) {
  const kernels::Input gate = rows.input();
  const std::int64_t cols = x.size(-1) / 2;
  return {.dtype = kernel_dtype(x),
          .rows = x.numel() / x.size(-1),
          .cols = cols,
          .gate = gate,
          .up = {static_cast<const char*>(gate.data) + (cols * x.element_size()), gate.stride}};
}

template <typename Backend>
at::Tensor swiglu_packed(const at::Tensor& x) {
  at::Tensor out = new_result(x, half_sizes(kCheckPacked, x), x.scalar_type());
  if (has_work<Backend>(x)) {
    const Rows rows(x, x.dim() - 1);
    Backend::run(x.device(),
                 kernels::SwigluArgs{.in = halves(x, rows), .out = output_rows(out, out.size(-1))});
  }
  return out;
}

template <typename Backend>
at::Tensor swiglu_packed_backward(const at::Tensor& grad, const at::Tensor& x) {
  kCheckPackedBackward.derived({"grad", grad}, x.scalar_type(), half_sizes(kCheckPackedBackward, x),
                               {"x", x});
  at::Tensor grad_x = new_result(x);
  if (has_work<Backend>(x)) {
    const Rows rows(x, x.dim() - 1);
    const Rows grad_rows(grad, grad.dim() - 1);
    const kernels::Output grad_gate = output_rows(grad_x, x.size(-1));
    void* grad_up = static_cast<char*>(grad_gate.data) + (grad.size(-1) * x.element_size());
    Backend::run(x.device(), kernels::SwigluBackwardArgs{.in = halves(x, rows),
                                                         .grad = grad_rows.input(),
                                                         .grad_gate = grad_gate,
                                                         .grad_up = {grad_up, grad_gate.stride}});
  }
  return grad_x;
}

constexpr Derivative kDerivative{
    .check = [](Arguments args) { check_inputs(kCheck, args[0].toTensor(), args[1].toTensor()); },
    .save = [](Arguments args, Arguments /*results*/) { return args.vec(); },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet /*wanted*/) {
          return call_op(kCheckBackward.op(), {grads[0], saved[0], saved[1]});
        },
};

constexpr Derivative kPackedDerivative{
    .check = [](Arguments args) { half_sizes(kCheckPacked, args[0].toTensor()); },
    .save = [](Arguments args, Arguments /*results*/) { return args.vec(); },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet /*wanted*/) {
          return call_op(kCheckPackedBackward.op(), {grads[0], saved[0]});
        },
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library, "swiglu(Tensor gate, Tensor up) -> Tensor", DTENSOR_RULES_KERNELS(swiglu),
         &kDerivative);
  define(library, "swiglu_backward(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
         DTENSOR_RULES_KERNELS(swiglu_backward));
  define(library, "swiglu_packed(Tensor x) -> Tensor", DTENSOR_RULES_KERNELS(swiglu_packed),
         &kPackedDerivative);
  define(library, "swiglu_packed_backward(Tensor grad, Tensor x) -> Tensor",
         DTENSOR_RULES_KERNELS(swiglu_packed_backward));
  register_autocast(library, "swiglu", {Cast::kWidest, Cast::kWidest});
}

}  // namespace dtensor_rules::ops::swiglu_op
