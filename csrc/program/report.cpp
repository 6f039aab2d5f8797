// The members of Program that put its steps into words.

#include "program/program.h"

namespace dtensor_rules {

std::vector<MoveReport> Program::report_moves() const {
  std::vector<MoveReport> reports;
  const auto add = [&](const Path& path, const auto& why) {
    for (const Move& move : path.redistribution().moves) {
      reports.push_back({path.label, move, why(move)});
    }
  };
  for (size_t i = 0; i < operands_.size(); ++i) {
    const OperandSteps& operand = operands_[i];
    if (operand.source == i) {
      add(operand.entry, [&](const Move& move) { return plan_->reason(i, move.mesh_dim); });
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
        const auto ranks = static_cast<double>(rank_.mesh[mesh_dim]);
        Move move;
        move.kind = Move::Kind::kAllReduce;
        move.mesh_dim = mesh_dim;
        move.bytes = 2 * (ranks - 1) / ranks * Reseed::kSeedBytes;
        reports.push_back({"the seed", move, "replicas must draw the same numbers"});
      }
    }
  }
  for (size_t index = 0; plan_->moves_results() && index < plan_->rule().results.size(); ++index) {
    for (const int element : result_elements()) {
      add(result(index, element, nullptr),
          [](const Move& /*move*/) { return "the rule says where it ends up"; });
    }
  }
  return reports;
}

std::vector<std::string> Program::report_steps() const {
  std::vector<std::string> sentences;
  for (const CallStep& step : steps_) {
    std::string text = std::visit([](const auto& known) { return known.describe(); }, step);
    if (!text.empty()) {
      sentences.push_back(std::move(text));
    }
  }
  return sentences;
}

}  // namespace dtensor_rules
