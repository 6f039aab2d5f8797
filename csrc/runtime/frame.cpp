#include "runtime/frame.h"

#include <ATen/ops/randint.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <utility>

#include "runtime/collectives.h"
#include "runtime/symbols.h"

namespace dtensor_rules {
namespace {

// Ranks' graphs differ in what they use if the kernel is a function, or if they exchange rows.
std::vector<std::shared_ptr<const Site>> share(std::vector<Site> sites, const Program& program,
                                               bool traced) {
  const bool witnessed = traced && program.divided();
  const auto witness = witnessed ? std::make_shared<at::Tensor>() : nullptr;
  std::vector<std::shared_ptr<const Site>> shared;
  for (Site& site : sites) {
    if (witnessed) {
      site.mesh = std::make_shared<LocalMesh>(*site.mesh);
      site.mesh->witness = witness;
      site.mesh->witnesses_gradients = program.tells_ranks_apart();
      site.mesh->witnesses_all = !program.plan().call().is_op || program.exchanges();
    }
    shared.push_back(std::make_shared<Site>(std::move(site)));
  }
  return shared;
}

}  // namespace

Executable::Executable(std::shared_ptr<const Program> program, std::vector<Site> sites, bool traced)
    : program(std::move(program)),
      sites(share(std::move(sites), *this->program, traced)),
      site(this->sites.at(0)),
      traced(traced) {
  if (this->program->exchanges() && !site->mesh->rising) {
    throw ShardingError(
        site->name +
        ": a halo or a carry needs a mesh whose ranks rise along each dim, as those of a process "
        "group do. Build the mesh with init_device_mesh, or sort its ranks.");
  }
  const Call& call = this->program->plan().call();
  auto paths = std::make_shared<Paths>();
  for (const OperandSteps& operand : this->program->operands()) {
    const bool own = operand.source == paths->size();
    paths->push_back(own ? std::make_shared<BoundPath>(
                               std::shared_ptr<const Path>(this->program, &operand.entry),
                               this->sites[operand.entry.mesh])
                         : nullptr);
    split_operands += own && is_split(operand.source) ? 1 : 0;
    compares = compares || (operand.read_only && !call.declares_writes && !traced);
  }
  entries = std::move(paths);
  records = call.derives_gradients;
  const bool several = std::ranges::any_of(call.meshes, [](const Mesh& mesh) {
    return std::ranges::any_of(mesh, [](int64_t ranks) { return ranks > 1; });
  });
  watches_draws = several && std::ranges::none_of(this->program->steps(), [](const CallStep& step) {
                    return std::holds_alternative<Reseed>(step);
                  });
  watches_captures = several && !call.is_op && !traced;
  results_.resize(call.results.size());
}

std::shared_ptr<BoundPath> Executable::bind(Path path) const {
  const std::shared_ptr<const Site>& own = sites[path.mesh];
  return std::make_shared<BoundPath>(std::move(path), own);
}

std::shared_ptr<BoundPath> Executable::result_path(size_t index, int element,
                                                   const at::Tensor& local,
                                                   const std::vector<int64_t>& dim_order,
                                                   uint32_t whole_gradient) {
  const auto make = [&] {
    const Program::Returned returned{to_shape(local.sym_sizes()), local.element_size(),
                                     local.is_floating_point(), dim_order, whole_gradient};
    return bind(program->result(index, element, &returned));
  };
  if (local.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    return make();
  }
  c10::SmallVector<int64_t, 8> facts{static_cast<int64_t>(local.scalar_type()), whole_gradient,
                                     local.dim()};
  facts.append(dim_order.begin(), dim_order.end());
  facts.append(local.sizes().begin(), local.sizes().end());
  const auto slot = static_cast<size_t>(int64_t{element} + 1);
  if (slot < results_[index].size() && std::ranges::equal(results_[index][slot].facts, facts)) {
    return results_[index][slot].path;
  }
  std::shared_ptr<BoundPath> path = make();
  results_[index].resize(std::max(results_[index].size(), slot + 1));
  results_[index][slot] = {{facts.begin(), facts.end()}, path};
  return path;
}

const Path* Executable::latest_result_path(size_t index, int element) const {
  const std::vector<KnownResult>& known = results_.at(index);
  const auto slot = static_cast<size_t>(int64_t{element} + 1);
  return slot < known.size() && known[slot].path ? &known[slot].path->path() : nullptr;
}

std::shared_ptr<BoundPath> Executable::write_back(size_t operand) {
  write_backs_.resize(entries->size());
  if (!write_backs_[operand]) {
    write_backs_[operand] = bind(program->write_back(operand));
  }
  return write_backs_[operand];
}

bool Executable::is_split(size_t operand) const {
  const Path& entry = program->operands()[operand].entry;
  const Mesh& mesh = sites[entry.mesh]->mesh->mesh;
  return std::ranges::any_of(entry.redistribution().place.layout.cuts,
                             [&](const Cut& cut) { return mesh[cut.mesh_dim] > 1; });
}

bool Executable::shards_are_alike(int element) {
  const auto slot = static_cast<size_t>(int64_t{element} + 1);
  alike_.resize(std::max(alike_.size(), slot + 1));
  if (!alike_[slot]) {
    alike_[slot] = program->plan().shards_are_alike(element);
  }
  return alike_[slot].value_or(false);
}

Frame::Frame(std::shared_ptr<Executable> executable, std::span<const Sharded> operands,
             uint64_t flags)
    : executable_(std::move(executable)), operands_(operands), flags_(flags) {
  const Paths& entries = *executable_->entries;
  for (size_t i = 0; i < operands_.size(); ++i) {
    if (program().operands()[i].access == Access::kMutate && entries[i]) {
      refuse_overlap(i);
    }
  }
  shards_.resize(operands_.size());
  if (executable_->records) {
    Entered entered = enter(executable_->entries, operands_);
    entered_ = std::move(entered.shards);
    entry_ = std::move(entered.link);
    if (program().divided() && entry_.is_valid()) {
      links_ = {entry_};
    }
  }
  const bool needs_versions = !is_op() && c10::InferenceMode::is_enabled();
  for (size_t i = 0; i < operands_.size(); ++i) {
    const at::Tensor& local = operands_[i].local;
    if (!entries[i]) {
      continue;
    }
    if (!executable_->records) {
      // Dynamo tells tensors apart by identity, so it gets new ones.
      if (!entries[i]->moves() &&
          (is_op() || !(needs_versions || executable_->traced || local.requires_grad()))) {
        shards_[i] = &local;
        continue;
      }
      entered_.resize(operands_.size());
      entered_[i] = entries[i]->enter(operands_[i]);
      entered_[i] = needs_versions ? with_versions(entered_[i]) : std::move(entered_[i]);
    }
    shards_[i] = &entered_[i];
  }
  if (program().leaves_ranks_idle()) {
    bring_in_stand_ins();
  }
}

at::Device Frame::device() const {
  const auto found = std::ranges::find_if(operands_, [](const Sharded& operand) {
    return operand.distribution || !operand.local.is_cpu();
  });
  return (found == operands_.end() ? operands_[0] : *found).local.device();
}

const CallKernel* Frame::run_to_kernel(Arguments& arguments) {
  if (running_ != nullptr) {
    check_kernel(arguments);
    running_ = nullptr;
    for (const auto& [operand, substitute] : substitutes_) {
      shards_[operand] = substitute.shard;
    }
    substitutes_.clear();
  }
  const std::vector<CallStep>& steps = program().steps();
  while (running_ == nullptr && next_step_ < steps.size()) {
    std::visit([&](const auto& step) { run(step, arguments); }, steps[next_step_++]);
  }
  return running_;
}

void Frame::run(const SetInt& step, Arguments& arguments) {
  arguments.set(step);
}

// An index that no rank has, such as one that marks padding, stays what it is.
void Frame::run(const Rebase& step, Arguments& /*arguments*/) {
  const at::Tensor& given = *shards_[step.operand];
  if (!c10::isIntegralType(given.scalar_type(), /*includeBool=*/false)) {
    throw ShardingError(concat(step.label, " holds positions along ", step.share.name,
                               " by the rule, but no integers. Pass a tensor of those."));
  }
  const at::Scalar length(to_symint(step.share.length));
  const at::Tensor whole = given.to(at::kLong);
  at::Tensor local = whole.sub(at::Scalar(to_symint(step.share.offset)));
  if (step.clamps) {
    local = local.clamp(0, length);
  } else {
    const int64_t other = step.otherwise.value_or(example(to_symint(step.share.length)));
    const int bits = 8 * static_cast<int>(given.element_size()) - (given.is_signed() ? 1 : 0);
    if ((other < 0 && !given.is_signed()) ||
        (bits < 63 && (other < 0 ? ~other : other) >> bits != 0)) {
      throw ShardingError(
          concat(step.label, " cannot hold ", other,
                 ", which stands for the indices of other ranks. Pass it as int64."));
    }
    const at::Scalar size(to_symint(step.share.size));
    const at::Tensor valid =
        whole.ge(0).logical_and(step.otherwise ? whole.lt(size) : whole.le(size));
    const at::Tensor foreign = local.lt(0).logical_or(local.ge(length));
    local =
        local.masked_fill(foreign, step.otherwise ? at::Scalar(other) : length).where(valid, whole);
  }
  rebased_.emplace_back(step.operand, local.to(given.scalar_type()));
}

void Frame::run(const CarryStep& step, Arguments& arguments) {
  const Carried& carried = *step.carried;
  if (!carrier_) {
    std::vector<at::Tensor> shards;
    for (const at::Tensor* shard : shards_) {
      shards.push_back(shard == nullptr ? at::Tensor() : *shard);
    }
    carrier_ = std::make_unique<Carrier>(carried, std::move(shards), program().rank());
    if (!carried.flag.empty()) {
      arguments.set_flag(carried.flag);
    }
  }
  Peers peers(executable_->site->mesh, !is_op(), links_);
  carrier_->run(step.stage, peers);
  links_ = peers.take_links();
  for (size_t i = 0; i < carried.states.size(); ++i) {
    if (!carried.states[i].operand) {
      arguments.set_tensor(carried.states[i].name, carrier_->states[i]);
    }
  }
}

void Frame::substitute(size_t operand, const at::Tensor& tensor) {
  if (tensor.defined()) {
    Substitute& made =
        substitutes_.try_emplace(operand, Substitute{shards_[operand], {}}).first->second;
    made.tensor = is_op() ? tensor : with_versions(tensor);
    shards_[operand] = &made.tensor;
  }
}

// The draw moves the caller's generator on, and checkpointing restores that before it recomputes.
// Ranks may have been seeded differently, so replicas agree on it.
void Frame::run(const Reseed& step, Arguments& arguments) {
  constexpr int64_t kSeeds = int64_t{1} << 62;
  const std::vector<at::Generator>& generators = arguments.generators();
  const auto options = at::TensorOptions(at::kLong);
  seed_ = generators.empty()
              ? at::randint(kSeeds, {1}, options.device(at::kCPU))
              : at::randint(kSeeds, {1}, generators[0], options.device(generators[0].device()));
  for (size_t i = 0; i < step.shared_along.size() && !device().is_meta(); ++i) {
    seed_ = collectives::all_reduce(seed_.to(device()), Pending::kMax, *executable_->site->mesh,
                                    step.shared_along[i]);
  }
  seed_ = seed_.add(step.stream);
  if (!executable_->traced) {
    seed_value_ = seed_.item<int64_t>();
  }
}

void Frame::run(const CallKernel& step, Arguments& arguments) {
  if (skips_kernel()) {
    before_.resize(shards_.size());
    for (size_t i = 0; i < shards_.size() && executable_->records; ++i) {
      before_[i].history = shards_[i] == nullptr ? nullptr : shards_[i]->grad_fn().get();
    }
    return;
  }
  running_ = &step;
  for (size_t i = 0; carrier_ && i < shards_.size(); ++i) {
    substitute(i, carrier_->operands[i]);
  }
  for (const auto& [operand, tensor] : rebased_) {
    substitute(operand, tensor);
  }
  if (seed_value_) {
    seeded_.emplace(*seed_value_, device(), arguments.generators());
  }
  if (step.collective_dims != 0) {
    peers_ = std::make_shared<Peers>(executable_->site->mesh, !is_op(), links_);
  }
  watch_kernel(arguments);
}

}  // namespace dtensor_rules
