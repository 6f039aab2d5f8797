#include "plan/moves.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace dtensor_rules {
namespace {

using Kind = Move::Kind;

double longest_part(const Cut& cut, const Mesh& mesh) {
  const Line line{cut.parts->mesh_dims};
  double longest = 0;
  for (int64_t rank = 0; rank < line.count(mesh); ++rank) {
    const Interval held = cut.parts->held(cut.mesh_dim, mesh, line.coordinate(mesh, rank));
    longest = std::max(longest, held.length().weight());
  }
  return longest;
}

class Mover {
 public:
  Mover(const Shape& shape, int64_t item_bytes, const Layout& from, const Layout& to,
        const Mesh& mesh, const Coordinate* coordinate)
      : shape_(&shape),
        item_bytes_(item_bytes),
        mesh_(&mesh),
        coordinate_(coordinate),
        held_(from),
        wanted_(&to) {
    const auto is_idle = [&](const Cut& cut) { return mesh[cut.mesh_dim] == 1; };
    std::erase_if(held_.cuts, is_idle);
    to_make_ = to.cuts;
    std::erase_if(to_make_, is_idle);
    // A cut stays when it and all earlier cuts of its dim are wanted, in this order.
    for (const Cut& cut : held_.cuts) {
      const auto next = std::ranges::find(to_make_, cut.dim, &Cut::dim);
      if (!is_being_undone(cut.dim) && next != to_make_.end() && *next == cut) {
        to_make_.erase(next);
      } else {
        to_undo_.push_back(cut);
      }
    }
  }

  std::vector<Move> run(bool embeds) && {
    reduce([&](int mesh_dim) { return held_.pending[mesh_dim] == Pending::kForeign; });
    while (!to_make_.empty() || !to_undo_.empty()) {
      if (make(Kind::kSlice) || make(Kind::kReduceScatter) || make(Kind::kAllToAll) || recut()) {
        continue;
      }
      reduce([&](int mesh_dim) { return wanted_->cut_on(mesh_dim) == nullptr; });
      gather(embeds);
    }
    reduce([](int /*mesh_dim*/) { return true; });
    for (int mesh_dim = 0; std::cmp_less(mesh_dim, mesh_->size()); ++mesh_dim) {
      if (differs(mesh_dim)) {
        add(Kind::kToPartial, mesh_dim).pending = wanted_->pending[mesh_dim];
      }
    }
    return std::move(moves_);
  }

 private:
  [[nodiscard]] bool is_being_undone(int dim) const {
    return std::ranges::find(to_undo_, dim, &Cut::dim) != to_undo_.end();
  }

  [[nodiscard]] bool is_innermost(const Cut& cut) const {
    return *std::ranges::find(held_.cuts.rbegin(), held_.cuts.rend(), cut.dim, &Cut::dim) == cut;
  }

  // A foreign reduction may change values even on one rank: an embedding's applies a mask.
  [[nodiscard]] bool differs(int mesh_dim) const {
    return held_.pending[mesh_dim] != wanted_->pending[mesh_dim] &&
           ((*mesh_)[mesh_dim] > 1 || held_.pending[mesh_dim] == Pending::kForeign);
  }

  [[nodiscard]] double shard_bytes() const {
    return local_bytes(*shape_, item_bytes_, held_.cuts, *mesh_);
  }
  [[nodiscard]] double peers(int mesh_dim) const {
    return static_cast<double>((*mesh_)[mesh_dim] - 1);
  }

  Move& add(Kind kind, int mesh_dim) {
    Move& move = moves_.emplace_back();
    move.kind = kind;
    move.mesh_dim = mesh_dim;
    return move;
  }

  // `cut` as it acts among the ranks of this rank's line along its mesh dim.
  [[nodiscard]] Cut localized(Cut cut) const {
    if (cut.parts && coordinate_ != nullptr) {
      Parts own{{cut.mesh_dim}, {}};
      for (Coordinate peer = *coordinate_; std::ssize(own.lengths) < (*mesh_)[cut.mesh_dim];) {
        peer[cut.mesh_dim] = std::ssize(own.lengths);
        own.lengths.push_back(cut.parts->held(cut.mesh_dim, *mesh_, peer).length());
      }
      cut.parts = std::make_shared<Parts>(std::move(own));
    }
    return cut;
  }

  void undo(const Cut& cut, Move& move) {
    std::erase(to_undo_, cut);
    std::erase(held_.cuts, cut);
    move.undone = localized(cut);
    if (coordinate_ != nullptr) {
      move.joined_length =
          local_length((*shape_)[cut.dim], cut.dim, held_.cuts, *mesh_, *coordinate_);
    }
  }

  // Makes one wanted cut, if one is due that takes a move of this kind.
  bool make(Kind kind) {
    for (size_t i = 0; i < to_make_.size(); ++i) {
      const Cut cut = to_make_[i];
      if (is_being_undone(cut.dim) || *std::ranges::find(to_make_, cut.dim, &Cut::dim) != cut) {
        continue;
      }
      const Cut* held = held_.cut_on(cut.mesh_dim);
      const Pending pending = held_.pending[cut.mesh_dim];
      const Kind unless_cut = pending == Pending::kNone ? Kind::kSlice : Kind::kReduceScatter;
      if (held == nullptr ? kind != unless_cut : kind != Kind::kAllToAll || !is_innermost(*held)) {
        continue;
      }
      const Cut undone = held == nullptr ? Cut{} : *held;
      std::erase(to_make_, cut);
      held_.cuts.push_back(cut);
      held_.pending[cut.mesh_dim] = Pending::kNone;
      Move& move = add(kind, cut.mesh_dim);
      move.made = localized(cut);
      move.pending = pending;
      move.bytes = kind == Kind::kSlice ? 0 : peers(cut.mesh_dim) * shard_bytes();
      if (kind == Kind::kAllToAll) {
        undo(undone, move);
      }
      return true;
    }
    return false;
  }

  // Where a dim stays split as it is but for the lengths, only the rows between two borders move.
  bool recut() {
    const auto is_alone = [](const std::vector<Cut>& cuts, const Cut& cut) {
      return cut.pieces == 1 && std::ranges::count(cuts, cut.dim, &Cut::dim) == 1;
    };
    const auto found = std::ranges::find_if(to_make_, [&](const Cut& cut) {
      const Cut* held = held_.cut_on(cut.mesh_dim);
      return held != nullptr && held->dim == cut.dim && (held->parts || cut.parts) &&
             is_alone(held_.cuts, *held) && is_alone(wanted_->cuts, cut);
    });
    if (found == to_make_.end()) {
      return false;
    }
    const Cut& cut = *found;
    const Cut held = *held_.cut_on(cut.mesh_dim);
    Move& move = add(Kind::kAllToAll, cut.mesh_dim);
    undo(held, move);
    Shape row = *shape_;
    row[cut.dim] = 1;
    for (int64_t rank = 0; rank < (*mesh_)[cut.mesh_dim]; ++rank) {
      const Size& length = (*shape_)[cut.dim];
      const Interval from = part_of(held, length, (*mesh_)[cut.mesh_dim], rank);
      const Size kept = overlap(from, part_of(cut, length, (*mesh_)[cut.mesh_dim], rank));
      move.bytes = std::max(move.bytes, (from.length() - kept).weight());
    }
    move.bytes *= local_bytes(row, item_bytes_, held_.cuts, *mesh_);
    move.made = cut;
    held_.cuts.push_back(cut);
    to_make_.erase(found);
    return true;
  }

  template <typename Predicate>
  void reduce(const Predicate& is_due) {
    for (int mesh_dim = 0; std::cmp_less(mesh_dim, mesh_->size()); ++mesh_dim) {
      if (held_.pending[mesh_dim] != Pending::kNone && differs(mesh_dim) && is_due(mesh_dim)) {
        Move& move = add(Kind::kAllReduce, mesh_dim);
        move.pending = std::exchange(held_.pending[mesh_dim], Pending::kNone);
        move.bytes = 2 * peers(mesh_dim) / (peers(mesh_dim) + 1) * shard_bytes();
      }
    }
  }

  // Undoes one cut. One that blocks a wanted cut goes first, as that shrinks the tensor again; one
  // whose mesh dim is wanted on another dim goes last, as an all-to-all may yet serve it.
  void gather(bool embeds) {
    const Cut cut = *std::ranges::max_element(to_undo_, {}, [&](const Cut& candidate) {
      const Cut* wanted = wanted_->cut_on(candidate.mesh_dim);
      const bool blocks = std::ranges::find(to_make_, candidate.dim, &Cut::dim) != to_make_.end();
      return std::array{is_innermost(candidate), blocks,
                        wanted == nullptr || wanted->dim == candidate.dim};
    });
    const bool as_term = embeds && wanted_->pending[cut.mesh_dim] == Pending::kSum;
    Move& move = add(as_term ? Kind::kEmbed : Kind::kAllGather, cut.mesh_dim);
    move.bytes = as_term ? 0 : peers(cut.mesh_dim) * shard_bytes();
    held_.pending[cut.mesh_dim] = as_term ? Pending::kSum : Pending::kNone;
    undo(cut, move);
  }

  const Shape* shape_;
  int64_t item_bytes_;
  const Mesh* mesh_;
  const Coordinate* coordinate_;
  Layout held_;
  const Layout* wanted_;
  std::vector<Cut> to_undo_;
  std::vector<Cut> to_make_;
  std::vector<Move> moves_;
};

}  // namespace

std::string_view to_string(Move::Kind kind) {
  constexpr std::array<std::string_view, 15> kWords = {
      "slice",      "to_partial", "all_gather", "all_reduce", "reduce_scatter",
      "all_to_all", "shift",      "halo",       "fold_halo",  "narrow",
      "trim",       "fill",       "select",     "pad",        "embed"};
  return kWords.at(static_cast<size_t>(kind));
}

Interval part_of(const Cut& cut, const Size& length, int64_t ranks, int64_t rank) {
  return Line{{0}, cut.parts ? cut.parts->lengths : Shape()}.part(length, {ranks}, rank);
}

Size overlap(const Interval& a, const Interval& b) {
  return max(min(a.end, b.end) - max(a.begin, b.begin), 0);
}

double local_bytes(const Shape& shape, int64_t item_bytes, const std::vector<Cut>& cuts,
                   const Mesh& mesh) {
  auto bytes = static_cast<double>(item_bytes);
  for (int dim = 0; std::cmp_less(dim, shape.size()); ++dim) {
    double length = shape[dim].weight();
    for (const Cut& cut : cuts) {
      if (cut.dim == dim && cut.parts && shape[dim].weight() > 1) {
        length = static_cast<double>(cut.pieces) * longest_part(cut, mesh);
      } else if (cut.dim == dim) {
        const auto pieces = static_cast<double>(cut.pieces);
        length = pieces * std::ceil(length / (pieces * static_cast<double>(mesh[cut.mesh_dim])));
      }
    }
    bytes *= length;
  }
  return bytes;
}

std::vector<Move> find_moves(const Shape& shape, int64_t item_bytes, const Layout& from,
                             const Layout& to, const Mesh& mesh, const Coordinate* coordinate,
                             bool embeds) {
  if (from == to) {
    return {};
  }
  return Mover(shape, item_bytes, from, to, mesh, coordinate).run(embeds);
}

}  // namespace dtensor_rules
