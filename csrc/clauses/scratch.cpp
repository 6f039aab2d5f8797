// `scratch q, k`: the kernel may overwrite these, and nobody reads them afterwards.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class ScratchClause final : public ListClause {
 public:
  ScratchClause() : ListClause(Mention::Role::kTensor) {}

  void prepare(Call& call) const override {
    for (TensorArgument& tensor : call.tensors) {
      tensor.access = lists(tensor.name) ? Access::kScratch : tensor.access;
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_scratch_clause() {
  return std::make_unique<ScratchClause>();
}

}  // namespace dtensor_rules
