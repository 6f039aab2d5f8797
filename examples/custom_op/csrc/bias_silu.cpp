#include "bias_silu.h"

#include <ATen/Dispatch.h>
#include <dtensor_rules/library.h>
#include <torch/csrc/autograd/custom_function.h>

#ifdef WITH_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#endif

DTENSOR_RULES_LIBRARY(custom_op, m) {
  m.def("bias_silu(Tensor x, Tensor bias) -> Tensor", "x[... n], bias[n] -> [... n]");
  m.def("bias_silu_backward(Tensor grad, Tensor x, Tensor bias) -> Tensor",
        "grad[... n], x[... n], bias[n] -> [... n]; linear grad");
}

namespace custom_op {
namespace {

using at::Tensor;
using dtensor_rules::Stub;

const Stub<Tensor(const Tensor&, const Tensor&)> bias_silu{"custom_op::bias_silu"};
const Stub<Tensor(const Tensor&, const Tensor&, const Tensor&)> bias_silu_backward{
    "custom_op::bias_silu_backward"};

// Symbolic sizes let torch.compile use one graph for many shapes.
Tensor forward_meta(const Tensor& x, const Tensor& bias) {
  TORCH_CHECK(x.dim() >= 1 && bias.dim() == 1 && bias.sym_size(0) == x.sym_size(-1),
              "custom_op::bias_silu: bias must have one value for each column of x, but x is ",
              x.sym_sizes(), " and bias is ", bias.sym_sizes());
  TORCH_CHECK(bias.dtype() == x.dtype() && bias.device() == x.device(),
              "custom_op::bias_silu: bias must have the dtype and the device of x");
  return x.new_empty_symint(x.sym_sizes());
}

Tensor backward_meta(const Tensor& grad, const Tensor& x, const Tensor& bias) {
  TORCH_CHECK(
      grad.sym_sizes() == x.sym_sizes() && grad.dtype() == x.dtype() && grad.device() == x.device(),
      "custom_op::bias_silu_backward: grad must have the shape, dtype and device of x");
  return forward_meta(x, bias);
}

struct OnCpu {
  template <class T>
  static void run(const Work<T>& work, at::Device /*device*/) {
    for (int64_t i = 0; i < work.size; ++i) {
      work(i);
    }
  }
};

#ifdef WITH_CUDA
struct OnCuda {
  template <class T>
  static void run(const Work<T>& work, at::Device device) {
    const c10::cuda::CUDAGuard guard(device);
    launch(work, c10::cuda::getCurrentCUDAStream().stream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
};
#endif

template <class Backend>
Tensor fill(Tensor out, const Tensor& grad, const Tensor& x, const Tensor& bias) {
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "custom_op::bias_silu", [&] {
    const Work<scalar_t> work{.grad = grad.defined() ? grad.const_data_ptr<scalar_t>() : nullptr,
                              .x = x.const_data_ptr<scalar_t>(),
                              .bias = bias.const_data_ptr<scalar_t>(),
                              .out = out.mutable_data_ptr<scalar_t>(),
                              .size = x.numel(),
                              .columns = bias.numel()};
    Backend::run(work, x.device());
  });
  return out;
}

template <class Backend>
Tensor forward(const Tensor& x, const Tensor& bias) {
  return fill<Backend>(forward_meta(x, bias), Tensor(), x.contiguous(), bias.contiguous());
}

template <class Backend>
Tensor backward(const Tensor& grad, const Tensor& x, const Tensor& bias) {
  return fill<Backend>(backward_meta(grad, x, bias), grad.contiguous(), x.contiguous(),
                       bias.contiguous());
}

// Both passes call ops and never kernels, so DTensor and tracing see them.
struct BiasSilu : torch::autograd::Function<BiasSilu> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& bias) {
    context->save_for_backward({x, bias});
    return bias_silu.below_autograd(x, bias);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& grads) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "custom_op::bias_silu has no second derivative");
    const auto saved = context->get_saved_variables();
    const Tensor grad = bias_silu_backward(grads[0], saved[0], saved[1]);
    return {grad, grad.sum_to_size_symint(saved[1].sym_sizes())};
  }
};

Tensor with_autograd(const Tensor& x, const Tensor& bias) {
  return BiasSilu::apply(x, bias);
}

}  // namespace

DTENSOR_RULES_IMPL(custom_op, CPU, m) {
  m.impl("bias_silu", &forward<OnCpu>);
  m.impl("bias_silu_backward", &backward<OnCpu>);
}

#ifdef WITH_CUDA
DTENSOR_RULES_IMPL(custom_op, CUDA, m) {
  m.impl("bias_silu", &forward<OnCuda>);
  m.impl("bias_silu_backward", &backward<OnCuda>);
}
#endif

DTENSOR_RULES_IMPL(custom_op, Meta, m) {
  m.impl("bias_silu", &forward_meta);
  m.impl("bias_silu_backward", &backward_meta);
}

DTENSOR_RULES_IMPL(custom_op, Autograd, m) {
  m.impl("bias_silu", &with_autograd);
}

}  // namespace custom_op
