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
// Reads an integer from 0 to kMaxConstant.
int64_t parse_count(Cursor& cursor, std::string_view wanted, std::string_view fix);
std::string join_names(const std::vector<Name>& names, std::string_view separator);
bool contains(const std::vector<Name>& names, std::string_view text);

// These throw RuleError.
void require_in_operand(const Rule& rule, const Name& factor, const Name& operand);
void refuse_beside(const Rule& rule, const Name& factor, std::string_view word,
                   std::string_view other_word);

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

// `argument mark word(factor)`, or `word(factor of operand)`. The argument may be an element of a
// list: `shape[0]`.
class ArgumentClause : public Clause {
 public:
  ArgumentClause(Mention::Role role, std::string_view mark, std::string_view word)
      : role_(role), mark_(mark), word_(word) {}

  void parse(Cursor& cursor) override;
  [[nodiscard]] std::string print() const override;
  [[nodiscard]] std::vector<Mention> mentions() const override { return arguments_; }
  void validate(const Rule& rule) const override;

 protected:
  [[nodiscard]] const std::vector<Mention>& arguments() const { return arguments_; }
  [[nodiscard]] std::string_view word() const { return word_; }
  [[nodiscard]] std::string text_of(const Mention& argument) const;

 private:
  Mention::Role role_;
  std::string_view mark_;
  std::string_view word_;
  std::vector<Mention> arguments_;
};

// The argument is an int.
class IntegerClause : public ArgumentClause {
 public:
  using ArgumentClause::ArgumentClause;

  // A factor stays whole if its argument cannot be adjusted.
  void constrain(const Rule& rule, const Call& call, Problem& problem) const override;
};

// The argument is a tensor of positions along the factor.
class PositionClause : public ArgumentClause {
 public:
  explicit PositionClause(std::string_view word)
      : ArgumentClause(Mention::Role::kTensor, "=", word) {}

  void validate(const Rule& rule) const override;
  void constrain(const Rule& rule, const Call& call, Problem& problem) const override;

 protected:
  // Adds `step` for each tensor of the argument, if the factor is split.
  static void rebase(Builder& builder, const Mention& argument, Rebase step);
};

}  // namespace dtensor_rules
