#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "notation/clause.h"

namespace dtensor_rules {

inline constexpr size_t kMaxRuleBytes = 16384;
inline constexpr size_t kMaxPatterns = 256;  // operands, and results
inline constexpr size_t kMaxDims = 64;       // in a pattern, and parts in a group
inline constexpr size_t kMaxFactors = 256;
inline constexpr int64_t kMaxConstant = 2147483647;

inline constexpr std::string_view kEllipsis = "...";
inline constexpr int kNoFactor = -1;

// A factor, a constant or, when it is neither, `_`.
struct Part {
  int factor = kNoFactor;
  int64_t constant = 0;
  size_t at = 0;
};

// The product of its parts, outermost first. `...` has no parts.
struct Dim {
  std::vector<Part> parts;
  std::optional<Name> index_argument;
  size_t at = 0;

  [[nodiscard]] bool is_ellipsis() const { return parts.empty(); }
};

// How ranks combine a result when a factor that it lacks is split.
enum class Combine : uint8_t { kUnstated, kSum, kMean, kMax, kMin, kSame, kLast };

struct Pattern {
  Name argument;  // for a result, no text
  Combine combine = Combine::kUnstated;
  std::vector<Dim> dims;

  [[nodiscard]] size_t ellipses() const;
  [[nodiscard]] bool has(int factor) const;
  // The position in `dims` of the one dim that has an `@`.
  [[nodiscard]] std::optional<size_t> indexed_dim() const;
};

// A parsed rule. parse_rule establishes these invariants:
//  - operand names are distinct, and each mention is what its role says;
//  - a pattern has at most one `@`, and every pattern with a `...` has equally many, one or two;
//  - a factor in a result is in an operand, or an argument holds its size;
//  - a result says how it is combined if it lacks a factor that no clause settles.
struct Rule {
  std::string source;
  std::vector<std::string> factors;
  std::vector<Pattern> operands;
  std::vector<Pattern> results;
  std::vector<std::unique_ptr<const Clause>> clauses;  // in the order of the table
  std::vector<std::string_view> clause_words;          // likewise
  std::vector<Mention> mentions;                       // of all the clauses

  [[nodiscard]] int find_factor(std::string_view name) const;
  [[nodiscard]] bool says(std::string_view clause_word) const;
  [[nodiscard]] const Pattern* find_operand(std::string_view name) const;
  // Throws RuleError, with a caret under byte `at`.
  [[noreturn]] void fail(size_t at, std::string_view problem, std::string_view fix) const;
};

std::string_view to_string(Combine combine);

// Throws RuleError.
Rule parse_rule(std::string_view text, std::span<const ClauseKind> table);
// Throws RuleError unless the invariants of Rule hold.
void validate(const Rule& rule);
// Throws RuleError if no call could ever show the size of some factor.
void require_known_sizes(const Rule& rule);

// The canonical text: parsing it and printing again changes nothing.
std::string to_string(const Rule& rule);
std::string to_string(const Rule& rule, const Pattern& pattern);
std::string to_string(const Rule& rule, const Dim& dim);

}  // namespace dtensor_rules
