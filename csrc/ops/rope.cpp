#include "kernels/rope.h"

#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <cstdint>
#include <utility>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::rope_op {
namespace {

template <bool kTransposed>
constexpr Checks kCheck(kTransposed ? "dtensor_rules::rope_backward" : "dtensor_rules::rope");

void check_inputs(const Checks& check, Named x, const at::Tensor& cos, const at::Tensor& sin) {
  check.rows(x);
  check.fitting({"cos", cos}, x);
  check.alike({"sin", sin}, {"cos", cos});
  const c10::SymInt width = x.tensor.sym_size(-1);
  TORCH_SYM_CHECK((width % 2).sym_eq(0), check.op(), ": ", x.name, " has shape ",
                  x.tensor.sym_sizes(), ", whose last dim is odd. Give it whole pairs.");
  const auto equal = [](const c10::SymInt& a, const c10::SymInt& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  };
  bool fits =
      cos.dim() > 0 && cos.dim() <= x.tensor.dim() &&
      (TORCH_GUARD_OR_FALSE(cos.sym_size(-1).sym_eq(width)) || equal(cos.sym_size(-1) * 2, width));
  for (std::int64_t back = 2; fits && back <= cos.dim(); ++back) {
    fits = TORCH_GUARD_OR_FALSE(cos.sym_size(-back).sym_eq(1)) ||
           equal(cos.sym_size(-back), x.tensor.sym_size(-back));
  }
  TORCH_CHECK(fits, check.op(), ": cos has shape ", cos.sym_sizes(), " but ", x.name, " has shape ",
              x.tensor.sym_sizes(), ". Give the tables a last dim of ", width, " or ", width / 2,
              ", and other dims that broadcast to those of ", x.name, ", aligned from the right.");
}

// A contiguous table with a row for each row of x.
at::Tensor expanded(const at::Tensor& table, const at::Tensor& x) {
  return table.expand_symint(leading_sizes(x, {table.size(-1)})).contiguous();
}

std::pair<at::Tensor, at::Tensor> split_pairs(const at::Tensor& tensor, bool interleaved) {
  const c10::SymInt width = tensor.sym_size(-1);
  if (interleaved) {
    return {tensor.slice_symint(-1, 0, width, 2), tensor.slice_symint(-1, 1, width, 2)};
  }
  return {tensor.slice_symint(-1, 0, width / 2), tensor.slice_symint(-1, width / 2, width)};
}

// The gradients of cos and sin in the sum of `rope(x) * grad`. Tables are rarely trained, so
// this is left to aten.
Values table_gradients(const at::Tensor& x, const at::Tensor& grad, const at::Tensor& cos,
                       bool interleaved) {
  const at::ScalarType wide = widened(x.scalar_type());
  const auto [a, b] = split_pairs(x.to(wide), interleaved);
  const auto [grad_a, grad_b] = split_pairs(grad.to(wide), interleaved);
  const auto join = [&](const at::Tensor& first, const at::Tensor& second) {
    return cos.sym_size(-1) == x.sym_size(-1)
               ? at::stack({first, second}, interleaved ? -1 : -2).flatten(-2)
               : first.add(second);
  };
  return {join(grad_a.mul(a), grad_b.mul(b)), join(grad_a.mul(b).neg(), grad_b.mul(a))};
}

// The map is linear in x, so each of the two ops is the other's derivative.
template <bool kTransposed>
struct Rotation {
  static constexpr const char* kOperand = kTransposed ? "grad" : "x";

  template <typename Backend>
  static at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                           bool interleaved) {
    check_inputs(kCheck<kTransposed>, {kOperand, x}, cos, sin);
    at::Tensor out = new_result(x);
    const auto attempt = [&](const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
      kernels::RopeArgs args{};
      args.dtype = kernel_dtype(x);
      args.table_dtype = kernel_dtype(cos);
      args.interleaved = interleaved;
      args.full_tables = cos.size(-1) == x.size(-1);
      args.transposed = kTransposed;
      args.out = out.mutable_data_ptr();
      const bool fits = describe_broadcast(x.sizes(), /*whole_rows=*/true, args.extents,
                                           {{&x, &args.x}, {&cos, &args.cos}, {&sin, &args.sin}});
      if (fits) {
        Backend::run(x.device(), args);
      }
      return fits;
    };
    // Each attempt copies more than the one before, and the last has two dims.
    const bool done =
        !has_work<Backend>(x) || attempt(x, cos, sin) ||
        attempt(x.stride(-1) == 1 ? x : x.contiguous(), cos.contiguous(), sin.contiguous()) ||
        attempt(x.contiguous(), expanded(cos, x), expanded(sin, x));
    TORCH_INTERNAL_ASSERT(done);
    return out;
  }

  static void check(Arguments args) {
    check_inputs(kCheck<kTransposed>, {kOperand, args[0].toTensor()}, args[1].toTensor(),
                 args[2].toTensor());
  }

  static Values save(Arguments args, Arguments /*results*/) {
    const bool trained = args[1].toTensor().requires_grad() || args[2].toTensor().requires_grad();
    return {trained ? args[0] : c10::IValue(), args[1], args[2], args[3]};
  }

  static Values backward(at::TensorList grads, const Values& saved, ArgumentSet wanted) {
    Values all(3);
    if (wanted.test(0)) {
      all[0] = call_op(kCheck<!kTransposed>.op(), {grads[0], saved[1], saved[2], saved[3]})[0];
    }
    if (wanted.test(1) || wanted.test(2)) {
      const at::Tensor& x = saved[0].toTensor();
      const Values tables = table_gradients(kTransposed ? grads[0] : x, kTransposed ? x : grads[0],
                                            saved[1].toTensor(), saved[3].toBool());
      all[1] = tables[0];
      all[2] = tables[1];
    }
    return all;
  }

  static constexpr Derivative kDerivative{.check = check, .save = save, .backward = backward};
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library, "rope(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor",
         DTENSOR_RULES_KERNELS(Rotation<false>::rotate), &Rotation<false>::kDerivative);
  define(library, "rope_backward(Tensor grad, Tensor cos, Tensor sin, bool interleaved) -> Tensor",
         DTENSOR_RULES_KERNELS(Rotation<true>::rotate), &Rotation<true>::kDerivative);
  register_autocast(library, "rope", {Cast::kNone, Cast::kFitting, Cast::kFitting});
}

}  // namespace dtensor_rules::ops::rope_op
