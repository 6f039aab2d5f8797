#include "plan/plan.h"

#include <algorithm>
#include <map>
#include <utility>

#include "notation/errors.h"
#include "plan/search.h"

namespace dtensor_rules {
namespace {

// The number of problems under `zip`.
size_t common_length(const Call& call) {
  std::map<std::string_view, int> lengths;
  for (const TensorArgument& tensor : call.tensors) {
    if (tensor.index != kNotInList) {
      lengths[tensor.name] = std::max(lengths[tensor.name], tensor.list_length);
    }
  }
  for (const auto& [name, length] : lengths) {
    if (length != lengths.begin()->second) {
      throw ShardingError(concat(lengths.begin()->first, " has ", lengths.begin()->second,
                                 " tensors and ", name, " has ", length,
                                 ", but the rule says zip. Pass lists of one length."));
    }
  }
  return lengths.empty() ? 1 : static_cast<size_t>(lengths.begin()->second);
}

std::vector<Choice> unrestricted_choices(const Problem& problem) {
  std::vector<Choice> choices(1);
  for (int i = 0; std::cmp_less(i, problem.factors.size()); ++i) {
    if (problem.factors[i].whole_because.empty()) {
      choices.push_back({Choice::Kind::kSplit, i});
    }
  }
  for (int i = 0; std::cmp_less(i, problem.linear.size()); ++i) {
    if (problem.linear[i].closed_because.empty() && !problem.linear[i].operands.empty()) {
      choices.push_back({Choice::Kind::kLinear, i});
    }
  }
  return choices;
}

std::string name_of(const Problem& problem, Choice choice) {
  if (choice.kind == Choice::Kind::kLinear) {
    return problem.linear[choice.index].name;
  }
  return choice.kind == Choice::Kind::kSplit ? problem.factors[choice.index].name : "";
}

}  // namespace

Place Place::dual() const {
  Place dual{{layout.cuts, {}}, divided};
  for (int mesh_dim = 0; (divided >> mesh_dim) != 0; ++mesh_dim) {
    if ((divided >> mesh_dim & 1U) != 0 && layout.cut_on(mesh_dim) == nullptr &&
        layout.pending[mesh_dim] == Pending::kNone) {
      dual.layout.pending[mesh_dim] = Pending::kSum;
    }
  }
  return dual;
}

Plan::Plan(std::shared_ptr<const Rule> rule, Call call)
    : rule_(std::move(rule)), call_(std::move(call)), indices_(call_.tensors.size()) {
  for (const auto& clause : rule_->clauses) {
    clause->prepare(call_);
  }
  for (TensorArgument& tensor : call_.tensors) {
    if (!tensor.admitted) {
      throw ShardingError(concat(
          tensor.label(), " is a plain tensor of shape ", tensor.shape,
          " among DTensors. Make it a DTensor with distribute_tensor, or by parallelizing its "
          "module. If the rule is yours and every rank holds the same values, you can instead add "
          "'; plain ",
          tensor.name, "' to the rule."));
    }
    tensor.layout = canonical(std::move(tensor.layout), tensor.shape, call_.mesh);
  }
  bind_problems();
  choose_splits();
  if (parts_a_mutated_tensor()) {
    call_.whole_because = "a mutated tensor is passed twice, and must stay one tensor";
    bind_problems();
    choose_splits();
  }
}

bool Plan::parts_a_mutated_tensor() const {
  std::set<size_t> mutated;
  std::set<size_t> parted;
  for (size_t i = 0; i < call_.tensors.size(); ++i) {
    const TensorArgument& tensor = call_.tensors[i];
    if (tensor.mutated()) {
      mutated.insert(tensor.first);
    }
    if (tensor.first != i && operand(i).layout != operand(tensor.first).layout) {
      parted.insert(tensor.first);
    }
  }
  return std::ranges::any_of(parted, [&](size_t first) { return mutated.contains(first); });
}

void Plan::bind_problems() {
  problems_.clear();
  std::vector<std::vector<const TensorArgument*>> members(call_.zipped ? common_length(call_) : 1);
  for (size_t i = 0; i < call_.tensors.size(); ++i) {
    const TensorArgument& tensor = call_.tensors[i];
    const bool own = call_.zipped && tensor.index != kNotInList;
    const size_t first = own ? static_cast<size_t>(tensor.index) : 0;
    indices_[i] = {first, static_cast<int>(members[first].size())};
    for (size_t problem = first; problem < (own ? first + 1 : members.size()); ++problem) {
      members[problem].push_back(&tensor);
    }
  }
  for (const auto& tensors : members) {
    restrict_splits(*rule_, call_, problems_.emplace_back(bind_problem(*rule_, call_, tensors)));
    moves_results_ = moves_results_ || problems_.back().destination != nullptr;
  }
}

// A sum over all the problems would count a replicated one once per rank if another were split.
bool Plan::problems_must_agree() const {
  for (size_t i = 0; i < rule_->results.size(); ++i) {
    if (rule_->results[i].combine == Combine::kSum && call_.results[i] != ResultKind::kList) {
      return true;
    }
  }
  return call_.split_alike || std::ranges::any_of(call_.tensors, [](const TensorArgument& tensor) {
           return tensor.index == kNotInList && tensor.derives_gradient;
         });
}

void Plan::choose_splits() {
  const Mesh& mesh = call_.mesh;
  const auto solve = [&](const std::vector<Demand>& demands) {
    splits_.clear();
    for (const Problem& problem : problems_) {
      std::optional<Split> split = find_split(problem, mesh, demands);
      if (!split) {
        return false;
      }
      splits_.push_back(std::move(*split));
    }
    return true;
  };
  solve(std::vector<Demand>(mesh.size(), Demand::kAny));
  if (problems_.size() == 1 || !problems_must_agree()) {
    return;
  }
  std::vector<Demand> demands(mesh.size(), Demand::kReplicate);
  for (const Split& split : splits_) {
    for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
      if (split.choices[mesh_dim].kind == Choice::Kind::kSplit) {
        demands[mesh_dim] = Demand::kSplit;
      }
    }
  }
  while (!solve(demands)) {
    *std::ranges::find(demands.rbegin(), demands.rend(), Demand::kSplit) = Demand::kReplicate;
  }
}

std::vector<std::string> Plan::choices(size_t problem) const {
  std::vector<std::string> names;
  for (const Choice choice : splits_.at(problem).choices) {
    names.push_back(name_of(problems_[problem], choice));
  }
  return names;
}

std::vector<std::string> Plan::possible_choices(size_t problem) const {
  std::vector<std::string> names;
  for (const Choice choice : unrestricted_choices(problems_.at(problem))) {
    names.push_back(name_of(problems_[problem], choice));
  }
  return names;
}

bool Plan::force(const std::vector<std::string>& choices) {
  if (choices.size() != call_.mesh.size()) {
    return false;
  }
  std::vector<Split> splits;
  for (const Problem& problem : problems_) {
    const std::vector<Choice> known = unrestricted_choices(problem);
    std::vector<Choice> picked;
    for (const std::string& name : choices) {
      const auto found = std::ranges::find_if(
          known, [&](Choice choice) { return name_of(problem, choice) == name; });
      if (found == known.end()) {
        return false;
      }
      picked.push_back(*found);
    }
    auto best = Costs(problem, call_.mesh).best_split(picked);
    if (!best) {
      return false;
    }
    splits.push_back(std::move(best->second));
  }
  splits_.swap(splits);
  if (parts_a_mutated_tensor()) {
    splits_.swap(splits);
    return false;
  }
  return true;
}

double Plan::cost() const {
  double bytes = 0;
  for (size_t i = 0; i < problems_.size(); ++i) {
    bytes += Costs(problems_[i], call_.mesh).price(splits_[i]).bytes;
  }
  return bytes;
}

uint32_t Plan::divided_mesh_dims(const Split& split) const {
  uint32_t bits = 0;
  for (size_t mesh_dim = 0; mesh_dim < call_.mesh.size(); ++mesh_dim) {
    if (split.choices[mesh_dim].kind != Choice::Kind::kReplicate && call_.mesh[mesh_dim] > 1) {
      bits |= 1U << mesh_dim;
    }
  }
  return bits;
}

Place Plan::operand(size_t tensor) const {
  const auto [problem, operand] = indices_.at(tensor);
  return {operand_layout(problems_[problem], call_.mesh, splits_[problem], operand),
          divided_mesh_dims(splits_[problem])};
}

std::vector<FactorShare> Plan::shares(const Coordinate& coordinate) const {
  std::vector<FactorShare> shares;
  const std::vector<Factor>& factors = problems_[0].factors;
  for (int index = 0; std::cmp_less(index, factors.size()); ++index) {
    const std::optional<Size>& size = factors[index].size;
    if (!size) {
      continue;
    }
    FactorShare share{factors[index].name, *size, *size, 0, {}};
    for (const Cut& cut : splits_[0].cuts) {
      if (cut.dim == index) {
        const Size full = ceil_div(share.local_size, call_.mesh[cut.mesh_dim]);
        share.offset = share.offset + full * coordinate[cut.mesh_dim];
        share.local_size = local_length(share.local_size, index, {cut}, call_.mesh, coordinate);
        share.mesh_dims.push_back(cut.mesh_dim);
      }
    }
    shares.push_back(std::move(share));
  }
  return shares;
}

uint32_t Plan::splitting_mesh_dims(bool collective_only) const {
  uint32_t bits = 0;
  for (size_t i = 0; i < splits_.size(); ++i) {
    for (const Cut& cut : splits_[i].cuts) {
      bits |= !collective_only || problems_[i].factors[cut.dim].collective ? 1U << cut.mesh_dim : 0;
    }
  }
  return bits;
}

bool Plan::shards_are_alike(int element) const {
  if (call_.zipped && (element == kNotInList || std::cmp_greater_equal(element, splits_.size()))) {
    return false;
  }
  const size_t problem = call_.zipped ? element : 0;
  const std::vector<Cut>& cuts = splits_.at(problem).cuts;
  return std::ranges::all_of(cuts, [&](const Cut& cut) {
    const Size size = problems_[problem].factors[cut.dim].size.value_or(0);
    int64_t parts = 1;
    for (const Cut& other : cuts) {
      parts *= other.dim == cut.dim ? other.pieces * call_.mesh[other.mesh_dim] : 1;
    }
    const bool alone = parts == call_.mesh[cut.mesh_dim];
    return (alone && chunk_length(size, parts, parts - 1) > 1) || size % parts == 0;
  });
}

}  // namespace dtensor_rules
