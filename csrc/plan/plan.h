#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "plan/split.h"

namespace dtensor_rules {

// Where a tensor lies while the kernel runs.
struct Place {
  Layout layout;
  uint32_t divided = 0;              // a bit for each mesh dim whose ranks do different work on it
  std::vector<Cut> selections = {};  // the kernel has only these parts of the shard
  std::vector<Halo> halos = {};      // and these beyond it
  // The halos hold other ranks' elements. Otherwise they are only room, which is dropped.
  bool shares_halos = false;

  // The shape that a rank's kernel has of a tensor.
  [[nodiscard]] Shape kernel_shape(const Shape& shape, const Mesh& mesh,
                                   const Coordinate& coordinate) const;
  // Where its gradient lies. Along the divided mesh dims, Replicate and Partial swap: each rank's
  // gradient of a replica is one term of a sum, and each term's gradient is the whole gradient.
  [[nodiscard]] Place dual() const;
};

struct ResultPlace : Place {
  Shape shape;  // global
  Layout destination;
  uint32_t finished = 0;  // a bit for each mesh dim on which it is reduced, though no clause asks
  // For `mean`, the rank's share of the elements that were averaged.
  Size share = 1;
  Size total = 1;
};

struct FactorShare : Range {
  std::string name;
  Size size;  // global
};

// How a call runs: the same on every rank. What differs among ranks takes a coordinate.
class Plan {
 public:
  // Throws ShardingError if the call contradicts the rule.
  Plan(std::shared_ptr<const Rule> rule, Call call);
  Plan(const Plan&) = delete;
  Plan(Plan&&) = delete;
  Plan& operator=(const Plan&) = delete;
  Plan& operator=(Plan&&) = delete;
  ~Plan() = default;

  [[nodiscard]] const Rule& rule() const { return *rule_; }
  [[nodiscard]] const Call& call() const { return call_; }
  // One problem, or under `zip` one for each element of the lists.
  [[nodiscard]] size_t problem_count() const { return problems_.size(); }
  // The problem that an element of the lists belongs to, and its mesh among the call's.
  [[nodiscard]] size_t problem_of(int element) const;
  [[nodiscard]] size_t mesh_index(size_t problem) const { return problems_.at(problem).mesh; }

  // A choice is written "" to replicate, as a factor's name, as "(h g)", or as "linear a+b".
  [[nodiscard]] std::vector<std::string> choices(size_t problem) const;
  // Every choice that the rule leaves open for these sizes, whatever the operands' layouts.
  [[nodiscard]] std::vector<std::string> possible_choices(size_t problem) const;
  // Makes these choices, one per mesh dim, in every problem. False if something bars them, and then
  // nothing changes.
  bool force(const std::vector<std::string>& choices);
  // The price of the current choices: see Costs.
  [[nodiscard]] double cost() const;

  [[nodiscard]] Place operand(size_t tensor) const;
  // `element` is the position in a list result, or kNotInList. Without `local_shape`, sizes that
  // only the kernel knows are guessed, and likewise its kind without `floating`. Throws
  // ShardingError if `local_shape` is not as planned.
  [[nodiscard]] ResultPlace result(size_t index, int element, const Shape* local_shape,
                                   const Coordinate& coordinate,
                                   std::optional<bool> floating = std::nullopt) const;
  // What the kernel gets of each factor, or what it gets of each in the operand called `of`.
  [[nodiscard]] std::vector<FactorShare> shares(const Coordinate& coordinate,
                                                std::string_view of = {}) const;
  [[nodiscard]] const Problem& problem(size_t index) const { return problems_.at(index); }
  [[nodiscard]] const Split& split(size_t problem) const { return splits_.at(problem); }
  // Whether a result may end up elsewhere than where the kernel leaves it.
  [[nodiscard]] bool may_move(size_t result) const;
  // For a rank that is left no part of a problem: an earlier rank that has one.
  [[nodiscard]] std::optional<Coordinate> busy_neighbour(size_t problem,
                                                         const Coordinate& coordinate) const;
  [[nodiscard]] bool leaves_a_rank_idle(size_t problem) const;
  // The tensors that have a dim for each of a result's, and those dims. Dims correspond by their
  // factors, and the others in order.
  [[nodiscard]] std::vector<std::pair<size_t, std::vector<int>>> counterparts(size_t index,
                                                                              int element) const;
  // A bit for each mesh dim that splits a factor: any, or a collective one.
  [[nodiscard]] uint32_t splitting_mesh_dims(bool collective_only) const;
  // Whether the shards behind an element of the results have size 1 in the same dims on all ranks.
  [[nodiscard]] bool shards_are_alike(int element) const;

  // Why a tensor cannot stay as it is along a mesh dim.
  [[nodiscard]] std::string reason(size_t tensor, int mesh_dim) const;

 private:
  struct OperandIndex {
    size_t problem = 0;
    int operand = 0;
  };

  [[nodiscard]] const Mesh& mesh_of(size_t problem) const {
    return call_.meshes[mesh_index(problem)];
  }
  void check_meshes() const;
  // The tensors of each problem. It notes where each stands there.
  std::vector<std::vector<size_t>> group_tensors();
  void bind_problems();
  void choose_splits();
  [[nodiscard]] bool parts_a_mutated_tensor() const;
  [[nodiscard]] bool problems_must_agree() const;
  [[nodiscard]] uint32_t divided_mesh_dims(size_t problem) const;
  [[nodiscard]] ResultPlace result_of(size_t problem, size_t index, const Shape* local_shape,
                                      const Coordinate& coordinate) const;
  [[nodiscard]] ResultPlace result_of_all(size_t index, const Shape* local_shape,
                                          const Coordinate& coordinate) const;

  std::shared_ptr<const Rule> rule_;
  Call call_;
  std::vector<Problem> problems_;
  std::vector<Split> splits_;
  std::vector<Split> given_;           // by the caller of `local`
  std::vector<OperandIndex> indices_;  // by tensor
};

}  // namespace dtensor_rules
