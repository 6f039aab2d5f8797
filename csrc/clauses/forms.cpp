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

std::string join_names(const std::vector<Name>& names, std::string_view separator) {
  return join(names, separator, [](const Name& name) { return name.text; });
}

bool contains(const std::vector<Name>& names, std::string_view text) {
  return std::ranges::find(names, text, &Name::text) != names.end();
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

void IntegerClause::parse(Cursor& cursor) {
  Mention argument{role_, cursor.name("the name of an int argument", "Start the clause with one.")};
  if (cursor.accept("[")) {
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
  cursor.expect(")", fix);
  arguments_.push_back(std::move(argument));
}

std::string IntegerClause::print() const {
  return join(arguments_, "; ", [&](const Mention& argument) {
    return concat(argument.label(), " ", mark_, " ", word_, "(", argument.factor.text, ")");
  });
}

void IntegerClause::constrain(const Rule& rule, const Call& call, Problem& problem) const {
  for (const Mention& argument : arguments_) {
    Factor& factor = problem.factors[rule.find_factor(argument.factor.text)];
    const auto value = call.integers.find(argument.label());
    if (call.zipped) {
      close(factor.whole_because, "under zip, ", argument.label(), " serves all the tensors");
    } else if (value == call.integers.end() || !(value->second > -1)) {
      close(factor.whole_because, argument.label(), " holds no ", word_, " to adjust for ",
            factor.name);
    }
  }
}

}  // namespace dtensor_rules
