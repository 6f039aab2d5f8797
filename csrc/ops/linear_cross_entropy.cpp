// Cross entropy of `hidden @ weight.T`, whose logits exist one tile at a time.

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <tuple>

#include "ops/autograd.h"
#include "ops/backends.h"
#include "ops/losses.h"
#include "ops/shards.h"
#include "ops/tensors.h"

namespace dtensor_rules::ops::linear_cross_entropy_op {
namespace {

constexpr Checks kCheck("dtensor_rules::linear_cross_entropy");
constexpr Checks kCheckBackward("dtensor_rules::linear_cross_entropy_backward");

using Gradients = std::tuple<OptionalTensor, OptionalTensor>;

void check_inputs(const Checks& check, const at::Tensor& hidden, const at::Tensor& weight,
                  const at::Tensor& target) {
  check_target(check, {"hidden", hidden}, target);
  check.same_device({"weight", weight}, {"hidden", hidden});
  check.same_dtype({"weight", weight}, {"hidden", hidden});
  TORCH_SYM_CHECK(
      weight.dim() == 2 ? weight.sym_size(1).sym_eq(hidden.sym_size(-1)) : c10::SymBool(false),
      check.op(), ": weight has shape ", weight.sym_sizes(), ", and hidden has shape ",
      hidden.sym_sizes(), ". Give weight the shape [classes, ", hidden.sym_size(-1),
      "], as in torch.nn.Linear.");
}

struct Span {
  std::int64_t begin;
  std::int64_t size;

  [[nodiscard]] at::Tensor of(const at::Tensor& rows) const { return rows.narrow(0, begin, size); }
};

template <typename F>
void for_each_span(std::int64_t count, std::int64_t step, const F& f) {
  for (std::int64_t begin = 0; begin < count; begin += step) {
    f(Span{begin, std::min(step, count - begin)});
  }
}

// sum = a @ b, or if it is not the `first` term, sum += a @ b. `sum` may be wider than a and b.
void add_product(at::Tensor sum, bool first, const at::Tensor& a, const at::Tensor& b) {
  if (sum.scalar_type() == a.scalar_type()) {
    at::addmm_out(sum, sum, a, b, first ? 0 : 1);
  } else if (first) {
    sum.copy_(at::mm(a, b));
  } else {
    sum.add_(at::mm(a, b));
  }
}

// The operands as matrices, and the memory for one tile of their logits.
class Projection {
 public:
  // `whole_rows` asks for tiles that span all the classes.
  Projection(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& target,
             bool whole_rows)
      // Few CPUs multiply 16-bit matrices faster than they widen them.
      : dtype_(hidden.is_cpu() ? widened(hidden.scalar_type()) : hidden.scalar_type()),
        hidden_(hidden.reshape({target.numel(), hidden.size(-1)}).to(dtype_)),
        weight_(weight),
        target_(target.contiguous().view(-1)) {
    // A tile of whole rows takes a quarter of the weight's memory. Other tiles are as small as
    // keeps the products efficient. No tile covers all the logits.
    const std::int64_t side = hidden.is_cpu() ? 1024 : 8192;
    const std::int64_t half_tokens = (tokens() + 1) / 2;
    tile_rows_ = whole_rows ? std::min(half_tokens, std::max<std::int64_t>(hidden.size(-1) / 4, 64))
                            : std::min(tokens(), side);
    tile_cols_ = whole_rows ? classes() : std::min((classes() + 1) / 2, side);
    buffer_ = new_result(hidden, {tile_rows_ * tile_cols_}, dtype_);
  }

  [[nodiscard]] std::int64_t tokens() const { return target_.size(0); }
  [[nodiscard]] std::int64_t classes() const { return weight_.size(0); }

  struct Tile {
    Span rows;
    Span cols;
    at::Tensor hidden;
    at::Tensor weight;
    at::Tensor target;
    at::Tensor logits;
  };

  // Goes through all the rows of some columns before the next columns.
  template <typename F>
  void for_each_tile(const F& f) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for_each_span(classes(), tile_cols_, [&](Span cols) {
      const at::Tensor weight = cols.of(weight_).to(dtype_);
      for_each_span(tokens(), tile_rows_, [&](Span rows) {
        at::Tensor logits =
            buffer_.narrow(0, 0, rows.size * cols.size).view({rows.size, cols.size});
        const at::Tensor hidden = rows.of(hidden_);
        at::mm_out(logits, hidden, weight.t());
        f(Tile{rows, cols, hidden, weight, rows.of(target_), logits});
      });
    });
  }

 private:
  at::ScalarType dtype_;
  at::Tensor hidden_;
  at::Tensor weight_;
  at::Tensor target_;
  std::int64_t tile_rows_;
  std::int64_t tile_cols_;
  at::Tensor buffer_;
};

// Adds up the gradients from tiles whose logits have become their own gradient. Sums are kept in
// float32 or wider, which for the weight takes only the columns at hand.
class GradientSums {
 public:
  GradientSums(const at::Tensor& hidden, const at::Tensor& weight, bool hidden_grad,
               bool weight_grad)
      : dtype_(hidden.scalar_type()) {
    if (hidden_grad) {
      hidden_ = new_result(hidden, hidden.sym_sizes(), widened(dtype_));
    }
    if (weight_grad) {
      weight_ = new_result(weight);
    }
  }

  void add(const Projection& projection, const Projection::Tile& tile) {
    if (hidden_) {
      const at::Tensor rows =
          tile.rows.of(hidden_->view({projection.tokens(), tile.hidden.size(1)}));
      add_product(rows, tile.cols.begin == 0, tile.logits, tile.weight);
    }
    if (weight_) {
      const at::Tensor cols = tile.cols.of(*weight_);
      const bool first = tile.rows.begin == 0;
      if (first) {
        columns_ =
            widened(dtype_) == dtype_ ? cols : new_result(cols, cols.sym_sizes(), at::kFloat);
      }
      add_product(columns_, first, tile.logits.t(), tile.hidden);
      if (widened(dtype_) != dtype_ && tile.rows.begin + tile.rows.size == projection.tokens()) {
        cols.copy_(columns_);
      }
    }
  }

  // For a problem that has no tiles.
  template <typename Backend>
  void clear() const {
    for (const OptionalTensor& sum : {hidden_, weight_}) {
      if (sum) {
        zero<Backend>(*sum);
      }
    }
  }

  [[nodiscard]] Gradients finish() const {
    return {hidden_ ? OptionalTensor(hidden_->to(dtype_)) : std::nullopt, weight_};
  }

 private:
  at::ScalarType dtype_;
  OptionalTensor hidden_;
  OptionalTensor weight_;
  at::Tensor columns_;
};

template <typename Backend>
bool has_logits(const at::Tensor& weight, const at::Tensor& target) {
  return has_work<Backend>(target) && weight.size(0) != 0;
}

// Whether forward can compute the gradients too. A 16-bit weight would need a float32 copy of its
// whole gradient, and losses by token have no gradient of their own until backward brings their
// weights.
bool can_differentiate_early(at::ScalarType dtype, std::string_view reduction) {
  return widened(dtype) == dtype && reduction != "none";
}

template <typename Backend>
at::Tensor measure_tiles(const at::Tensor& hidden, const at::Tensor& weight,
                         const at::Tensor& target, const c10::SymInt& start, bool with_sum,
                         bool whole_rows) {
  at::Tensor statistics = new_statistics<Backend>(hidden);
  if (has_logits<Backend>(weight, target)) {
    const at::Tensor rows = statistics.view({-1, 4});
    Projection(hidden, weight, target, whole_rows).for_each_tile([&](const auto& tile) {
      Piece(tile.logits, tile.target, start.expect_int() + tile.cols.begin)
          .measure<Backend>(tile.rows.of(rows), with_sum);
    });
  }
  return statistics;
}

template <typename Backend>
at::Tensor measure(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& target,
                   c10::SymInt start, bool with_sum) {
  check_inputs(kCheck, hidden, weight, target);
  return measure_tiles<Backend>(hidden, weight, target, start, with_sum, /*whole_rows=*/false);
}

// Also fills `sums` with the gradients of the summed loss. A tile of whole rows knows its
// normalizers at once, which spares backward a second product for the logits.
template <typename Backend>
at::Tensor measure_and_differentiate(const at::Tensor& hidden, const at::Tensor& weight,
                                     const at::Tensor& target, std::int64_t ignore_index,
                                     double label_smoothing, GradientSums& sums) {
  at::Tensor statistics = new_statistics<Backend>(hidden);
  if (!has_logits<Backend>(weight, target)) {
    sums.clear<Backend>();
    return statistics;
  }
  const at::Tensor one = new_result(hidden, {}, statistics.scalar_type()).fill_(1);
  const Projection projection(hidden, weight, target, /*whole_rows=*/true);
  const kernels::LossOptions options{projection.classes(), ignore_index, label_smoothing};
  projection.for_each_tile([&](const Projection::Tile& tile) {
    const Piece piece(tile.logits, tile.target, 0);
    const at::Tensor rows = tile.rows.of(statistics.view({-1, 4}));
    piece.measure<Backend>(rows, label_smoothing > 0);
    const LossResults results = finish_loss<Backend>(kCheck, rows, tile.target, options.classes,
                                                     ignore_index, label_smoothing, "none");
    piece.differentiate<Backend>(options, one, std::get<1>(results), {}, tile.logits);
    sums.add(projection, tile);
  });
  return statistics;
}

// The last two results are the gradients of the summed loss, where they are asked for.
template <typename Backend>
std::tuple<at::Tensor, at::Tensor, OptionalTensor, OptionalTensor, OptionalTensor> forward(
    const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& target,
    std::int64_t ignore_index, double label_smoothing, std::string_view reduction, bool hidden_grad,
    bool weight_grad) {
  check_inputs(kCheck, hidden, weight, target);
  check_options(kCheck, label_smoothing, reduction);
  GradientSums sums(hidden, weight, hidden_grad, weight_grad);
  // Rounding depends on the tiles, and a checkpoint expects the same loss with and without
  // gradients.
  const at::Tensor statistics =
      hidden_grad || weight_grad
          ? measure_and_differentiate<Backend>(hidden, weight, target, ignore_index,
                                               label_smoothing, sums)
          : measure_tiles<Backend>(hidden, weight, target, 0, label_smoothing > 0,
                                   can_differentiate_early(hidden.scalar_type(), reduction));
  return std::tuple_cat(finish_loss<Backend>(kCheck, statistics, target, weight.sym_size(0),
                                             ignore_index, label_smoothing, reduction),
                        sums.finish());
}

template <typename Backend>
at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                const at::Tensor& target, std::int64_t ignore_index,
                                double label_smoothing, std::string_view reduction) {
  return std::get<0>(forward<Backend>(hidden, weight, target, ignore_index, label_smoothing,
                                      reduction, /*hidden_grad=*/false, /*weight_grad=*/false));
}

template <typename Backend>
Gradients backward(const at::Tensor& grad, const at::Tensor& hidden, const at::Tensor& weight,
                   const at::Tensor& target, const at::Tensor& normalizers,
                   const OptionalTensor& count, c10::SymInt classes, std::int64_t ignore_index,
                   double label_smoothing, c10::SymInt start, bool hidden_grad, bool weight_grad) {
  check_inputs(kCheckBackward, hidden, weight, target);
  check_saved(kCheckBackward, {"hidden", hidden}, grad, normalizers, count);
  GradientSums sums(hidden, weight, hidden_grad, weight_grad);
  if (!has_logits<Backend>(weight, target)) {
    sums.clear<Backend>();
    return sums.finish();
  }
  const at::Tensor grads = grad.contiguous().view(-1);
  const at::Tensor rows = normalizers.contiguous().view({-1, 2});
  const Projection projection(hidden, weight, target, /*whole_rows=*/false);
  projection.for_each_tile([&](const Projection::Tile& tile) {
    Piece(tile.logits, tile.target, start.expect_int() + tile.cols.begin)
        .differentiate<Backend>({classes.expect_int(), ignore_index, label_smoothing},
                                grad.dim() == 0 ? grad : tile.rows.of(grads), tile.rows.of(rows),
                                count, tile.logits);
    sums.add(projection, tile);
  });
  return sums.finish();
}

// Where the loss needs a collective, the ranks would also have to sum early gradients, which
// backward can leave Partial.
bool differentiates_early(Arguments args) {
  const std::string_view reduction = args[5].toStringView();
  const auto divided = [&](std::size_t i) { return spans_ranks(args[i].toTensor()); };
  return can_differentiate_early(args[0].toTensor().scalar_type(), reduction) && !divided(1) &&
         (reduction == "sum" || (!divided(0) && !divided(2)));
}

Values record(Arguments args) {
  const bool early = differentiates_early(args);
  Values all = args.vec();
  all.emplace_back(early && args[0].toTensor().requires_grad());
  all.emplace_back(early && args[1].toTensor().requires_grad());
  return call_op("dtensor_rules::linear_cross_entropy_forward", std::move(all));
}

enum Saved : std::uint8_t {
  kHidden,
  kWeight,
  kTarget,
  kIgnoreIndex,
  kLabelSmoothing,
  kNormalizers,
  kCount,
  kHiddenGrad,
  kWeightGrad,
};

Values differentiate(at::TensorList grads, const Values& saved, ArgumentSet wanted) {
  // Under create_graph the backward op must run, since it is what refuses a second derivative.
  if ((saved[kHiddenGrad].isNone() && saved[kWeightGrad].isNone()) || c10::GradMode::is_enabled()) {
    return call_op(kCheckBackward.op(),
                   {grads[0], saved[kHidden], saved[kWeight], saved[kTarget], saved[kNormalizers],
                    saved[kCount], saved[kWeight].toTensor().sym_size(0), saved[kIgnoreIndex],
                    saved[kLabelSmoothing], 0, wanted.test(0), wanted.test(1)});
  }
  at::Tensor scale = grads[0];
  if (!saved[kCount].isNone()) {
    scale = scale.div(saved[kCount].toTensor().clamp_min(1).to(scale.scalar_type()));
  }
  Values scaled(2);
  for (std::size_t i = 0; i < scaled.size(); ++i) {
    if (wanted.test(i)) {
      const at::Tensor& sum = saved[kHiddenGrad + i].toTensor();
      scaled[i] = graph_is_kept() ? sum.mul(scale) : sum.mul_(scale);
    }
  }
  return scaled;
}

constexpr Derivative kDerivative{
    .check =
        [](Arguments args) {
          check_inputs(kCheck, args[0].toTensor(), args[1].toTensor(), args[2].toTensor());
          check_options(kCheck, args[4].toDouble(), args[5].toStringView());
        },
    .forward = record,
    .save =
        [](Arguments args, Arguments results) {
          Values saved = args.slice(0, kNormalizers).vec();
          saved.insert(saved.end(), results.begin() + 1, results.end());
          return saved;
        },
    .backward = differentiate,
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtensor_rules, library) {
  define(library,
         "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor target, *,"
         " int ignore_index=-100, float label_smoothing=0.0, str reduction='mean') -> Tensor",
         DTENSOR_RULES_KERNELS(linear_cross_entropy), &kDerivative);
  define(library,
         "linear_cross_entropy_forward(Tensor hidden, Tensor weight, Tensor target,"
         " int ignore_index, float label_smoothing, str reduction, bool hidden_grad,"
         " bool weight_grad) -> (Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
         DTENSOR_RULES_KERNELS(forward));
  define(library,
         "linear_cross_entropy_backward(Tensor grad, Tensor hidden, Tensor weight, Tensor target,"
         " Tensor normalizers, Tensor? count, SymInt classes, int ignore_index,"
         " float label_smoothing, SymInt start, bool hidden_grad, bool weight_grad)"
         " -> (Tensor?, Tensor?)",
         DTENSOR_RULES_KERNELS(backward));
  register_autocast(library, "linear_cross_entropy", {Cast::kLower, Cast::kLower});
}

TORCH_LIBRARY_FRAGMENT(dtensor_rules_local, library) {
  define(library,
         "linear_cross_entropy_measure(Tensor hidden, Tensor weight, Tensor target, SymInt start,"
         " bool with_sum) -> Tensor",
         DTENSOR_RULES_KERNELS(measure));
}

}  // namespace dtensor_rules::ops::linear_cross_entropy_op
