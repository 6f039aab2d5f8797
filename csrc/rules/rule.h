#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dtensor_rules {

inline constexpr size_t kMaxRuleBytes = 16384;
inline constexpr size_t kMaxPatterns = 256;  // operands, and results
inline constexpr size_t kMaxDims = 64;       // in a pattern, and parts in a group
inline constexpr size_t kMaxFactors = 256;
inline constexpr int64_t kMaxConstant = 2147483647;

inline constexpr std::string_view kEllipsis = "...";
inline constexpr int kNoFactor = -1;

// Every `at` is a byte offset into Rule::source.
struct Name {
  std::string text;
  size_t at = 0;
};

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
enum class Combine : uint8_t { kUnstated, kSum, kMean, kMax, kMin, kSame };

struct Pattern {
  Name argument;  // for a result, no text
  Combine combine = Combine::kUnstated;
  std::vector<Dim> dims;

  [[nodiscard]] size_t ellipses() const;
  [[nodiscard]] bool has(int factor) const;
  // The position in `dims` of the one dim that has an `@`.
  [[nodiscard]] std::optional<size_t> indexed_dim() const;
};

// `argument = size(factor)` or `argument += offset(factor)`.
struct FactorClause {
  Name argument;
  Name factor;
};

// A rule as plain data. parse_rule establishes these invariants:
//  - operand names are distinct, and `linear`, `once` and `keep` name operands;
//  - a pattern has at most one `@`, and every pattern with a `...` has equally many, one or two;
//  - a factor in a result is in an operand or a `size` clause, and one in a clause is in a pattern;
//  - a result says how it is combined if it lacks a factor that is not `collective`.
struct Rule {
  std::string source;
  std::vector<std::string> factors;
  std::vector<Pattern> operands;
  std::vector<Pattern> results;
  std::vector<std::vector<Name>> linear;
  std::vector<Name> once;
  std::vector<FactorClause> sizes;
  std::vector<FactorClause> offsets;
  std::vector<Name> plain;
  std::vector<Name> keep;
  bool zip = false;
  std::vector<Name> collective;  // factors, or `...`

  [[nodiscard]] int find_factor(std::string_view name) const;
  [[nodiscard]] const Pattern* find_operand(std::string_view name) const;
};

bool contains(const std::vector<Name>& names, std::string_view text);
std::string_view to_string(Combine combine);

// Throws RuleError.
Rule parse_rule(std::string_view text);
// Throws RuleError unless the invariants of Rule hold.
void validate(const Rule& rule);
// Throws RuleError if no call could ever show the size of some factor.
void require_known_sizes(const Rule& rule);

// The canonical text: parsing it and printing again changes nothing.
std::string to_string(const Rule& rule);
std::string to_string(const Rule& rule, const Pattern& pattern);
std::string to_string(const Rule& rule, const Dim& dim);

}  // namespace dtensor_rules
