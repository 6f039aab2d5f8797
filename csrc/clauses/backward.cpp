// `backward whole` or `backward term`: what the backward pass of a collective function that does
// its own communication expects, as the gradient of a result that the ranks share.

#include <algorithm>

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class BackwardClause final : public Clause {
 public:
  void parse(Cursor& cursor) override {
    constexpr std::string_view kFix = "Write backward whole, or backward term, once.";
    const size_t at = cursor.take().at;
    if (at_) {
      cursor.fail(at, "the rule says backward twice", kFix);
    }
    at_ = at;
    whole_ = cursor.accept("whole");
    if (!whole_ && !cursor.accept("term")) {
      cursor.unexpected("whole or term", kFix);
    }
  }

  [[nodiscard]] std::string print() const override {
    return whole_ ? "backward whole" : "backward term";
  }

  void validate(const Rule& rule) const override {
    if (!rule.says("collective")) {
      rule.fail(at_.value_or(0), "backward speaks of a collective function, and the rule has none",
                "Add a collective clause, or remove this one.");
    }
  }

  void lower(Builder& builder) const override {
    builder.call.expects = whole_ ? Expectation::kWhole : Expectation::kTerm;
  }

 private:
  std::optional<size_t> at_;
  bool whole_ = false;
};

}  // namespace

std::unique_ptr<Clause> make_backward_clause() {
  return std::make_unique<BackwardClause>();
}

}  // namespace dtensor_rules
