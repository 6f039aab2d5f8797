#include "ops/projection.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <algorithm>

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

Projection::Projection(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& target,
                       Tiling tiling)
    : hidden_(hidden.reshape({target.numel(), hidden.size(-1)})
                  .to(tiling.mixed ? hidden.scalar_type() : widened(hidden.scalar_type()))),
      weight_(weight),
      target_(target.contiguous().view(-1)) {
  // A tile of whole rows takes a quarter of the weight's memory. Other tiles are as small as keeps
  // the products efficient. No tile covers all the logits.
  const std::int64_t side = hidden.is_cpu() ? 1024 : 4096;
  const std::int64_t half_tokens = (tokens() + 1) / 2;
  tile_rows_ = tiling.whole_rows
                   ? std::min(half_tokens, std::max<std::int64_t>(hidden.size(-1) / 4, 64))
                   : std::min(tokens(), side);
  tile_cols_ = tiling.whole_rows ? classes() : std::min((classes() + 1) / 2, side);
  buffer_ = new_result(hidden, {tile_rows_ * tile_cols_}, widened(hidden.scalar_type()));
}

void Projection::for_each_tile(c10::function_ref<void(const Tile&)> f) const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  for_each_span(classes(), tile_cols_, [&](Span cols) {
    const at::Tensor weight = cols.of(weight_).to(operand_dtype());
    for_each_span(tokens(), tile_rows_, [&](Span rows) {
      const at::Tensor logits =
          buffer_.narrow(0, 0, rows.size * cols.size).view({rows.size, cols.size});
      const at::Tensor hidden = rows.of(hidden_);
      add_product(logits, /*first=*/true, hidden, weight.t());
      f(Tile{rows, cols, hidden, weight, rows.of(target_), logits});
    });
  });
}

GradientSums::GradientSums(const at::Tensor& hidden, const at::Tensor& weight, bool hidden_grad,
                           bool weight_grad)
    : dtype_(hidden.scalar_type()) {
  if (hidden_grad) {
    hidden_ = new_result(hidden, hidden.sym_sizes(), widened(dtype_));
  }
  if (weight_grad) {
    weight_ = new_result(weight);
  }
}

void GradientSums::add(const Projection& projection, const Projection::Tile& tile) {
  // Both operands of a mixed product have 16 bits.
  const at::Tensor grad = tile.logits.to(projection.operand_dtype());
  if (hidden_) {
    const at::Tensor rows = tile.rows.of(hidden_->view({projection.tokens(), tile.hidden.size(1)}));
    add_product(rows, tile.cols.begin == 0, grad, tile.weight);
  }
  if (weight_) {
    const at::Tensor cols = tile.cols.of(*weight_);
    const bool first = tile.rows.begin == 0;
    if (first) {
      columns_ = widened(dtype_) == dtype_ ? cols : new_result(cols, cols.sym_sizes(), at::kFloat);
    }
    add_product(columns_, first, grad.t(), tile.hidden);
    if (widened(dtype_) != dtype_ && tile.rows.begin + tile.rows.size == projection.tokens()) {
      cols.copy_(scaled(columns_));
    }
  }
}

ProjectionGradients GradientSums::finish() const {
  return {hidden_ ? OptionalTensor(scaled(*hidden_).to(dtype_)) : std::nullopt, weight_};
}

}  // namespace dtensor_rules::ops
