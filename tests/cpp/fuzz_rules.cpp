// Any bytes either parse or throw RuleError. What parses prints to a fixed point, and binds to
// made-up calls with a program or a ShardingError.

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <random>
#include <string_view>

#include "clauses/table.h"
#include "program/program.h"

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
  tensor.parameter = tensor.name = pattern.argument.text;
  tensor.item_bytes = 4;
  tensor.floating = true;
  tensor.access = dice.below(6) == 0 ? Access::kMutate : Access::kRead;
  for (const Dim& dim : pattern.dims) {
    int64_t size = 1;
    for (const Part& part : dim.parts) {
      const int64_t whole = part.constant == 0 ? 2 : part.constant;
      size = size * (part.factor == kNoFactor ? whole : sizes[part.factor].pin()) % 4096;
    }
    if (tensor.shape.size() < 4) {
      const int shortfall = dim.parts.size() > 1 && size > 0 && dice.below(4) == 0 ? 1 : 0;
      tensor.shape.emplace_back(dim.is_ellipsis() ? 4 : size - shortfall);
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
  Mesh& mesh = call.meshes.emplace_back(1 + dice.below(3));
  for (int64_t& ranks : mesh) {
    ranks = 1 + dice.below(4);
  }
  Shape sizes;
  for (size_t i = 0; i < rule.factors.size(); ++i) {
    sizes.emplace_back(dice.below(13));
  }
  for (const Pattern& operand : rule.operands) {
    if (call.tensors.empty() || dice.below(8) != 0) {
      call.tensors.push_back(make_tensor(operand, sizes, mesh, dice));
      call.tensors.back().first = call.tensors.size() - 1;
    }
    if (const auto indexed = operand.indexed_dim()) {
      call.integers[operand.dims[*indexed].index_argument.value_or(Name{}).text] =
          dice.below(4) - 2;
    }
  }
  for (const Mention& mention : rule.mentions) {
    if (!mention.factor.text.empty()) {
      call.integers[mention.label()] = sizes[rule.find_factor(mention.factor.text)];
    }
  }
  call.results.assign(rule.results.size(), ResultKind::kTensor);
  return call;
}

void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

// The adjoint goes the other way, and taking it twice leads back to the same place.
void check_adjoint(const Path& path, const Rank& rank) {
  const Redistribute& step = path.redistribution();
  const Path once = path.adjoint(rank, step.outside);
  const Path twice = once.adjoint(rank, step.outside);
  require(once.steps.size() == path.steps.size() && once.redistribution().inward != step.inward);
  require(twice.redistribution().place.layout.cuts == step.place.layout.cuts);
}

void plan_a_call(const std::shared_ptr<const Rule>& rule, Dice& dice) {
  const auto plan = std::make_shared<Plan>(rule, make_call(*rule, dice));
  Coordinate coordinate;
  for (const int64_t ranks : plan->call().meshes[0]) {
    coordinate.push_back(dice.below(ranks));
  }
  const Program program(plan, {coordinate});
  const auto moves = program.report_moves();
  // Every rank runs the same collectives.
  require(moves.size() == Program(plan, {Coordinate(coordinate.size())}).report_moves().size());
  for (const MoveReport& report : moves) {
    require(!report.why.empty());
  }
  for (const OperandSteps& operand : program.operands()) {
    check_adjoint(operand.entry, program.rank());
  }
  for (size_t i = 0; i < rule->results.size(); ++i) {
    const Path path = program.result(i, kNotInList, nullptr);
    require(in_mesh_order(path.redistribution().outside.layout.cuts, plan->call().meshes[0])
                .has_value());
    check_adjoint(path, program.rank());
  }
}

void try_text(std::string_view text) {
  std::shared_ptr<const Rule> rule;
  try {
    rule = std::make_shared<Rule>(parse_rule(text, clause_table()));
  } catch (const RuleError&) {
    return;
  }
  const std::string printed = to_string(*rule);
  if (printed.size() <= kMaxRuleBytes &&
      to_string(parse_rule(printed, clause_table())) != printed) {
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
