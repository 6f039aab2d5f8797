// The random number generators that a kernel may draw from.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/host.h"

namespace dtensor_rules {

// Changes whenever one of `generators`, or the default one of the CPU or of `device`, is drawn
// from. It calls no op.
uint64_t generator_mark(at::Device device, const std::vector<at::Generator>& generators = {});

// While it lives, `generators` and the default ones of the CPU, of `device` and of the host
// follow from `seed`.
class SeededScope {
 public:
  SeededScope(int64_t seed, at::Device device, std::vector<at::Generator> generators);
  SeededScope(const SeededScope&) = delete;
  SeededScope(SeededScope&&) = delete;
  SeededScope& operator=(const SeededScope&) = delete;
  SeededScope& operator=(SeededScope&&) = delete;
  ~SeededScope();

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
  Handle hosts_;
};

}  // namespace dtensor_rules
