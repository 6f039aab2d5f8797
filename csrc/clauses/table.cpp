#include "clauses/table.h"

#include <array>

namespace dtensor_rules {

// A row has the clause's word, which also names its file, then its mark and an example.
#define DTENSOR_RULES_CLAUSES(ROW)          \
  ROW(linear, "", "linear a, b+c")          \
  ROW(once, "", "once a")                   \
  ROW(size, "=", "n = size(f)")             \
  ROW(offset, "+=", "n += offset(f)")       \
  ROW(whole, "", "whole f")                 \
  ROW(halo, "", "halo f(3, 0)")             \
  ROW(carry, "", "carry a along f")         \
  ROW(bounds, "=", "a = bounds(f)")         \
  ROW(index, "=", "a = index(f) else size") \
  ROW(plain, "", "plain a")                 \
  ROW(const, "", "const a")                 \
  ROW(scratch, "", "scratch a")             \
  ROW(keep, "", "keep a")                   \
  ROW(like, "", "like a")                   \
  ROW(random, "", "random")                 \
  ROW(zip, "", "zip")                       \
  ROW(collective, "", "collective f")       \
  ROW(backward, "", "backward whole")

#define DTENSOR_RULES_DECLARE(word, mark, form) std::unique_ptr<Clause> make_##word##_clause();
DTENSOR_RULES_CLAUSES(DTENSOR_RULES_DECLARE)

std::span<const ClauseKind> clause_table() {
#define DTENSOR_RULES_ROW(word, mark, form) ClauseKind{#word, mark, form, &make_##word##_clause},
  static constexpr std::array kTable{DTENSOR_RULES_CLAUSES(DTENSOR_RULES_ROW)};
  return kTable;
}

}  // namespace dtensor_rules
