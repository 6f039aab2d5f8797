#include "ops/tensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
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

// The stride of the dim that lies `back` dims from the end, 0 where it is broadcast.
std::int64_t broadcast_stride(const at::Tensor& tensor, std::int64_t back) {
  return back <= tensor.dim() && tensor.size(-back) != 1 ? tensor.stride(-back) : 0;
}

bool same_sizes(c10::SymIntArrayRef sizes, c10::SymIntArrayRef expected) {
  return std::ranges::equal(sizes, expected, [](const c10::SymInt& a, const c10::SymInt& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  });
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
  shape(arg, other.tensor.sym_sizes(), other);
}

void Checks::fitting(Named arg, Named other) const {
  same_device(arg, other);
  const at::ScalarType dtype = arg.tensor.scalar_type();
  const at::ScalarType own = other.tensor.scalar_type();
  TORCH_CHECK(dtype == own || dtype == widened(own), op_, ": ", arg.name, " has dtype ",
              dtype_name(dtype), " but ", other.name, " has dtype ", dtype_name(own), ". Give ",
              arg.name, " the dtype of ", other.name, ", or float32 for a 16-bit ", other.name,
              ".");
}

void Checks::shape(Named arg, c10::SymIntArrayRef expected, Named other) const {
  TORCH_CHECK(same_sizes(arg.tensor.sym_sizes(), expected), op_, ": ", arg.name, " has shape ",
              arg.tensor.sym_sizes(), " but ", other.name, " has shape ", other.tensor.sym_sizes(),
              ". Give ", arg.name, " the shape ", expected, ".");
}

void Checks::derived(Named arg, at::ScalarType dtype, c10::SymIntArrayRef sizes,
                     Named other) const {
  same_device(arg, other);
  TORCH_CHECK(arg.tensor.scalar_type() == dtype, op_, ": ", arg.name, " has dtype ",
              dtype_name(arg.tensor.scalar_type()), ". Convert it to ", dtype_name(dtype), ".");
  shape(arg, sizes, other);
}

void Checks::rows(Named arg) const {
  floating(arg);
  TORCH_CHECK(arg.tensor.dim() > 0, op_, ": ", arg.name,
              " has shape [], so it has no last dim. Give it at least one dim.");
}

c10::SymDimVector leading_sizes(const at::Tensor& tensor, std::initializer_list<c10::SymInt> tail) {
  c10::SymDimVector sizes(tensor.sym_sizes().begin(), tensor.sym_sizes().end() - 1);
  sizes.append(tail.begin(), tail.end());
  return sizes;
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

bool describe_broadcast(at::IntArrayRef sizes, bool whole_rows, kernels::Extents& extents,
                        std::initializer_list<BroadcastOperand> operands) {
  extents = {.dims = 0, .sizes = {1}, .rows = 1};
  for (const auto [tensor, view] : operands) {
    *view = {.data = tensor->const_data_ptr(), .strides = {}};
  }
  for (std::int64_t back = 1; back <= std::ssize(sizes); ++back) {
    const std::int64_t size = sizes[sizes.size() - back];
    if (size == 1) {
      continue;
    }
    const int last = extents.dims - 1;
    const auto continues = [&](const BroadcastOperand& operand) {
      return broadcast_stride(*operand.tensor, back) ==
             operand.view->strides[last] * extents.sizes[last];
    };
    if (last >= (whole_rows ? 1 : 0) && std::ranges::all_of(operands, continues)) {
      extents.sizes[last] *= size;
      continue;
    }
    if (extents.dims == kernels::kMaxDims) {
      return false;
    }
    for (const auto [tensor, view] : operands) {
      view->strides[extents.dims] = broadcast_stride(*tensor, back);
    }
    extents.sizes[extents.dims++] = size;
  }
  extents.dims = std::max(extents.dims, 1);
  extents.rows = c10::multiply_integers(sizes) / extents.sizes[0];
  return std::ranges::all_of(operands, [&](const BroadcastOperand& operand) {
    return whole_rows ? operand.view->strides[0] == 1 || operand.tensor->size(-1) == 1
                      : operand.view->strides[0] <= 1;
  });
}

}  // namespace dtensor_rules::ops
