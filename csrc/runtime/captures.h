// Finds what a function uses that is none of its arguments.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

namespace dtensor_rules {

// Throws ContractError if the gradients of `tensors` reach a leaf without passing through `entry`.
void refuse_captured(const std::vector<at::Tensor>& tensors, const torch::autograd::Node* entry);

// Reads the inputs of this thread's ops while it lives, for two things that leave no other trace:
// a generator of the function's own, and a trainable tensor that the forward of an
// autograd.Function reads without being given it, as that of a reentrant checkpoint may.
class CaptureWatch {
 public:
  // Trainable tensors count only if there is an `entry`, the node behind the function's arguments.
  explicit CaptureWatch(const torch::autograd::Node* entry);
  CaptureWatch(const CaptureWatch&) = delete;
  CaptureWatch(CaptureWatch&&) = delete;
  CaptureWatch& operator=(const CaptureWatch&) = delete;
  CaptureWatch& operator=(CaptureWatch&&) = delete;
  ~CaptureWatch();

  // Throws ContractError. Call it once the function has returned, with its `arguments`.
  void check(const std::vector<at::Generator>& arguments) const;

 private:
  static std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& record);
  void note(const at::Generator& generator);
  void note(const at::Tensor& tensor);

  const torch::autograd::Node* entry_;
  CaptureWatch* outer_;
  at::CallbackHandle handle_;
  std::vector<at::Generator> generators_;
  std::vector<at::Tensor> untracked_;        // leaves that a Function has read without gradients
  ska::flat_hash_set<const void*> tracked_;  // leaves that a Function has differentiated itself
};

}  // namespace dtensor_rules
