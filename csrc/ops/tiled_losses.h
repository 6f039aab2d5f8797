// The steps of losses.h on logits that exist one tile at a time.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/losses.h"
#include "ops/projection.h"

namespace dtensor_rules::ops {

template <typename Backend>
bool has_logits(const ProjectionOperands& operands) {
  return has_work<Backend>(operands.target) && operands.weight.size(0) != 0;
}

// Meta kernels get tensors that claim a device which the machine may lack.
template <typename Backend>
bool mixes(const ProjectionOperands& operands) {
  return has_work<Backend>(operands.hidden) && has_mixed_product(operands.hidden);
}

// The weight holds the classes from `start` on.
template <typename Backend>
at::Tensor measure_tiles(const ProjectionOperands& operands, const c10::SymInt& start,
                         const LossOptions& options, Tiling tiling) {
  at::Tensor statistics = new_statistics<Backend>(operands.hidden, options);
  if (has_logits<Backend>(operands)) {
    const at::Tensor rows = statistics.view({-1, options.statistics_size()});
    Projection(operands, tiling).for_each_tile([&](const Projection::Tile& tile) {
      Piece(tile.logits, tile.target, start.expect_int() + tile.cols.begin)
          .measure<Backend>(options, tile.rows.of(rows));
    });
  }
  return statistics;
}

// A mixed product takes the logits' gradient in 16 bits, and most of a mean's is too small for
// float16. This changes the count of `upstream` so that it lies at the top of that range, and has
// `sums` make up for it. Only a z-loss makes it read the normalizers.
void fit_float16(const LossOptions& options, Upstream& upstream, GradientSums& sums);

// The gradients from logits that are computed again.
template <typename Backend>
ProjectionGradients differentiate_tiles(const Checks& check, const ProjectionOperands& operands,
                                        const c10::SymInt& start, const LossOptions& options,
                                        const Upstream& upstream, WantedGradients wanted,
                                        bool mixed) {
  operands.validate(check);
  upstream.validate(check, {"hidden", operands.hidden});
  GradientSums sums(operands, wanted, /*rounded=*/true);
  if (!has_logits<Backend>(operands)) {
    sums.clear<Backend>();
    return sums.finish();
  }
  const Projection projection(operands, {.mixed = mixed});
  Upstream flat = upstream.flattened();
  if (projection.operand_dtype() == at::kHalf) {
    fit_float16(options, flat, sums);
  }
  projection.for_each_tile([&](const Projection::Tile& tile) {
    Piece(tile.logits, tile.target, start.expect_int() + tile.cols.begin)
        .differentiate<Backend>(options, flat.narrowed(tile.rows.begin, tile.rows.size),
                                tile.logits);
    sums.add(projection, tile);
  });
  return sums.finish();
}

// Calls the backward op `name` on `args`, then the number of classes, their start and what is
// wanted. Gives the gradients by the places of their operands.
Values call_projection_backward(const char* name, Arguments args, const at::Tensor& weight,
                                ArgumentSet wanted);

}  // namespace dtensor_rules::ops
