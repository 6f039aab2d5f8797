#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "rules/layout.h"

namespace dtensor_rules {

inline constexpr int kNotInList = -1;

struct TensorArgument {
  std::string name;
  int index = kNotInList;  // in its list argument
  int list_length = 0;
  Shape shape;  // global
  int64_t item_bytes = 0;
  Layout layout;
  bool mutated = false;
  bool derives_gradient = false;  // its gradient's layout must follow from this plan

  [[nodiscard]] std::string label() const {
    return index == kNotInList ? name : name + "[" + std::to_string(index) + "]";
  }
};

// What the callee returns for one result of the rule. Without a schema, that is kUnknown.
enum class ResultKind : uint8_t { kTensor, kList, kUnknown };

// All that a plan may depend on. Every rank knows the same Call, so every rank makes the same plan.
struct Call {
  Mesh mesh;
  std::vector<TensorArgument> tensors;   // None is left out
  std::map<std::string, Size> integers;  // that the rule names; None is left out
  std::vector<ResultKind> results;
  std::string whole_because;  // if not empty, why nothing may be split
};

}  // namespace dtensor_rules
