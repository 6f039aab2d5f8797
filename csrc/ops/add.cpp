#include "kernels/add.h"

#include <torch/library.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops {
namespace {

constexpr Checks kCheck("dtensor_rules::add");

at::Tensor add_meta(const at::Tensor& a, const at::Tensor& b) {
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

// The stride of the dim that lies `back` dims from the end, 0 where it is broadcast.
std::int64_t broadcast_stride(const at::Tensor& tensor, std::int64_t back) {
  return back <= tensor.dim() && tensor.size(-back) != 1 ? tensor.stride(-back) : 0;
}

// Merges the dims that both operands walk as one. Fails on a layout that the kernels do not take.
std::optional<kernels::AddArgs> describe(const at::Tensor& a, const at::Tensor& b,
                                         const at::Tensor& out) {
  kernels::AddArgs args{.dtype = kernel_dtype(out),
                        .dims = 0,
                        .sizes = {1},
                        .numel = out.numel(),
                        .a = {.data = a.const_data_ptr(), .strides = {}},
                        .b = {.data = b.const_data_ptr(), .strides = {}},
                        .out = out.mutable_data_ptr()};
  for (std::int64_t back = 1; back <= out.dim(); ++back) {
    const std::int64_t size = out.size(-back);
    if (size == 1) {
      continue;
    }
    const std::int64_t a_stride = broadcast_stride(a, back);
    const std::int64_t b_stride = broadcast_stride(b, back);
    const int last = args.dims - 1;
    if (last >= 0 && a_stride == args.a.strides[last] * args.sizes[last] &&
        b_stride == args.b.strides[last] * args.sizes[last]) {
      args.sizes[last] *= size;
      continue;
    }
    if (args.dims == kernels::kMaxAddDims) {
      return std::nullopt;
    }
    args.sizes[args.dims] = size;
    args.a.strides[args.dims] = a_stride;
    args.b.strides[args.dims] = b_stride;
    ++args.dims;
  }
  args.dims = std::max(args.dims, 1);
  if (args.a.strides[0] > 1 || args.b.strides[0] > 1) {
    return std::nullopt;
  }
  return args;
}

template <typename Backend>
bool try_add(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out) {
  const std::optional<kernels::AddArgs> args = describe(a, b, out);
  if (args) {
    Backend::run(out.device(), *args);
  }
  return args.has_value();
}

template <typename Backend>
at::Tensor add(const at::Tensor& a, const at::Tensor& b) {
  at::Tensor out = add_meta(a, b);
  // Each attempt copies more than the one before, and the last has a single dim.
  const bool done =
      out.numel() == 0 || try_add<Backend>(a, b, out) ||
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
  library.def("add(Tensor a, Tensor b) -> Tensor", {at::Tag::pt2_compliant_tag});
  library.impl("add", c10::DispatchKey::Meta, TORCH_FN(add_meta));
  library.impl("add", c10::DispatchKey::CPU, TORCH_FN(add<Cpu>));
#ifdef DTENSOR_RULES_WITH_CUDA
  library.impl("add", c10::DispatchKey::CUDA, TORCH_FN(add<Cuda>));
#endif
  register_derivative(library, "add", kDerivative);
  register_autocast_promotion(library, "add");
}

}  // namespace dtensor_rules::ops
