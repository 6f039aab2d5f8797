// The members of Program that put its steps into words.

#include <algorithm>

#include "plan/carry.h"
#include "program/program.h"

namespace dtensor_rules {
namespace {

// A move for each hop of a halo, with what the busiest rank sends in it.
std::vector<Move> hops_of(const Move& move, const Path& path, const Mesh& mesh) {
  const Place& place = path.redistribution().place;
  Halo halo = move.route->halo;
  for (Size* size : {&halo.length, &halo.before, &halo.after}) {
    *size = size->example().value_or(0);
  }
  Shape row = local_shape(path.shape, place.layout, mesh, Coordinate(mesh.size()));
  // The corners go with the later halo, unless the dim was whole and has its halo from the start.
  bool earlier = true;
  for (const Halo& other : place.halos) {
    earlier = earlier && other.dim != halo.dim;
    const bool widened = earlier || other.is_at_hand(path.redistribution().outside.layout);
    for (int64_t rank = 0; widened && rank < other.line.count(mesh); ++rank) {
      row[other.dim] = max(row[other.dim], other.widened(mesh, rank).length());
    }
  }
  row[halo.dim] = 1;
  auto row_bytes = static_cast<double>(path.item_bytes);
  for (const Size& size : row) {
    row_bytes *= static_cast<double>(size.example().value_or(0));
  }
  std::vector<Move> moves(move.route->hops.size(), move);
  for (int64_t rank = 0; rank < halo.line.count(mesh); ++rank) {
    int64_t rest = rank;
    auto hop_move = moves.begin();
    for (const Hop& hop : find_hops(halo, mesh, rank)) {
      double rows = -hop.sent[rest % mesh[hop.mesh_dim]].weight();
      rest /= mesh[hop.mesh_dim];
      for (const Size& count : hop.sent) {
        rows += count.weight();
      }
      hop_move->mesh_dim = hop.mesh_dim;
      hop_move->bytes = std::max(hop_move->bytes, rows * row_bytes);
      ++hop_move;
    }
  }
  return moves;
}

std::string why_halo(const Move& move) {
  switch (move.kind) {
    case Move::Kind::kExtend:
      return concat("the rule gives dim ", move.route->halo.dim, " a halo");
    case Move::Kind::kNarrow:
      return "each rank holds its halo already";
    default:
      return "the halo is dropped";
  }
}

}  // namespace

std::vector<MoveReport> Program::report_moves() const {
  std::vector<MoveReport> reports;
  const auto add = [&](const Path& path, const auto& why) {
    for (const Move& move : path.redistribution().moves) {
      const bool hops = move.route && move.communicates();
      for (const Move& shown :
           hops ? hops_of(move, path, ranks_[path.mesh].mesh) : std::vector{move}) {
        reports.push_back({path.label, shown, move.route ? why_halo(move) : why(move), path.mesh});
      }
    }
  };
  for (size_t i = 0; i < operands_.size(); ++i) {
    const OperandSteps& operand = operands_[i];
    if (operand.source == i) {
      add(operand.entry, [&](const Move& move) {
        return move.kind == Move::Kind::kSelect
                   ? "each rank needs only the part that its shards go with"
                   : plan_->reason(i, move.mesh_dim);
      });
    }
    if (operand.write_back) {
      add(*operand.write_back, [&](const Move& /*move*/) {
        return operand.access == Access::kMutate
                   ? "it is mutated, so it is written back"
                   : "the rule has no result, so it is written back unless mutates= leaves it out";
      });
    }
  }
  for (const CallStep& step : steps_) {
    if (const auto* reseed = std::get_if<Reseed>(&step)) {
      for (const int mesh_dim : reseed->shared_along) {
        const auto ranks = static_cast<double>(rank().mesh[mesh_dim]);
        Move move;
        move.kind = Move::Kind::kAllReduce;
        move.mesh_dim = mesh_dim;
        move.bytes = 2 * (ranks - 1) / ranks * Reseed::kSeedBytes;
        reports.push_back({"the seed", move, "replicas must draw the same numbers"});
      }
    }
  }
  const Problem& problem = plan_->problem(0);
  for (const Carry::State& state : problem.carry.states) {
    for (const Move& move : carry_moves(problem, rank().mesh, plan_->split(0), state)) {
      reports.push_back({"the carry of " + state.name, move,
                         problem.carry.at_once()
                             ? "each rank needs the maps of the parts before it"
                             : "each rank needs the state of the one before it"});
    }
  }
  for (size_t index = 0; index < plan_->rule().results.size(); ++index) {
    const Combine combine = plan_->rule().results[index].combine;
    const bool mean = combine == Combine::kMean;
    for (const int element : plan_->may_move(index) ? result_elements() : std::vector<int>()) {
      add(result(index, element, nullptr), [&](const Move& move) {
        if (plan_->call().local) {
          return "local returns it finished, and split as splits says";
        }
        if (move.finishes && combine == Combine::kLast) {
          return "every rank gets the last state";
        }
        if (move.finishes) {
          return mean ? "item() would give one rank's term of this mean"
                      : "DTensor's own max and min can lose a NaN";
        }
        return "the rule says where it ends up";
      });
    }
  }
  return reports;
}

std::vector<std::string> Program::report_steps() const {
  std::vector<std::string> sentences;
  if (leaves_ranks_idle_) {
    sentences.emplace_back(
        plan_->rule().results.empty() && !plan_->call().zipped
            ? "A rank whose shards are empty skips the kernel."
            : "For an empty shard the kernel gets ones, and that work is dropped.");
  }
  for (const CallStep& step : steps_) {
    std::string text = std::visit([](const auto& known) { return known.describe(); }, step);
    if (!text.empty()) {
      sentences.push_back(std::move(text));
    }
  }
  return sentences;
}

}  // namespace dtensor_rules
