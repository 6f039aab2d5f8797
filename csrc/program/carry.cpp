#include "program/carry.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace dtensor_rules {
namespace {

using Stage = CarryStep::Stage;

// Whether the tensor has the factor once, in a dim that can be unflattened to show it. A column's
// size changes, so it must be the only one in its dim that is not known beforehand.
bool shows(const BoundPattern& bound, int factor, bool as_column) {
  int found = 0;
  bool clear = true;
  for (const BoundDim& dim : bound.dims) {
    const auto count = std::ranges::count(dim.extents, factor, &Extent::factor);
    const auto unknown =
        std::ranges::count_if(dim.extents, [](const Extent& it) { return !it.size; });
    found += static_cast<int>(count);
    clear = clear && (count == 0 || (unknown <= (as_column ? 0 : 1) && !(dim.shortfall > 0)));
  }
  return found == 1 && clear;
}

// Whether the rule says that the steps of a factor do not touch each other.
bool is_independent(const Rule& rule, const Problem& problem, int factor) {
  const Factor& facts = problem.factors[factor];
  const std::string_view name = facts.name.starts_with(kEllipsis) ? kEllipsis : facts.name;
  const auto binds = [&](const Mention& mention) {
    const bool is_factor =
        mention.role == Mention::Role::kFactor || mention.role == Mention::Role::kSettledFactor;
    return is_factor && mention.name.text == name;
  };
  return facts.size && *facts.size > 0 && std::ranges::none_of(rule.mentions, binds) &&
         std::ranges::all_of(problem.results, [&](const BoundPattern& result) {
           return shows(result, factor, /*as_column=*/false);
         });
}

bool can_be_column(const Rule& rule, const Problem& problem, const LinearGroup& group, int factor) {
  for (int i = 0; std::cmp_less(i, problem.operands.size()); ++i) {
    const Operand& operand = problem.operands[i];
    const bool member = std::ranges::count(group.operands, i) > 0;
    const bool broadcasts = std::ranges::count(operand.dims, factor, &BoundDim::broadcasts) > 0;
    if (member ? !shows(operand, factor, /*as_column=*/true)
               : operand.dim_of(factor) || broadcasts) {
      return false;
    }
  }
  const auto is_told = [&](const Mention& mention) {
    return mention.factor.text == problem.factors[factor].name;
  };
  return std::ranges::none_of(rule.mentions, is_told) &&
         std::ranges::all_of(problem.results, [&](const BoundPattern& result) {
           return shows(result, factor, /*as_column=*/true);
         });
}

std::string why_in_turn(const Rule& rule, const Problem& problem, const LinearGroup& group) {
  std::string reason;
  if (rule.says("random")) {
    close(reason, "the map of a shard would come from other random numbers than its values");
  }
  if (problem.carry.states.size() > 1) {
    close(reason, "there are several states");
  }
  for (const Operand& operand : problem.operands) {
    if (operand.tensor->mutated() || operand.once) {
      close(reason, operand.tensor->label(), operand.once ? " is added once" : " is mutated");
    }
  }
  for (const int member : group.operands) {
    if (const TensorArgument& tensor = *problem.operands[member].tensor; !tensor.floating) {
      close(reason, tensor.label(), " holds no real floats");
    }
  }
  for (const BoundPattern& result : problem.results) {
    if (const Combine combine = result.pattern->combine;
        combine == Combine::kMax || combine == Combine::kMin || combine == Combine::kSame) {
      close(reason, "a result is marked ", to_string(combine));
    }
  }
  return reason;
}

// `batch` is left out for an operand, which only gets columns.
Matrices matrices_of(const BoundPattern& bound, const Carry& carry, const std::vector<int>& batch,
                     const std::vector<Size>& local_sizes) {
  Matrices made;
  std::vector<int> factors;  // by axis
  const auto role_of = [&](const Extent& extent) {
    if (extent.factor != kNoFactor && extent.factor == carry.column) {
      return Matrices::Role::kColumn;
    }
    return std::ranges::count(batch, extent.factor) > 0 ? Matrices::Role::kBatch
                                                        : Matrices::Role::kRow;
  };
  for (int dim = 0; std::cmp_less(dim, bound.dims.size()); ++dim) {
    const std::vector<Extent>& extents = bound.dims[dim].extents;
    if (std::ranges::all_of(
            extents, [&](const Extent& it) { return role_of(it) == Matrices::Role::kRow; })) {
      made.axes.push_back({dim});
      factors.push_back(kNoFactor);
      continue;
    }
    for (const Extent& extent : extents) {
      const Matrices::Role role = role_of(extent);
      const bool fixed = role != Matrices::Role::kColumn && extent.size;
      const auto size =
          fixed && extent.factor != kNoFactor ? local_sizes[extent.factor] : extent.size;
      made.axes.push_back({dim, role, fixed ? size : std::nullopt});
      factors.push_back(role == Matrices::Role::kBatch ? extent.factor : kNoFactor);
    }
  }
  made.order.resize(made.axes.size());
  std::iota(made.order.begin(), made.order.end(), 0);
  std::ranges::stable_sort(
      made.order, {}, [&](int64_t axis) { return std::pair(made.axes[axis].role, factors[axis]); });
  return made;
}

}  // namespace

void choose_form(const Rule& rule, Problem& problem) {
  Carry& carry = problem.carry;
  const Carry::State& state = carry.states[0];
  const BoundPattern& last = problem.results[state.result];
  for (const LinearGroup& group : problem.linear) {
    std::vector<int> values = group.operands;
    std::erase(values, state.operand.value_or(-1));
    if (std::ranges::count(group.names, state.name) == 0 || values.empty()) {
      continue;
    }
    carry.in_turn_because = why_in_turn(rule, problem, group);
    std::vector<int> batch;
    int column = kNoFactor;
    const auto weight = [&](int factor) {
      return factor == kNoFactor ? 0 : problem.factors[factor].size.value_or(0).weight();
    };
    for (int factor = 0; std::cmp_less(factor, problem.factors.size()); ++factor) {
      if (is_independent(rule, problem, factor)) {
        batch.push_back(factor);
        if (weight(factor) >= weight(column) && can_be_column(rule, problem, group, factor)) {
          column = factor;
        }
      }
    }
    // Each element of such a state has a map of its own, which is one number.
    const auto is_elementwise = [&](const BoundDim& dim) {
      return std::ranges::all_of(dim.extents, [&](const Extent& extent) {
        return std::ranges::count(batch, extent.factor) > 0;
      });
    };
    if (column == kNoFactor &&
        !std::all_of(last.dims.begin() + (carry.bounds ? 1 : 0), last.dims.end(), is_elementwise)) {
      close(carry.in_turn_because, "no factor lies in the operands of `", group.name,
            "` and in every result, and in no other operand");
    }
    if (carry.in_turn_because.empty()) {
      std::erase(batch, column);
      carry.values = std::move(values);
      carry.column = column;
      carry.batch = std::move(batch);
      return;
    }
  }
}

void add_carry_steps(Builder& builder, const FactorShare& share) {
  const Plan& plan = *builder.plan;
  const Rank& rank = *builder.rank;
  const Problem& problem = plan.problem(0);
  const Carry& carry = problem.carry;
  std::vector<Size> local_sizes;
  for (int factor = 0; std::cmp_less(factor, problem.factors.size()); ++factor) {
    const Range own = range_of(problem, rank.mesh, plan.split(0), factor, rank.coordinate);
    local_sizes.push_back(widened(own, problem, problem.factors[factor].reach).length);
  }
  const auto made = std::make_shared<Carried>();
  *made = {{}, carry.flag, share, {share.mesh_dims},    carry.bounds,
           {}, {},         {},    carry.in_turn_because};
  bool all_given = true;
  for (const Carry::State& state : carry.states) {
    Shape shape;
    for (const BoundDim& dim : problem.results[state.result].dims) {
      const int factor = dim.extents.size() == 1 ? dim.extents[0].factor : kNoFactor;
      shape.push_back(factor == kNoFactor ? -1 : local_sizes[factor]);
    }
    made->states.push_back({state.name, state.operand, static_cast<int>(state.result), shape});
    builder.substituted.insert(state.name);
    all_given = all_given && state.operand;
  }
  for (size_t i = 0; i < problem.operands.size(); ++i) {
    const TensorArgument& tensor = *problem.operands[i].tensor;
    builder.read_only.insert(tensor.name);
    if (tensor.mutated() || tensor.access == Access::kScratch) {
      made->overwritten.push_back(i);
    }
  }
  const auto step = [&](Stage stage) { return CarryStep{stage, made}; };
  builder.carried = made;
  if (!carry.at_once()) {
    if (!all_given && made->line.index(rank.mesh, rank.coordinate) > 0) {
      builder.carry_in = {step(Stage::kProbe), builder.call};
    }
    builder.carry_in.emplace_back(step(Stage::kReceive));
    builder.carry_out = {step(Stage::kPassOn)};
    return;
  }
  for (const int operand : carry.values) {
    const Operand& bound = problem.operands[operand];
    made->values.emplace_back(operand, matrices_of(bound, carry, {}, local_sizes));
    builder.substituted.insert(bound.tensor->name);
  }
  for (const BoundPattern& result : problem.results) {
    made->results.push_back(matrices_of(result, carry, carry.batch, local_sizes));
  }
  if (all_given && carry.column != kNoFactor) {
    builder.carry_in = {step(Stage::kBoth)};
  } else {
    builder.carry_in = {step(Stage::kValues), builder.call, step(Stage::kMap)};
  }
  builder.carry_out = {step(Stage::kFold)};
}

std::string CarryStep::describe() const {
  const std::string& factor = carried->share.name;
  if (stage == Stage::kFold) {
    return concat("The ranks along ", factor, " run at once, and correct their results.");
  }
  if (stage == Stage::kPassOn) {
    const std::string& reason = carried->in_turn_because;
    return concat("The ranks along ", factor, " run in turn", reason.empty() ? "" : ", as ", reason,
                  ".");
  }
  return "";
}

}  // namespace dtensor_rules
