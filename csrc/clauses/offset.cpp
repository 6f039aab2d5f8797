// `start += offset(s)`: each rank adds the global index at which its part of the factor begins.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class OffsetClause final : public IntegerClause {
 public:
  OffsetClause() : IntegerClause(Mention::Role::kInteger, "+=", "offset") {}

  void constrain(const Rule& rule, const Call& call, Problem& problem) const override {
    IntegerClause::constrain(rule, call, problem);
    for (const Mention& argument : arguments()) {
      problem.factors[rule.find_factor(argument.factor.text)].contiguous = true;
    }
  }

  void lower(Builder& builder) const override {
    for (const Mention& argument : arguments()) {
      if (const auto share = builder.split_share(argument)) {
        builder.before_call.emplace_back(SetInt{argument, /*adds=*/true, share->offset});
      }
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_offset_clause() {
  return std::make_unique<OffsetClause>();
}

}  // namespace dtensor_rules
