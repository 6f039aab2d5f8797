#include "kernels/add.h"

#include <torch/library.h>

#include <cstddef>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::add_op {
namespace {

constexpr Checks kCheck("dtensor_rules::add");

at::Tensor new_sum(const at::Tensor& a, const at::Tensor& b) {
  kCheck.floating({"a", a});
  kCheck.same_device({"b", b}, {"a", a});
  kCheck.same_dtype({"b", b}, {"a", a});
  const bool a_longer = a.dim() >= b.dim();
  const c10::SymIntArrayRef longer = (a_longer ? a : b).sym_sizes();
  const c10::SymIntArrayRef shorter = (a_longer ? b : a).sym_sizes();
  c10::SymDimVector sizes(longer.begin(), longer.end());
  for (std::size_t dim = 0; dim < shorter.size(); ++dim) {
    c10::SymInt& size = sizes[sizes.size() - shorter.size() + dim];
    if (TORCH_GUARD_OR_FALSE(size.sym_eq(1))) {
      size = shorter[dim];
    } else if (!TORCH_GUARD_OR_FALSE(shorter[dim].sym_eq(1))) {
      TORCH_SYM_CHECK(
          size.sym_eq(shorter[dim]), kCheck.op(), ": a has shape ", a.sym_sizes(),
          " and b has shape ", b.sym_sizes(),
          ", which do not broadcast. Aligned from the right, sizes must be equal or 1.");
    }
  }
  return new_result(a, sizes, a.scalar_type());
}

template <typename Backend>
bool try_add(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out) {
  kernels::AddArgs args{};
  args.dtype = kernel_dtype(out);
  args.out = out.mutable_data_ptr();
  const bool fits = describe_broadcast(out.sizes(), /*whole_rows=*/false, args.extents,
                                       {{&a, &args.a}, {&b, &args.b}});
  if (fits) {
    Backend::run(out.device(), args);
  }
  return fits;
}

template <typename Backend>
at::Tensor add(const at::Tensor& a, const at::Tensor& b) {
  at::Tensor out = new_sum(a, b);
  // Each attempt copies more than the one before, and the last has a single dim.
  const bool done =
      !has_work<Backend>(out) || try_add<Backend>(a, b, out) ||
      try_add<Backend>(a.contiguous(), b.contiguous(), out) ||
      try_add<Backend>(a.expand_as(out).contiguous(), b.expand_as(out).contiguous(), out);
  TORCH_INTERNAL_ASSERT(done);
  return out;
}

constexpr Derivative kDerivative{
    .save = [](auto /*args*/, auto /*results*/) { return Values{}; },
    .backward = [](at::TensorList grads, const Values& /*saved*/,
                   ArgumentSet /*wanted*/) { return Values{grads[0], grads[0]}; },
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library, "add(Tensor a, Tensor b) -> Tensor", DTENSOR_RULES_KERNELS(add), &kDerivative);
  register_autocast(library, "add", {Cast::kWidest, Cast::kWidest});
}

}  // namespace dtensor_rules::ops::add_op
