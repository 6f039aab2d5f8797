// `linear a, b+c`: the results are linear in each group, so a group may stay Partial(sum).

#include <algorithm>
#include <utility>

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class LinearClause final : public Clause {
 public:
  void parse(Cursor& cursor) override {
    cursor.take();
    do {
      parse_names(cursor, groups_.emplace_back(), "+", Mention::Role::kOperand,
                  "Write linear a, b for each alone, or linear a+b for both together.");
    } while (cursor.accept(","));
  }

  [[nodiscard]] std::string print() const override {
    return "linear " +
           join(groups_, ", ", [](const auto& group) { return join_names(group, "+"); });
  }

  [[nodiscard]] std::vector<Mention> mentions() const override {
    std::vector<Mention> found;
    for (const std::vector<Name>& group : groups_) {
      for (const Name& name : group) {
        found.push_back({Mention::Role::kOperand, name});
      }
    }
    return found;
  }

  // A number cannot be Partial, so every rank would add it to its term.
  void prepare(Call& call) const override {
    const bool owes_sum = std::ranges::any_of(call.tensors, [](const TensorArgument& tensor) {
      return std::ranges::count(tensor.layout.pending, Pending::kSum) > 0;
    });
    for (const Mention& member : mentions()) {
      if (owes_sum && call.numbers.contains(member.name.text)) {
        close(call.whole_because, member.name.text, " is a number, but linear needs a tensor");
      }
    }
  }

  void constrain(const Rule& /*rule*/, const Call& /*call*/, Problem& problem) const override {
    for (const std::vector<Name>& names : groups_) {
      LinearGroup& group = problem.linear.emplace_back();
      group.name = "linear " + join_names(names, "+");
      std::ranges::transform(names, std::back_inserter(group.names), &Name::text);
      for (int i = 0; std::cmp_less(i, problem.operands.size()); ++i) {
        if (contains(names, problem.operands[i].tensor->name)) {
          group.operands.push_back(i);
        }
      }
    }
  }

 private:
  std::vector<std::vector<Name>> groups_;
};

}  // namespace

std::unique_ptr<Clause> make_linear_clause() {
  return std::make_unique<LinearClause>();
}

}  // namespace dtensor_rules
