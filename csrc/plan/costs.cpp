#include "plan/costs.h"

#include <algorithm>
#include <utility>

#include "plan/carry.h"
#include "plan/moves.h"

namespace dtensor_rules {
namespace {

// What a tensor is along one mesh dim.
struct Placement {
  std::optional<int> dim;
  Pending pending = Pending::kNone;

  bool operator==(const Placement&) const = default;
};

// Bytes sent to change a placement, per byte of the shard that the mesh dim would leave.
double traffic(const Placement& from, const Placement& to, double ranks) {
  if (from.dim) {
    return to.dim ? (ranks - 1) / ranks : ranks - 1;
  }
  if (from.pending != Pending::kNone) {
    return to.dim ? ranks - 1 : 2 * (ranks - 1);
  }
  return 0;
}

double bytes_moved(const Shape& shape, int64_t item_bytes, const Layout& from, const Layout& to,
                   const Mesh& mesh) {
  double bytes = 0;
  for (const Move& move : find_moves(shape, item_bytes, from, to, mesh, nullptr)) {
    bytes += move.bytes;
  }
  return bytes;
}

double halo_bytes(const Operand& operand, const Layout& target, const Mesh& mesh,
                  const Split& split) {
  const TensorArgument& tensor = *operand.tensor;
  double bytes = 0;
  for (const Halo& halo : halos_of(split, operand, tensor.shape)) {
    Shape row = tensor.shape;
    row[halo.dim] = 1;
    if (!halo.is_at_hand(tensor.layout)) {
      bytes += halo.rows_sent(mesh) * local_bytes(row, tensor.item_bytes, target.cuts, mesh);
    }
  }
  return bytes;
}

}  // namespace

Costs::Costs(const Problem& problem, const Mesh& mesh)
    : problem_(&problem), mesh_(&mesh), arrivals_(problem.factors.size()) {
  for (const Cut& cut : problem.given_cuts) {
    if (cut.parts) {
      arrivals_[cut.dim].resize(1);
      arrivals_[cut.dim][0].push_back(cut);
    }
  }
  for (const Operand& operand : problem.operands) {
    double bytes = local_bytes(operand.tensor->shape, operand.tensor->item_bytes, {}, mesh);
    for (const int64_t ranks : mesh) {
      bytes /= static_cast<double>(ranks);
    }
    least_bytes_.push_back(bytes);
    for (int dim = 0; std::cmp_less(dim, operand.dims.size()); ++dim) {
      Size outer = 1;
      for (const Extent& extent : operand.dims[dim].extents) {
        if (extent.factor != kNoFactor && problem.factors[extent.factor].whole_because.empty()) {
          note_arrival(operand, dim, extent.factor, outer);
        }
        outer = outer * extent.size.value_or(1);
      }
    }
  }
}

void Costs::note_arrival(const Operand& operand, int dim, int factor, const Size& outer) {
  std::vector<Cut> cuts;
  for (const Cut& cut : operand.tensor->layout.cuts) {
    if (cut.dim == dim && (*mesh_)[cut.mesh_dim] > 1 && Size(cut.pieces) % outer == 0) {
      cuts.push_back({factor, cut.mesh_dim, cut.pieces / outer.pin()});
    }
  }
  const bool plain = std::ranges::is_sorted(cuts, {}, &Cut::mesh_dim) &&
                     std::ranges::all_of(cuts, [](const Cut& cut) { return cut.pieces == 1; });
  if (!plain && std::ranges::find(arrivals_[factor], cuts) == arrivals_[factor].end()) {
    arrivals_[factor].push_back(std::move(cuts));
  }
}

bool Costs::is_open(int mesh_dim, Choice choice) const {
  if (choice.kind != Choice::Kind::kLinear) {
    return choice.kind == Choice::Kind::kReplicate ||
           (problem_->factors[choice.index].whole_because.empty() &&
            (!choice.joint || (*mesh_)[mesh_dim] > 1));
  }
  // A sum may wait only behind reductions that commute with it.
  const auto commutes = [](Pending pending) { return pending <= Pending::kAverage; };
  const LinearGroup& group = problem_->linear[choice.index];
  bool any_partial = false;
  for (const int operand : group.operands) {
    const auto& pending = problem_->operands[operand].tensor->layout.pending;
    if (!std::ranges::all_of(pending, commutes)) {
      return false;
    }
    any_partial = any_partial || pending[mesh_dim] == Pending::kSum;
  }
  return any_partial && group.closed_because.empty();
}

Cost Costs::floor(int mesh_dim, Choice choice) const {
  const bool splits = choice.kind == Choice::Kind::kSplit;
  const auto ranks = static_cast<double>((*mesh_)[mesh_dim]);
  Cost cost;
  for (int i = 0; std::cmp_less(i, problem_->operands.size()); ++i) {
    const Operand& operand = problem_->operands[i];
    const Cut* cut = operand.tensor->layout.cut_on(mesh_dim);
    const Placement from{cut == nullptr ? std::nullopt : std::optional(cut->dim),
                         operand.tensor->layout.pending[mesh_dim]};
    const Placement to{splits ? operand.dim_of(choice.index) : std::nullopt,
                       stays_partial(*problem_, choice, i) ? Pending::kSum : Pending::kNone};
    if (from != to) {
      const double back = operand.tensor->mutated() ? traffic(to, from, ranks) : 0;
      cost.bytes += least_bytes_[i] * (traffic(from, to, ranks) + back);
      cost.gathers += operand.kept && from.dim && !to.dim && ranks > 1 ? 1 : 0;
      // Undoing the caller's placement disturbs more than cutting any number of replicas.
      cost.disturbance += from == Placement{} ? 4 : 4096;
    }
  }
  const auto owes = [&](const BoundPattern& result) {
    return pending_of(*problem_, choice, result) != Pending::kNone;
  };
  cost.disturbance += splits && problem_->factors[choice.index].collective ? 2 : 0;
  cost.disturbance += std::ranges::any_of(problem_->results, owes) ? 1 : 0;
  return cost;
}

Split Costs::make_split(const std::vector<Choice>& choices, size_t variant) const {
  Split split{choices, {}};
  split.cuts.reserve(choices.size());
  for (size_t factor = 0; variant > 0 && factor < arrivals_.size(); ++factor) {
    if (arrivals_[factor].empty()) {
      continue;
    }
    for (const Cut& cut : arrivals_[factor][std::min(variant, arrivals_[factor].size()) - 1]) {
      if (!choices[cut.mesh_dim].splits(cut.dim)) {
        break;
      }
      split.cuts.push_back(cut);
    }
  }
  for (int mesh_dim = 0; std::cmp_less(mesh_dim, choices.size()); ++mesh_dim) {
    if (choices[mesh_dim].kind == Choice::Kind::kSplit && (*mesh_)[mesh_dim] > 1 &&
        std::ranges::find(split.cuts, mesh_dim, &Cut::mesh_dim) == split.cuts.end()) {
      split.cuts.push_back({choices[mesh_dim].index, mesh_dim, 1});
    }
  }
  return split;
}

Cost Costs::price(const Split& split) const {
  Cost cost;
  int64_t item_bytes = 1;
  for (int i = 0; std::cmp_less(i, problem_->operands.size()); ++i) {
    const TensorArgument& tensor = *problem_->operands[i].tensor;
    const Layout target = operand_layout(*problem_, *mesh_, split, i);
    cost.bytes += bytes_moved(tensor.shape, tensor.item_bytes, tensor.layout, target, *mesh_);
    cost.bytes += tensor.mutated()
                      ? bytes_moved(tensor.shape, tensor.item_bytes, target, tensor.layout, *mesh_)
                      : 0;
    cost.bytes += halo_bytes(problem_->operands[i], target, *mesh_, split);
    item_bytes = std::max(item_bytes, tensor.item_bytes);
  }
  for (const Carry::State& state : problem_->carry.states) {
    for (const Move& move : carry_moves(*problem_, *mesh_, split, state)) {
      cost.bytes += move.bytes;
    }
  }
  uint32_t sending = 0;
  for (int mesh_dim = 0; std::cmp_less(mesh_dim, mesh_->size()); ++mesh_dim) {
    const Cost least = floor(mesh_dim, split.choices[mesh_dim]);
    cost.gathers += least.gathers;
    cost.disturbance += least.disturbance;
    sending |= least.bytes > 0 ? 1U << mesh_dim : 0;
  }
  for (size_t i = 0; (sending != 0 || problem_->destination) && i < problem_->results.size(); ++i) {
    const BoundPattern& result = problem_->results[i];
    const Shape shape = known_shape(result);
    const Layout left = result_layout(*problem_, *mesh_, split, result);
    const Layout end = destination_of(*problem_, *mesh_, result, left);
    cost.bytes += bytes_moved(shape, item_bytes, left, end, *mesh_);
    for (size_t mesh_dim = 0; mesh_dim < mesh_->size(); ++mesh_dim) {
      if ((sending >> mesh_dim & 1U) != 0 && end.pending[mesh_dim] != Pending::kNone) {
        const auto ranks = static_cast<double>((*mesh_)[mesh_dim]);
        cost.bytes += (ranks - 1) / ranks * local_bytes(shape, item_bytes, end.cuts, *mesh_);
      }
    }
  }
  return cost;
}

std::optional<std::pair<Cost, Split>> Costs::best_split(const std::vector<Choice>& choices) const {
  size_t variants = 0;
  for (const Choice choice : choices) {
    if (choice.kind == Choice::Kind::kSplit) {
      variants = std::max(variants, arrivals_[choice.index].size());
    }
  }
  std::optional<std::pair<Cost, Split>> best;
  // The operands' own orders go first, so that a tie keeps the layout that the operands have.
  for (size_t tried = 1; tried <= variants + 1; ++tried) {
    Split split = make_split(choices, tried % (variants + 1));
    if (std::ranges::all_of(split.cuts, [&](const Cut& cut) {
          return &*std::ranges::find(split.cuts, cut.dim, &Cut::dim) != &cut ||
                 find_obstacle(*problem_, *mesh_, split, cut.dim) == Obstacle::kNone;
        })) {
      const Cost cost = price(split);
      if (!best || cost < best->first) {
        best.emplace(cost, std::move(split));
      }
    }
  }
  return best;
}

}  // namespace dtensor_rules
