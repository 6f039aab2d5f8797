#pragma once

#include <string>
#include <vector>

namespace dtensor_rules::dispatch {

// A rule that an extension wrote beside its schema, through dtensor_rules/library.h.
struct DeclaredRule {
  std::string op;
  std::string rule;
  std::string source;
};

// Collects the rules of the ops that are defined now or later. `notify` runs when there are new
// ones, on the thread that defines the op and under the dispatcher's lock, so it must only
// schedule work. Call once.
void watch_declared_rules(void (*notify)());

// The rules collected since the last call.
std::vector<DeclaredRule> take_declared_rules();

}  // namespace dtensor_rules::dispatch
