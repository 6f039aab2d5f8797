// `whole s`: the kernel needs the factor whole. Unlike `_`, it has a name for other clauses to use.
// `whole` alone: it needs every tensor whole, so operands and results may have any shapes.

#include <algorithm>
#include <array>
#include <optional>

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class WholeClause final : public ListClause {
 public:
  WholeClause() : ListClause(Mention::Role::kSettledFactor) {}

  void parse(Cursor& cursor) override {
    if (cursor.peek(1).kind == Token::Kind::kEnd || cursor.peek(1).text == ";") {
      alone_at_ = cursor.take().at;
    } else {
      ListClause::parse(cursor);
    }
  }

  [[nodiscard]] std::string print() const override {
    return alone_at_ ? "whole" : ListClause::print();
  }

  void validate(const Rule& rule) const override {
    constexpr std::array<std::string_view, 5> kBeside{"whole", "plain", "const", "scratch",
                                                      "random"};
    const auto is_any_shape = [](const Pattern& pattern) {
      return pattern.combine == Combine::kUnstated && pattern.dims.size() == 1 &&
             pattern.ellipses() == 1;
    };
    const auto fits = [&](std::string_view word) { return std::ranges::count(kBeside, word) > 0; };
    if (alone_at_ && !(names().empty() && std::ranges::all_of(rule.operands, is_any_shape) &&
                       std::ranges::all_of(rule.results, is_any_shape) &&
                       std::ranges::all_of(rule.clause_words, fits))) {
      rule.fail(
          *alone_at_, "whole without a factor keeps everything whole, but the rule says more",
          "Name the factor, as in whole s. Or write [...] for each operand and result, and no "
          "other clause than plain, const, scratch and random.");
    }
  }

  void prepare(Call& call) const override {
    if (alone_at_) {
      call.any_shapes = true;
      call.whole_because = "the rule keeps everything whole";
    }
  }

  void constrain(const Rule& /*rule*/, const Call& /*call*/, Problem& problem) const override {
    for (Factor& factor : problem.factors) {
      if (lists_factor(factor)) {
        close(factor.whole_because, "the rule keeps it whole");
      }
    }
  }

 private:
  std::optional<size_t> alone_at_;
};

}  // namespace

std::unique_ptr<Clause> make_whole_clause() {
  return std::make_unique<WholeClause>();
}

}  // namespace dtensor_rules
