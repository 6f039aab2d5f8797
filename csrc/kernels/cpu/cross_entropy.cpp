#include "kernels/cross_entropy.h"

#include "kernels/cpu/exp.h"
#include "kernels/cpu/logits.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"
#include "kernels/token_loss.h"

namespace dtensor_rules::kernels {
namespace CPU_CAPABILITY {
namespace {

template <typename T>
void one_row(const LogitStatisticsArgs& args, int64_t index) {
  using A = Acc<T>;
  const Row<T> row{args.piece.cols};
  const T* x = row_of<T>(args.piece.logits, index);
  const Statistics<T> line = line_statistics(row, x);
  A gap = 0;
  if (args.options.label_smoothing > 0) {
    const A weight = smoothing_weight<A>(args.options);
    gap = sum_of<T>(row, [&](int64_t i, auto count) {
      return fill_after<T>(quarter_gap(line.peak, load(x + i, count)) * weight, count, 0);
    })[0];
  }
  absorb_row<A>(args, index, {line.peak[0], line.total[0], 0, gap, 0},
                [&](int64_t col) { return load(x + col, 1)[0]; });
}

template <typename T>
void one_row(const CrossEntropyBackwardArgs& args, int64_t index) {
  const T* x = row_of<T>(args.piece.logits, index);
  T* grad_x = row_of<T>(args.grad_logits, index);
  const TokenGradient<Acc<T>> token = token_gradient<Acc<T>>(args, index);
  const auto gradient = [&](int64_t i, auto count) {
    prefetch(x + i, kAhead);
    prefetch(grad_x + i, kAhead);
    return (exp<T>(load(x + i, count) - token.peak) * token.scale) - token.shift;
  };
  // The loop may overwrite the target's logit.
  const int64_t target = target_column(args.piece, index);
  const Vec<T> at_target = target < 0 ? Vec<T>{} : gradient(target, 1) - token.pull;
  Row<T>{args.piece.cols}.map(
      gradient, [&](int64_t i, Vec<T> value, auto count) { store(grad_x + i, value, count); });
  if (target >= 0) {
    store(grad_x + target, at_target, 1);
  }
}

template <typename Args>
void run(const Args& args, Threads threads) {
  Dtypes::visit(args.piece.dtype, [&]<typename T>(T) {
    parallel_for_rows(threads, args.piece.rows, args.piece.cols,
                      [&](int64_t row) { one_row<T>(args, row); });
  });
}

void run(const TokenLossArgs& args, Threads threads) {
  // A scalar logarithm or exponential takes as long as this many elements of a row do.
  constexpr int64_t kCost = 64;
  parallel_for_rows(threads, args.rows, kCost * args.pieces, [&](int64_t row) {
    if (args.dtype == Dtype::kFloat64) {
      write_token_loss<double>(args, row);
    } else {
      write_token_loss<float>(args, row);
    }
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const LogitStatisticsArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const TokenLossArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const CrossEntropyBackwardArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

}  // namespace dtensor_rules::kernels
