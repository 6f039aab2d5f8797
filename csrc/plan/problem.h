#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "notation/rule.h"
#include "plan/call.h"

namespace dtensor_rules {

// A part of a dim. One that broadcasts has no factor. The size is unknown for a `_` of a result,
// and where the call's sizes leave it open.
struct Extent {
  int factor = kNoFactor;
  std::optional<Size> size;
  Size guess = 1;  // stands in for an unknown size in costs
};

struct BoundDim {
  std::vector<Extent> extents;
  const Dim* written = nullptr;
  int broadcasts = kNoFactor;  // the factor that this dim of size 1 stands in for
  Size shortfall = 0;          // the elements that the last block of `(m 4)` lacks
};

// How far the kernel's tensor goes beyond a rank's part of a factor, in steps of it.
struct Reach {
  int factor = kNoFactor;
  Size before;
  Size after;
};

struct BoundPattern {
  const Pattern* pattern = nullptr;  // null for a tensor that the rule omits
  std::vector<BoundDim> dims;
  bool shared = false;  // under `zip`, by all problems
  std::vector<Reach> reaches;

  // The dim that holds `factor`.
  [[nodiscard]] std::optional<int> dim_of(int factor) const;
};

struct Operand : BoundPattern {
  const TensorArgument* tensor = nullptr;
  bool once = false;
  bool kept = false;
};

// The elements that a dim has for each step of a factor.
struct Block {
  Size size;
  Size shortfall;  // of the last one
};

struct Factor {
  std::string name;  // `...[i]` for the i-th dim of the ellipses
  std::optional<Size> size;
  std::string whole_because;  // if not empty, why no mesh dim may split it
  bool collective = false;
  bool summed = false;         // splitting it leaves some result as a sum
  bool contiguous = false;     // a rank's part must be one range, since its offset is used
  bool packed = false;         // it is not the outermost part of some dim
  bool only_even = false;      // it shares a result's dim with a part of unknown size
  std::vector<Block> blocks;   // where a step is more than one element
  std::string filled_because;  // if not empty, why no rank may be left without a part of it
  int outer = kNoFactor;       // `h`, if this is the `g` of `(h g)` and one mesh dim may split both
  std::optional<Reach> reach;  // if all the tensors have the same halo

  [[nodiscard]] bool ends_short() const {
    return std::ranges::any_of(blocks, [](const Block& block) { return block.shortfall > 0; });
  }
};

struct LinearGroup {
  std::string name;  // of the choice that keeps it Partial
  std::vector<std::string> names;
  std::vector<int> operands;
  std::string closed_because;
};

// States that go from each part of a factor to the next. Operands go by their index.
struct Carry {
  struct State {
    std::string name;
    std::optional<int> operand;  // nothing if it is None
    size_t result = 0;
  };

  int factor = kNoFactor;
  std::vector<State> states;
  std::optional<int> bounds;  // if the states' first dim has a row for each segment of these
  std::string flag;           // that makes the kernel return them

  // For the linear form: the operands that the results are linear in beside the state, the factor
  // whose columns all go through the same map, and those whose steps have a map each.
  std::vector<int> values;
  int column = kNoFactor;
  std::vector<int> batch;
  std::string in_turn_because;  // though the rule says linear

  [[nodiscard]] bool at_once() const { return !values.empty(); }
  // Otherwise the ranks' values of a `last` result are terms, of which all but one are zero.
  [[nodiscard]] bool ends_everywhere() const { return at_once() && !bounds; }
};

// A rule bound to the sizes of a call, or to one element of its lists under `zip`. It points into
// both. The rule's factors come first, under the same indices.
struct Problem {
  size_t mesh = 0;  // among the call's
  std::vector<Factor> factors;
  std::vector<Operand> operands;
  std::vector<BoundPattern> results;
  std::vector<LinearGroup> linear;
  Carry carry;
  bool ranks_known = true;      // false if an `@` points at no dim, or all is whole: any shape fits
  std::vector<Cut> given_cuts;  // of the factors, by the caller of `local`
  // If set, where a result ends up that the kernel leaves in the given layout.
  std::function<Layout(const Problem&, const Mesh&, const BoundPattern&, const Layout&)>
      destination;
};

// Bars a choice. The first reason given is the one that users see.
template <typename... Pieces>
void close(std::string& reason, const Pieces&... pieces) {
  if (reason.empty()) {
    reason = concat(pieces...);
  }
}

// Matches the dims and finds the sizes. Throws ShardingError where they contradict the rule.
Problem bind_problem(const Rule& rule, const Call& call,
                     const std::vector<const TensorArgument*>& tensors);

// Only tells which dim of each operand has which factors.
Problem match_problem(const Rule& rule, const Call& call,
                      const std::vector<const TensorArgument*>& tensors);

// Records what each factor and linear group of a bound problem allows.
void restrict_splits(const Rule& rule, const Call& call, Problem& problem);

}  // namespace dtensor_rules
