#pragma once

#include <cstddef>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace dtensor_rules {

// The text of a rule is malformed or ambiguous.
class RuleError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A call contradicts its rule. Whoever knows the op's name puts it in front of the message.
class ShardingError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream out;
  (out << ... << pieces);
  return out.str();
}

// `problem`, then the line of `source` that holds byte `at` with a caret under it, then `fix`.
std::string point_at(std::string_view source, size_t at, std::string_view problem,
                     std::string_view fix);

}  // namespace dtensor_rules
