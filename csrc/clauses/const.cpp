// `const table`: the schema says that the argument is written to, but it is only read.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class ConstClause final : public ListClause {
 public:
  ConstClause() : ListClause(Mention::Role::kTensor) {}

  void validate(const Rule& rule) const override {
    for (const Mention& other : rule.mentions) {
      if (other.clause == "scratch" && lists(other.name.text)) {
        rule.fail(other.name.at, concat(other.name.text, " is both const and scratch"),
                  "Keep const if the kernel only reads it, and scratch if it overwrites it.");
      }
    }
  }

  void prepare(Call& call) const override {
    for (TensorArgument& tensor : call.tensors) {
      tensor.access = lists(tensor.name) ? Access::kConst : tensor.access;
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_const_clause() {
  return std::make_unique<ConstClause>();
}

}  // namespace dtensor_rules
