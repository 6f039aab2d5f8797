// The logits `hidden @ weight.T + bias` a tile at a time, and the gradients that follow from
// theirs. Logits and sums are float32 or wider.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <array>
#include <cstdint>
#include <tuple>
#include <vector>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops {

// The leading arguments of every op that projects.
struct ProjectionOperands {
  at::Tensor hidden;
  at::Tensor weight;
  at::Tensor target;
  OptionalTensor bias;

  static ProjectionOperands of(Arguments args) {
    return {args[0].toTensor(), args[1].toTensor(), args[2].toTensor(),
            args[3].toOptional<at::Tensor>()};
  }

  void validate(const Checks& check) const;
};

// A bias is added in float32, so it need not be rounded.
inline std::vector<Cast> projection_casts() {
  return {Cast::kLower, Cast::kLower, Cast::kNone, Cast::kFitting};
}

// These have an entry for hidden, weight and bias.
using WantedGradients = std::array<bool, 3>;
using ProjectionGradients = std::tuple<OptionalTensor, OptionalTensor, OptionalTensor>;

// The places of those three among the arguments.
inline constexpr std::array<std::size_t, 3> kTrainedOperands{0, 1, 3};

struct Span {
  std::int64_t begin;
  std::int64_t size;

  [[nodiscard]] at::Tensor of(const at::Tensor& rows) const { return rows.narrow(0, begin, size); }
};

struct Tiling {
  bool mixed = false;       // 16-bit operands enter the products as they are, and are not widened.
  bool whole_rows = false;  // Tiles span all the classes.
};

// The operands as matrices, and the memory for one tile of their logits.
class Projection {
 public:
  Projection(const ProjectionOperands& operands, Tiling tiling);

  [[nodiscard]] std::int64_t tokens() const { return target_.size(0); }
  [[nodiscard]] std::int64_t classes() const { return weight_.size(0); }
  [[nodiscard]] at::ScalarType operand_dtype() const { return hidden_.scalar_type(); }

  struct Tile {
    Span rows;
    Span cols;
    at::Tensor hidden;
    at::Tensor weight;
    at::Tensor target;
    at::Tensor logits;
  };

  // Goes through all the rows of some columns before the next columns.
  void for_each_tile(c10::function_ref<void(const Tile&)> f) const;

 private:
  at::Tensor hidden_;
  at::Tensor weight_;
  at::Tensor target_;
  OptionalTensor bias_;
  std::int64_t tile_rows_;
  std::int64_t tile_cols_;
  at::Tensor buffer_;
};

// Adds up the gradients from tiles whose logits have become their own gradient.
class GradientSums {
 public:
  // With `rounded`, each gradient gets the dtype of its operand, and a 16-bit weight's is held in
  // float32 only for the columns at hand. Without, they stay float32 or wider.
  GradientSums(const ProjectionOperands& operands, WantedGradients wanted, bool rounded);

  // The sums of 16-bit operands are multiplied by `factor` before they are rounded.
  void scale_by(const at::Tensor& factor) { factor_ = factor; }

  void add(const Projection& projection, const Projection::Tile& tile);

  // For a problem that has no tiles.
  template <typename Backend>
  void clear() const {
    for (const OptionalTensor& sum : {hidden_, weight_, bias_}) {
      if (sum) {
        zero<Backend>(*sum);
      }
    }
  }

  // Call it once.
  [[nodiscard]] ProjectionGradients finish() const;

 private:
  [[nodiscard]] at::Tensor scaled(const at::Tensor& sum) const {
    return factor_ ? sum.mul_(*factor_) : sum;
  }

  at::ScalarType dtype_;
  at::ScalarType bias_dtype_;
  OptionalTensor hidden_;
  OptionalTensor weight_;
  OptionalTensor bias_;
  OptionalTensor factor_;
  at::Tensor columns_;
};

}  // namespace dtensor_rules::ops
