#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <ostream>
#include <utility>
#include <vector>

namespace dtensor_rules {

class Size;

// A size that torch.compile leaves open. Each answer that it gives becomes a guard of the compiled
// graph, so a plan made from those answers is right for every size that passes the guards.
class Symbol {
 public:
  enum class Operation : uint8_t { kAdd, kSubtract, kMultiply, kDivide, kModulo, kMin, kMax };
  enum class Relation : uint8_t { kEqual, kUnequal, kGreater };

  Symbol() = default;
  Symbol(const Symbol&) = delete;
  Symbol(Symbol&&) = delete;
  Symbol& operator=(const Symbol&) = delete;
  Symbol& operator=(Symbol&&) = delete;
  virtual ~Symbol() = default;

  [[nodiscard]] virtual Size apply(Operation operation, const Size& a, const Size& b) const = 0;
  // False also when the answer depends on data.
  [[nodiscard]] virtual bool holds(Relation relation, const Size& a, const Size& b) const = 0;
  // The value in the call being traced, without a guard.
  [[nodiscard]] virtual std::optional<int64_t> example() const = 0;
  // The value, with a guard that it never changes.
  [[nodiscard]] virtual int64_t pin() const = 0;
};

// An integer, or a Symbol. A comparison is true when it is known to hold: for a size that depends
// on data, both `==` and `!=` are false.
class Size {
 public:
  Size(int64_t value = 0) : value_(value) {}  // NOLINT(google-explicit-constructor)
  explicit Size(std::shared_ptr<const Symbol> symbol) : symbol_(std::move(symbol)) {}

  [[nodiscard]] const Symbol* symbol() const { return symbol_.get(); }
  [[nodiscard]] int64_t pin() const { return symbol_ ? symbol_->pin() : value_; }
  [[nodiscard]] std::optional<int64_t> example() const {
    return symbol_ ? symbol_->example() : value_;
  }

  // The size that costs are reckoned with. Ranks may compile at different examples of a symbol and
  // must still agree on the plan, so the example has no say.
  [[nodiscard]] double weight() const {
    constexpr double kSymbolWeight = 1024;
    return symbol_ ? kSymbolWeight : static_cast<double>(value_);
  }

  friend Size operator+(const Size& a, const Size& b) {
    return combine(Symbol::Operation::kAdd, a, b, [](int64_t x, int64_t y) { return x + y; });
  }
  friend Size operator-(const Size& a, const Size& b) {
    return combine(Symbol::Operation::kSubtract, a, b, [](int64_t x, int64_t y) { return x - y; });
  }
  // Saturates, since the numbers in a rule may multiply to more than any tensor holds.
  friend Size operator*(const Size& a, const Size& b) {
    return combine(Symbol::Operation::kMultiply, a, b, [](int64_t x, int64_t y) {
      int64_t product = 0;
      return __builtin_mul_overflow(x, y, &product) ? std::numeric_limits<int64_t>::max() : product;
    });
  }
  friend Size operator/(const Size& a, const Size& b) {
    return combine(Symbol::Operation::kDivide, a, b, [](int64_t x, int64_t y) { return x / y; });
  }
  friend Size operator%(const Size& a, const Size& b) {
    return combine(Symbol::Operation::kModulo, a, b, [](int64_t x, int64_t y) { return x % y; });
  }
  friend Size min(const Size& a, const Size& b) {
    return combine(Symbol::Operation::kMin, a, b,
                   [](int64_t x, int64_t y) { return std::min(x, y); });
  }
  friend Size max(const Size& a, const Size& b) {
    return combine(Symbol::Operation::kMax, a, b,
                   [](int64_t x, int64_t y) { return std::max(x, y); });
  }

  friend bool operator==(const Size& a, const Size& b) {
    return compare(Symbol::Relation::kEqual, a, b, a.value_ == b.value_);
  }
  friend bool operator!=(const Size& a, const Size& b) {
    return compare(Symbol::Relation::kUnequal, a, b, a.value_ != b.value_);
  }
  friend bool operator>(const Size& a, const Size& b) {
    return compare(Symbol::Relation::kGreater, a, b, a.value_ > b.value_);
  }

  friend std::ostream& operator<<(std::ostream& out, const Size& size) {
    const auto example = size.example();
    return example ? out << *example : out << "?";
  }

 private:
  static const Symbol* either_symbol(const Size& a, const Size& b) {
    return a.symbol_ ? a.symbol() : b.symbol();
  }

  template <typename Function>
  static Size combine(Symbol::Operation operation, const Size& a, const Size& b, Function plain) {
    const Symbol* symbol = either_symbol(a, b);
    return symbol != nullptr ? symbol->apply(operation, a, b) : Size(plain(a.value_, b.value_));
  }

  static bool compare(Symbol::Relation relation, const Size& a, const Size& b, bool plain) {
    const Symbol* symbol = either_symbol(a, b);
    return symbol != nullptr ? symbol->holds(relation, a, b) : plain;
  }

  int64_t value_ = 0;
  std::shared_ptr<const Symbol> symbol_;
};

using Shape = std::vector<Size>;

inline Size ceil_div(const Size& size, int64_t parts) {
  return (size + (parts - 1)) / parts;
}

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << "(";
  for (size_t i = 0; i < shape.size(); ++i) {
    out << (i == 0 ? "" : ", ") << shape[i];
  }
  return out << (shape.size() == 1 ? ",)" : ")");
}

}  // namespace dtensor_rules
