#include <algorithm>
#include <charconv>
#include <utility>

#include "notation/rule.h"

namespace dtensor_rules {
namespace {

constexpr std::string_view kRuleForm = "A rule looks like x[m k], w[k n] -> sum[m n]; linear x, w.";
constexpr std::string_view kDimForm =
    "A dim is a factor such as m, or _, or ..., or a group such as (2 f).";

class Parser : Cursor {
 public:
  Parser(std::string_view source, std::span<const ClauseKind> table)
      : Cursor(source), table_(table), clauses_(table.size()) {
    rule_.source = source;
  }

  Rule parse() && {
    do {
      add(rule_.operands, kMaxPatterns, "operands", peek().at) = operand();
    } while (accept(","));
    const bool operand_follows = peek().kind == Token::Kind::kWord && peek(1).text == "[";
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
    for (size_t i = 0; i < table_.size(); ++i) {
      if (clauses_[i]) {
        for (Mention& mention : clauses_[i]->mentions()) {
          mention.clause = table_[i].word;
          rule_.mentions.push_back(std::move(mention));
        }
        rule_.clauses.push_back(std::move(clauses_[i]));
        rule_.clause_words.push_back(table_[i].word);
      }
    }
    return std::move(rule_);
  }

 private:
  [[nodiscard]] bool at_clause() const {
    const Token& second = peek(1);
    const auto starts = [&](const ClauseKind& kind) {
      return kind.mark.empty() ? peek().text == kind.word && second.text != "["
                               : second.text == kind.mark;
    };
    return peek().kind == Token::Kind::kWord &&
           (second.kind == Token::Kind::kWord || std::ranges::any_of(table_, starts));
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
    for (const Combine combine : {Combine::kSum, Combine::kMean, Combine::kMax, Combine::kMin,
                                  Combine::kSame, Combine::kLast}) {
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
    const Token& token = take();
    Part part{.at = token.at};
    std::from_chars(token.text.begin(), token.text.end(), part.constant);
    if (part.constant < 1 || part.constant > kMaxConstant) {
      fail(token.at, "this number is out of range", concat("Use 1 to ", kMaxConstant, "."));
    }
    return part;
  }

  Part atom(std::string_view wanted) {
    const Name word = name(wanted, kDimForm);
    if (const size_t dot = word.text.find('.'); dot != std::string::npos) {
      fail(word.at + dot, "unexpected character",
           "Write exactly three dots for any number of dims, and a space between two dims.");
    }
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

  // What follows the first word decides, so that an argument may have the name of a clause.
  void clause() {
    const size_t mark_at = peek(1).text == "[" ? (peek(2).text == "-" ? 5 : 4) : 1;
    const auto has_mark = [&](const ClauseKind& kind) {
      return !kind.mark.empty() && kind.mark == peek(mark_at).text;
    };
    const auto marked = std::ranges::find_if(table_, has_mark);
    auto kind = std::ranges::find_if(table_, [&](const ClauseKind& row) {
      return marked == table_.end() ? row.mark.empty() && row.word == peek().text
                                    : has_mark(row) && row.word == peek(mark_at + 1).text;
    });
    kind = kind == table_.end() ? marked : kind;
    if (kind == table_.end()) {
      const std::string forms = concat(
          "The clauses are: ", join(table_, "; ", [](const auto& row) { return row.form; }), ".");
      const Name word = name("a clause", forms);
      fail(word.at, concat("unknown clause ", word.text), forms);
    }
    std::unique_ptr<Clause>& clause = clauses_[kind - table_.begin()];
    if (!clause) {
      clause = kind->make();
    }
    clause->parse(*this);
  }

  std::span<const ClauseKind> table_;
  std::vector<std::unique_ptr<Clause>> clauses_;  // by row of the table
  Rule rule_;
};

}  // namespace

Rule parse_rule(std::string_view text, std::span<const ClauseKind> table) {
  if (text.size() > kMaxRuleBytes) {
    throw RuleError(concat("the rule is ", text.size(), " bytes long, and the limit is ",
                           kMaxRuleBytes, ". Leave out tensors that are always replicated."));
  }
  Rule rule = Parser(text, table).parse();
  validate(rule);
  return rule;
}

}  // namespace dtensor_rules
