// Any bytes either parse or throw RuleError. What parses prints to a fixed point, and binds to
// made-up calls with a plan or a ShardingError.

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <random>
#include <string_view>

#include "notation/errors.h"
#include "plan/moves.h"
#include "plan/plan.h"

namespace dtensor_rules {
namespace {

class Dice {
 public:
  explicit Dice(std::string_view text) : engine_(std::hash<std::string_view>{}(text)) {}

  int below(size_t count) { return static_cast<int>(engine_() % count); }

 private:
  std::mt19937_64 engine_;
};

TensorArgument make_tensor(const Pattern& pattern, const Shape& sizes, const Mesh& mesh,
                           Dice& dice) {
  TensorArgument tensor;
  tensor.name = pattern.argument.text;
  tensor.item_bytes = 4;
  tensor.mutated = dice.below(6) == 0;
  for (const Dim& dim : pattern.dims) {
    int64_t size = 1;
    for (const Part& part : dim.parts) {
      const int64_t whole = part.constant == 0 ? 2 : part.constant;
      size = size * (part.factor == kNoFactor ? whole : sizes[part.factor].pin()) % 4096;
    }
    if (tensor.shape.size() < 4) {
      tensor.shape.emplace_back(dim.is_ellipsis() ? 4 : size);
    }
  }
  for (int mesh_dim = 0; mesh_dim < std::ssize(mesh); ++mesh_dim) {
    const int dim = dice.below(tensor.shape.size() + 2);
    if (dim < std::ssize(tensor.shape)) {
      tensor.layout.cuts.push_back({dim, mesh_dim, dice.below(4) == 0 ? 2 : 1});
    } else {
      tensor.layout.pending.at(mesh_dim) = static_cast<Pending>(dice.below(4));
    }
  }
  return tensor;
}

Call make_call(const Rule& rule, Dice& dice) {
  Call call;
  call.mesh.resize(1 + dice.below(3));
  for (int64_t& ranks : call.mesh) {
    ranks = 1 + dice.below(3);
  }
  Shape sizes;
  for (size_t i = 0; i < rule.factors.size(); ++i) {
    sizes.emplace_back(dice.below(13));
  }
  for (const Pattern& operand : rule.operands) {
    if (call.tensors.empty() || dice.below(8) != 0) {
      call.tensors.push_back(make_tensor(operand, sizes, call.mesh, dice));
    }
    if (const auto indexed = operand.indexed_dim()) {
      call.integers[operand.dims[*indexed].index_argument.value_or(Name{}).text] =
          dice.below(4) - 2;
    }
  }
  for (const auto* clauses : {&rule.sizes, &rule.offsets}) {
    for (const FactorClause& clause : *clauses) {
      call.integers[clause.argument.text] = sizes[rule.find_factor(clause.factor.text)];
    }
  }
  call.results.assign(rule.results.size(), ResultKind::kTensor);
  return call;
}

void plan_a_call(const std::shared_ptr<const Rule>& rule, Dice& dice) {
  const Plan plan(rule, make_call(*rule, dice));
  const Call& call = plan.call();
  const Coordinate origin(call.mesh.size());
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    const TensorArgument& tensor = call.tensors[i];
    for (const Move& move : find_moves(tensor.shape, tensor.item_bytes, tensor.layout,
                                       plan.operand(i).layout, call.mesh, &origin)) {
      if (plan.reason(i, move.mesh_dim).empty()) {
        std::abort();
      }
    }
  }
  for (size_t i = 0; i < rule->results.size(); ++i) {
    if (!in_mesh_order(plan.result(i, kNotInList, nullptr, origin).layout.cuts, call.mesh)) {
      std::abort();
    }
  }
}

void try_text(std::string_view text) {
  std::shared_ptr<const Rule> rule;
  try {
    rule = std::make_shared<Rule>(parse_rule(text));
  } catch (const RuleError&) {
    return;
  }
  const std::string printed = to_string(*rule);
  if (printed.size() <= kMaxRuleBytes && to_string(parse_rule(printed)) != printed) {
    std::abort();
  }
  Dice dice(text);
  try {
    require_known_sizes(*rule);
    plan_a_call(rule, dice);
  } catch (const RuleError&) {
    return;
  } catch (const ShardingError&) {
    return;
  }
}

}  // namespace
}  // namespace dtensor_rules

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  dtensor_rules::try_text({reinterpret_cast<const char*>(data), size});
  return 0;
}
