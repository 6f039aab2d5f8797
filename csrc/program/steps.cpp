#include "program/steps.h"

#include <algorithm>
#include <utility>

namespace dtensor_rules {
namespace {

// Builds an adjoint path, one step at a time.
struct Adjoint {
  const Rank* rank;
  Outside gradient;  // how it lies outside the kernel
  Path path;

  void operator()(const Unwrap& /*step*/) { path.steps.emplace_back(Wrap{gradient}); }
  void operator()(const Wrap& /*step*/) { path.steps.emplace_back(Unwrap{gradient}); }
  void operator()(const WriteBack& /*step*/) { path.steps.emplace_back(Unwrap{gradient}); }
  void operator()(const Scale& step) { path.steps.emplace_back(step); }

  void operator()(const Redistribute& step) {
    const Place dual = step.place.dual();
    if (step.inward) {
      gradient = home_of_gradient(step, dual);
    }
    path.steps.emplace_back(Redistribute(path, *rank, !step.inward, gradient, dual));
  }

  // A DTensor's gradient may lie in any way, so it stays where the kernel leaves it, unless that
  // would keep a gathered tensor's gradient at full size.
  static Outside home_of_gradient(const Redistribute& step, const Place& dual) {
    if (step.outside.plain) {
      return step.outside.gradient({step.outside.layout.cuts});
    }
    Layout home = dual.layout;
    // Placements could not state these cuts, so each rank's part of the gradient becomes a term.
    if (home.cuts != step.outside.layout.cuts &&
        (step.outside.submesh ||
         std::ranges::any_of(home.cuts, [](const Cut& cut) { return !!cut.parts; }))) {
      for (const Cut& cut : std::exchange(home.cuts, step.outside.layout.cuts)) {
        home.pending[cut.mesh_dim] = Pending::kSum;
      }
      for (const Cut& cut : home.cuts) {
        home.pending[cut.mesh_dim] = Pending::kNone;
      }
      Outside outside = step.outside.gradient(std::move(home));
      outside.local = true;
      return outside;
    }
    if (std::ranges::any_of(step.moves, [](const Move& move) {
          return move.kind == Move::Kind::kAllGather || move.kind == Move::Kind::kAllToAll;
        })) {
      home.cuts = step.outside.layout.cuts;
      for (const Cut& cut : home.cuts) {
        home.pending[cut.mesh_dim] = Pending::kNone;
      }
    }
    return step.outside.gradient(std::move(home));
  }
};

Move halo_move(Move::Kind kind, const Halo& halo, const Rank& rank) {
  const int64_t index = halo.line.index(rank.mesh, rank.coordinate);
  Move move;
  move.kind = kind;
  move.mesh_dim = halo.line.mesh_dims.back();
  move.route = std::make_shared<Route>(
      Route{halo, halo.own(rank.mesh, index), halo.widened(rank.mesh, index),
            move.communicates() ? find_hops(halo, rank.mesh, index) : std::vector<Hop>()});
  return move;
}

}  // namespace

Outside Outside::gradient(Layout stated) const {
  Outside found = *this;
  found.layout = std::move(stated);
  for (size_t mesh_dim = 0; mesh_dim < kMaxMeshDims; ++mesh_dim) {
    if ((unstated >> mesh_dim & 1U) != 0) {
      const bool term = (terms >> mesh_dim & 1U) != 0 && layout.pending[mesh_dim] == Pending::kNone;
      found.layout.pending[mesh_dim] = term ? Pending::kSum : Pending::kNone;
    }
  }
  return found;
}

Redistribute::Redistribute(const Path& path, const Rank& rank, bool inward, Outside outside,
                           Place place)
    : inward(inward), outside(std::move(outside)), place(std::move(place)) {
  using Kind = Move::Kind;
  const bool shares = this->place.shares_halos;
  Layout layout = this->place.layout;
  Shape shape = path.shape;
  std::vector<Move> beside_kernel;
  for (const Halo& halo : this->place.halos) {
    if (inward && shares && halo.is_at_hand(this->outside.layout)) {
      moves.push_back(halo_move(Kind::kNarrow, halo, rank));
      std::erase_if(layout.cuts, [&](const Cut& cut) { return cut.dim == halo.dim; });
      shape[halo.dim] = ceil_div(halo.length, halo.line.count(rank.mesh));
    } else if (inward) {
      beside_kernel.push_back(halo_move(shares ? Kind::kExtend : Kind::kFill, halo, rank));
    } else {
      moves.insert(moves.begin(), halo_move(shares ? Kind::kFold : Kind::kTrim, halo, rank));
    }
  }
  if (this->outside.layout != layout) {
    const Layout there = canonical(this->outside.layout, shape, rank.mesh);
    const Layout here = canonical(std::move(layout), shape, rank.mesh);
    std::vector<Move> found = find_moves(shape, path.item_bytes, inward ? there : here,
                                         inward ? here : there, rank.mesh, &rank.coordinate,
                                         /*embeds=*/this->outside.local && !inward);
    for (Move& move : found) {
      move.finishes = move.kind == Kind::kAllReduce && this->outside.local && !inward;
    }
    moves.insert(moves.end(), found.begin(), found.end());
  }
  moves.insert(moves.end(), beside_kernel.begin(), beside_kernel.end());
  for (const Cut& selection : this->place.selections) {
    Move& move = *moves.emplace(inward ? moves.end() : moves.begin());
    move.kind = inward ? Move::Kind::kSelect : Move::Kind::kPad;
    move.mesh_dim = selection.mesh_dim;
    move.made = selection;
  }
}

bool Redistribute::communicates() const {
  return std::ranges::any_of(
      moves, [](const Move& move) { return move.communicates() && !move.finishes && !move.route; });
}

const Redistribute& Path::redistribution() const {
  return std::get<Redistribute>(*std::ranges::find_if(
      steps, [](const TensorStep& step) { return std::holds_alternative<Redistribute>(step); }));
}

Path Path::adjoint(const Rank& rank, const Outside& arrival) const {
  Adjoint adjoint{&rank, arrival, {"the gradient of " + label, shape, item_bytes, {}, mesh}};
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    std::visit(adjoint, *step);
  }
  return std::move(adjoint.path);
}

std::string SetInt::describe() const {
  return concat(argument.label(),
                adds ? " grows by each rank's offset along " : " is each rank's size of ",
                argument.factor.text, ".");
}

std::string Rebase::describe() const {
  if (clamps) {
    return concat(label, " is clamped to each rank's part of ", share.name,
                  ", and counts from there.");
  }
  return concat(label, " gets local indices along ", share.name, ", and ",
                otherwise ? std::to_string(*otherwise) : "the local size",
                " for those of other ranks.");
}

std::string Reseed::describe() {
  return "Each shard gets a stream of random numbers of its own.";
}

std::string CallKernel::describe() const {
  return collective_dims == 0 ? "" : "The rule's collective function runs in place of the op.";
}

}  // namespace dtensor_rules
