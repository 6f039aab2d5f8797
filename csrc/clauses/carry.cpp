// `carry h along s`: `h` is a state that enters at the first position, and the result marked `last`
// is the state after the last one. `per cu` says that it has a row for each segment, and
// `last if flag` that the kernel returns it only when asked.

#include <algorithm>
#include <utility>

#include "clauses/forms.h"
#include "program/carry.h"

namespace dtensor_rules {
namespace {

constexpr std::string_view kCarryFix =
    "Write carry state along s. `per cu` may follow, and then `last if flag`.";

std::vector<size_t> last_results(const Rule& rule) {
  std::vector<size_t> found;
  for (size_t i = 0; i < rule.results.size(); ++i) {
    if (rule.results[i].combine == Combine::kLast) {
      found.push_back(i);
    }
  }
  return found;
}

std::optional<int> find_operand(const Problem& problem, std::string_view name) {
  const auto found = std::ranges::find_if(
      problem.operands, [&](const Operand& operand) { return operand.tensor->name == name; });
  return found == problem.operands.end() ? std::nullopt
                                         : std::optional<int>(found - problem.operands.begin());
}

// The `_` of a state is as long in the result. If it is None, it is likely that of a key.
void guess_sizes(const Problem& problem, const Carry::State& state, BoundPattern& last) {
  Size likely = 1;
  for (const Operand& operand : problem.operands) {
    if (likely == 1 && operand.dim_of(problem.carry.factor) &&
        operand.dims.back().extents.back().factor == kNoFactor) {
      likely = operand.dims.back().extents.back().size.value_or(1);
    }
  }
  const std::vector<BoundDim> none;
  const std::vector<BoundDim>& given = state.operand ? problem.operands[*state.operand].dims : none;
  auto known = given.rbegin();
  for (auto dim = last.dims.rbegin(); dim != last.dims.rend(); ++dim) {
    const BoundDim* model = known == given.rend() ? nullptr : &*known++;
    for (size_t i = 0; i < dim->extents.size(); ++i) {
      const bool told = model != nullptr && model->extents.size() == dim->extents.size();
      dim->extents[i].guess = told ? model->extents[i].size.value_or(1) : likely;
    }
  }
}

// Without any `@`, which one tensor says for all.
std::string dims_text(const Rule& rule, Pattern pattern) {
  for (Dim& dim : pattern.dims) {
    dim.index_argument.reset();
  }
  return to_string(rule, pattern);
}

class CarryClause final : public Clause {
 public:
  void parse(Cursor& cursor) override {
    cursor.take();
    parse_names(cursor, states_, ",", Mention::Role::kOperand, kCarryFix);
    cursor.expect("along", kCarryFix);
    settle(cursor, factor_, cursor.name("a factor", kCarryFix));
    if (cursor.accept("per")) {
      settle(cursor, bounds_, cursor.name("the name of an argument", kCarryFix));
    }
    if (cursor.accept("last")) {
      cursor.expect("if", kCarryFix);
      settle(cursor, flag_, cursor.name("the name of a bool argument", kCarryFix));
      if (cursor.accept("else")) {
        cursor.expect("nothing", "Write else nothing if the kernel then returns one result less.");
        omitted_ = true;
      }
    }
  }

  [[nodiscard]] std::string print() const override {
    return concat("carry ", join_names(states_, ", "), " along ", factor_.text,
                  bounds_.text.empty() ? "" : " per " + bounds_.text,
                  flag_.text.empty() ? "" : " last if " + flag_.text,
                  omitted_ ? " else nothing" : "");
  }

  [[nodiscard]] std::vector<Mention> mentions() const override {
    std::vector<Mention> found{{Mention::Role::kFactor, factor_, std::nullopt, factor_}};
    for (const Name& state : states_) {
      found.push_back({Mention::Role::kOperand, state, std::nullopt, factor_});
    }
    if (!flag_.text.empty()) {
      found.push_back({Mention::Role::kFlag, flag_});
    }
    return found;
  }

  void validate(const Rule& rule) const override {
    const std::vector<size_t> lasts = last_results(rule);
    for (size_t i = 0; i < states_.size(); ++i) {
      const Name& name = states_[i];
      Pattern state = *rule.find_operand(name.text);
      state.argument = {};
      if (state.has(rule.find_factor(factor_.text))) {
        rule.fail(name.at, concat("the state ", name.text, " has the factor ", factor_.text),
                  "A state stands for all earlier positions, so it has no dim for them.");
      }
      state.combine = Combine::kLast;
      const std::string due = dims_text(rule, state);
      if (lasts.size() != states_.size() || dims_text(rule, rule.results[lasts[i]]) != due) {
        rule.fail(name.at, concat("no result is the last value of ", name.text),
                  concat("The kernel must return each state after its last position. Write ", due,
                         " for that result. Several stand in the order of the clause."));
      }
      if (!bounds_.text.empty() && !due.starts_with("last[_")) {
        rule.fail(name.at, concat("the first dim of ", name.text, " is not _"),
                  "With `per`, that dim has a row for each segment. Write _ for it.");
      }
    }
    const auto are_bounds = [&](const Mention& other) {
      return other.clause == "bounds" && other.name.text == bounds_.text &&
             other.factor.text == factor_.text;
    };
    if (!bounds_.text.empty() && std::ranges::none_of(rule.mentions, are_bounds)) {
      rule.fail(bounds_.at, concat(bounds_.text, " holds no bounds along ", factor_.text),
                concat("Add ", bounds_.text, " = bounds(", factor_.text, ")."));
    }
    if (rule.says("collective")) {
      rule.fail(factor_.at, "a rule has room for a carry or a collective function, not both",
                "Remove one. A collective function can pass a state on with shard.shift.");
    }
  }

  void prepare(Call& call) const override {
    call.last.wanted = flag_.text.empty() ||
                       (call.integers.contains(flag_.text) && call.integers.at(flag_.text) != 0);
    call.last.omitted = omitted_;
  }

  void constrain(const Rule& rule, const Call& call, Problem& problem) const override {
    Carry& carry = problem.carry;
    carry.factor = rule.find_factor(factor_.text);
    Factor& factor = problem.factors[carry.factor];
    factor.contiguous = true;
    if (call.zipped) {
      close(factor.whole_because, "under zip, no state is carried");
    }
    const std::vector<size_t> lasts = last_results(rule);
    for (size_t i = 0; i < states_.size() && problem.ranks_known; ++i) {
      const std::string& name = states_[i].text;
      const Carry::State& state =
          carry.states.emplace_back(Carry::State{name, find_operand(problem, name), lasts[i]});
      if (call.numbers.contains(name) ||
          (state.operand && problem.operands[*state.operand].tensor->index != kNotInList)) {
        close(factor.whole_because, "only a tensor or None can be carried, and ", name, " is not");
      }
      BoundPattern& last = problem.results[state.result];
      guess_sizes(problem, state, last);
      for (int other = 0; std::cmp_less(other, problem.factors.size()); ++other) {
        if (other != carry.factor && !last.dim_of(other)) {
          close(problem.factors[other].whole_because, "the state ", name, " lacks it");
        }
      }
    }
    carry.bounds = find_operand(problem, bounds_.text);
    carry.flag = flag_.text;
    if (problem.ranks_known) {
      choose_form(rule, problem);
    }
  }

  void lower(Builder& builder) const override {
    if (const auto share = builder.split_share(factor_.text)) {
      add_carry_steps(builder, *share);
    }
  }

 private:
  // Several clauses may list states, but they share all else.
  static void settle(const Cursor& cursor, Name& known, Name found) {
    if (!known.text.empty() && known.text != found.text) {
      cursor.fail(found.at, concat("an earlier carry says ", known.text, " here"),
                  "All states go along one factor: write carry h, c along s.");
    }
    known = std::move(found);
  }

  std::vector<Name> states_;
  Name factor_;
  Name bounds_;
  Name flag_;
  bool omitted_ = false;
};

}  // namespace

std::unique_ptr<Clause> make_carry_clause() {
  return std::make_unique<CarryClause>();
}

}  // namespace dtensor_rules
