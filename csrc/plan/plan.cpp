#include "plan/plan.h"

#include <algorithm>
#include <map>
#include <utility>

#include "notation/errors.h"
#include "plan/parts.h"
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
    if (problem.factors[i].outer != kNoFactor) {
      choices.push_back({Choice::Kind::kSplit, i, /*joint=*/true});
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
  if (choice.kind == Choice::Kind::kReplicate) {
    return "";
  }
  const Factor& factor = problem.factors[choice.index];
  return choice.joint ? concat("(", problem.factors[factor.outer].name, " ", factor.name, ")")
                      : factor.name;
}

[[noreturn]] void refuse_plain(const TensorArgument& tensor) {
  throw ShardingError(concat(
      tensor.label(), " is a plain tensor of shape ", tensor.shape,
      " among DTensors, so nothing says how it lies on the mesh. If it is this rank's shard or "
      "replica, as a parallelized module's output is, pass DTensor.from_local(",
      tensor.parameter,
      ", mesh, placements), or give that module's style use_local_output=False. To split a whole "
      "tensor that needs no gradient, or a new parameter, use distribute_tensor. If the rule is "
      "yours, you can add '; plain ",
      tensor.name,
      "' to it. That assumes, unchecked, that every rank holds the whole tensor with the same "
      "values, and is wrong for a rank's own batch."));
}

}  // namespace

Shape Place::kernel_shape(const Shape& shape, const Mesh& mesh,
                          const Coordinate& coordinate) const {
  Shape local = local_shape(shape, layout, mesh, coordinate);
  for (const Cut& selection : selections) {
    local[selection.dim] = local[selection.dim] / selection.pieces;
  }
  for (const Halo& halo : halos) {
    local[halo.dim] = halo.widened(mesh, halo.line.index(mesh, coordinate)).length();
  }
  return local;
}

Place Place::dual() const {
  Place dual{{layout.cuts, {}}, divided, selections, halos, shares_halos};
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
  if (call_.local) {
    for (TensorArgument& tensor : call_.tensors) {
      tensor.admitted = !tensor.plain;
    }
    for (const std::vector<size_t>& tensors : group_tensors()) {
      given_.push_back(place_parts(*rule_, call_, tensors));
    }
    settle_gradients(call_);
  }
  for (TensorArgument& tensor : call_.tensors) {
    if (!tensor.admitted) {
      refuse_plain(tensor);
    }
    tensor.layout = canonical(std::move(tensor.layout), tensor.shape, call_.meshes.at(tensor.mesh));
    call_.derives_gradients = call_.derives_gradients || tensor.derives_gradient;
  }
  check_meshes();
  bind_problems();
  choose_splits();
  if (parts_a_mutated_tensor()) {
    call_.whole_because = "a mutated tensor is passed twice, and must stay one tensor";
    bind_problems();
    choose_splits();
  }
}

// Problems on different meshes can have nothing in common that the ranks would have to combine.
void Plan::check_meshes() const {
  if (call_.meshes.size() == 1) {
    return;
  }
  const auto refuse = [](const auto&... what) {
    throw ShardingError(concat("the lists hold tensors of several meshes, and ", what...,
                               ". Make one call for each mesh."));
  };
  if (call_.split_alike) {
    refuse("one stream of random numbers cannot suit them all");
  }
  if (std::ranges::count(call_.results, ResultKind::kTensor) > 0) {
    refuse("a result that is no list cannot lie on them all");
  }
  for (const TensorArgument& tensor : call_.tensors) {
    if (tensor.index == kNotInList && (tensor.derives_gradient || tensor.layout != Layout{})) {
      refuse(tensor.label(), ", which serves them all, ",
             tensor.derives_gradient ? "needs a gradient" : "is not replicated");
    }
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
    if (tensor.first != i && (operand(i).layout != operand(tensor.first).layout ||
                              operand(i).halos != operand(tensor.first).halos)) {
      parted.insert(tensor.first);
    }
  }
  return std::ranges::any_of(parted, [&](size_t first) { return mutated.contains(first); });
}

std::vector<std::vector<size_t>> Plan::group_tensors() {
  std::vector<std::vector<size_t>> members(call_.zipped ? common_length(call_) : 1);
  for (size_t i = 0; i < call_.tensors.size(); ++i) {
    const TensorArgument& tensor = call_.tensors[i];
    const bool own = call_.zipped && tensor.index != kNotInList;
    const size_t first = own ? static_cast<size_t>(tensor.index) : 0;
    indices_[i] = {first, static_cast<int>(members[first].size())};
    for (size_t problem = first; problem < (own ? first + 1 : members.size()); ++problem) {
      members[problem].push_back(i);
    }
  }
  return members;
}

void Plan::bind_problems() {
  problems_.clear();
  for (const std::vector<size_t>& members : group_tensors()) {
    std::vector<const TensorArgument*> tensors(members.size());
    std::ranges::transform(members, tensors.begin(), [&](size_t i) { return &call_.tensors[i]; });
    Problem& problem = problems_.emplace_back(bind_problem(*rule_, call_, tensors));
    restrict_splits(*rule_, call_, problem);
    if (call_.local) {
      follow_parts(given_[problems_.size() - 1], problem);
    }
  }
}

// A sum over all the problems would count a replicated one once per rank if another were split.
bool Plan::problems_must_agree() const {
  if (problems_.size() == 1 || call_.meshes.size() > 1) {
    return false;
  }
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
  const Mesh& mesh = call_.meshes[0];
  const auto solve = [&](std::vector<Demand> demands) {
    splits_.clear();
    for (const Problem& problem : problems_) {
      const Mesh& own = call_.meshes[problem.mesh];
      demands.resize(own.size(), Demand::kAny);
      std::optional<Split> split = find_split(problem, own, demands);
      if (!split) {
        return false;
      }
      splits_.push_back(std::move(*split));
    }
    return true;
  };
  solve({});
  if (!problems_must_agree()) {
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

size_t Plan::problem_of(int element) const {
  return call_.zipped && element != kNotInList
             ? std::min(static_cast<size_t>(element), problems_.size() - 1)
             : 0;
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
  std::vector<Split> splits;
  for (const Problem& problem : problems_) {
    const Mesh& mesh = call_.meshes[problem.mesh];
    if (choices.size() != mesh.size()) {
      return false;
    }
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
    auto best = Costs(problem, mesh).best_split(picked);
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
    bytes += Costs(problems_[i], mesh_of(i)).price(splits_[i]).bytes;
  }
  return bytes;
}

uint32_t Plan::divided_mesh_dims(size_t problem) const {
  const Mesh& mesh = mesh_of(problem);
  uint32_t bits = 0;
  for (size_t mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
    if (splits_[problem].choices[mesh_dim].kind != Choice::Kind::kReplicate && mesh[mesh_dim] > 1) {
      bits |= 1U << mesh_dim;
    }
  }
  return bits;
}

Place Plan::operand(size_t tensor) const {
  const auto [problem, operand] = indices_.at(tensor);
  const Problem& bound = problems_[problem];
  const Split& split = splits_[problem];
  Place place{operand_layout(bound, mesh_of(problem), split, operand), divided_mesh_dims(problem),
              selections(bound, mesh_of(problem), split, bound.operands[operand]),
              halos_of(split, bound.operands[operand], call_.tensors[tensor].shape),
              /*shares_halos=*/true};
  // It is a replica, and all that counts is whether some ranks do different work with it.
  if (bound.operands[operand].shared && call_.meshes.size() > 1) {
    place.divided = 0;
    for (size_t other = 0; other < problems_.size() && place.divided == 0; ++other) {
      place.divided = divided_mesh_dims(other) != 0 ? 1 : 0;
    }
  }
  return place;
}

std::vector<FactorShare> Plan::shares(const Coordinate& coordinate, std::string_view of) const {
  std::vector<FactorShare> shares;
  const Problem& problem = problems_[0];
  const std::vector<Factor>& factors = problem.factors;
  std::vector<std::optional<Reach>> reaches(factors.size());
  std::ranges::transform(factors, reaches.begin(), &Factor::reach);
  for (const Operand& operand : problem.operands) {
    for (const Reach& reach : operand.reaches) {
      reaches[reach.factor] = operand.tensor->name == of ? reach : reaches[reach.factor];
    }
  }
  for (int index = 0; std::cmp_less(index, factors.size()); ++index) {
    if (const std::optional<Size>& size = factors[index].size) {
      const Range own = range_of(problem, mesh_of(0), splits_[0], index, coordinate);
      shares.push_back({widened(own, problem, reaches[index]), factors[index].name, *size});
    }
  }
  return shares;
}

// Of chunks, the first rank of a mesh dim always gets a part of whatever is left to cut.
std::optional<Coordinate> Plan::busy_neighbour(size_t problem, const Coordinate& coordinate) const {
  const Split& split = splits_.at(problem);
  std::optional<Coordinate> busy;
  for (const Cut& cut : split.cuts) {
    const Coordinate& tried = busy ? *busy : coordinate;
    if (range_of(problems_[problem], mesh_of(problem), split, cut.dim, tried).length == 0) {
      busy = Coordinate(tried);
      (*busy)[cut.mesh_dim] = 0;
      if (cut.parts) {
        const Shape& lengths = cut.parts->lengths;
        const auto first = std::ranges::find_if(lengths, [](const Size& part) { return part > 0; });
        const Coordinate there =
            Line{cut.parts->mesh_dims}.coordinate(mesh_of(problem), first - lengths.begin());
        for (const int mesh_dim : cut.parts->mesh_dims) {
          (*busy)[mesh_dim] = there[mesh_dim];
        }
      }
    }
  }
  return busy;
}

bool Plan::leaves_a_rank_idle(size_t problem) const {
  const Split& split = splits_.at(problem);
  return std::ranges::any_of(split.cuts, [&](const Cut& cut) {
    return leaves_a_shard_empty(problems_[problem], mesh_of(problem), split, cut.dim);
  });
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
  const Mesh& mesh = mesh_of(problem);
  return std::ranges::all_of(cuts, [&](const Cut& cut) {
    const Size size = problems_[problem].factors[cut.dim].size.value_or(0);
    int64_t parts = 1;
    for (const Cut& other : cuts) {
      parts *= other.dim == cut.dim ? other.pieces * mesh[other.mesh_dim] : 1;
    }
    if (cut.parts) {
      return std::ranges::all_of(cut.parts->lengths, [](const Size& part) { return part > 1; });
    }
    const bool alone = parts == mesh[cut.mesh_dim];
    return (alone && chunk_length(size, parts, parts - 1) > 1) ||
           (size % parts == 0 && !problems_[problem].factors[cut.dim].ends_short());
  });
}

}  // namespace dtensor_rules
