// Between tensors and the kernels' pointer API: checks, results and views as rows.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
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
  // The same device, and the dtype of `other` or of its arithmetic.
  void fitting(Named arg, Named other) const;
  // A shape that follows from `other`'s.
  void shape(Named arg, c10::SymIntArrayRef expected, Named other) const;
  // The device of `other`, and a dtype and shape that follow from its own.
  void derived(Named arg, at::ScalarType dtype, c10::SymIntArrayRef sizes, Named other) const;
  // A floating-point tensor that has a last dim.
  void rows(Named arg) const;

 private:
  const char* op_;
};

using OptionalTensor = std::optional<at::Tensor>;

// The sizes but the last, followed by `tail`.
c10::SymDimVector leading_sizes(const at::Tensor& tensor,
                                std::initializer_list<c10::SymInt> tail = {});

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
  Rows(const OptionalTensor& tensor, std::int64_t dim)
      : Rows(tensor ? Rows(*tensor, dim) : Rows()) {}

  // Null without a tensor.
  [[nodiscard]] kernels::Input input() const {
    return {tensor_.defined() ? tensor_.const_data_ptr() : nullptr, stride_};
  }

 private:
  Rows() = default;

  at::Tensor tensor_;
  std::int64_t stride_ = 0;
};

inline kernels::Output output_rows(const at::Tensor& result, std::int64_t cols) {
  return {result.mutable_data_ptr(), cols};
}

// One run of a kernel that takes a Split. Under `measure` the result gets the lines' statistics,
// and otherwise the kernel's output.
class Pass {
 public:
  Pass(const at::Tensor& result, bool measure, const OptionalTensor& given)
      : result_(result.mutable_data_ptr()),
        measure_(measure),
        given_(given ? given->contiguous() : at::Tensor()) {}

  [[nodiscard]] kernels::Output output(std::int64_t cols) const {
    return measure_ ? kernels::Output{} : kernels::Output{result_, cols};
  }
  [[nodiscard]] kernels::Split split() const {
    return {measure_ ? result_ : nullptr, given_.defined() ? given_.const_data_ptr() : nullptr};
  }

 private:
  void* result_;
  bool measure_;
  at::Tensor given_;
};

struct BroadcastOperand {
  const at::Tensor* tensor;
  kernels::Broadcast* view;
};

// Describes operands broadcast to `sizes`, merging the dims that all of them walk as one. Under
// `whole_rows` the last dim stays a dim of its own. Fails on a layout that kernels do not take.
bool describe_broadcast(at::IntArrayRef sizes, bool whole_rows, kernels::Extents& extents,
                        std::initializer_list<BroadcastOperand> operands);

}  // namespace dtensor_rules::ops
