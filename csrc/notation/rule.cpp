#include "notation/rule.h"

#include <algorithm>
#include <array>

namespace dtensor_rules {

size_t Pattern::ellipses() const {
  return static_cast<size_t>(std::ranges::count_if(dims, &Dim::is_ellipsis));
}

bool Pattern::has(int factor) const {
  return std::ranges::any_of(dims, [&](const Dim& dim) {
    return std::ranges::find(dim.parts, factor, &Part::factor) != dim.parts.end();
  });
}

std::optional<size_t> Pattern::indexed_dim() const {
  for (size_t i = 0; i < dims.size(); ++i) {
    if (dims[i].index_argument) {
      return i;
    }
  }
  return std::nullopt;
}

bool Rule::says(std::string_view clause_word) const {
  return std::ranges::count(clause_words, clause_word) > 0;
}

int Rule::find_factor(std::string_view name) const {
  const auto found = std::ranges::find(factors, name);
  return found == factors.end() ? kNoFactor : static_cast<int>(found - factors.begin());
}

const Pattern* Rule::find_operand(std::string_view name) const {
  const auto found = std::ranges::find_if(
      operands, [&](const Pattern& operand) { return operand.argument.text == name; });
  return found == operands.end() ? nullptr : &*found;
}

void Rule::fail(size_t at, std::string_view problem, std::string_view fix) const {
  throw RuleError(point_at(source, at, problem, fix));
}

std::string_view to_string(Combine combine) {
  constexpr std::array<std::string_view, 7> kWords = {"",    "sum",  "mean", "max",
                                                      "min", "same", "last"};
  return kWords.at(static_cast<size_t>(combine));
}

std::string to_string(const Rule& rule, const Dim& dim) {
  if (dim.is_ellipsis()) {
    return std::string(kEllipsis);
  }
  const std::string parts = join(dim.parts, " ", [&](const Part& part) -> std::string {
    if (part.factor != kNoFactor) {
      return rule.factors[part.factor];
    }
    return part.constant == 0 ? "_" : std::to_string(part.constant);
  });
  if (dim.parts.size() > 1 || dim.parts[0].constant != 0) {
    return "(" + parts + ")";
  }
  return dim.index_argument ? parts + "@" + dim.index_argument->text : parts;
}

std::string to_string(const Rule& rule, const Pattern& pattern) {
  return pattern.argument.text + std::string(to_string(pattern.combine)) + "[" +
         join(pattern.dims, " ", [&](const Dim& dim) { return to_string(rule, dim); }) + "]";
}

std::string to_string(const Rule& rule) {
  const auto print = [&](const Pattern& pattern) { return to_string(rule, pattern); };
  std::string text = join(rule.operands, ", ", print) + (rule.results.empty() ? " ->" : " -> ") +
                     join(rule.results, ", ", print);
  for (const auto& clause : rule.clauses) {
    text += "; " + clause->print();
  }
  return text;
}

}  // namespace dtensor_rules
