// Halos: the elements that a rank needs from the shards around its own, and how they get there.
//
// A dim of 7 on 4 ranks, with 3 elements before each shard and none after:
//
//   rank     0       1       2       3
//   own      [0, 2)  [2, 4)  [4, 6)  [6, 7)
//   widened  [0, 2)  [0, 4)  [1, 6)  [3, 7)
//
// Rank 1 sends both its elements to rank 2, and its last to rank 3.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/layout.h"

namespace dtensor_rules {

// The ranks that split one dim, numbered in the order of their parts.
struct Line {
  std::vector<int> mesh_dims;  // outermost first
  Shape lengths = {};          // of the parts, if those are not the chunks of torch.chunk

  bool operator==(const Line&) const = default;
  [[nodiscard]] std::vector<int> innermost_first() const {
    return {mesh_dims.rbegin(), mesh_dims.rend()};
  }
  [[nodiscard]] int64_t count(const Mesh& mesh) const;
  [[nodiscard]] int64_t index(const Mesh& mesh, const Coordinate& coordinate) const;
  // The inverse of `index`, with 0 along the other mesh dims.
  [[nodiscard]] Coordinate coordinate(const Mesh& mesh, int64_t index) const;
  // The part of `length` elements that the rank with this index holds.
  [[nodiscard]] Interval part(const Size& length, const Mesh& mesh, int64_t index) const;
};

// `own` with its halo, which stops at the two ends. An empty part has none.
Interval widen(const Interval& own, const Size& before, const Size& after, const Size& length);

// The halo of one dim of a tensor, in elements.
struct Halo {
  int dim = 0;
  Size length;  // global
  Size before;
  Size after;
  Line line;

  bool operator==(const Halo&) const = default;
  [[nodiscard]] Interval own(const Mesh& mesh, int64_t index) const {
    return line.part(length, mesh, index);
  }
  [[nodiscard]] Interval widened(const Mesh& mesh, int64_t index) const {
    return widen(own(mesh, index), before, after, length);
  }
  // Whether each rank of the line holds the whole dim of a tensor that lies so.
  [[nodiscard]] bool is_at_hand(const Layout& layout) const;
  // The rows that the busiest rank sends, if all parts were as long as the first.
  [[nodiscard]] double rows_sent(const Mesh& mesh) const;
};

// One rank's part in an all-to-all along one mesh dim. It sends rows of what it holds: at first its
// shard, and then what the hop before has brought.
struct Hop {
  int mesh_dim = 0;
  Size held;
  std::vector<Interval> rows;  // in the order of the ranks that get them
  Shape sent;                  // by rank of the mesh dim
  Shape received;
};

// A hop for each mesh dim of the line. The last one brings the halo's rows, in order.
std::vector<Hop> find_hops(const Halo& halo, const Mesh& mesh, int64_t index);

}  // namespace dtensor_rules
