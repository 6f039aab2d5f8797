// `whole s`: the kernel needs the factor whole. Unlike `_`, it has a name for other clauses to use.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class WholeClause final : public ListClause {
 public:
  WholeClause() : ListClause(Mention::Role::kSettledFactor) {}

  void constrain(const Rule& /*rule*/, const Call& /*call*/, Problem& problem) const override {
    for (Factor& factor : problem.factors) {
      if (lists_factor(factor)) {
        close(factor.whole_because, "the rule keeps it whole");
      }
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_whole_clause() {
  return std::make_unique<WholeClause>();
}

}  // namespace dtensor_rules
