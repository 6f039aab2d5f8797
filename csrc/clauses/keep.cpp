// `keep weight`: the planner gathers this operand only if no other plan is open.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class KeepClause final : public ListClause {
 public:
  KeepClause() : ListClause(Mention::Role::kOperand) {}

  void constrain(const Rule& /*rule*/, const Call& /*call*/, Problem& problem) const override {
    for (Operand& operand : problem.operands) {
      operand.kept = lists(operand.tensor->name);
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_keep_clause() {
  return std::make_unique<KeepClause>();
}

}  // namespace dtensor_rules
