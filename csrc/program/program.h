#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "program/steps.h"

namespace dtensor_rules {

// What one tensor argument goes through.
struct OperandSteps {
  Path entry;
  // An earlier operand whose shard serves for this one too, as it is the same tensor at the same
  // place; or this one.
  size_t source = 0;
  Access access = Access::kRead;  // the strongest among the operands that share the shard
  // A write that is not declared would be lost, or would leave replicas unequal.
  bool read_only = false;
  // Runs after every call, if the operand has moved and may have been written to.
  std::optional<Path> write_back;
  // Where this rank has no part of the operand: the shape of the ones that the kernel gets instead.
  std::optional<Shape> stand_in;
};

// One move of a program, as `explain` shows it.
struct MoveReport {
  std::string tensor;
  Move move;
  std::string why;
  size_t mesh = 0;  // among the call's
};

class Builder;

// One rank's steps for a plan. The operands' entries run first, then the call's steps, then the
// write-backs, and last the path of each result.
class Program {
 public:
  // There is a coordinate for each mesh of the call. `plan` must not be forced afterwards.
  Program(std::shared_ptr<const Plan> plan, const std::vector<Coordinate>& coordinates);

  [[nodiscard]] const Plan& plan() const { return *plan_; }
  // This rank, on the mesh of an element of the lists.
  [[nodiscard]] const Rank& rank(int element = kNotInList) const {
    return ranks_[plan_->mesh_index(plan_->problem_of(element))];
  }
  [[nodiscard]] const std::vector<OperandSteps>& operands() const { return operands_; }
  [[nodiscard]] const std::vector<CallStep>& steps() const { return steps_; }
  // Whether any ranks do different work.
  [[nodiscard]] bool divided() const { return divided_; }
  // Whether some tensor is redistributed by a collective that strict mode forbids.
  [[nodiscard]] bool communicates() const { return communicates_; }
  [[nodiscard]] bool communicates_after_kernel() const { return communicates_after_kernel_; }

  // Whether the kernel gets anything that differs among ranks, besides shards and their sizes.
  [[nodiscard]] bool tells_ranks_apart() const;
  // Whether ranks send halos or states, which some of them get nothing of.
  [[nodiscard]] bool exchanges() const { return exchanges_; }
  // Null unless a state goes from rank to rank.
  [[nodiscard]] const Carried* carried() const { return carried_.get(); }
  [[nodiscard]] bool moves_operands() const { return moves_operands_; }
  // Whether this rank has no part of an element's problem, so that the kernel gets stand-ins.
  [[nodiscard]] bool is_idle(int element) const {
    return busy_neighbours_[plan_->problem_of(element)].has_value();
  }
  // Whether it has no part of any, and no result's dtype to learn.
  [[nodiscard]] bool skips_kernel() const { return skips_kernel_; }
  // Whether any rank is idle in any problem.
  [[nodiscard]] bool leaves_ranks_idle() const { return leaves_ranks_idle_; }

  // What the kernel returned. Only then are the sizes of `_` known.
  struct Returned {
    Shape local_shape;
    int64_t item_bytes = 0;
    bool floating = false;
    std::vector<int64_t> dim_order;  // as in Wrap
    // A bit for each mesh dim along which a replicated result's gradient stays whole.
    uint32_t whole_gradient = 0;
  };
  // Throws ShardingError if the result contradicts the rule. With null, unknown sizes are guessed.
  [[nodiscard]] Path result(size_t index, int element, const Returned* returned) const;
  [[nodiscard]] Path write_back(size_t operand) const;
  // The shape of an idle rank's shard of a result, given what the kernel made of the stand-ins.
  [[nodiscard]] Shape idle_shape(size_t index, int element, const Shape& returned) const;

  // The elements of a result that have paths of their own: one for each problem, or kNotInList.
  [[nodiscard]] std::vector<int> result_elements() const;
  [[nodiscard]] std::vector<MoveReport> report_moves() const;
  // A sentence for each of the call's steps that is more than calling the kernel.
  [[nodiscard]] std::vector<std::string> report_steps() const;

 private:
  void add_operands(const Builder& builder);
  // The rank whose shapes the kernel gets.
  [[nodiscard]] const Coordinate& kernel_coordinate(int element) const;

  std::shared_ptr<const Plan> plan_;
  std::vector<Rank> ranks_;                                 // by mesh
  std::vector<std::optional<Coordinate>> busy_neighbours_;  // by problem
  std::vector<OperandSteps> operands_;
  std::vector<CallStep> steps_;
  std::shared_ptr<const Carried> carried_;
  int64_t widest_item_ = 1;  // in bytes; a guess at those of the results
  bool divided_ = false;
  bool communicates_ = false;
  bool communicates_after_kernel_ = false;
  bool moves_operands_ = false;
  bool exchanges_ = false;
  bool skips_kernel_ = false;
  bool leaves_ranks_idle_ = false;
};

// What a clause lowers into.
class Builder {
 public:
  Builder(const Plan& plan, const Rank& rank) : plan(&plan), rank(&rank) {}

  // What the kernel gets of a factor, or of the one that an argument concerns, if that is split.
  [[nodiscard]] std::optional<FactorShare> split_share(const std::string& factor,
                                                       std::string_view of = {}) const;
  [[nodiscard]] std::optional<FactorShare> split_share(const Mention& argument) const {
    return split_share(argument.factor.text, argument.of.text);
  }

  const Plan* plan;
  const Rank* rank;
  std::vector<CallStep> before_call;
  CallKernel call;
  // A carry has the last steps before the kernel and all those after it, and may call it first.
  std::vector<CallStep> carry_in;
  std::vector<CallStep> carry_out;
  std::shared_ptr<const Carried> carried;
  // By the rule's names: the operands for which an undeclared write would be lost, and those of
  // them that the kernel gets another tensor for.
  std::set<std::string> read_only;
  std::set<std::string> substituted;
};

}  // namespace dtensor_rules
