// The steps of a carry. csrc/runtime/carry.cpp and linear_carry.cpp run them.
//
// In turn, a rank waits for the state of the one before it, calls the kernel, and passes the state
// on. Where a state is None, only the kernel knows its shape, so a first call shows that.
//
//   [Probe CallKernel]  Receive CallKernel PassOn
//
// At once, each part maps its state h to M h + B, and all columns of h go through the same M. With
// K columns of zeros behind the values and the state [0 | I], the kernel returns [B | M], and
// likewise each result. The ranks gather the [B | M], and fold them into their true h. That
// corrects the results. Without a column to pad or a state to take K from, B and M take a call
// each.
//
//   Both CallKernel Fold      Values CallKernel Map CallKernel Fold
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "program/program.h"

namespace dtensor_rules {

// A tensor as a batch of matrices. Its dims are unflattened into axes, and those are permuted.
struct Matrices {
  enum class Role : uint8_t { kBatch, kRow, kColumn };

  struct Axis {
    int dim = 0;
    Role role = Role::kRow;
    std::optional<Size> size = std::nullopt;  // nothing for what is left of the dim
  };

  std::vector<Axis> axes;
  std::vector<int64_t> order;  // the batch's axes, the rows', and the column's if there is one
};

// One rank's part in a carry.
struct Carried {
  struct State {
    std::string name;
    std::optional<size_t> operand;  // nothing if it is None
    int result = 0;
    Shape shape;  // that a state which broadcasts is expanded to; -1 keeps a size
  };

  std::vector<State> states;
  std::string flag;  // that makes the kernel return them
  FactorShare share;
  Line line;
  std::optional<size_t> bounds;     // the operand, if the states have a row for each segment
  std::vector<size_t> overwritten;  // the operands that a call may change

  std::vector<std::pair<size_t, Matrices>> values;  // the other operands of the linear group
  std::vector<Matrices> results;                    // as the rule numbers them
  std::string in_turn_because;
};

// Fills in the linear form of the problem's carry, if the rule allows it.
void choose_form(const Rule& rule, Problem& problem);

void add_carry_steps(Builder& builder, const FactorShare& share);

}  // namespace dtensor_rules
