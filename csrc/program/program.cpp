#include "program/program.h"

#include <algorithm>
#include <utility>

namespace dtensor_rules {
namespace {

// Whether ranks that do different work hold the same elements of a tensor.
bool is_shared(const Place& place, const Layout& arrived) {
  for (int mesh_dim = 0; (place.divided >> mesh_dim) != 0; ++mesh_dim) {
    if ((place.divided >> mesh_dim & 1U) != 0 && place.layout.cut_on(mesh_dim) == nullptr &&
        (place.layout.pending[mesh_dim] == Pending::kNone ||
         arrived.pending[mesh_dim] == Pending::kNone)) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::optional<FactorShare> Builder::split_share(const std::string& factor,
                                                std::string_view of) const {
  for (FactorShare& share : plan->shares(rank->coordinate, of)) {
    if (share.name == factor && !share.mesh_dims.empty()) {
      return std::move(share);
    }
  }
  return std::nullopt;
}

Program::Program(std::shared_ptr<const Plan> plan, const std::vector<Coordinate>& coordinates)
    : plan_(std::move(plan)), skips_kernel_(plan_->rule().results.empty()) {
  for (const Mesh& mesh : plan_->call().meshes) {
    ranks_.push_back({mesh, coordinates.at(ranks_.size())});
  }
  for (size_t problem = 0; problem < plan_->problem_count(); ++problem) {
    const bool some_idle = plan_->leaves_a_rank_idle(problem);
    const Coordinate& own = ranks_[plan_->mesh_index(problem)].coordinate;
    busy_neighbours_.push_back(some_idle ? plan_->busy_neighbour(problem, own) : std::nullopt);
    leaves_ranks_idle_ = leaves_ranks_idle_ || some_idle;
    skips_kernel_ = skips_kernel_ && busy_neighbours_.back();
  }
  const Rank seen{rank().mesh, kernel_coordinate(kNotInList)};
  Builder builder(*plan_, plan_->call().zipped ? rank() : seen);
  for (const auto& clause : plan_->rule().clauses) {
    clause->lower(builder);
  }
  add_operands(builder);
  steps_ = std::move(builder.before_call);
  steps_.insert(steps_.end(), builder.carry_in.begin(), builder.carry_in.end());
  steps_.emplace_back(builder.call);
  steps_.insert(steps_.end(), builder.carry_out.begin(), builder.carry_out.end());
  carried_ = std::move(builder.carried);
  exchanges_ |= carried_ != nullptr;
  communicates_after_kernel_ |= carried_ != nullptr;
  for (size_t index = 0; index < plan_->rule().results.size(); ++index) {
    for (const int element : plan_->may_move(index) ? result_elements() : std::vector<int>()) {
      const Path path = result(index, element, nullptr);
      communicates_ |= path.redistribution().communicates();
      communicates_after_kernel_ |=
          std::ranges::any_of(path.redistribution().moves, &Move::communicates);
    }
  }
}

const Coordinate& Program::kernel_coordinate(int element) const {
  const std::optional<Coordinate>& busy = busy_neighbours_[plan_->problem_of(element)];
  return busy ? *busy : rank(element).coordinate;
}

void Program::add_operands(const Builder& builder) {
  const Call& call = plan_->call();
  operands_.reserve(call.tensors.size());
  std::vector<std::vector<size_t>> sources(call.tensors.size());  // by the tensor's first position
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    const TensorArgument& tensor = call.tensors[i];
    const Outside arrival{
        tensor.layout,   tensor.plain, tensor.unstated != 0 || tensor.on_submesh,
        tensor.unstated, tensor.terms, tensor.on_submesh ? std::optional(i) : std::nullopt};
    const Place place = plan_->operand(i);
    Path entry{tensor.label(), tensor.shape, tensor.item_bytes, {}, tensor.mesh};
    const Rank& rank = ranks_[tensor.mesh];
    entry.steps.reserve(2);
    entry.steps.emplace_back(Unwrap{arrival});
    entry.steps.emplace_back(Redistribute(entry, rank, /*inward=*/true, arrival, place));
    divided_ |= place.divided != 0;
    exchanges_ |= !place.halos.empty();
    widest_item_ = std::max(widest_item_, tensor.item_bytes);
    std::optional<Shape> stand_in;
    if (is_idle(tensor.index) && !place.layout.cuts.empty()) {
      stand_in = place.kernel_shape(tensor.shape, rank.mesh, kernel_coordinate(tensor.index));
      if (stand_in == place.kernel_shape(tensor.shape, rank.mesh, rank.coordinate)) {
        stand_in.reset();
      }
    }

    std::vector<size_t> nothing;
    std::vector<size_t>& earlier =
        builder.substituted.contains(tensor.name) ? nothing : sources[tensor.first];
    const auto twin = std::ranges::find_if(earlier, [&](size_t other) {
      const Place& there = operands_[other].entry.redistribution().place;
      return there.layout == place.layout && there.dual().layout == place.dual().layout &&
             there.selections == place.selections && there.halos == place.halos;
    });
    const size_t source = twin == earlier.end() ? earlier.emplace_back(i) : *twin;
    operands_.push_back(
        {std::move(entry), source, tensor.access, false, std::nullopt, std::move(stand_in)});
    Access& access = operands_[source].access;
    access = access == Access::kRead || tensor.mutated() ? tensor.access : access;
  }
  // A function with no result writes somewhere, perhaps through a pointer.
  const bool may_write = !call.declares_writes && plan_->rule().results.empty();
  for (size_t i = 0; i < operands_.size(); ++i) {
    OperandSteps& operand = operands_[i];
    if (operand.source != i) {
      continue;
    }
    const Redistribute& step = operand.entry.redistribution();
    const bool moves = !step.moves.empty();
    const std::string& name = call.tensors[i].name;
    const bool lost = builder.read_only.contains(name) || builder.substituted.contains(name);
    operand.read_only =
        operand.access == Access::kRead &&
        (lost || is_shared(step.place, step.outside.layout) || (moves && !may_write));
    if (moves && (operand.access == Access::kMutate ||
                  (operand.access == Access::kRead && !operand.read_only))) {
      operand.write_back = write_back(i);
      communicates_after_kernel_ |= operand.write_back->redistribution().communicates();
    }
    communicates_ |= step.communicates() || communicates_after_kernel_;
    moves_operands_ |= moves;
  }
}

bool Program::tells_ranks_apart() const {
  return leaves_ranks_idle_ || exchanges_ || std::ranges::any_of(steps_, [](const CallStep& step) {
           const auto* set = std::get_if<SetInt>(&step);
           const auto* call = std::get_if<CallKernel>(&step);
           return set != nullptr ? set->adds : call == nullptr || call->collective_dims != 0;
         });
}

Path Program::write_back(size_t operand) const {
  const Path& entry = operands_.at(operand).entry;
  const Redistribute& step = entry.redistribution();
  Place place = step.place;
  place.shares_halos = false;
  Outside home = step.outside;
  home.terms = 0;  // as for a result
  return {
      entry.label,
      entry.shape,
      entry.item_bytes,
      {Redistribute(entry, ranks_[entry.mesh], /*inward=*/false, std::move(home), std::move(place)),
       WriteBack{}},
      entry.mesh};
}

Shape Program::idle_shape(size_t index, int element, const Shape& returned) const {
  const ResultPlace place = plan_->result(index, element, &returned, kernel_coordinate(element));
  return place.kernel_shape(place.shape, rank(element).mesh, rank(element).coordinate);
}

Path Program::result(size_t index, int element, const Returned* returned) const {
  const Coordinate& coordinate = kernel_coordinate(element);
  ResultPlace place = returned == nullptr ? plan_->result(index, element, nullptr, coordinate)
                                          : plan_->result(index, element, &returned->local_shape,
                                                          coordinate, returned->floating);
  const size_t mesh = plan_->mesh_index(plan_->problem_of(element));
  Path path{"result " + std::to_string(index), place.shape, 1, {}, mesh};
  const bool local = plan_->call().local.has_value();
  Wrap wrap{{place.destination, /*plain=*/local, local}};
  if (returned == nullptr) {
    path.item_bytes = widest_item_;
  } else {
    path.item_bytes = returned->item_bytes;
    place.divided &= ~returned->whole_gradient;
    wrap.dim_order = returned->dim_order;
  }
  path.steps.reserve(3);
  if (!(place.total == 1)) {
    path.steps.emplace_back(Scale{place.share, place.total});
  }
  Redistribute exit(path, ranks_[mesh], /*inward=*/false, wrap.to, place);
  for (Move& move : exit.moves) {
    move.finishes |=
        move.kind == Move::Kind::kAllReduce && (place.finished >> move.mesh_dim & 1U) != 0;
  }
  path.steps.emplace_back(std::move(exit));
  path.steps.emplace_back(std::move(wrap));
  return path;
}

std::vector<int> Program::result_elements() const {
  std::vector<int> elements;
  for (int i = 0; std::cmp_less(i, plan_->problem_count()); ++i) {
    elements.push_back(plan_->call().zipped ? i : kNotInList);
  }
  return elements;
}

}  // namespace dtensor_rules
