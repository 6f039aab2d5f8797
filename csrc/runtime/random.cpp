#include "runtime/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <algorithm>
#include <mutex>

#include "runtime/host.h"

namespace dtensor_rules {
namespace {

// The finaliser of SplitMix64. The CPU's generator reads only 32 bits of a seed.
uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

uint64_t mark_of(const at::Generator& generator) {
  if (!generator.device().is_cpu()) {
    return generator.device().is_cuda() && !host->captures_cuda_graph() ? generator.get_offset()
                                                                        : 0;
  }
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  const at::mt19937_data_pod state = cpu->engine().data();
  // A normal draw makes two numbers, and keeps one for the next.
  const uint64_t kept =
      (cpu->next_float_normal_sample() ? 1 : 0) + (cpu->next_double_normal_sample() ? 2 : 0);
  return scramble(state.seed_) + (uint64_t{state.state_[0]} << 32U) + uint64_t{state.next_} * 4 +
         kept;
}

}  // namespace

uint64_t generator_mark(at::Device device, const std::vector<at::Generator>& generators) {
  uint64_t mark = mark_of(at::detail::getDefaultCPUGenerator());
  if (device.is_cuda()) {
    mark = scramble(mark) + mark_of(at::globalContext().defaultGenerator(device));
  }
  for (const at::Generator& generator : generators) {
    mark = scramble(mark) + mark_of(generator);
  }
  return mark;
}

SeededScope::SeededScope(int64_t seed, at::Device device, std::vector<at::Generator> generators) {
  generators.push_back(at::detail::getDefaultCPUGenerator());
  if (!device.is_cpu() && !device.is_meta()) {
    generators.push_back(at::globalContext().defaultGenerator(device));
  }
  auto bits = static_cast<uint64_t>(seed);
  hosts_ = host->seed_generators(scramble(~bits));
  for (at::Generator& generator : generators) {
    if (std::ranges::none_of(saved_, [&](const auto& pair) { return pair.first == generator; })) {
      const std::scoped_lock lock(generator.mutex());
      saved_.emplace_back(generator, generator.get_state());
      bits = scramble(bits);
      generator.set_current_seed(bits);
    }
  }
}

SeededScope::~SeededScope() {
  for (auto& [generator, state] : saved_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

}  // namespace dtensor_rules
