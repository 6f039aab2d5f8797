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

std::optional<FactorShare> Builder::split_share(const std::string& factor) const {
  for (FactorShare& share : plan->shares(rank->coordinate)) {
    if (share.name == factor && !share.mesh_dims.empty()) {
      return std::move(share);
    }
  }
  return std::nullopt;
}

Program::Program(std::shared_ptr<const Plan> plan, Coordinate coordinate)
    : plan_(std::move(plan)), rank_{plan_->call().mesh, std::move(coordinate)} {
  add_operands();
  Builder builder(*plan_, rank_);
  for (const auto& clause : plan_->rule().clauses) {
    clause->lower(builder);
  }
  steps_ = std::move(builder.before_call);
  steps_.emplace_back(builder.call);
  for (size_t index = 0; plan_->moves_results() && index < plan_->rule().results.size(); ++index) {
    for (const int element : result_elements()) {
      communicates_after_kernel_ |= result(index, element, nullptr).redistribution().communicates();
    }
  }
}

void Program::add_operands() {
  const Call& call = plan_->call();
  operands_.reserve(call.tensors.size());
  std::vector<std::vector<size_t>> sources(call.tensors.size());  // by the tensor's first position
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    const TensorArgument& tensor = call.tensors[i];
    const Outside arrival{tensor.layout, tensor.plain};
    const Place place = plan_->operand(i);
    Path entry{tensor.label(), tensor.shape, tensor.item_bytes, {}};
    entry.steps.reserve(2);
    entry.steps.emplace_back(Unwrap{arrival});
    entry.steps.emplace_back(Redistribute(entry, rank_, /*inward=*/true, arrival, place));
    divided_ |= place.divided != 0;

    std::vector<size_t>& earlier = sources[tensor.first];
    const auto twin = std::ranges::find_if(earlier, [&](size_t other) {
      const Place& there = operands_[other].entry.redistribution().place;
      return there.layout == place.layout && there.dual().layout == place.dual().layout;
    });
    const size_t source = twin == earlier.end() ? earlier.emplace_back(i) : *twin;
    operands_.push_back({std::move(entry), source, tensor.access, false, std::nullopt});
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
    operand.read_only = operand.access == Access::kRead &&
                        (is_shared(step.place, step.outside.layout) || (moves && !may_write));
    if (moves && (operand.access == Access::kMutate ||
                  (operand.access == Access::kRead && !operand.read_only))) {
      operand.write_back = write_back(i);
      communicates_after_kernel_ |= operand.write_back->redistribution().communicates();
    }
    communicates_ |= step.communicates();
    moves_operands_ |= moves;
  }
}

bool Program::tells_ranks_apart() const {
  return std::ranges::any_of(steps_, [](const CallStep& step) {
    const auto* set = std::get_if<SetInt>(&step);
    const auto* call = std::get_if<CallKernel>(&step);
    return set != nullptr ? set->adds : call == nullptr || call->collective_dims != 0;
  });
}

Path Program::write_back(size_t operand) const {
  const Path& entry = operands_.at(operand).entry;
  const Redistribute& step = entry.redistribution();
  return {entry.label,
          entry.shape,
          entry.item_bytes,
          {Redistribute(entry, rank_, /*inward=*/false, step.outside, step.place), WriteBack{}}};
}

Path Program::result(size_t index, int element, const Returned* returned) const {
  const Call& call = plan_->call();
  ResultPlace place = plan_->result(
      index, element, returned == nullptr ? nullptr : &returned->local_shape, rank_.coordinate);
  Path path{"result " + std::to_string(index), place.shape, 1, {}};
  Wrap wrap{{place.destination}};
  if (returned == nullptr) {
    for (const TensorArgument& tensor : call.tensors) {
      path.item_bytes = std::max(path.item_bytes, tensor.item_bytes);
    }
  } else {
    path.item_bytes = returned->item_bytes;
    place.divided &= ~returned->whole_gradient;
    wrap.dim_order = returned->dim_order;
  }
  path.steps.reserve(3);
  if (!(place.total == 1)) {
    path.steps.emplace_back(Scale{place.share, place.total});
  }
  path.steps.emplace_back(Redistribute(path, rank_, /*inward=*/false, {place.destination}, place));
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
