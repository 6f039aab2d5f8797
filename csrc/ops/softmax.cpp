#include "kernels/softmax.h"

#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops {
namespace {

constexpr Checks kCheck("dtensor_rules::softmax");
constexpr Checks kCheckBackward("dtensor_rules::softmax_backward");

// As in aten, a 0-dim tensor counts as having one dim.
void check_dim(const Checks& check, const at::Tensor& tensor, std::int64_t dim) {
  const std::int64_t dims = std::max<std::int64_t>(tensor.dim(), 1);
  TORCH_CHECK_INDEX(-dims <= dim && dim < dims, check.op(), ": dim is ", dim,
                    ", which is out of range for shape ", tensor.sym_sizes(), ". Pass a dim from ",
                    -dims, " to ", dims - 1, ".");
}

at::Tensor softmax_meta(const at::Tensor& x, std::int64_t dim, bool half_to_float) {
  kCheck.floating({"x", x});
  check_dim(kCheck, x, dim);
  return new_result(x, x.sym_sizes(), half_to_float ? widened(x.scalar_type()) : x.scalar_type());
}

at::Tensor softmax_backward_meta(const at::Tensor& grad, const at::Tensor& out, std::int64_t dim,
                                 at::ScalarType x_dtype) {
  kCheckBackward.floating({"out", out});
  kCheckBackward.alike({"grad", grad}, {"out", out});
  check_dim(kCheckBackward, out, dim);
  TORCH_CHECK(out.scalar_type() == x_dtype || out.scalar_type() == widened(x_dtype),
              kCheckBackward.op(), ": x_dtype is ", dtype_name(x_dtype),
              ", whose softmax cannot have the dtype of out, ", dtype_name(out.scalar_type()),
              ". Pass the dtype of the forward input.");
  return new_result(out, out.sym_sizes(), x_dtype);
}

kernels::SoftmaxShape shape_around(const at::Tensor& tensor, std::int64_t dim) {
  if (tensor.dim() == 0) {
    return {.outer = 1, .size = 1, .inner = 1};
  }
  const at::IntArrayRef sizes = tensor.sizes();
  return {.outer = c10::multiply_integers(sizes.slice(0, dim)),
          .size = sizes[dim],
          .inner = c10::multiply_integers(sizes.slice(dim + 1))};
}

template <typename Backend>
at::Tensor softmax(const at::Tensor& x, std::int64_t dim, bool half_to_float) {
  at::Tensor out = softmax_meta(x, dim, half_to_float);
  if (x.numel() != 0) {
    dim = c10::maybe_wrap_dim(dim, x.dim());
    const kernels::SoftmaxShape shape = shape_around(x, dim);
    const Rows x_rows(x, dim);
    Backend::run(x.device(),
                 kernels::SoftmaxArgs{.x_dtype = kernel_dtype(x),
                                      .out_dtype = kernel_dtype(out),
                                      .shape = shape,
                                      .x = x_rows.input(),
                                      .out = output_rows(out, shape.size * shape.inner)});
  }
  return out;
}

template <typename Backend>
at::Tensor softmax_backward(const at::Tensor& grad, const at::Tensor& out, std::int64_t dim,
                            at::ScalarType x_dtype) {
  at::Tensor grad_x = softmax_backward_meta(grad, out, dim, x_dtype);
  if (out.numel() != 0) {
    dim = c10::maybe_wrap_dim(dim, out.dim());
    const kernels::SoftmaxShape shape = shape_around(out, dim);
    const Rows grad_rows(grad, dim);
    const Rows out_rows(out, dim);
    Backend::run(out.device(), kernels::SoftmaxBackwardArgs{
                                   .x_dtype = kernel_dtype(grad_x),
                                   .out_dtype = kernel_dtype(out),
                                   .shape = shape,
                                   .grad = grad_rows.input(),
                                   .out = out_rows.input(),
                                   .grad_x = output_rows(grad_x, shape.size * shape.inner)});
  }
  return grad_x;
}

// Under autocast torch.softmax gives float32 on CUDA, and keeps the dtype on CPU.
at::Tensor softmax_autocast_cuda(const at::Tensor& x, std::int64_t dim, bool /*half_to_float*/) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return call_op(kCheck.op(), {x, dim, true})[0].toTensor();
}

constexpr Derivative kDerivative{
    .save =
        [](auto args, auto results) {
          return Values{results[0], args[1], args[0].toTensor().scalar_type()};
        },
    .backward =
        [](at::TensorList grads, const Values& saved, ArgumentSet /*wanted*/) {
          return call_op(kCheckBackward.op(), {grads[0], saved[0], saved[1], saved[2]});
        },
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  library.def("softmax(Tensor x, int dim=-1, bool half_to_float=False) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def("softmax_backward(Tensor grad, Tensor out, int dim, ScalarType x_dtype) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.impl("softmax", c10::DispatchKey::Meta, TORCH_FN(softmax_meta));
  library.impl("softmax_backward", c10::DispatchKey::Meta, TORCH_FN(softmax_backward_meta));
  library.impl("softmax", c10::DispatchKey::CPU, TORCH_FN(softmax<Cpu>));
  library.impl("softmax_backward", c10::DispatchKey::CPU, TORCH_FN(softmax_backward<Cpu>));
#ifdef DTENSOR_RULES_WITH_CUDA
  library.impl("softmax", c10::DispatchKey::CUDA, TORCH_FN(softmax<Cuda>));
  library.impl("softmax_backward", c10::DispatchKey::CUDA, TORCH_FN(softmax_backward<Cuda>));
#endif
  library.impl("softmax", c10::DispatchKey::AutocastCUDA, TORCH_FN(softmax_autocast_cuda));
  register_derivative(library, "softmax", kDerivative);
  register_no_derivative(library, "softmax_backward");
}

}  // namespace dtensor_rules::ops
