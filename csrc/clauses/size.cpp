// `groups = size(g)`: the argument holds the factor's size, and each rank gets its local size.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class SizeClause final : public IntegerClause {
 public:
  SizeClause() : IntegerClause(Mention::Role::kSize, "=", "size") {}

  void lower(Builder& builder) const override {
    for (const Mention& argument : arguments()) {
      if (const auto share = builder.split_share(argument)) {
        builder.before_call.emplace_back(SetInt{argument, /*adds=*/false, share->length});
      }
    }
  }
};

}  // namespace

std::unique_ptr<Clause> make_size_clause() {
  return std::make_unique<SizeClause>();
}

}  // namespace dtensor_rules
