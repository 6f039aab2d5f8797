#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "plan/split.h"

namespace dtensor_rules {

struct Cost {
  int gathers = 0;  // of operands that the rule keeps sharded, which no saving of bytes outweighs
  double bytes = 0;
  int disturbance = 0;  // breaks ties: changed placements, then collective kernels, then new sums

  auto operator<=>(const Cost&) const = default;
  Cost operator+(const Cost& other) const {
    return {gathers + other.gathers, bytes + other.bytes, disturbance + other.disturbance};
  }
};

// Prices the ways to divide one problem. The price is the bytes that a rank sends to bring the
// operands into place, for halos and carries, to write mutated operands back, and to take results
// to their destination. Where a mesh dim must communicate anyway, it includes the cheapest
// reduction of the Partial results that it would leave behind.
class Costs {
 public:
  Costs(const Problem& problem, const Mesh& mesh);

  // No split with this choice on this mesh dim adds less. The disturbance is exact.
  [[nodiscard]] Cost floor(int mesh_dim, Choice choice) const;
  [[nodiscard]] bool is_open(int mesh_dim, Choice choice) const;

  [[nodiscard]] Cost price(const Split& split) const;
  // The cheapest order of cuts for `choices`, or nothing if an obstacle bars them all.
  [[nodiscard]] std::optional<std::pair<Cost, Split>> best_split(
      const std::vector<Choice>& choices) const;

  // The cuts for `choices` in mesh order (variant 0), or as some operand already has them.
  [[nodiscard]] Split make_split(const std::vector<Choice>& choices, size_t variant) const;
  [[nodiscard]] bool has_variants(int factor) const { return !arrivals_[factor].empty(); }

 private:
  void note_arrival(const Operand& operand, int dim, int factor, const Size& outer);

  const Problem* problem_;
  const Mesh* mesh_;
  std::vector<double> least_bytes_;  // by operand, its smallest possible shard
  // By factor, the sequences of cuts that operands arrive with, other than plain mesh order.
  std::vector<std::vector<std::vector<Cut>>> arrivals_;
};

}  // namespace dtensor_rules
