// `zip`: the i-th tensors of the list arguments form a problem of their own.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class ZipClause final : public WordClause {
 public:
  void prepare(Call& call) const override { call.zipped = true; }
};

}  // namespace

std::unique_ptr<Clause> make_zip_clause() {
  return std::make_unique<ZipClause>();
}

}  // namespace dtensor_rules
