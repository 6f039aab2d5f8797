// The logits `hidden @ weight.T` a tile at a time, and the gradients that follow from theirs.
// Logits and sums are float32 or wider.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <tuple>

#include "ops/backends.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops {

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
  Projection(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& target,
             Tiling tiling);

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
  std::int64_t tile_rows_;
  std::int64_t tile_cols_;
  at::Tensor buffer_;
};

using ProjectionGradients = std::tuple<OptionalTensor, OptionalTensor>;

// Adds up the gradients from tiles whose logits have become their own gradient. A 16-bit weight's
// is held in float32 only for the columns at hand.
class GradientSums {
 public:
  GradientSums(const at::Tensor& hidden, const at::Tensor& weight, bool hidden_grad,
               bool weight_grad);

  // The sums of 16-bit operands are multiplied by `factor` before they are rounded.
  void scale_by(const at::Tensor& factor) { factor_ = factor; }

  void add(const Projection& projection, const Projection::Tile& tile);

  // For a problem that has no tiles.
  template <typename Backend>
  void clear() const {
    for (const OptionalTensor& sum : {hidden_, weight_}) {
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
  OptionalTensor hidden_;
  OptionalTensor weight_;
  OptionalTensor factor_;
  at::Tensor columns_;
};

}  // namespace dtensor_rules::ops
