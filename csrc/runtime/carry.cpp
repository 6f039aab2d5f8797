#include "runtime/carry.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <utility>

#include "runtime/symbols.h"

namespace dtensor_rules {

Carrier::Carrier(const Carried& carried, std::vector<at::Tensor> shards, const Rank& rank)
    : carried_(&carried),
      rank_(&rank),
      index_(carried.line.index(rank.mesh, rank.coordinate)),
      count_(carried.line.count(rank.mesh)),
      shards_(std::move(shards)) {}

void Carrier::run(CarryStep::Stage stage, Peers& peers) {
  using Stage = CarryStep::Stage;
  operands.assign(shards_.size(), {});
  states.assign(carried_->states.size(), {});
  switch (stage) {
    case Stage::kProbe:
      probe();
      break;
    case Stage::kReceive:
      receive(peers);
      break;
    case Stage::kPassOn:
      pass_on(peers);
      break;
    case Stage::kValues:
      for (const size_t operand : carried_->overwritten) {
        operands[operand] = shards_[operand].defined() ? shards_[operand].clone() : at::Tensor();
      }
      if (const at::Tensor given = given_state(0); given.defined()) {
        set_state(0, own_start(given));
      }
      break;
    case Stage::kMap:
      // Such a recurrence need only be linear over the reals, so its map is no complex matrix.
      in_turn_ = !carried_->states[0].operand && returned_state(0, results).is_complex();
      if (in_turn_) {
        receive(peers);
        break;
      }
      from_values_ = std::move(results);
      ask_for_map(carried_->states[0].operand ? given_state(0) : returned_state(0, from_values_),
                  /*with_values=*/false);
      break;
    case Stage::kBoth:
      ask_for_map(given_state(0), /*with_values=*/true);
      break;
    case Stage::kFold:
      if (in_turn_) {
        pass_on(peers);
        share_last(peers);
      } else {
        fold(peers);
      }
  }
}

at::Tensor Carrier::given_state(size_t index) const {
  const Carried::State& state = carried_->states[index];
  return state.operand ? shards_[*state.operand].expand_symint(to_symints(state.shape))
                       : at::Tensor();
}

at::Tensor& Carrier::returned_state(size_t index, std::vector<Result>& among) const {
  const Carried::State& state = carried_->states[index];
  const auto found = std::ranges::find(among, state.result, &Result::index);
  if (found == among.end() || found->element != kNotInList) {
    throw ContractError(concat("returned no tensor as result ", state.result,
                               ", the last value of ", state.name,
                               ", which the next rank needs. If a flag asks for it, name "
                               "that: carry ",
                               state.name, " along ", carried_->share.name, " last if flag."));
  }
  if (found->tensor.dim() != std::ssize(state.shape)) {
    throw ContractError(concat("returned the last value of ", state.name, " with shape ",
                               to_shape(found->tensor.sym_sizes()), ", but the rule gives it ",
                               state.shape.size(), " dims. Correct the rule."));
  }
  return found->tensor;
}

// Empty if what the kernel returned can take the place of what it took.
std::string Carrier::misfit(size_t index, const at::Tensor& took,
                            const at::Tensor& returned) const {
  if (c10::canCast(returned.scalar_type(), took.scalar_type())) {
    return "";
  }
  return concat("took ", carried_->states[index].name, " as ",
                c10::getDtypeNames(took.scalar_type()).first, ", and returned it as ",
                c10::getDtypeNames(returned.scalar_type()).first,
                ". Pass it with that dtype, as the next rank will get it.");
}

void Carrier::set_state(size_t index, const at::Tensor& state) {
  const std::optional<size_t> operand = carried_->states[index].operand;
  (operand ? operands[*operand] : states[index]) = state.contiguous();
}

// A segment that ends where a part ends belongs to that part, even if it is empty.
Carrier::Segments Carrier::segments(const at::Tensor& state) const {
  at::Tensor bounds = shards_[carried_->bounds.value_or(0)].to(state.device(), at::kLong);
  const Size rows = to_size(state.sym_size(0));
  if (bounds.dim() == 1 && to_size(bounds.sym_size(0)) == rows) {
    bounds = at::cat({bounds.new_zeros({1}), bounds});
  }
  if (bounds.dim() != 1 || to_size(bounds.sym_size(0)) != rows + 1) {
    throw ShardingError(concat(carried_->states[0].name, " has ", rows,
                               " rows, one for each segment, but the bounds have shape ",
                               to_shape(bounds.sym_sizes()), ". Pass ", rows + 1,
                               " bounds in one dim, or remove `per` from the rule."));
  }
  std::vector<int64_t> shape(state.dim(), 1);
  shape[0] = -1;
  const at::Tensor starts = bounds.slice(0, 0, -1).reshape(shape);
  const at::Tensor ends = bounds.slice(0, 1).reshape(shape);
  const at::Scalar begin(to_symint(carried_->share.offset));
  const at::Scalar end(to_symint(carried_->share.offset + carried_->share.length));
  const at::Tensor after_begin = ends.gt(begin);
  const at::Tensor by_end = ends.le(end);
  at::Tensor ending = index_ + 1 == count_ ? after_begin : by_end;
  if (index_ > 0) {
    ending = ending.logical_and(after_begin);
  }
  return {starts.lt(begin).logical_and(after_begin), starts.lt(end).logical_and(ends.gt(end)),
          std::move(ending)};
}

// The call leaves no trace: autograd does not see it, and it writes to copies.
void Carrier::probe() {
  for (size_t i = 0; i < shards_.size(); ++i) {
    if (shards_[i].defined() && is_differentiable(shards_[i])) {
      operands[i] = shards_[i].detach();
    }
  }
  for (const size_t i : carried_->overwritten) {
    operands[i] = shards_[i].defined() ? shards_[i].detach().clone() : at::Tensor();
  }
}

// A message has one row on the rank that holds the state, and none elsewhere. It changes one
// coordinate at a time, from the innermost, and only the ranks along that mesh dim take part.
at::Tensor Carrier::hand_over(at::Tensor message, int64_t from, Peers& peers) const {
  int64_t holder = from;
  int64_t stride = 1;
  for (const int mesh_dim : carried_->line.innermost_first()) {
    const int64_t ranks = rank_->mesh[mesh_dim];
    const auto place = [&](int64_t index) { return index / stride % ranks; };
    const int64_t next = holder + (place(from + 1) - place(holder)) * stride;
    if (next != holder && index_ - place(index_) * stride == holder - place(holder) * stride) {
      Shape sent(ranks);
      Shape received(ranks);
      sent[place(next)] = index_ == holder ? 1 : 0;
      received[place(holder)] = index_ == next ? 1 : 0;
      message = peers.exchange(message, sent, received, mesh_dim);
    }
    holder = next;
    stride *= ranks;
  }
  return message;
}

void Carrier::receive(Peers& peers) {
  blanks_.resize(carried_->states.size());
  std::vector<at::Tensor> starts;
  for (size_t i = 0; i < blanks_.size(); ++i) {
    at::Tensor& start = starts.emplace_back(given_state(i));
    if (!start.defined() && index_ > 0) {
      const at::Tensor& probed = returned_state(i, results);
      start = probed.new_zeros_symint(probed.sym_sizes());
    }
    if (start.defined()) {
      blanks_[i] = (carried_->bounds ? start.detach() : start.detach().unsqueeze(0)).slice(0, 0, 0);
      set_state(i, start);
    }
  }
  for (int64_t from = 0; from < index_; ++from) {
    for (size_t i = 0; i < blanks_.size(); ++i) {
      const at::Tensor message = hand_over(blanks_[i], from, peers);
      if (from + 1 == index_) {
        set_state(i, carried_->bounds ? message.where(segments(starts[i]).continued, starts[i])
                                      : message.select(0, 0));
      }
    }
  }
}

// A fault is raised only after the hand-overs, so that later ranks come to raise it too.
void Carrier::pass_on(Peers& peers) {
  std::vector<at::Tensor> messages;
  std::string fault;
  for (size_t i = 0; i < blanks_.size(); ++i) {
    at::Tensor& last = returned_state(i, results);
    const at::Tensor zero = last.new_zeros({});
    at::Tensor message;
    if (carried_->bounds) {
      const Segments masks = segments(last);
      message = last.where(masks.continuing, zero).sum(0, /*keepdim=*/true, last.scalar_type());
      last = last.where(masks.ending, zero);
    } else {
      message = last.unsqueeze(0);
      // Constant zeros would let a compiler merge the all-reduces of two calls, on some ranks only.
      last = index_ + 1 == count_ ? last : last.where(last.new_zeros({}, at::kBool), zero);
    }
    blanks_[i] = blanks_[i].defined() ? blanks_[i] : message.detach().slice(0, 0, 0);
    const Shape found = to_shape(message.sym_sizes().slice(1));
    Shape due = to_shape(blanks_[i].sym_sizes().slice(1));
    if (found != due) {
      close(fault, "took ", carried_->states[i].name, " with shape ", due,
            ", and returned it with shape ", found,
            ". Only a state that keeps its shape can be carried.");
    }
    close(fault, misfit(i, blanks_[i], message));
    due.insert(due.begin(), 1);
    messages.push_back(fault.empty() ? message.to(blanks_[i].scalar_type())
                                     : blanks_[i].new_zeros_symint(to_symints(due)));
  }
  for (int64_t from = index_; from + 1 < count_; ++from) {
    for (size_t i = 0; i < blanks_.size(); ++i) {
      hand_over(from == index_ ? messages[i] : blanks_[i], from, peers);
    }
  }
  if (!fault.empty()) {
    throw ContractError(fault);
  }
}

// For a plan that was to run at once, and so expects a replica unless segments have rows.
void Carrier::share_last(Peers& peers) {
  at::Tensor& last = returned_state(0, results);
  for (size_t i = 0; i < carried_->line.mesh_dims.size() && !carried_->bounds; ++i) {
    last = peers.all_reduce(last, Pending::kSum, carried_->line.mesh_dims[i]);
  }
}

}  // namespace dtensor_rules
