// The forms that several clauses share: they parse, print and list their mentions.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "program/program.h"

namespace dtensor_rules {

// Reads `a, b` or `a+b` onto the end of `names`. For factors, `...` is a name too.
void parse_names(Cursor& cursor, std::vector<Name>& names, std::string_view separator,
                 Mention::Role role, std::string_view fix);
std::string join_names(const std::vector<Name>& names, std::string_view separator);
bool contains(const std::vector<Name>& names, std::string_view text);

// `word`
class WordClause : public Clause {
 public:
  void parse(Cursor& cursor) override { word_ = cursor.take().text; }
  [[nodiscard]] std::string print() const override { return word_; }

 private:
  std::string word_;
};

// `word a, b`
class ListClause : public Clause {
 public:
  explicit ListClause(Mention::Role role) : role_(role) {}

  void parse(Cursor& cursor) override;
  [[nodiscard]] std::string print() const override {
    return word_ + " " + join_names(names_, ", ");
  }
  [[nodiscard]] std::vector<Mention> mentions() const override;

 protected:
  [[nodiscard]] const std::vector<Name>& names() const { return names_; }
  [[nodiscard]] bool lists(std::string_view name) const { return contains(names_, name); }
  // For a list of factors. `...` stands for each of its dims.
  [[nodiscard]] bool lists_factor(const Factor& factor) const {
    return lists(factor.name.starts_with(kEllipsis) ? kEllipsis : factor.name);
  }

 private:
  Mention::Role role_;
  std::string word_;
  std::vector<Name> names_;
};

// `argument mark word(factor)`, where the argument may be an element of a list: `shape[0]`.
class IntegerClause : public Clause {
 public:
  IntegerClause(Mention::Role role, std::string_view mark, std::string_view word)
      : role_(role), mark_(mark), word_(word) {}

  void parse(Cursor& cursor) override;
  [[nodiscard]] std::string print() const override;
  [[nodiscard]] std::vector<Mention> mentions() const override { return arguments_; }
  // A factor stays whole if its argument cannot be adjusted.
  void constrain(const Rule& rule, const Call& call, Problem& problem) const override;

 protected:
  [[nodiscard]] const std::vector<Mention>& arguments() const { return arguments_; }

 private:
  Mention::Role role_;
  std::string_view mark_;
  std::string_view word_;
  std::vector<Mention> arguments_;
};

}  // namespace dtensor_rules
