// `halo s(3, 0)`: each position reads up to 3 before it and none after it. With `of k, v` only
// those operands are extended. Without it all are, and the results are trimmed back.

#include <algorithm>
#include <utility>

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

constexpr std::string_view kHaloFix =
    "Write halo s(3, 0) for 3 positions before and none after, or halo s(all, 0) of k, v.";

struct Widths {
  Name factor;
  std::optional<int64_t> before;  // nothing for `all`
  std::optional<int64_t> after;
  std::vector<Name> of;
};

std::optional<int64_t> parse_width(Cursor& cursor) {
  return cursor.accept("all") ? std::nullopt
                              : std::optional(parse_count(cursor, "a width", kHaloFix));
}

// The halo of a dim is whole steps of the factor, which must therefore lie one after the other.
void add_reach(Problem& problem, BoundPattern& bound, const Reach& reach) {
  const std::optional<int> dim = bound.dim_of(reach.factor);
  if (!dim) {
    return;
  }
  bound.reaches.push_back(reach);
  Factor& factor = problem.factors[reach.factor];
  const std::vector<Extent>& extents = bound.dims[*dim].extents;
  if (extents[0].factor != reach.factor) {
    close(factor.whole_because, factor.name, " has a halo, and is not the first part of its dim");
    return;
  }
  for (const Extent& inner : extents) {
    if (inner.factor != kNoFactor && inner.factor != reach.factor) {
      close(problem.factors[inner.factor].whole_because, "it shares a dim with ", factor.name,
            ", which has a halo");
    }
  }
}

class HaloClause final : public Clause {
 public:
  void parse(Cursor& cursor) override {
    const size_t at = cursor.take().at;
    Widths& halo = cursor.add(halos_, kMaxPatterns, "halos", at);
    halo.factor = cursor.name("a factor", kHaloFix);
    cursor.expect("(", kHaloFix);
    halo.before = parse_width(cursor);
    cursor.expect(",", kHaloFix);
    halo.after = parse_width(cursor);
    cursor.expect(")", kHaloFix);
    if (cursor.accept("of")) {
      parse_names(cursor, halo.of, ",", Mention::Role::kOperand, kHaloFix);
    }
  }

  [[nodiscard]] std::string print() const override {
    const auto text = [](std::optional<int64_t> width) {
      return width ? std::to_string(*width) : "all";
    };
    return join(halos_, "; ", [&](const Widths& halo) {
      return concat("halo ", halo.factor.text, "(", text(halo.before), ", ", text(halo.after), ")",
                    halo.of.empty() ? "" : " of " + join_names(halo.of, ", "));
    });
  }

  [[nodiscard]] std::vector<Mention> mentions() const override {
    std::vector<Mention> found;
    for (const Widths& halo : halos_) {
      found.push_back({Mention::Role::kFactor, halo.factor, std::nullopt, halo.factor});
      for (const Name& name : halo.of) {
        found.push_back({Mention::Role::kOperand, name, std::nullopt, halo.factor});
      }
    }
    return found;
  }

  void validate(const Rule& rule) const override {
    for (const Widths& halo : halos_) {
      const std::string& name = halo.factor.text;
      for (const Widths* earlier = halos_.data(); earlier != &halo; ++earlier) {
        const auto shared = [&](const Name& operand) {
          return contains(earlier->of, operand.text);
        };
        if (earlier->factor.text == name &&
            (halo.of.empty() || earlier->of.empty() || std::ranges::any_of(halo.of, shared))) {
          rule.fail(halo.factor.at, concat("an operand has two halos along ", name),
                    "Give each operand one, and name the operands after `of`.");
        }
      }
      refuse_beside(rule, halo.factor, "halo", "collective");
      for (const Name& operand : halo.of) {
        require_in_operand(rule, halo.factor, operand);
      }
      for (size_t i = 0; i < rule.results.size() && halo.of.empty(); ++i) {
        const Pattern& result = rule.results[i];
        if (!result.has(rule.find_factor(name)) && result.combine != Combine::kSame) {
          rule.fail(result.argument.at,
                    concat("result ", i, " lacks ", name, ", so the halo cannot be trimmed off it"),
                    "Reduce outside the kernel, or extend only the operands that it reads around "
                    "each position: name them after `of`.");
        }
      }
    }
  }

  void constrain(const Rule& rule, const Call& call, Problem& problem) const override {
    for (const Widths& halo : halos_) {
      const int index = rule.find_factor(halo.factor.text);
      Factor& factor = problem.factors[index];
      factor.contiguous = true;
      if (call.zipped) {
        close(factor.whole_because, "under zip, no factor with a halo is split");
      }
      if (halo.before == 0 && halo.after == 0) {
        continue;
      }
      const Size all = factor.size.value_or(0);
      const Reach reach{index, halo.before ? *halo.before : all, halo.after ? *halo.after : all};
      for (Operand& operand : problem.operands) {
        if (halo.of.empty() || contains(halo.of, operand.tensor->name)) {
          add_reach(problem, operand, reach);
          if (!halo.of.empty() && operand.tensor->mutated()) {
            close(factor.whole_because, "a write to the halo of ", operand.tensor->label(),
                  " would be lost");
          }
        }
      }
      if (halo.of.empty()) {
        if (rule.says("random")) {
          close(factor.whole_because, "two ranks would draw for each position of its halo");
        }
        factor.reach = reach;
        for (BoundPattern& result : problem.results) {
          add_reach(problem, result, reach);
        }
      }
    }
  }

  void lower(Builder& builder) const override {
    for (const Widths& halo : halos_) {
      for (const Name& name : halo.of) {
        if (builder.split_share(halo.factor.text)) {
          builder.read_only.insert(name.text);
        }
      }
    }
  }

 private:
  std::vector<Widths> halos_;
};

}  // namespace

std::unique_ptr<Clause> make_halo_clause() {
  return std::make_unique<HaloClause>();
}

}  // namespace dtensor_rules
