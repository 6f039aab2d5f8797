#include "notation/errors.h"

#include <algorithm>

namespace dtensor_rules {
namespace {

constexpr size_t kContextBytes = 100;

bool continues_character(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U;
}

bool ends_line(char byte) {
  return byte == '\n' || byte == '\r';
}

}  // namespace

std::string point_at(std::string_view source, size_t at, std::string_view problem,
                     std::string_view fix) {
  at = std::min(at, source.size());
  size_t begin = at;
  while (begin > 0 && !ends_line(source[begin - 1]) &&
         (at - begin < kContextBytes || continues_character(source[begin]))) {
    --begin;
  }
  size_t end = at;
  while (end < source.size() && !ends_line(source[end]) &&
         (end - at < kContextBytes || continues_character(source[end]))) {
    ++end;
  }
  std::string line(source.substr(begin, end - begin));
  std::ranges::replace_if(
      line, [](char byte) { return static_cast<unsigned char>(byte) < ' ' || byte == '\x7f'; },
      ' ');
  const auto column = std::ranges::count_if(source.substr(begin, at - begin),
                                            [](char byte) { return !continues_character(byte); });
  return concat(problem, "\n    ", line, "\n    ", std::string(static_cast<size_t>(column), ' '),
                "^\n", fix);
}

}  // namespace dtensor_rules
