#pragma once

#include <string_view>

namespace dtensor_rules::detail {

// The dispatcher keeps a line of text with each schema that says where it was registered. The rule
// follows this mark in that line, so it needs no shared symbol and is there for whoever loads
// later. Compiled extensions hold the mark: it can never change.
inline constexpr std::string_view kRuleMark = ", with the dtensor_rules rule ";

}  // namespace dtensor_rules::detail
