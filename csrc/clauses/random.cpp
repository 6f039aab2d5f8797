// `random`: the kernel draws random numbers. Shards get different streams and replicas the same
// one.

#include <utility>

#include "clauses/forms.h"

namespace dtensor_rules {
namespace {

class RandomClause final : public WordClause {
 public:
  // A call has one stream, which cannot both differ and agree along a mesh dim.
  void prepare(Call& call) const override { call.split_alike = true; }

  // The terms of a Partial operand count as replicas: a result is linear in them only under one
  // draw.
  void lower(Builder& builder) const override {
    const Rank& rank = *builder.rank;
    const uint32_t splitting = builder.plan->splitting_mesh_dims(/*collective_only=*/false);
    Reseed step;
    for (int mesh_dim = 0; std::cmp_less(mesh_dim, rank.mesh.size()); ++mesh_dim) {
      if ((splitting >> mesh_dim & 1U) != 0) {
        step.stream = step.stream * rank.mesh[mesh_dim] + rank.coordinate[mesh_dim];
      } else if (rank.mesh[mesh_dim] > 1) {
        step.shared_along.push_back(mesh_dim);
      }
    }
    builder.before_call.emplace_back(std::move(step));
  }
};

}  // namespace

std::unique_ptr<Clause> make_random_clause() {
  return std::make_unique<RandomClause>();
}

}  // namespace dtensor_rules
