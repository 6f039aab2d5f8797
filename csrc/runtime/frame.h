// The interpreter: one call of a program, for an op or a function, eager or traced.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "program/program.h"
#include "runtime/captures.h"
#include "runtime/carry.h"
#include "runtime/peers.h"
#include "runtime/random.h"
#include "runtime/watch.h"

namespace dtensor_rules {

// A program on a mesh. It holds no tensor, and serves all calls that agree in shapes and
// placements.
class Executable {
 public:
  // There is a site for each mesh. `traced` says that the tensors are torch.compile's, and have no
  // values.
  Executable(std::shared_ptr<const Program> program, std::vector<Site> sites, bool traced);

  // Throws ShardingError if `local` contradicts the rule.
  std::shared_ptr<BoundPath> result_path(size_t index, int element, const at::Tensor& local,
                                         const std::vector<int64_t>& dim_order,
                                         uint32_t whole_gradient);
  // That of the latest call, or null.
  [[nodiscard]] const Path* latest_result_path(size_t index, int element) const;
  std::shared_ptr<BoundPath> write_back(size_t operand);
  bool shards_are_alike(int element);
  // Whether the kernel gets different parts of it on different ranks.
  [[nodiscard]] bool is_split(size_t operand) const;

  const std::shared_ptr<const Program> program;
  const std::vector<std::shared_ptr<const Site>> sites;
  const std::shared_ptr<const Site> site;  // the first
  const bool traced;
  std::shared_ptr<const Paths> entries;  // null where an earlier operand's shard serves
  bool records = false;                  // some operand's gradient follows from the program
  int split_operands = 0;
  bool watches_draws = false;
  bool compares = false;  // a write through a pointer could be lost
  bool watches_captures = false;
  AuditSchedule schedule;

 private:
  [[nodiscard]] std::shared_ptr<BoundPath> bind(Path path) const;

  struct KnownResult {
    std::vector<int64_t> facts;
    std::shared_ptr<BoundPath> path;
  };

  std::vector<std::vector<KnownResult>> results_;  // by result, then by problem
  Paths write_backs_;
  std::vector<std::optional<bool>> alike_;  // by element, behind kNotInList
};

// The arguments of a call other than its tensors.
class Arguments {
 public:
  virtual void set(const SetInt& step) = 0;
  // These go by the rule's names. An undefined tensor stands for None.
  virtual void set_tensor(const std::string& name, const at::Tensor& tensor) = 0;
  virtual void set_flag(const std::string& name) = 0;
  [[nodiscard]] virtual const std::vector<at::Generator>& generators() const = 0;

 protected:
  ~Arguments() = default;
};

// The caller calls the kernel, so that Dynamo can trace it in between:
//
//   Frame frame(executable, operands, flags);
//   while (frame.run_to_kernel(arguments)) results = kernel(frame.shard(0), ...);
//   frame.finish(results);
//
// Where a state is carried, the caller also passes the results of each call to `take_results`.
//
// Errors are ShardingErrors, and the caller puts the op's name in front.
class Frame {
 public:
  // `flags` is a hash of the bool and string arguments.
  Frame(std::shared_ptr<Executable> executable, std::span<const Sharded> operands, uint64_t flags);

  // Runs steps up to the next kernel call. Null if there is none left.
  const CallKernel* run_to_kernel(Arguments& arguments);
  [[nodiscard]] bool wants_results() const { return carrier_ && running_ != nullptr; }
  void take_results(std::vector<Result> results) { carrier_->results = std::move(results); }
  // Writes back, and replaces each result by what the caller gets.
  void finish(std::span<Result> results);

  [[nodiscard]] const std::string& name() const { return executable_->site->name; }
  [[nodiscard]] const at::Tensor& shard(size_t operand) const {
    return *shards_[program().operands()[operand].source];
  }
  // For the collective function.
  [[nodiscard]] const std::shared_ptr<Peers>& peers() const { return peers_; }
  // A traced graph cannot touch generators, so there the caller seeds the kernel with this.
  [[nodiscard]] const at::Tensor& seed() const { return seed_; }

 private:
  // A shard as the kernel got it.
  struct Before {
    uint32_t version = 0;
    const torch::autograd::Node* history = nullptr;
    c10::SmallVector<int64_t, 10> geometry;  // sizes, then strides
    bool written = false;
    bool reshaped = false;
  };

  [[nodiscard]] const Program& program() const { return *executable_->program; }
  [[nodiscard]] bool is_op() const { return program().plan().call().is_op; }
  // A trace keeps the call, and the compiler drops it if nothing comes of it.
  [[nodiscard]] bool skips_kernel() const {
    return program().skips_kernel() && !executable_->traced;
  }
  [[nodiscard]] at::Device device() const;

  // Ranks with empty shards: idle.cpp.
  void bring_in_stand_ins();
  void drop_idle_work(std::span<Result> results);
  [[nodiscard]] at::Tensor blank_for(const Result& result) const;

  void run(const SetInt& step, Arguments& arguments);
  void run(const Rebase& step, Arguments& arguments);
  void run(const CarryStep& step, Arguments& arguments);
  void run(const Reseed& step, Arguments& arguments);
  void run(const CallKernel& step, Arguments& arguments);
  void substitute(size_t operand, const at::Tensor& tensor);

  // The contract of a kernel: contract.cpp.
  void refuse_overlap(size_t written) const;
  void watch_kernel(const Arguments& arguments);
  void check_kernel(const Arguments& arguments);
  void check_writes(const std::vector<at::Tensor>& written);  // as an OpWatch saw them
  void check_captured(std::span<const Result> results) const;
  void settle_shared_gradients(const CallKernel& step);
  void check_late_use(const at::Tensor& result, const Layout& layout) const;

  // What the caller gets: outputs.cpp.
  [[nodiscard]] bool is_idle_output(size_t operand) const;
  void write_back(size_t operand, bool returned);
  void adopt_shape(size_t operand, std::span<const Result> results);
  [[nodiscard]] std::optional<size_t> operand_holding(const at::Tensor& tensor);
  [[nodiscard]] bool ranks_may_diverge() const;
  [[nodiscard]] bool may_be_passed_on(size_t operand, const Path& exit) const;
  [[nodiscard]] std::vector<int64_t> dim_order(const Result& result, const at::Tensor& local) const;
  [[nodiscard]] at::Tensor wrap_result(const Result& result, std::optional<size_t> holder);

  std::shared_ptr<Executable> executable_;
  std::span<const Sharded> operands_;
  uint64_t flags_;
  std::vector<at::Tensor> entered_;
  // Into `entered_`, or to an operand's own shard. Null where an earlier operand's serves.
  c10::SmallVector<const at::Tensor*, 8> shards_;
  struct StandIn {
    size_t operand = 0;
    const at::Tensor* shard = nullptr;  // the empty one
    at::Tensor ones;
  };
  std::vector<StandIn> stand_ins_;
  // What the running kernel has in place of an operand's shard.
  struct Substitute {
    const at::Tensor* shard = nullptr;
    at::Tensor tensor;
  };
  std::map<size_t, Substitute> substitutes_;
  std::vector<std::pair<size_t, at::Tensor>> rebased_;
  std::unique_ptr<Carrier> carrier_;
  c10::SmallVector<Before, 4> before_;
  torch::autograd::Edge entry_;
  Links links_;
  size_t next_step_ = 0;
  const CallKernel* running_ = nullptr;
  uint32_t whole_gradient_ = 0;
  mutable std::optional<bool> may_diverge_;  // each result asks, and all operands have a say

  std::shared_ptr<Peers> peers_;
  at::Tensor seed_;
  std::optional<int64_t> seed_value_;
  std::optional<SeededScope> seeded_;
  uint64_t mark_ = 0;
  bool audited_ = false;
  std::unique_ptr<CaptureWatch> captures_;
  std::vector<at::Tensor> unseen_leaves_;  // trainable, and read where autograd does not look
  std::optional<OpWatch> ops_;
  std::vector<std::pair<size_t, Snapshot>> snapshots_;
  std::unordered_multimap<const void*, size_t> by_storage_;
};

}  // namespace dtensor_rules
