// Converts between Size and Python's int or torch.SymInt.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <utility>

#include "rules/size.h"

namespace dtensor_rules {

class PythonSymbol final : public Symbol {
 public:
  explicit PythonSymbol(pybind11::object value) : value_(std::move(value)) {}

  static pybind11::object to_python(const Size& size) {
    const auto* symbol = static_cast<const PythonSymbol*>(size.symbol());
    return symbol != nullptr ? symbol->value_ : pybind11::int_(size.pin());
  }

  static Size from_python(pybind11::handle value) {
    if (PyLong_Check(value.ptr())) {
      return value.cast<int64_t>();
    }
    return Size(
        std::make_shared<PythonSymbol>(pybind11::reinterpret_borrow<pybind11::object>(value)));
  }

  [[nodiscard]] Size apply(Operation operation, const Size& a, const Size& b) const override {
    // Each operation on a SymInt is slow and leaves a node in the graph.
    const bool scales = operation == Operation::kMultiply || operation == Operation::kDivide;
    const bool shifts = operation == Operation::kAdd || operation == Operation::kSubtract;
    if ((scales && is(b, 1)) || (shifts && is(b, 0))) {
      return a;
    }
    if ((operation == Operation::kMultiply && is(a, 1)) ||
        (operation == Operation::kAdd && is(a, 0))) {
      return b;
    }
    if (operation == Operation::kModulo && is(b, 1)) {
      return 0;
    }
    return from_python(helper("apply")(static_cast<int>(operation), to_python(a), to_python(b)));
  }

  [[nodiscard]] bool holds(Relation relation, const Size& a, const Size& b) const override {
    return helper("compare")(static_cast<int>(relation), to_python(a), to_python(b)).cast<bool>();
  }

  [[nodiscard]] std::optional<int64_t> example() const override {
    const pybind11::object example = helper("example")(value_);
    return example.is_none() ? std::nullopt : std::optional(example.cast<int64_t>());
  }

  [[nodiscard]] int64_t pin() const override { return value_.attr("__int__")().cast<int64_t>(); }

 private:
  static bool is(const Size& size, int64_t value) {
    return size.symbol() == nullptr && size.pin() == value;
  }

  static pybind11::object helper(const char* name) {
    return pybind11::module_::import("dtensor_rules._compat.symbols").attr(name);
  }

  pybind11::object value_;
};

}  // namespace dtensor_rules

template <>
struct pybind11::detail::type_caster<dtensor_rules::Size> {
  PYBIND11_TYPE_CASTER(dtensor_rules::Size, const_name("int"));

  bool load(handle source, bool /*convert*/) {
    if (!PyLong_Check(source.ptr()) && !hasattr(source, "node")) {
      return false;
    }
    value = dtensor_rules::PythonSymbol::from_python(source);
    return true;
  }

  static handle cast(const dtensor_rules::Size& size, return_value_policy /*policy*/,
                     handle /*parent*/) {
    return dtensor_rules::PythonSymbol::to_python(size).release();
  }
};
