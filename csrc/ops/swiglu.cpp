#include "kernels/swiglu.h"

#include <torch/library.h>

#include <cstdint>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops {
namespace {

constexpr Checks kCheck("dtensor_rules::swiglu");
constexpr Checks kCheckBackward("dtensor_rules::swiglu_backward");

using Gradients = std::tuple<at::Tensor, at::Tensor>;

at::Tensor swiglu_meta(const at::Tensor& gate, const at::Tensor& up) {
  kCheck.floating({"gate", gate});
  kCheck.alike({"up", up}, {"gate", gate});
  return new_result(gate);
}

Gradients swiglu_backward_meta(const at::Tensor& grad, const at::Tensor& gate,
                               const at::Tensor& up) {
  kCheckBackward.floating({"gate", gate});
  kCheckBackward.alike({"up", up}, {"gate", gate});
  kCheckBackward.alike({"grad", grad}, {"gate", gate});
  return {new_result(gate), new_result(up)};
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
  at::Tensor out = swiglu_meta(gate, up);
  if (gate.numel() != 0) {
    const Operands operands(gate, up);
    Backend::run(gate.device(),
                 kernels::SwigluArgs{.in = operands.inputs(), .out = operands.output(out)});
  }
  return out;
}

template <typename Backend>
Gradients swiglu_backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& up) {
  const auto [grad_gate, grad_up] = swiglu_backward_meta(grad, gate, up);
  if (gate.numel() != 0) {
    const Operands operands(gate, up);
    const Rows grad_rows = operands.rows(grad);
    Backend::run(gate.device(), kernels::SwigluBackwardArgs{.in = operands.inputs(),
                                                            .grad = grad_rows.input(),
                                                            .grad_gate = operands.output(grad_gate),
                                                            .grad_up = operands.output(grad_up)});
  }
  return {grad_gate, grad_up};
}

constexpr Derivative kDerivative{
    .save = [](auto args, auto /*results*/) { return args.vec(); },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet /*wanted*/) {
          return call_op(kCheckBackward.op(), {grads[0], saved[0], saved[1]});
        },
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  library.def("swiglu(Tensor gate, Tensor up) -> Tensor", {at::Tag::pt2_compliant_tag});
  library.def("swiglu_backward(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
              {at::Tag::pt2_compliant_tag});
  library.impl("swiglu", c10::DispatchKey::Meta, TORCH_FN(swiglu_meta));
  library.impl("swiglu_backward", c10::DispatchKey::Meta, TORCH_FN(swiglu_backward_meta));
  library.impl("swiglu", c10::DispatchKey::CPU, TORCH_FN(swiglu<Cpu>));
  library.impl("swiglu_backward", c10::DispatchKey::CPU, TORCH_FN(swiglu_backward<Cpu>));
#ifdef DTENSOR_RULES_WITH_CUDA
  library.impl("swiglu", c10::DispatchKey::CUDA, TORCH_FN(swiglu<Cuda>));
  library.impl("swiglu_backward", c10::DispatchKey::CUDA, TORCH_FN(swiglu_backward<Cuda>));
#endif
  register_derivative(library, "swiglu", kDerivative);
  register_no_derivative(library, "swiglu_backward");
  register_autocast_promotion(library, "swiglu");
}

}  // namespace dtensor_rules::ops
