#pragma once

#include <span>

#include "notation/clause.h"

namespace dtensor_rules {

// Every clause, in the order in which a rule prints and applies them.
std::span<const ClauseKind> clause_table();

}  // namespace dtensor_rules
