#pragma once

#include <cstdint>
#include <vector>

#include "plan/layout.h"

namespace dtensor_rules {

// One step of a redistribution, along one mesh dim.
struct Move {
  enum class Kind : uint8_t {
    kSlice,
    kToPartial,
    kAllGather,
    kAllReduce,
    kReduceScatter,
    kAllToAll,
    // Dim `made.dim` has `made.pieces` equal parts, and the mesh dim as many groups of neighbours.
    kSelect,  // keeps the part of the rank's group
    kPad      // puts it back in its place, among zeros
  };

  Kind kind = Kind::kSlice;
  int mesh_dim = 0;
  Cut undone;                        // kAllGather, kAllToAll
  Cut made;                          // kSlice, kReduceScatter, kAllToAll, kSelect, kPad
  Pending pending = Pending::kNone;  // kToPartial, kAllReduce, kReduceScatter
  Size joined_length;                // of undone.dim after the move, given a coordinate
  double bytes = 0;                  // that the busiest rank sends, by ring algorithms
  bool finishes = false;             // it reduces a result that must not stay Partial

  [[nodiscard]] bool communicates() const {
    return kind >= Kind::kAllGather && kind <= Kind::kAllToAll;
  }
};

std::string_view to_string(Move::Kind kind);

// The steps that turn layout `from` into `to`, shrinking the tensor as early and growing it as late
// as they can. Every rank gets the same steps. `coordinate` may be null.
std::vector<Move> find_moves(const Shape& shape, int64_t item_bytes, const Layout& from,
                             const Layout& to, const Mesh& mesh, const Coordinate* coordinate);

// The size of the largest shard.
double local_bytes(const Shape& shape, int64_t item_bytes, const std::vector<Cut>& cuts,
                   const Mesh& mesh);

}  // namespace dtensor_rules
