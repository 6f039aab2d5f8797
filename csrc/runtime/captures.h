// Finds what a function uses that is none of its arguments.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <string>
#include <vector>

namespace dtensor_rules {

// Throws ContractError if the gradients of `tensors` reach a leaf without passing through `entry`.
// A leaf that the function has made of one of its `shards`, by detaching it, does not count.
void refuse_captured(c10::ArrayRef<at::Tensor> tensors, const torch::autograd::Node* entry,
                     c10::ArrayRef<const at::Tensor*> shards);

// Makes the backward pass from `tensors` to `entry` fail if an autograd.Function on the way gives
// one of `leaves` a gradient by itself, as a reentrant checkpoint does.
void forbid_gradients(const std::vector<at::Tensor>& leaves, c10::ArrayRef<at::Tensor> tensors,
                      const torch::autograd::Node* entry, const std::string& name);

// Reads the inputs of this thread's ops while it lives, for two things that leave no other trace:
// a generator of the function's own, and a trainable tensor that the forward of an
// autograd.Function reads without being given it.
class CaptureWatch {
 public:
  // Trainable tensors count only if there is an `entry`, the node behind the function's arguments.
  explicit CaptureWatch(const torch::autograd::Node* entry);
  CaptureWatch(const CaptureWatch&) = delete;
  CaptureWatch(CaptureWatch&&) = delete;
  CaptureWatch& operator=(const CaptureWatch&) = delete;
  CaptureWatch& operator=(CaptureWatch&&) = delete;
  ~CaptureWatch();

  // Call these once the function has returned. The first throws ContractError.
  void refuse_generators(const std::vector<at::Generator>& arguments) const;
  [[nodiscard]] std::vector<at::Tensor> leaves() const;

 private:
  static std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& record);
  void note(const at::Generator& generator);
  void note(const at::Tensor& tensor);

  const torch::autograd::Node* entry_;
  CaptureWatch* outer_;
  at::CallbackHandle handle_;
  std::vector<c10::weak_intrusive_ptr<c10::GeneratorImpl>> generators_;
  // The leaves that a Function has read without gradients, and those that it differentiates itself.
  ska::flat_hash_map<const void*, at::Tensor> untracked_;
  ska::flat_hash_set<const void*> tracked_;
};

}  // namespace dtensor_rules
