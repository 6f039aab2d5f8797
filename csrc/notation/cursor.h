#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "notation/errors.h"
#include "notation/lexer.h"

namespace dtensor_rules {

// Every `at` is a byte offset into the rule's text.
struct Name {
  std::string text;
  size_t at = 0;
};

// A position in the tokens of a rule. Whatever fails throws RuleError, which points at it.
class Cursor {
 public:
  explicit Cursor(std::string_view source) : source_(source), tokens_(tokenize(source)) {}

  [[nodiscard]] const Token& peek(size_t ahead = 0) const {
    return next_ + ahead < tokens_.size() ? tokens_[next_ + ahead] : tokens_.back();
  }
  [[nodiscard]] bool at_end() const { return peek().kind == Token::Kind::kEnd; }
  const Token& take() { return tokens_[next_++]; }

  [[noreturn]] void fail(size_t at, std::string_view problem, std::string_view fix) const {
    throw RuleError(point_at(source_, at, problem, fix));
  }

  [[noreturn]] void unexpected(std::string_view wanted, std::string_view fix) const {
    const std::string found = at_end() ? "the end of the rule" : concat("'", peek().text, "'");
    fail(peek().at, concat("expected ", wanted, ", found ", found), fix);
  }

  bool accept(std::string_view text) {
    const bool found = peek().text == text;
    next_ += found ? 1 : 0;
    return found;
  }

  void expect(std::string_view text, std::string_view fix) {
    if (!accept(text)) {
      unexpected(concat("'", text, "'"), fix);
    }
  }

  Name name(std::string_view wanted, std::string_view fix) {
    if (peek().kind != Token::Kind::kWord) {
      unexpected(wanted, fix);
    }
    const Token& token = take();
    return {std::string(token.text), token.at};
  }

  template <typename Item>
  Item& add(std::vector<Item>& items, size_t limit, std::string_view what, size_t at) const {
    if (items.size() == limit) {
      fail(at, concat("more than ", limit, " ", what), concat("The limit is ", limit, "."));
    }
    return items.emplace_back();
  }

 private:
  std::string_view source_;
  std::vector<Token> tokens_;
  size_t next_ = 0;
};

}  // namespace dtensor_rules
