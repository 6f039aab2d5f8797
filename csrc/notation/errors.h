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

// The same for a message that says what a kernel has done, and follows its name as a predicate.
class ContractError : public ShardingError {
 public:
  using ShardingError::ShardingError;
};

// Does `work`, and puts `name` in front of its errors.
template <typename Work>
decltype(auto) naming(const std::string& name, const Work& work) {
  try {
    return work();
  } catch (const ContractError& error) {
    throw ShardingError(name + " " + error.what());
  } catch (const ShardingError& error) {
    throw ShardingError(name + ": " + error.what());
  }
}

template <typename... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream out;
  (out << ... << pieces);
  return out.str();
}

template <typename Items, typename Print>
std::string join(const Items& items, std::string_view separator, const Print& print) {
  std::string text;
  for (const auto& item : items) {
    text += text.empty() ? "" : separator;
    text += print(item);
  }
  return text;
}

// `problem`, then the line of `source` that holds byte `at` with a caret under it, then `fix`.
std::string point_at(std::string_view source, size_t at, std::string_view problem,
                     std::string_view fix);

}  // namespace dtensor_rules
