// `collective v`: where the factor is split, the collective function runs in place of the kernel.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class CollectiveClause final : public ListClause {
 public:
  CollectiveClause() : ListClause(Mention::Role::kSettledFactor) {}

  void constrain(const Rule& /*rule*/, const Call& call, Problem& problem) const override {
    for (Factor& factor : problem.factors) {
      if (lists_factor(factor)) {
        factor.collective = true;
        factor.contiguous = true;
        if (call.zipped) {
          close(factor.whole_because, "under zip, no collective factor is split");
        }
      }
    }
  }

  void lower(Builder& builder) const override {
    builder.call.collective_dims = builder.plan->splitting_mesh_dims(/*collective_only=*/true);
  }
};

}  // namespace

std::unique_ptr<Clause> make_collective_clause() {
  return std::make_unique<CollectiveClause>();
}

}  // namespace dtensor_rules
