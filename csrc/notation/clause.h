// What the notation knows of a clause. The clauses themselves are in csrc/clauses.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "notation/cursor.h"

namespace dtensor_rules {

struct Rule;
struct Call;
struct Problem;
class Builder;

// An argument or a factor that a clause names.
struct Mention {
  enum class Role : uint8_t {
    kOperand,        // a tensor argument that has a pattern
    kTensor,         // any tensor argument
    kSize,           // an int argument that holds the size of `factor`, so the plan depends on it
    kInteger,        // an int argument that concerns `factor`, and has no say in the plan
    kFlag,           // a bool argument that the plan depends on
    kFactor,         // a factor
    kSettledFactor,  // a factor, or `...`, that a result may lack without saying how it combines
  };

  Role role = Role::kOperand;
  Name name;
  std::optional<int> element = std::nullopt;  // of a list of ints
  Name factor = {};
  Name of = {};                  // the operand whose part of `factor` is meant, halo included
  std::string_view clause = {};  // the parser fills this in

  // `groups`, or `shape[0]`.
  [[nodiscard]] std::string label() const {
    return element ? concat(name.text, "[", *element, "]") : name.text;
  }
};

// All the clauses of one kind in a rule. The methods stand in the order in which they are called.
class Clause {
 public:
  Clause() = default;
  Clause(const Clause&) = delete;
  Clause(Clause&&) = delete;
  Clause& operator=(const Clause&) = delete;
  Clause& operator=(Clause&&) = delete;
  virtual ~Clause() = default;

  // Reads one clause, from its first token. A rule that repeats the kind calls this again.
  virtual void parse(Cursor& cursor) = 0;
  // The canonical text, without the semicolon in front.
  [[nodiscard]] virtual std::string print() const = 0;
  [[nodiscard]] virtual std::vector<Mention> mentions() const { return {}; }
  // Throws RuleError for faults that the mentions do not show.
  virtual void validate(const Rule& /*rule*/) const {}
  // Amends what is known of a call, before its sizes are bound.
  virtual void prepare(Call& /*call*/) const {}
  // Narrows or widens the planner's choices.
  virtual void constrain(const Rule& /*rule*/, const Call& /*call*/, Problem& /*problem*/) const {}
  // Adds steps to one rank's program.
  virtual void lower(Builder& /*builder*/) const {}
};

// A row of the table of clauses.
struct ClauseKind {
  std::string_view word;
  std::string_view mark;  // empty for `word ...`, or as in `argument mark word(...)`
  std::string_view form;  // an example, for error messages
  std::unique_ptr<Clause> (*make)();
};

}  // namespace dtensor_rules
