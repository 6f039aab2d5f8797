#include "kernels/softmax.h"

#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::softmax_op {
namespace {

template <bool kLog>
constexpr Checks kCheck(kLog ? "dtensor_rules::log_softmax" : "dtensor_rules::softmax");
template <bool kLog>
constexpr Checks kCheckBackward(kLog ? "dtensor_rules::log_softmax_backward"
                                     : "dtensor_rules::softmax_backward");

// As in aten, a 0-dim tensor counts as having one dim.
void check_lines(const Checks& check, Named arg, std::int64_t dim) {
  check.floating(arg);
  const std::int64_t dims = std::max<std::int64_t>(arg.tensor.dim(), 1);
  TORCH_CHECK_INDEX(-dims <= dim && dim < dims, check.op(), ": dim is ", dim,
                    ", which is out of range for shape ", arg.tensor.sym_sizes(),
                    ". Pass a dim from ", -dims, " to ", dims - 1, ".");
}

// Keeps the dims that say which line an element is in, after `front`.
c10::SymDimVector line_sizes(c10::SymDimVector front, const at::Tensor& tensor, std::int64_t dim) {
  for (std::int64_t i = 0; i < tensor.dim(); ++i) {
    if (i != c10::maybe_wrap_dim(dim, tensor.dim())) {
      front.push_back(tensor.sym_size(i));
    }
  }
  return front;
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

// Without `given`, the lines are whole. Under `measure`, the result is their statistics.
template <typename Backend>
at::Tensor forward(const at::Tensor& x, std::int64_t dim, bool half_to_float, bool log,
                   bool measure, const OptionalTensor& given) {
  const Checks& check = log ? kCheck<true> : kCheck<false>;
  check_lines(check, {"x", x}, dim);
  const at::ScalarType wide = widened(x.scalar_type());
  if (given) {
    check.derived({"statistics", *given}, wide, line_sizes({given->sym_size(0), 2}, x, dim),
                  {"x", x});
  }
  at::Tensor result = measure
                          ? new_result(x, line_sizes({2}, x, dim), wide)
                          : new_result(x, x.sym_sizes(), half_to_float ? wide : x.scalar_type());
  if (has_work<Backend>(x)) {
    dim = c10::maybe_wrap_dim(dim, x.dim());
    const kernels::SoftmaxShape shape = shape_around(x, dim);
    const Rows x_rows(x, dim);
    const Pass pass(result, measure, given);
    Backend::run(x.device(),
                 kernels::SoftmaxArgs{.kind = {kernel_dtype(x), kernel_dtype(result), log, shape},
                                      .x = x_rows.input(),
                                      .out = pass.output(shape.size * shape.inner),
                                      .split = pass.split(),
                                      .pieces = given ? given->size(0) : 0});
  } else if (measure) {
    zero<Backend>(result);
  }
  return result;
}

template <typename Backend>
at::Tensor backward(const at::Tensor& grad, const at::Tensor& out, std::int64_t dim,
                    at::ScalarType x_dtype, bool log, bool measure, const OptionalTensor& given) {
  const Checks& check = log ? kCheckBackward<true> : kCheckBackward<false>;
  check_lines(check, {"out", out}, dim);
  check.alike({"grad", grad}, {"out", out});
  TORCH_CHECK(out.scalar_type() == x_dtype || out.scalar_type() == widened(x_dtype), check.op(),
              ": x_dtype is ", dtype_name(x_dtype),
              ", whose softmax cannot have the dtype of out, ", dtype_name(out.scalar_type()),
              ". Pass the dtype of the forward input.");
  if (given) {
    check.derived({"statistics", *given}, widened(x_dtype), line_sizes({}, out, dim), {"out", out});
  }
  at::Tensor result = measure ? new_result(out, line_sizes({}, out, dim), widened(x_dtype))
                              : new_result(out, out.sym_sizes(), x_dtype);
  if (has_work<Backend>(out)) {
    dim = c10::maybe_wrap_dim(dim, out.dim());
    const kernels::SoftmaxShape shape = shape_around(out, dim);
    const Rows grad_rows(grad, dim);
    const Rows out_rows(out, dim);
    const Pass pass(result, measure, given);
    Backend::run(out.device(),
                 kernels::SoftmaxBackwardArgs{
                     .kind = {kernel_dtype(measure ? out : result), kernel_dtype(out), log, shape},
                     .grad = grad_rows.input(),
                     .out = out_rows.input(),
                     .grad_x = pass.output(shape.size * shape.inner),
                     .split = pass.split()});
  } else if (measure) {
    zero<Backend>(result);
  }
  return result;
}

template <bool kLog>
struct Whole {
  template <typename Backend>
  static at::Tensor softmax(const at::Tensor& x, std::int64_t dim, bool half_to_float) {
    return forward<Backend>(x, dim, half_to_float, kLog, /*measure=*/false, {});
  }

  template <typename Backend>
  static at::Tensor softmax_backward(const at::Tensor& grad, const at::Tensor& out,
                                     std::int64_t dim, at::ScalarType x_dtype) {
    return backward<Backend>(grad, out, dim, x_dtype, kLog, /*measure=*/false, {});
  }

  // Under autocast torch's softmax gives float32 on CUDA, and keeps the dtype on CPU.
  static at::Tensor autocast_cuda(const at::Tensor& x, std::int64_t dim, bool /*half_to_float*/) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return call_op(kCheck<kLog>.op(), {x, dim, true})[0].toTensor();
  }

  static void define_as(torch::Library& library, const std::string& name) {
    static constexpr Derivative kDerivative{
        .check =
            [](Arguments args) {
              check_lines(kCheck<kLog>, {"x", args[0].toTensor()}, args[1].toInt());
            },
        .save =
            [](Arguments args, Arguments results) {
              return Values{results[0], args[1], args[0].toTensor().scalar_type()};
            },
        .backward =
            [](at::TensorList grads, const Values& saved, ArgumentSet /*wanted*/) {
              return call_op(kCheckBackward<kLog>.op(), {grads[0], saved[0], saved[1], saved[2]});
            },
    };
    define(library, name + "(Tensor x, int dim=-1, bool half_to_float=False) -> Tensor",
           DTENSOR_RULES_KERNELS(softmax), &kDerivative);
    define(library,
           name + "_backward(Tensor grad, Tensor out, int dim, ScalarType x_dtype) -> Tensor",
           DTENSOR_RULES_KERNELS(softmax_backward));
    library.impl(name.c_str(), c10::DispatchKey::AutocastCUDA, &autocast_cuda);
  }
};

template <typename Backend>
at::Tensor measure(const at::Tensor& x, std::int64_t dim) {
  return forward<Backend>(x, dim, /*half_to_float=*/true, /*log=*/false, /*measure=*/true, {});
}

template <typename Backend>
at::Tensor finish(const at::Tensor& statistics, const at::Tensor& x, std::int64_t dim,
                  bool half_to_float, bool log) {
  return forward<Backend>(x, dim, half_to_float, log, /*measure=*/false, statistics);
}

template <typename Backend>
at::Tensor measure_backward(const at::Tensor& grad, const at::Tensor& out, std::int64_t dim,
                            bool log) {
  return backward<Backend>(grad, out, dim, out.scalar_type(), log, /*measure=*/true, {});
}

template <typename Backend>
at::Tensor finish_backward(const at::Tensor& statistics, const at::Tensor& grad,
                           const at::Tensor& out, std::int64_t dim, at::ScalarType x_dtype,
                           bool log) {
  return backward<Backend>(grad, out, dim, x_dtype, log, /*measure=*/false, statistics);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  Whole<false>::define_as(library, "softmax");
  Whole<true>::define_as(library, "log_softmax");
}

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library, "softmax_measure(Tensor x, int dim) -> Tensor", DTENSOR_RULES_KERNELS(measure));
  define(library,
         "softmax_finish(Tensor statistics, Tensor x, int dim, bool half_to_float, bool log)"
         " -> Tensor",
         DTENSOR_RULES_KERNELS(finish));
  define(library, "softmax_backward_measure(Tensor grad, Tensor out, int dim, bool log) -> Tensor",
         DTENSOR_RULES_KERNELS(measure_backward));
  define(library,
         "softmax_backward_finish(Tensor statistics, Tensor grad, Tensor out, int dim,"
         " ScalarType x_dtype, bool log) -> Tensor",
         DTENSOR_RULES_KERNELS(finish_backward));
}

}  // namespace dtensor_rules::ops::softmax_op
