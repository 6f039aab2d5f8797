// Between tensors and the kernels' pointer API: checks, results and views as rows.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "kernels/types.h"

namespace dtensor_rules::ops {

// A tensor with the name that it has in the schema.
struct Named {
  const char* name;
  const at::Tensor& tensor;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
};

// Checks whose errors name the op. They accept symbolic sizes.
class Checks {
 public:
  explicit constexpr Checks(const char* op) : op_(op) {}

  [[nodiscard]] const char* op() const { return op_; }

  void floating(Named arg) const;
  void same_device(Named arg, Named other) const;
  void same_dtype(Named arg, Named other) const;
  // The same device, dtype and shape.
  void alike(Named arg, Named other) const;

 private:
  const char* op_;
};

// As Python spells it, such as "torch.float32".
std::string dtype_name(at::ScalarType dtype);

// float32 for the 16-bit dtypes, and otherwise `dtype`.
at::ScalarType widened(at::ScalarType dtype);

// Every result is contiguous, on every backend.
at::Tensor new_result(const at::Tensor& like, c10::SymIntArrayRef sizes, at::ScalarType dtype);
at::Tensor new_result(const at::Tensor& like);

kernels::Dtype kernel_dtype(const at::Tensor& tensor);

// A non-empty tensor as rows, each made of the dims from `dim` on. It is copied only if a row has
// gaps or the rows are unevenly spaced.
class Rows {
 public:
  Rows(const at::Tensor& tensor, std::int64_t dim);

  [[nodiscard]] kernels::Input input() const { return {tensor_.const_data_ptr(), stride_}; }

 private:
  at::Tensor tensor_;
  std::int64_t stride_;
};

inline kernels::Output output_rows(const at::Tensor& result, std::int64_t cols) {
  return {result.mutable_data_ptr(), cols};
}

}  // namespace dtensor_rules::ops
