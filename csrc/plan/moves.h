#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "plan/halo.h"

namespace dtensor_rules {

// One rank's part in the moves of a halo.
struct Route {
  Halo halo;
  Interval own;
  Interval widened;
  std::vector<Hop> hops;  // if anything is sent
};

// One step of a redistribution, along one mesh dim. Those of a halo may span several.
struct Move {
  enum class Kind : uint8_t {
    kSlice,
    kToPartial,
    kAllGather,
    kAllReduce,
    kReduceScatter,
    kAllToAll,
    kShift,   // hands a state to the next rank
    kExtend,  // adds the halo, from the ranks that hold it
    kFold,    // its adjoint: sends the halo back to them, to be added up
    kNarrow,  // takes the shard and its halo out of a whole dim
    kTrim,    // drops the halo
    kFill,    // its adjoint: adds a halo of zeros
    // Dim `made.dim` has `made.pieces` equal parts, and the mesh dim as many groups of neighbours.
    kSelect,  // keeps the part of the rank's group
    kPad,     // puts it back in its place, among zeros
    kEmbed    // undoes a cut by zeros for the other ranks' parts, which leaves a sum owed
  };

  Kind kind = Kind::kSlice;
  int mesh_dim = 0;
  // The parts of these two are only those of the rank's line along `mesh_dim`. If both cut one dim,
  // the all-to-all moves the borders between the parts.
  Cut undone;                        // kAllGather, kAllToAll, kEmbed
  Cut made;                          // kSlice, kReduceScatter, kAllToAll, kSelect, kPad
  Pending pending = Pending::kNone;  // kToPartial, kAllReduce, kReduceScatter
  Size joined_length;                // of undone.dim after the move, given a coordinate
  double bytes = 0;                  // that the busiest rank sends, by ring algorithms
  bool finishes = false;             // it reduces a result that must not stay Partial
  std::shared_ptr<const Route> route;

  [[nodiscard]] bool communicates() const {
    return kind >= Kind::kAllGather && kind <= Kind::kFold;
  }
};

std::string_view to_string(Move::Kind kind);

// The steps that turn layout `from` into `to`, shrinking the tensor as early and growing it as late
// as they can. Every rank gets the same steps. `coordinate` may be null. With `embeds`, a shard
// becomes a term of a sum without being gathered.
std::vector<Move> find_moves(const Shape& shape, int64_t item_bytes, const Layout& from,
                             const Layout& to, const Mesh& mesh, const Coordinate* coordinate,
                             bool embeds = false);

// A rank's part of one piece of `length` elements, under a cut of a move.
Interval part_of(const Cut& cut, const Size& length, int64_t ranks, int64_t rank);
Size overlap(const Interval& a, const Interval& b);

// The size of the largest shard.
double local_bytes(const Shape& shape, int64_t item_bytes, const std::vector<Cut>& cuts,
                   const Mesh& mesh);

}  // namespace dtensor_rules
