#include <algorithm>
#include <charconv>
#include <utility>

#include "rules/errors.h"
#include "rules/lexer.h"
#include "rules/rule.h"

namespace dtensor_rules {
namespace {

constexpr std::string_view kRuleForm = "A rule looks like x[m k], w[k n] -> sum[m n]; linear x, w.";
constexpr std::string_view kDimForm =
    "A dim is a factor such as m, or _, or ..., or a group such as (2 f).";
constexpr std::string_view kClauseForm =
    "The clauses are: linear a, b+c; once a; n = size(f); n += offset(f); plain a; keep a; "
    "zip; collective f.";

class Parser {
 public:
  explicit Parser(std::string_view source) : source_(source), tokens_(tokenize(source)) {}

  Rule parse() && {
    rule_.source = source_;
    do {
      add(rule_.operands, kMaxPatterns, "operands", peek().at) = operand();
    } while (accept(","));
    const bool operand_follows =
        peek().kind == Token::Kind::kWord && tokens_[next_ + 1].text == "[";
    expect("->", operand_follows ? "Put a comma between operands, and -> before the results."
                                 : kRuleForm);
    if (!at_end() && peek().text != ";") {
      do {
        add(rule_.results, kMaxPatterns, "results", peek().at) = result();
      } while (accept(","));
    }
    while (accept(";")) {
      if (!at_end() && peek().text != ";") {
        clause();
      }
    }
    if (!at_end()) {
      unexpected("a comma, a semicolon or the end of the rule", kRuleForm);
    }
    return std::move(rule_);
  }

 private:
  [[nodiscard]] const Token& peek() const { return tokens_[next_]; }
  [[nodiscard]] bool at_end() const { return peek().kind == Token::Kind::kEnd; }

  [[nodiscard]] bool at_clause() const {
    if (peek().kind != Token::Kind::kWord) {
      return false;
    }
    const Token& second = tokens_[next_ + 1];
    return second.kind == Token::Kind::kWord || second.text == "=" || second.text == "+=" ||
           (peek().text == "zip" && second.text != "[");
  }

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
    const Token& token = tokens_[next_++];
    return {std::string(token.text), token.at};
  }

  template <typename Item>
  Item& add(std::vector<Item>& items, size_t limit, std::string_view what, size_t at) const {
    if (items.size() == limit) {
      fail(at, concat("more than ", limit, " ", what), concat("The limit is ", limit, "."));
    }
    return items.emplace_back();
  }

  Pattern operand() {
    Pattern pattern;
    pattern.argument = name("the name of an argument", kRuleForm);
    dims(pattern);
    return pattern;
  }

  Pattern result() {
    Pattern pattern;
    pattern.argument.at = peek().at;
    for (const Combine combine :
         {Combine::kSum, Combine::kMean, Combine::kMax, Combine::kMin, Combine::kSame}) {
      if (pattern.combine == Combine::kUnstated && accept(to_string(combine))) {
        pattern.combine = combine;
      }
    }
    if (at_clause()) {
      unexpected("'['", "Put a semicolon before a clause, as in -> [m n]; once bias.");
    }
    if (peek().text == "avg") {
      unexpected("'['", "Write mean, which also weighs uneven shards rightly.");
    }
    if (peek().text != "[") {
      unexpected("'['",
                 "A result has no name: write [m n], or put one of sum, mean, max, min "
                 "and same in front.");
    }
    dims(pattern);
    return pattern;
  }

  void dims(Pattern& pattern) {
    expect("[", "Put the dims in square brackets, as in x[m k]; x[] has none.");
    while (!accept("]")) {
      dim(add(pattern.dims, kMaxDims, "dims", peek().at));
      accept(",");
    }
  }

  void dim(Dim& dim) {
    dim.at = peek().at;
    if (accept("(")) {
      do {
        Part& part = add(dim.parts, kMaxDims, "parts in a group", peek().at);
        part =
            peek().kind == Token::Kind::kInteger ? constant() : atom("a factor, a number or ')'");
        accept(",");
      } while (!accept(")"));
    } else if (peek().kind == Token::Kind::kInteger) {
      fail(dim.at, "a number is not a dim", "Write _ for a dim that stays whole, or a factor.");
    } else if (!accept(kEllipsis)) {
      dim.parts.push_back(atom("a dim or ']'"));
      if (accept("@")) {
        dim.index_argument = name("the name of an int argument", "Write v@dim.");
      }
    }
  }

  Part constant() {
    const Token& token = tokens_[next_++];
    Part part{.at = token.at};
    std::from_chars(token.text.begin(), token.text.end(), part.constant);
    if (part.constant < 1 || part.constant > kMaxConstant) {
      fail(token.at, "this number is out of range", concat("Use 1 to ", kMaxConstant, "."));
    }
    return part;
  }

  Part atom(std::string_view wanted) {
    const Name word = name(wanted, kDimForm);
    if (word.text == "_") {
      return {.at = word.at};
    }
    if (word.text.starts_with('_')) {
      fail(word.at, concat(word.text, " is neither a factor nor _"),
           "Start a factor with a letter, and put a space after each _.");
    }
    if (rule_.find_factor(word.text) == kNoFactor) {
      add(rule_.factors, kMaxFactors, "factors", word.at) = word.text;
    }
    return {.factor = rule_.find_factor(word.text), .at = word.at};
  }

  // What follows the first word decides, so that an argument may be called `zip` or `once`.
  void clause() {
    const Name word = name("a clause", kClauseForm);
    if (accept("=")) {
      rule_.sizes.push_back({word, factor_of("size", concat("Write ", word.text, " = size(f)."))});
    } else if (accept("+=")) {
      rule_.offsets.push_back(
          {word, factor_of("offset", concat("Write ", word.text, " += offset(f)."))});
    } else if (word.text == "linear") {
      do {
        names(rule_.linear.emplace_back(), "+");
      } while (accept(","));
    } else if (word.text == "once") {
      names(rule_.once, ",");
    } else if (word.text == "plain") {
      names(rule_.plain, ",");
    } else if (word.text == "keep") {
      names(rule_.keep, ",");
    } else if (word.text == "collective") {
      names(rule_.collective, ",", /*factors=*/true);
    } else if (word.text == "zip") {
      rule_.zip = true;
    } else {
      fail(word.at, concat("unknown clause ", word.text), kClauseForm);
    }
  }

  Name factor_of(std::string_view function, std::string_view fix) {
    expect(function, fix);
    expect("(", fix);
    Name factor = name("a factor", fix);
    expect(")", fix);
    return factor;
  }

  void names(std::vector<Name>& list, std::string_view separator, bool factors = false) {
    do {
      const size_t at = peek().at;
      Name item = factors && accept(kEllipsis)
                      ? Name{std::string(kEllipsis), at}
                      : name(factors ? "a factor" : "the name of an argument", kClauseForm);
      if (contains(list, item.text)) {
        fail(at, concat(item.text, " is listed twice"), "Remove one of them.");
      }
      add(list, kMaxPatterns, "names", at) = std::move(item);
    } while (accept(separator));
  }

  std::string_view source_;
  std::vector<Token> tokens_;
  size_t next_ = 0;
  Rule rule_;
};

}  // namespace

Rule parse_rule(std::string_view text) {
  if (text.size() > kMaxRuleBytes) {
    throw RuleError(concat("the rule is ", text.size(), " bytes long, and the limit is ",
                           kMaxRuleBytes, ". Leave out tensors that are always replicated."));
  }
  Rule rule = Parser(text).parse();
  validate(rule);
  return rule;
}

}  // namespace dtensor_rules
