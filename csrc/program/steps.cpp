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
      return step.outside;
    }
    Layout home = dual.layout;
    if (std::ranges::any_of(step.moves, [](const Move& move) {
          return move.kind == Move::Kind::kAllGather || move.kind == Move::Kind::kAllToAll;
        })) {
      home.cuts = step.outside.layout.cuts;
      for (const Cut& cut : home.cuts) {
        home.pending[cut.mesh_dim] = Pending::kNone;
      }
    }
    return {home};
  }
};

}  // namespace

Redistribute::Redistribute(const Path& path, const Rank& rank, bool inward, Outside outside,
                           Place place)
    : inward(inward), outside(std::move(outside)), place(std::move(place)) {
  if (this->outside.layout != this->place.layout) {
    const Layout there = canonical(this->outside.layout, path.shape, rank.mesh);
    const Layout here = canonical(this->place.layout, path.shape, rank.mesh);
    moves = find_moves(path.shape, path.item_bytes, inward ? there : here, inward ? here : there,
                       rank.mesh, &rank.coordinate);
  }
  for (const Cut& selection : this->place.selections) {
    Move& move = *moves.emplace(inward ? moves.end() : moves.begin());
    move.kind = inward ? Move::Kind::kSelect : Move::Kind::kPad;
    move.mesh_dim = selection.mesh_dim;
    move.made = selection;
  }
}

bool Redistribute::communicates() const {
  return std::ranges::any_of(
      moves, [](const Move& move) { return move.communicates() && !move.finishes; });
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

std::string Reseed::describe() {
  return "Each shard gets a stream of random numbers of its own.";
}

std::string CallKernel::describe() const {
  return collective_dims == 0 ? "" : "The rule's collective function runs in place of the op.";
}

}  // namespace dtensor_rules
