// `once bias`: the operand is added to a sum, so it enters as Partial: one rank has it, and the
// others have zeros.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class OnceClause final : public ListClause {
 public:
  OnceClause() : ListClause(Mention::Role::kOperand) {}

  void prepare(Call& call) const override {
    for (const Name& name : names()) {
      if (call.numbers.contains(name.text)) {
        close(call.whole_because, name.text, " is a number, but once needs a tensor");
      }
    }
  }

  void constrain(const Rule& /*rule*/, const Call& /*call*/, Problem& problem) const override {
    for (Operand& operand : problem.operands) {
      operand.once = lists(operand.tensor->name);
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_once_clause() {
  return std::make_unique<OnceClause>();
}

}  // namespace dtensor_rules
