#include "notation/lexer.h"

#include <algorithm>
#include <array>
#include <string>

#include "notation/errors.h"

namespace dtensor_rules {
namespace {

struct Spelling {
  std::string_view typed;
  std::string_view mark;  // empty for white space
};

// A spelling comes before those that are a prefix of it.
constexpr auto kSpellings = std::to_array<Spelling>({
    {" ", ""},      {"[", "["},     {"]", "]"},     {",", ","},       {"...", "..."},
    {"->", "->"},   {"(", "("},     {")", ")"},     {";", ";"},       {"@", "@"},
    {"+=", "+="},   {"+", "+"},     {"=", "="},     {"\u2192", "->"}, {"\u2026", "..."},
    {"\t", ""},     {"\n", ""},     {"\r", ""},     {"\f", ""},       {"\v", ""},
    {"\u00a0", ""}, {"\u2002", ""}, {"\u2003", ""}, {"\u2009", ""},   {"\u2028", ""},
    {"\u2029", ""}, {"\u202f", ""}, {"\u3000", ""}, {"\ufeff", ""},
});

bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

bool is_word_character(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

// A module's state dict has names such as `layers.0.weight`, and `0.weight`.
std::string_view word_at(std::string_view rest) {
  size_t end = 0;
  while (end < rest.size() &&
         (is_word_character(rest[end]) || (rest[end] == '.' && end > 0 && end + 1 < rest.size() &&
                                           is_word_character(rest[end + 1])))) {
    ++end;
  }
  return rest.substr(0, end);
}

std::string_view fix_for(char stray) {
  switch (stray) {
    case '.':
      return "Write exactly three dots for any number of dims.";
    case '*':
      return "Write ... for any number of dims, and a product as (2 f).";
    case '-':
    case '>':
      return "Write -> between the operands and the results. Numbers are positive.";
    default:
      return "Names are made of ASCII letters, digits and _. A rule looks like "
             "x[m k], w[k n] -> sum[m n].";
  }
}

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  std::vector<Token> tokens;
  size_t after_last_token = 0;
  for (size_t at = 0; at < source.size();) {
    const std::string_view rest = source.substr(at);
    const std::string_view word = word_at(rest);
    if (!word.empty()) {
      const bool integer = is_digit(word[0]) && word.find('.') == std::string_view::npos;
      if (integer && !std::ranges::all_of(word, is_digit)) {
        throw RuleError(point_at(source, at, "a name cannot start with a digit",
                                 "Put a space between a number and a factor, as in (2 f)."));
      }
      tokens.push_back({integer ? Token::Kind::kInteger : Token::Kind::kWord, word, at});
      at += word.size();
      after_last_token = at;
      continue;
    }
    // A minus is part of the notation only in shape[-1] and else -1.
    if (rest.size() > 1 && rest[0] == '-' && is_digit(rest[1]) && !tokens.empty() &&
        (tokens.back().text == "[" || tokens.back().text == "else")) {
      tokens.push_back({Token::Kind::kMark, "-", at++});
      continue;
    }
    const auto* spelling = std::ranges::find_if(
        kSpellings, [&](const Spelling& known) { return rest.starts_with(known.typed); });
    if (spelling == kSpellings.end()) {
      throw RuleError(point_at(source, at, "unexpected character", fix_for(rest[0])));
    }
    if (!spelling->mark.empty()) {
      tokens.push_back({Token::Kind::kMark, spelling->mark, at});
      after_last_token = at + spelling->typed.size();
    }
    at += spelling->typed.size();
  }
  tokens.push_back({Token::Kind::kEnd, "", after_last_token});
  return tokens;
}

}  // namespace dtensor_rules
