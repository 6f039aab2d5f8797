// The members of Program that put its steps into words.

#include "program/program.h"

namespace dtensor_rules {

std::vector<MoveReport> Program::report_moves() const {
  std::vector<MoveReport> reports;
  const auto add = [&](const Path& path, const auto& why) {
    for (const Move& move : path.redistribution().moves) {
      reports.push_back({path.label, move, why(move), path.mesh});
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
  for (size_t index = 0; index < plan_->rule().results.size(); ++index) {
    const bool mean = plan_->rule().results[index].combine == Combine::kMean;
    for (const int element : plan_->may_move(index) ? result_elements() : std::vector<int>()) {
      add(result(index, element, nullptr), [&](const Move& move) {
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
