#include "ops/tensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <optional>

namespace dtensor_rules::ops {
namespace {

// The one stride by which dims [begin, end) can be walked as a single dim, if there is one.
// `fallback` serves where they hold a single element.
std::optional<std::int64_t> merged_stride(const at::Tensor& tensor, std::int64_t begin,
                                          std::int64_t end, std::int64_t fallback) {
  std::int64_t stride = fallback;
  std::int64_t count = 1;
  for (std::int64_t dim = end - 1; dim >= begin; --dim) {
    if (tensor.size(dim) == 1) {
      continue;
    }
    if (count == 1) {
      stride = tensor.stride(dim);
    } else if (tensor.stride(dim) != stride * count) {
      return std::nullopt;
    }
    count *= tensor.size(dim);
  }
  return stride;
}

}  // namespace

void Checks::floating(Named arg) const {
  const at::ScalarType dtype = arg.tensor.scalar_type();
  TORCH_CHECK(widened(dtype) == at::kFloat || dtype == at::kDouble, op_, ": ", arg.name,
              " has dtype ", dtype_name(dtype),
              ". Convert it to float32, float64, bfloat16 or float16.");
}

void Checks::same_device(Named arg, Named other) const {
  TORCH_CHECK(arg.tensor.device() == other.tensor.device(), op_, ": ", arg.name, " is on ",
              arg.tensor.device(), " but ", other.name, " is on ", other.tensor.device(),
              ". Move them to the same device.");
}

void Checks::same_dtype(Named arg, Named other) const {
  TORCH_CHECK(arg.tensor.scalar_type() == other.tensor.scalar_type(), op_, ": ", arg.name,
              " has dtype ", dtype_name(arg.tensor.scalar_type()), " but ", other.name,
              " has dtype ", dtype_name(other.tensor.scalar_type()),
              ". Convert them to the same dtype.");
}

void Checks::alike(Named arg, Named other) const {
  same_device(arg, other);
  same_dtype(arg, other);
  const c10::SymIntArrayRef sizes = arg.tensor.sym_sizes();
  const c10::SymIntArrayRef expected = other.tensor.sym_sizes();
  bool equal = sizes.size() == expected.size();
  for (std::size_t dim = 0; equal && dim < sizes.size(); ++dim) {
    equal = sizes[dim].sym_eq(expected[dim]).expect_true(__FILE__, __LINE__);
  }
  TORCH_CHECK(equal, op_, ": ", arg.name, " has shape ", sizes, " but ", other.name, " has shape ",
              expected, ". Give them the same shape.");
}

std::string dtype_name(at::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

at::ScalarType widened(at::ScalarType dtype) {
  return dtype == at::kBFloat16 || dtype == at::kHalf ? at::kFloat : dtype;
}

at::Tensor new_result(const at::Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  return at::empty_symint(sizes, like.options().dtype(dtype));
}

at::Tensor new_result(const at::Tensor& like) {
  return new_result(like, like.sym_sizes(), like.scalar_type());
}

kernels::Dtype kernel_dtype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return kernels::Dtype::kFloat32;
    case at::kDouble:
      return kernels::Dtype::kFloat64;
    case at::kBFloat16:
      return kernels::Dtype::kBFloat16;
    case at::kHalf:
      return kernels::Dtype::kFloat16;
    default:
      TORCH_INTERNAL_ASSERT(false, "no kernel for ", tensor.scalar_type());
  }
}

Rows::Rows(const at::Tensor& tensor, std::int64_t dim)
    : tensor_(tensor), stride_(c10::multiply_integers(tensor.sizes().slice(dim))) {
  if (tensor.is_contiguous()) {
    return;
  }
  const std::optional<std::int64_t> stride = merged_stride(tensor, 0, dim, stride_);
  if (stride && merged_stride(tensor, dim, tensor.dim(), 1) == 1) {
    stride_ = *stride;
  } else {
    tensor_ = tensor.contiguous();
  }
}

}  // namespace dtensor_rules::ops
