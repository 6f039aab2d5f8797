// `cu = bounds(s)`: the tensor holds positions along the factor. Each rank gets them relative to
// its part and clamped to it, so their number stays and some segments are empty.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class BoundsClause final : public PositionClause {
 public:
  BoundsClause() : PositionClause("bounds") {}

  void lower(Builder& builder) const override {
    for (const Mention& argument : arguments()) {
      rebase(builder, argument, {.clamps = true});
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_bounds_clause() {
  return std::make_unique<BoundsClause>();
}

}  // namespace dtensor_rules
