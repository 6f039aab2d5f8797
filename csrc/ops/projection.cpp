#include "ops/projection.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "ops/losses.h"

namespace dtensor_rules::ops {
namespace {

template <typename F>
void for_each_span(std::int64_t count, std::int64_t step, const F& f) {
  for (std::int64_t begin = 0; begin < count; begin += step) {
    f(Span{begin, std::min(step, count - begin)});
  }
}

// sum = a @ b, or if it is not the `first` term, sum += a @ b. `sum` may be wider than a and b.
void add_product(at::Tensor sum, bool first, const at::Tensor& a, const at::Tensor& b) {
  if (sum.scalar_type() != a.scalar_type()) {
    at::addmm_out(sum, sum, a, b, sum.scalar_type(), first ? 0 : 1);
  } else if (first) {
    at::mm_out(sum, a, b);
  } else {
    at::addmm_out(sum, sum, a, b);
  }
}

}  // namespace

void ProjectionOperands::validate(const Checks& check) const {
  check_target(check, {"hidden", hidden}, target);
  check.same_device({"weight", weight}, {"hidden", hidden});
  check.same_dtype({"weight", weight}, {"hidden", hidden});
  TORCH_SYM_CHECK(
      weight.dim() == 2 ? weight.sym_size(1).sym_eq(hidden.sym_size(-1)) : c10::SymBool(false),
      check.op(), ": weight has shape ", weight.sym_sizes(), ", and hidden has shape ",
      hidden.sym_sizes(), ". Give weight the shape [classes, ", hidden.sym_size(-1),
      "], as in torch.nn.Linear.");
  if (bias) {
    check.fitting({"bias", *bias}, {"hidden", hidden});
    check.shape({"bias", *bias}, {weight.sym_size(0)}, {"weight", weight});
  }
}

Projection::Projection(const ProjectionOperands& operands, Tiling tiling)
    : hidden_(operands.hidden.reshape({operands.target.numel(), operands.hidden.size(-1)})),
      weight_(operands.weight),
      target_(operands.target.contiguous().view(-1)),
      bias_(operands.bias) {
  const at::ScalarType wide = widened(hidden_.scalar_type());
  hidden_ = tiling.mixed ? hidden_ : hidden_.to(wide);
  // A tile of whole rows takes a quarter of the weight's memory. Each such tile reads and writes
  // the weight's whole gradient, and a mixed product is fast enough to wait for that below 1,024
  // rows. Other tiles are as small as keeps the products efficient. No tile covers all the logits.
  const std::int64_t side = hidden_.is_cpu() ? 1024 : 4096;
  const std::int64_t fewest_rows = tiling.mixed ? 1024 : 64;
  const std::int64_t half_tokens = (tokens() + 1) / 2;
  tile_rows_ = tiling.whole_rows
                   ? std::min(half_tokens, std::max(hidden_.size(-1) / 4, fewest_rows))
                   : std::min(tokens(), hidden_.is_cpu() ? 2 * side : side);
  tile_cols_ = tiling.whole_rows ? classes() : std::min((classes() + 1) / 2, side);
  buffer_ = new_result(hidden_, {tile_rows_ * tile_cols_}, wide);
}

void Projection::for_each_tile(c10::function_ref<void(const Tile&)> f) const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  for_each_span(classes(), tile_cols_, [&](Span cols) {
    const at::Tensor weight = cols.of(weight_).to(operand_dtype());
    for_each_span(tokens(), tile_rows_, [&](Span rows) {
      const at::Tensor logits =
          buffer_.narrow(0, 0, rows.size * cols.size).view({rows.size, cols.size});
      const at::Tensor hidden = rows.of(hidden_);
      if (bias_) {
        logits.copy_(cols.of(*bias_));
      }
      add_product(logits, /*first=*/!bias_, hidden, weight.t());
      f(Tile{rows, cols, hidden, weight, rows.of(target_), logits});
    });
  });
}

GradientSums::GradientSums(const ProjectionOperands& operands, WantedGradients wanted,
                           bool rounded) {
  const auto& [hidden, weight, target, bias] = operands;
  const at::ScalarType wide = widened(hidden.scalar_type());
  dtype_ = rounded ? hidden.scalar_type() : wide;
  bias_dtype_ = rounded && bias ? bias->scalar_type() : wide;
  if (wanted[0]) {
    hidden_ = new_result(hidden, hidden.sym_sizes(), wide);
  }
  if (wanted[1]) {
    weight_ = new_result(weight, weight.sym_sizes(), dtype_);
  }
  if (wanted[2] && bias) {
    bias_ = new_result(*bias, bias->sym_sizes(), wide);
  }
}

void GradientSums::add(const Projection& projection, const Projection::Tile& tile) {
  const bool first = tile.rows.begin == 0;
  // Both operands of a mixed product have 16 bits.
  const at::Tensor grad = tile.logits.to(projection.operand_dtype());
  if (hidden_) {
    const at::Tensor rows = tile.rows.of(hidden_->view({projection.tokens(), tile.hidden.size(1)}));
    add_product(rows, tile.cols.begin == 0, grad, tile.weight);
  }
  if (weight_) {
    const at::Tensor cols = tile.cols.of(*weight_);
    if (first) {
      columns_ = widened(dtype_) == dtype_ ? cols : new_result(cols, cols.sym_sizes(), at::kFloat);
    }
    add_product(columns_, first, grad.t(), tile.hidden);
    if (tile.rows.begin + tile.rows.size == projection.tokens()) {
      cols.copy_(scaled(columns_));
    }
  }
  if (bias_) {
    const at::Tensor cols = tile.cols.of(*bias_);
    (first ? cols.zero_() : cols).add_(tile.logits.sum(0));
  }
}

ProjectionGradients GradientSums::finish() const {
  const auto finished = [&](const OptionalTensor& sum, at::ScalarType dtype) {
    return sum ? OptionalTensor(scaled(*sum).to(dtype)) : std::nullopt;
  };
  return {finished(hidden_, dtype_), weight_, finished(bias_, bias_dtype_)};
}

}  // namespace dtensor_rules::ops
