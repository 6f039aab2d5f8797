#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace dtensor_rules {

struct Token {
  enum class Kind : uint8_t { kWord, kInteger, kMark, kEnd };

  Kind kind;
  std::string_view text;  // a mark is in its ASCII spelling
  size_t at;
};

// The tokens of `source`, which they point into, closed by one kEnd. Throws RuleError.
std::vector<Token> tokenize(std::string_view source);

}  // namespace dtensor_rules
