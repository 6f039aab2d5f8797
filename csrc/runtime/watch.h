// Ways to see what a kernel does that it has not declared.
#pragma once

#include <ATen/record_function.h>

#include <cstdint>
#include <unordered_set>

#include "runtime/boundary.h"

namespace dtensor_rules {

// Says which calls get the costly checks: the 1st, 2nd, 4th and so on, and the first with new
// flags.
class AuditSchedule {
 public:
  [[nodiscard]] bool is_due(uint64_t flags) const {
    return (passed_ & (passed_ + 1)) == 0 || !flags_.contains(flags);
  }
  void note_pass(uint64_t flags, bool audited);

 private:
  uint64_t passed_ = 0;
  std::unordered_set<uint64_t> flags_;
};

// A copy of a shard. A kernel that writes through a pointer leaves no other trace. Dispatch modes
// see nothing of it, so selective checkpointing counts the same ops in every call.
class Snapshot {
 public:
  explicit Snapshot(const at::Tensor& shard);

  [[nodiscard]] bool differs() const;
  void restore() const;

 private:
  at::Tensor shard_;  // both are undefined if it has no memory to read
  at::Tensor copy_;
};

// Counts, while it lives, the ops of this thread that draw random numbers or reach other ranks.
class OpWatch {
 public:
  explicit OpWatch(bool notes_writes);
  OpWatch(const OpWatch&) = delete;
  OpWatch(OpWatch&&) = delete;
  OpWatch& operator=(const OpWatch&) = delete;
  OpWatch& operator=(OpWatch&&) = delete;
  ~OpWatch();

  [[nodiscard]] bool saw_draw() const;
  // The interpreter's own collectives do not count.
  [[nodiscard]] bool saw_communication() const;
  // With `notes_writes`, the tensors that ops wrote to, whether or not their versions show it.
  [[nodiscard]] const std::vector<at::Tensor>& written() const { return written_; }

 private:
  at::CallbackHandle handle_;
  int64_t draws_;
  int64_t messages_;
  std::vector<at::Tensor> written_;
};

// The inputs of `entry` that the gradient of `tensor` reaches past no autograd.Function. There are
// none unless some of it does go to one.
std::vector<uint32_t> beside_functions(const at::Tensor& tensor,
                                       const torch::autograd::Node* entry);

// `tensor` with a version counter, which tensors made in inference mode lack.
at::Tensor with_versions(const at::Tensor& tensor);

}  // namespace dtensor_rules
