// `plain cos, sin`: these may be ordinary tensors, which must then be equal on all ranks.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class PlainClause final : public ListClause {
 public:
  PlainClause() : ListClause(Mention::Role::kTensor) {}

  void prepare(Call& call) const override {
    for (TensorArgument& tensor : call.tensors) {
      tensor.admitted = tensor.admitted || lists(tensor.name);
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_plain_clause() {
  return std::make_unique<PlainClause>();
}

}  // namespace dtensor_rules
