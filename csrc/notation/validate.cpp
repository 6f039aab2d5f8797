#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "notation/errors.h"
#include "notation/rule.h"

namespace dtensor_rules {
namespace {

using Role = Mention::Role;

bool is_between_ellipses(const Pattern& pattern, size_t position) {
  const auto dim = pattern.dims.begin() + static_cast<ptrdiff_t>(position);
  return std::any_of(pattern.dims.begin(), dim, std::mem_fn(&Dim::is_ellipsis)) &&
         std::any_of(dim, pattern.dims.end(), std::mem_fn(&Dim::is_ellipsis));
}

// How many `...` each pattern that has any must have.
size_t ellipses_of(const Rule& rule) {
  size_t count = 0;
  for (const Pattern& operand : rule.operands) {
    const auto indexed = operand.indexed_dim();
    if (indexed && is_between_ellipses(operand, *indexed)) {
      return 2;
    }
    count = operand.ellipses() > 0 ? 1 : count;
  }
  return count;
}

void check_dims(const Rule& rule, const Pattern& pattern, size_t ellipses) {
  size_t seen = 0;
  const auto indexed = pattern.indexed_dim();
  for (size_t i = 0; i < pattern.dims.size(); ++i) {
    const Dim& dim = pattern.dims[i];
    if (dim.index_argument && i != indexed) {
      rule.fail(dim.at, "a tensor has room for one @",
                "For several dim arguments, pass a function that returns the rule.");
    }
    if (dim.index_argument && pattern.ellipses() == 2 && !is_between_ellipses(pattern, i)) {
      rule.fail(dim.at, "the dim with @ belongs between the two ...", "Write [... v@dim ...].");
    }
    if (!dim.is_ellipsis()) {
      continue;
    }
    if (ellipses == 0) {
      rule.fail(dim.at, "no operand has ..., so it stands for nothing here",
                "Put ... in an operand, or write the result's dims out.");
    }
    if (++seen > ellipses) {
      rule.fail(dim.at, "it is unclear which dims belong to this ...",
                "Use one ..., or two around a dim that an operand places: x[... v@dim ...].");
    }
    if (pattern.ellipses() < ellipses) {
      rule.fail(dim.at, "the rule has two ..., and it is unclear which this one is",
                "Repeat both in order, as in [... v ...] or [... ...].");
    }
  }
}

void check_result(const Rule& rule, size_t index, size_t ellipses) {
  const Pattern& result = rule.results[index];
  for (const Dim& dim : result.dims) {
    for (const Part& part : dim.parts) {
      if (part.factor == kNoFactor) {
        continue;
      }
      const std::string& name = rule.factors[part.factor];
      if (std::ranges::none_of(rule.operands, [&](const auto& p) { return p.has(part.factor); }) &&
          std::ranges::none_of(rule.mentions, [&](const Mention& mention) {
            return mention.role == Role::kSize && mention.factor.text == name;
          })) {
        rule.fail(
            part.at, concat("result ", index, " has the factor ", name, ", but no operand does"),
            concat("Check the spelling. Write _ for a size that the kernel picks, or bind it to "
                   "an int argument: count = size(",
                   name, ")."));
      }
    }
  }
  if (result.combine == Combine::kLast && !rule.says("carry")) {
    rule.fail(result.argument.at, concat("result ", index, " is the last value of no state"),
              "Name the state and the factor, as in ; carry state along s.");
  }
  if (result.combine != Combine::kUnstated) {
    return;
  }
  const auto lacks = [&](std::string_view what, std::string_view name) {
    if (std::ranges::none_of(rule.mentions, [&](const Mention& mention) {
          return mention.role == Role::kSettledFactor && mention.name.text == name;
        })) {
      rule.fail(
          result.argument.at,
          concat("result ", index, " lacks ", what, name, ", so it must say how ranks combine it"),
          concat("Write sum", to_string(rule, result), " (or mean, max, min, same), or keep ", name,
                 " whole by writing _ for it."));
    }
  };
  for (int factor = 0; std::cmp_less(factor, rule.factors.size()); ++factor) {
    if (!result.has(factor)) {
      lacks("the factor ", rule.factors[factor]);
    }
  }
  if (result.ellipses() < ellipses) {
    lacks("", kEllipsis);
  }
}

void require_operand(const Rule& rule, const Name& name, std::string_view clause) {
  if (rule.find_operand(name.text) == nullptr) {
    rule.fail(name.at, concat(clause, " names ", name.text, ", which is not an operand"),
              concat("Check the spelling, or add ", name.text, "[...] before the arrow."));
  }
}

void require_factor(const Rule& rule, const Name& name) {
  if (rule.find_factor(name.text) == kNoFactor) {
    rule.fail(name.at, concat(name.text, " is not a factor of this rule"),
              "Name a factor that stands in the dims of an operand or a result.");
  }
}

// An argument is a tensor, or the index of a dim, or a size, or an offset: never two of these.
void check_roles(const Rule& rule) {
  std::set<std::string> taken;
  const auto claim = [&](const Name& name) {
    if (!taken.insert(name.text).second) {
      rule.fail(name.at, concat(name.text, " already has a meaning in this rule"),
                "Mention it once: as an operand, after @, or in one size or offset clause.");
    }
  };
  std::set<std::string_view> indices;
  for (const Pattern& operand : rule.operands) {
    claim(operand.argument);
  }
  for (const auto* patterns : {&rule.operands, &rule.results}) {
    for (const Pattern& pattern : *patterns) {
      for (const Dim& dim : pattern.dims) {
        if (dim.index_argument && indices.insert(dim.index_argument->text).second) {
          claim(*dim.index_argument);
        }
      }
    }
  }
  std::set<std::string_view> lists;
  for (const Mention& mention : rule.mentions) {
    if (mention.role == Role::kFlag) {
      claim(mention.name);
    }
    if (mention.role == Role::kSize || mention.role == Role::kInteger) {
      if (mention.element && lists.insert(mention.name.text).second) {
        claim(mention.name);
      }
      claim({mention.label(), mention.name.at});
    }
    if (!mention.factor.text.empty()) {
      require_factor(rule, mention.factor);
    }
  }
}

// The factor that `dim` reveals, as the only part whose size is unknown.
int revealed_by(const Dim& dim, const std::vector<bool>& known) {
  const auto is_unknown = [&](const Part& part) {
    return part.factor == kNoFactor ? part.constant == 0 : !known[part.factor];
  };
  return std::ranges::count_if(dim.parts, is_unknown) == 1
             ? std::ranges::find_if(dim.parts, is_unknown)->factor
             : kNoFactor;
}

}  // namespace

void validate(const Rule& rule) {
  check_roles(rule);
  const size_t ellipses = ellipses_of(rule);
  for (const auto* patterns : {&rule.operands, &rule.results}) {
    for (const Pattern& pattern : *patterns) {
      check_dims(rule, pattern, ellipses);
    }
  }
  for (const Mention& mention : rule.mentions) {
    if (mention.role == Role::kSettledFactor && (mention.name.text != kEllipsis || ellipses == 0)) {
      require_factor(rule, mention.name);
    }
  }
  for (size_t i = 0; i < rule.results.size(); ++i) {
    check_result(rule, i, ellipses);
  }
  for (const Mention& mention : rule.mentions) {
    if (mention.role == Role::kOperand) {
      require_operand(rule, mention.name, mention.clause);
    }
    if (!mention.of.text.empty()) {
      require_operand(rule, mention.of, mention.clause);
    }
  }
  for (const auto& clause : rule.clauses) {
    clause->validate(rule);
  }
}

void require_known_sizes(const Rule& rule) {
  std::vector<bool> known(rule.factors.size());
  for (const Mention& mention : rule.mentions) {
    if (mention.role == Role::kSize) {
      known[rule.find_factor(mention.factor.text)] = true;
    }
  }
  std::vector<const Dim*> dims;
  for (const Pattern& operand : rule.operands) {
    for (const Dim& dim : operand.dims) {
      dims.push_back(&dim);
    }
  }
  for (bool progress = true; progress;) {
    progress = false;
    for (const Dim* dim : dims) {
      if (const int factor = revealed_by(*dim, known); factor != kNoFactor) {
        known[factor] = true;
        progress = true;
      }
    }
  }
  for (const Dim* dim : dims) {
    for (const Part& part : dim->parts) {
      if (part.factor != kNoFactor && !known[part.factor]) {
        const std::string& name = rule.factors[part.factor];
        rule.fail(part.at, concat("nothing tells the size of ", name),
                  concat("Give the size of a block, as in (", name,
                         " 32), or bind it to an int argument: groups = size(", name, ")."));
      }
    }
  }
}

}  // namespace dtensor_rules
