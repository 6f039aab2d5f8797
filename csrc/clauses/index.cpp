// `ids = index(e) else size`: the tensor holds indices along the factor. Each rank gets local ones,
// and for those of other ranks its local size, or the integer after `else`.

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class IndexClause final : public PositionClause {
 public:
  IndexClause() : PositionClause("index") {}

  void parse(Cursor& cursor) override {
    PositionClause::parse(cursor);
    std::optional<int64_t>& other = others_.emplace_back();
    if (cursor.accept("else") && !cursor.accept("size")) {
      const int64_t sign = cursor.accept("-") ? -1 : 1;
      other = sign * parse_count(cursor, "size or an integer",
                                 "Write the id that the kernel skips: else size, or else -1.");
    }
  }

  [[nodiscard]] std::string print() const override {
    return join(arguments(), "; ", [&](const Mention& argument) {
      const std::optional<int64_t> other = other_for(argument);
      return concat(text_of(argument), " else ", other ? std::to_string(*other) : "size");
    });
  }

  void lower(Builder& builder) const override {
    for (const Mention& argument : arguments()) {
      rebase(builder, argument, {.otherwise = other_for(argument)});
    }
  }

 private:
  [[nodiscard]] std::optional<int64_t> other_for(const Mention& argument) const {
    return others_[&argument - arguments().data()];
  }

  std::vector<std::optional<int64_t>> others_;  // by argument; nothing for `size`
};

}  // namespace

std::unique_ptr<Clause> make_index_clause() {
  return std::make_unique<IndexClause>();
}

}  // namespace dtensor_rules
