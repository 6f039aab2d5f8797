// Changes to an op that is already registered. They are defined in table.cpp.
#pragma once

#include <string>

namespace dtensor_rules::dispatch {

// Works out again which kernel serves each key. A CompositeExplicitAutograd kernel switches a
// catch-all off for other keys too, but torch updates only the backends' entries when one comes
// or goes.
void recompute_table(const std::string& name, const std::string& overload);

// Gives the op that `text` names this schema, which may differ from its own only in what the
// arguments alias or write.
void replace_schema(const std::string& text);

}  // namespace dtensor_rules::dispatch
