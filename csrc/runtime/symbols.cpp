#include "runtime/symbols.h"

#include <utility>

#include "runtime/host.h"

namespace dtensor_rules {
namespace {

class TorchSymbol final : public Symbol {
 public:
  explicit TorchSymbol(c10::SymInt value) : value_(std::move(value)) {}

  [[nodiscard]] const c10::SymInt& value() const { return value_; }

  [[nodiscard]] Size apply(Operation operation, const Size& a, const Size& b) const override {
    // Each operation on a SymInt is slow and leaves a node in the graph, so idle ones are left out.
    const c10::SymInt x = to_symint(a);
    const c10::SymInt y = to_symint(b);
    switch (operation) {
      case Operation::kAdd:
        return is(a, 0) ? b : is(b, 0) ? a : to_size(x + y);
      case Operation::kSubtract:
        return is(b, 0) ? a : to_size(x - y);
      case Operation::kMultiply:
        return is(a, 1) ? b : is(b, 1) ? a : to_size(x * y);
      case Operation::kDivide:
        return is(b, 1) ? a : to_size(x / y);
      case Operation::kModulo:
        return is(b, 1) ? 0 : to_size(x % y);
      case Operation::kMin:
        return to_size(x.min(y));
      default:
        return to_size(x.max(y));
    }
  }

  [[nodiscard]] bool holds(Relation relation, const Size& a, const Size& b) const override {
    const c10::SymInt x = to_symint(a);
    const c10::SymInt y = to_symint(b);
    return TORCH_GUARD_OR_FALSE(relation == Relation::kEqual     ? x.sym_eq(y)
                                : relation == Relation::kUnequal ? x.sym_ne(y)
                                                                 : x.sym_gt(y));
  }

  [[nodiscard]] std::optional<int64_t> example() const override { return host->example(value_); }
  [[nodiscard]] int64_t pin() const override { return value_.guard_int(__FILE__, __LINE__); }

 private:
  static bool is(const Size& size, int64_t value) {
    return size.symbol() == nullptr && size.pin() == value;
  }

  c10::SymInt value_;
};

}  // namespace

Size to_size(const c10::SymInt& size) {
  const std::optional<int64_t> value = size.maybe_as_int();
  return value ? Size(*value) : Size(std::make_shared<TorchSymbol>(size));
}

c10::SymInt to_symint(const Size& size) {
  const auto* symbol = static_cast<const TorchSymbol*>(size.symbol());
  return symbol != nullptr ? symbol->value() : c10::SymInt(size.pin());
}

Shape to_shape(c10::SymIntArrayRef sizes) {
  Shape shape;
  shape.reserve(sizes.size());
  for (const c10::SymInt& size : sizes) {
    shape.push_back(to_size(size));
  }
  return shape;
}

at::SymDimVector to_symints(const Shape& shape) {
  at::SymDimVector sizes;
  for (const Size& size : shape) {
    sizes.push_back(to_symint(size));
  }
  return sizes;
}

}  // namespace dtensor_rules
