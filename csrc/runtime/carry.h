// Runs the stages of a carry, which program/carry.h describes. All that it does is aten's ops and
// the collectives of Peers, so autograd gives the backward pass.
#pragma once

#include <string>
#include <vector>

#include "program/carry.h"
#include "runtime/peers.h"

namespace dtensor_rules {

class Carrier {
 public:
  // `shards` are the operands' as they have entered, and undefined where an earlier one serves.
  Carrier(const Carried& carried, std::vector<at::Tensor> shards, const Rank& rank);

  void run(CarryStep::Stage stage, Peers& peers);

  // What the next call gets in place of the shards, and for the states that are None. Where these
  // are undefined, it gets what the caller passed.
  std::vector<at::Tensor> operands;
  std::vector<at::Tensor> states;
  // Of the latest call. The last stage leaves the final ones here.
  std::vector<Result> results;

 private:
  // Masks of the segments: the one that goes on from the rank before, the one that goes on to the
  // next, and those that end here.
  struct Segments {
    at::Tensor continued;
    at::Tensor continuing;
    at::Tensor ending;
  };

  [[nodiscard]] at::Tensor given_state(size_t index) const;
  at::Tensor& returned_state(size_t index, std::vector<Result>& among) const;
  [[nodiscard]] std::string misfit(size_t index, const at::Tensor& took,
                                   const at::Tensor& returned) const;
  void set_state(size_t index, const at::Tensor& state);
  // Each is shaped to broadcast along the first dim of `state`.
  [[nodiscard]] Segments segments(const at::Tensor& state) const;

  // In turn: carry.cpp.
  void probe();
  void receive(Peers& peers);
  void pass_on(Peers& peers);
  void share_last(Peers& peers);
  at::Tensor hand_over(at::Tensor message, int64_t from, Peers& peers) const;

  // At once: linear_carry.cpp.
  [[nodiscard]] at::Tensor own_start(const at::Tensor& state) const;
  void ask_for_map(const at::Tensor& state, bool with_values);
  void fold(Peers& peers);

  const Carried* carried_;
  const Rank* rank_;
  int64_t index_;  // among the ranks that split the factor
  int64_t count_;
  std::vector<at::Tensor> shards_;
  std::vector<at::Tensor> blanks_;   // by state, a message of no rows
  std::vector<Result> from_values_;  // the results of a call before the one for the map
  c10::SymInt columns_ = 1;          // of the values
  c10::SymInt rows_ = 1;             // of the state, for one segment
  bool in_turn_ = false;             // against the plan, as the first call returned a complex state
};

}  // namespace dtensor_rules
