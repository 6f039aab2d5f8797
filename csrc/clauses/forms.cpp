#include "clauses/forms.h"

#include <algorithm>
#include <charconv>
#include <utility>

namespace dtensor_rules {

void parse_names(Cursor& cursor, std::vector<Name>& names, std::string_view separator,
                 Mention::Role role, std::string_view fix) {
  const bool factors = role == Mention::Role::kSettledFactor;
  do {
    const size_t at = cursor.peek().at;
    Name name = factors && cursor.accept(kEllipsis)
                    ? Name{std::string(kEllipsis), at}
                    : cursor.name(factors ? "a factor" : "the name of an argument", fix);
    if (contains(names, name.text)) {
      cursor.fail(at, concat(name.text, " is listed twice"), "Remove one of them.");
    }
    cursor.add(names, kMaxPatterns, "names", at) = std::move(name);
  } while (cursor.accept(separator));
}

int64_t parse_count(Cursor& cursor, std::string_view wanted, std::string_view fix) {
  const Token& token = cursor.peek();
  if (token.kind != Token::Kind::kInteger) {
    cursor.unexpected(wanted, fix);
  }
  int64_t count = -1;
  std::from_chars(token.text.begin(), token.text.end(), count);
  if (count < 0 || count > kMaxConstant) {
    cursor.fail(token.at, "this number is out of range", concat("Use 0 to ", kMaxConstant, "."));
  }
  cursor.take();
  return count;
}

std::string join_names(const std::vector<Name>& names, std::string_view separator) {
  return join(names, separator, [](const Name& name) { return name.text; });
}

bool contains(const std::vector<Name>& names, std::string_view text) {
  return std::ranges::find(names, text, &Name::text) != names.end();
}

void require_in_operand(const Rule& rule, const Name& factor, const Name& operand) {
  if (!rule.find_operand(operand.text)->has(rule.find_factor(factor.text))) {
    rule.fail(operand.at, concat(operand.text, " lacks the factor ", factor.text),
              concat("Name an operand that has ", factor.text, " among its dims."));
  }
}

void refuse_beside(const Rule& rule, const Name& factor, std::string_view word,
                   std::string_view other_word) {
  for (const Mention& other : rule.mentions) {
    if (other.clause == other_word && other.name.text == factor.text) {
      rule.fail(factor.at, concat(factor.text, " stands in both ", word, " and ", other_word),
                "Remove one of the two.");
    }
  }
}

void ListClause::parse(Cursor& cursor) {
  word_ = cursor.take().text;
  parse_names(cursor, names_, ",", role_, concat("Write ", word_, " a, or ", word_, " a, b."));
}

std::vector<Mention> ListClause::mentions() const {
  std::vector<Mention> found;
  found.reserve(names_.size());
  for (const Name& name : names_) {
    found.push_back({role_, name});
  }
  return found;
}

void ArgumentClause::parse(Cursor& cursor) {
  const bool is_int = role_ != Mention::Role::kTensor;
  Mention argument{role_,
                   cursor.name(is_int ? "the name of an int argument" : "the name of a tensor",
                               "Start the clause with one.")};
  if (is_int && cursor.accept("[")) {
    const int sign = cursor.accept("-") ? -1 : 1;
    const Token& token = cursor.peek();
    int element = 0;
    if (token.kind != Token::Kind::kInteger ||
        std::from_chars(token.text.begin(), token.text.end(), element).ec != std::errc()) {
      cursor.unexpected("an index", concat("Write ", argument.name.text, "[0]."));
    }
    cursor.take();
    cursor.expect("]", concat("Write ", argument.name.text, "[0]."));
    argument.element = sign * element;
  }
  const std::string fix = concat("Write ", argument.label(), " ", mark_, " ", word_, "(f).");
  cursor.expect(mark_, fix);
  cursor.expect(word_, fix);
  cursor.expect("(", fix);
  argument.factor = cursor.name("a factor", fix);
  if (cursor.accept("of")) {
    argument.of = cursor.name("the name of an operand", fix);
  }
  cursor.expect(")", fix);
  arguments_.push_back(std::move(argument));
}

std::string ArgumentClause::text_of(const Mention& argument) const {
  return concat(argument.label(), " ", mark_, " ", word_, "(", argument.factor.text,
                argument.of.text.empty() ? "" : " of " + argument.of.text, ")");
}

std::string ArgumentClause::print() const {
  return join(arguments_, "; ", [&](const Mention& argument) { return text_of(argument); });
}

void ArgumentClause::validate(const Rule& rule) const {
  for (const Mention& argument : arguments_) {
    if (!argument.of.text.empty()) {
      require_in_operand(rule, argument.factor, argument.of);
    }
  }
}

void IntegerClause::constrain(const Rule& rule, const Call& call, Problem& problem) const {
  for (const Mention& argument : arguments()) {
    Factor& factor = problem.factors[rule.find_factor(argument.factor.text)];
    const auto value = call.integers.find(argument.label());
    if (call.zipped) {
      close(factor.whole_because, "under zip, ", argument.label(), " serves all the tensors");
    } else if (value == call.integers.end() || !(value->second > -1)) {
      close(factor.whole_because, argument.label(), " holds no ", word(), " to adjust for ",
            factor.name);
    }
  }
}

void PositionClause::validate(const Rule& rule) const {
  ArgumentClause::validate(rule);
  for (const Mention& argument : arguments()) {
    for (const Mention& other : rule.mentions) {
      const bool rewrites = other.role != Mention::Role::kFactor && !other.factor.text.empty() &&
                            other.clause != "halo";
      if (rewrites && other.name.text == argument.name.text && other.name.at != argument.name.at) {
        rule.fail(std::max(argument.name.at, other.name.at),
                  concat(argument.name.text, " already has a meaning in this rule"),
                  "Name it in one clause. A tensor with two uses needs an argument for each.");
      }
    }
  }
}

void PositionClause::constrain(const Rule& rule, const Call& call, Problem& problem) const {
  for (const Mention& argument : arguments()) {
    Factor& factor = problem.factors[rule.find_factor(argument.factor.text)];
    factor.contiguous = true;
    if (call.zipped) {
      close(factor.whole_because, "under zip, no ", word(), " are adjusted");
    }
    for (Operand& operand : problem.operands) {
      const TensorArgument& tensor = *operand.tensor;
      if (tensor.name != argument.name.text) {
        continue;
      }
      if (tensor.floating) {
        throw ShardingError(concat(tensor.label(), " holds floats, but the rule says ",
                                   text_of(argument), ". Pass a tensor of integers."));
      }
      if (tensor.mutated()) {
        close(factor.whole_because, tensor.label(), " is mutated, and holds positions along it");
      }
    }
  }
}

void PositionClause::rebase(Builder& builder, const Mention& argument, Rebase step) {
  const std::optional<FactorShare> share = builder.split_share(argument);
  const std::vector<TensorArgument>& tensors = builder.plan->call().tensors;
  for (size_t i = 0; share && i < tensors.size(); ++i) {
    if (tensors[i].name == argument.name.text) {
      step.operand = i;
      step.label = tensors[i].label();
      step.share = *share;
      builder.before_call.emplace_back(step);
      builder.substituted.insert(tensors[i].name);
    }
  }
}

}  // namespace dtensor_rules
