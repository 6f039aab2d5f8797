#include "kernels/rope.h"

#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::rope_op {
namespace {

template <bool kTransposed>
constexpr Checks kCheck(kTransposed ? "dtensor_rules::rope_backward" : "dtensor_rules::rope");

// How many leading elements of the last dim are rotated, if not all.
using RotaryDim = std::optional<c10::SymInt>;

void check_rotary_dim(const Checks& check, Named x, const RotaryDim& rotary_dim) {
  const c10::SymInt width = x.tensor.sym_size(-1);
  if (!rotary_dim) {
    TORCH_SYM_CHECK((width % 2).sym_eq(0), check.op(), ": ", x.name, " has shape ",
                    x.tensor.sym_sizes(),
                    ", whose last dim is odd. Give it whole pairs, or pass an even rotary_dim.");
    return;
  }
  for (const c10::SymBool& holds :
       {rotary_dim->sym_ge(0), rotary_dim->sym_le(width), (*rotary_dim % 2).sym_eq(0)}) {
    TORCH_SYM_CHECK(holds, check.op(), ": rotary_dim is ", *rotary_dim, ", and ", x.name,
                    " has shape ", x.tensor.sym_sizes(), ". Pass an even number from 0 to ", width,
                    ".");
  }
}

void check_inputs(const Checks& check, Named x, const at::Tensor& cos, const at::Tensor& sin,
                  const RotaryDim& rotary_dim) {
  check.rows(x);
  check.fitting({"cos", cos}, x);
  check.alike({"sin", sin}, {"cos", cos});
  check_rotary_dim(check, x, rotary_dim);
  const c10::SymInt width = rotary_dim.value_or(x.tensor.sym_size(-1));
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
  TORCH_CHECK(
      fits, check.op(), ": cos has shape ", cos.sym_sizes(), " but ", x.name, " has shape ",
      x.tensor.sym_sizes(), ". Give the tables a last dim of ", width, " or ", width / 2,
      ", and other dims that broadcast to those of ", x.name, ", aligned from the right. ",
      rotary_dim
          ? c10::str("They cover the rotary_dim=", width, " elements that turn.")
          : "To turn only the first elements of the last dim, pass their number as rotary_dim.");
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
// this is left to aten, in float64 since the terms of a finite sum may overflow float32.
Values table_gradients(const at::Tensor& x, const at::Tensor& grad, const at::Tensor& cos,
                       bool interleaved) {
  const auto [a, b] = split_pairs(x.to(at::kDouble), interleaved);
  const auto [grad_a, grad_b] = split_pairs(grad.to(at::kDouble), interleaved);
  const auto join = [&](const at::Tensor& first, const at::Tensor& second) {
    // Torch 2.11's DTensor misplaces shards when `stack` gets a negative dim.
    return cos.sym_size(-1) == x.sym_size(-1)
               ? at::stack({first, second}, interleaved ? x.dim() : x.dim() - 1).flatten(-2)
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
                           bool interleaved, RotaryDim rotary_dim) {
    check_inputs(kCheck<kTransposed>, {kOperand, x}, cos, sin, rotary_dim);
    at::Tensor out = new_result(x);
    if (!has_work<Backend>(x)) {
      return out;
    }
    const std::int64_t rotary = rotary_dim ? rotary_dim->expect_int() : x.size(-1);
    if (rotary == 0) {
      return out.copy_(x);
    }
    const auto attempt = [&](const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
      kernels::RopeArgs args{};
      args.dtype = kernel_dtype(x);
      args.table_dtype = kernel_dtype(cos);
      args.interleaved = interleaved;
      args.full_tables = cos.size(-1) == rotary;
      args.rotary = rotary;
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
        attempt(x, cos, sin) ||
        attempt(x.stride(-1) == 1 ? x : x.contiguous(), cos.contiguous(), sin.contiguous()) ||
        attempt(x.contiguous(), expanded(cos, x), expanded(sin, x));
    TORCH_INTERNAL_ASSERT(done);
    return out;
  }

  static void check(Arguments args) {
    check_inputs(kCheck<kTransposed>, {kOperand, args[0].toTensor()}, args[1].toTensor(),
                 args[2].toTensor(), args[4].toOptional<c10::SymInt>());
  }

  static Values save(Arguments args, Arguments /*results*/) {
    const bool trained = args[1].toTensor().requires_grad() || args[2].toTensor().requires_grad();
    return {trained ? args[0] : c10::IValue(), args[1], args[2], args[3], args[4]};
  }

  static Values backward(at::TensorList grads, const Values& saved, ArgumentSet wanted) {
    Values all(3);
    if (wanted.test(0)) {
      all[0] =
          call_op(kCheck<!kTransposed>.op(), {grads[0], saved[1], saved[2], saved[3], saved[4]})[0];
    }
    if (wanted.test(1) || wanted.test(2)) {
      const auto turning = [&](const at::Tensor& rows) {
        return saved[4].isNone() ? rows : rows.slice_symint(-1, 0, saved[4].toSymInt());
      };
      const at::Tensor x = turning(saved[0].toTensor());
      const at::Tensor grad = turning(grads[0]);
      const Values tables = table_gradients(kTransposed ? grad : x, kTransposed ? x : grad,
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
  define(library,
         "rope(Tensor x, Tensor cos, Tensor sin, bool interleaved=False,"
         " SymInt? rotary_dim=None) -> Tensor",
         DTENSOR_RULES_KERNELS(Rotation<false>::rotate), &Rotation<false>::kDerivative);
  define(library,
         "rope_backward(Tensor grad, Tensor cos, Tensor sin, bool interleaved,"
         " SymInt? rotary_dim=None) -> Tensor",
         DTENSOR_RULES_KERNELS(Rotation<true>::rotate), &Rotation<true>::kDerivative);
  register_autocast(library, "rope", {Cast::kNone, Cast::kFitting, Cast::kFitting});
}

}  // namespace dtensor_rules::ops::rope_op
