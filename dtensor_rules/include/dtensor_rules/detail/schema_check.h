// Rejects, at compile time, the schemas that would abort the process when the library loads.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string_view>

namespace dtensor_rules::detail {

// Not constexpr, so reaching it stops the compiler, which prints the line of the call.
inline void bad_schema(const char* /*what_to_write*/) {}

constexpr bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  for (const std::string_view candidate : words) {
    if (word == candidate) {
      return true;
    }
  }
  return false;
}

constexpr bool is_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

constexpr size_t end_of_word(std::string_view text, size_t i) {
  while (i < text.size() && (is_letter(text[i]) || (text[i] >= '0' && text[i] <= '9'))) {
    ++i;
  }
  return i;
}

constexpr void check_type(std::string_view type) {
  if (type == "const") {
    bad_schema("a schema has no C++ types: write Tensor x, not const Tensor& x");
  } else if (is_one_of(type, {"at", "c10", "std", "torch"})) {
    bad_schema("a schema has no C++ types: write Tensor, Tensor?, Tensor[], str, not at::, std::");
  } else if (is_one_of(type, {"int64_t", "int32_t", "uint64_t", "size_t", "long", "unsigned"})) {
    bad_schema("a schema has no C++ types: write int, which the kernel takes as int64_t");
  } else if (type == "double") {
    bad_schema("a schema has no C++ types: write float, which the kernel takes as double");
  } else if (is_one_of(type, {"string", "string_view", "char"})) {
    bad_schema("a schema has no C++ types: write str");
  } else if (is_one_of(type, {"IntArrayRef", "SymIntArrayRef", "TensorList", "vector"})) {
    bad_schema("a schema has no C++ types: write a list as int[], SymInt[] or Tensor[]");
  } else if (is_one_of(type, {"optional", "Optional"})) {
    bad_schema("a schema has no C++ types: write an optional as Tensor? or int?");
  } else if (is_one_of(type, {"void", "None"})) {
    bad_schema("a schema has no C++ types: write -> () for an op that returns nothing");
  } else if (!is_one_of(type, {"Tensor",     "int",       "SymInt",      "float",    "SymFloat",
                               "bool",       "SymBool",   "complex",     "str",      "Scalar",
                               "ScalarType", "Layout",    "Device",      "Stream",   "MemoryFormat",
                               "Generator",  "Storage",   "DeviceIndex", "QScheme",  "Dict",
                               "Any",        "__torch__", "Dimname",     "PyObject", "Future"})) {
    bad_schema("unknown type in the schema: write Tensor, int, SymInt, float, bool, str, Scalar");
  }
}

// Skips an alias annotation such as (a!) or (a -> *), a list default, or a string default.
constexpr size_t skip_to(std::string_view text, size_t i, char close) {
  for (++i; i < text.size() && text[i] != close; ++i) {
    i += text[i] == '\\' ? 1 : 0;
  }
  if (i >= text.size()) {
    bad_schema("a bracket or quote in the schema is not closed");
  }
  return i;
}

// Checks the types and the outline. The rest of the grammar is left to torch.
constexpr void check_schema(std::string_view text) {
  bool type_is_next = false;
  bool has_arrow = false;
  size_t start = text.find('(');
  for (size_t i = start; i < text.size(); ++i) {
    const char c = text[i];
    if (is_letter(c)) {
      const size_t end = end_of_word(text, i);
      const std::string_view word = text.substr(i, end - i);
      if (type_is_next) {
        check_type(word);
      } else if (is_one_of(word, {"true", "false", "nullopt"}) && text[start] == '=') {
        bad_schema("a schema has no C++ values: write a default as True, False or None");
      }
      type_is_next = false;
      i = end - 1;
    } else if (c == '&' || c == '<' || (c == '*' && !type_is_next)) {
      bad_schema("a schema has no C++ types: write Tensor x, or Tensor(a!) x if the op writes it");
    } else if (c == '"' || c == '\'') {
      i = skip_to(text, i, c);
    } else if (c == '[') {
      i = skip_to(text, i, ']');
    } else if (c == '(' && i != start && !type_is_next) {
      i = skip_to(text, i, ')');
    } else if (c == '(' || c == ',' || c == '=') {
      type_is_next = c != '=';
      start = i;
    } else if (text.substr(i, 2) == "->") {
      type_is_next = has_arrow = true;
      start = i++;
    }
  }
  if (!has_arrow) {
    bad_schema("write the whole schema, as in name(Tensor x) -> Tensor or name(Tensor x) -> ()");
  }
}

}  // namespace dtensor_rules::detail
