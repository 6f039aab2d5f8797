#include "kernels/cross_entropy.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "emulator.h"
#include "matrix.h"

namespace dtensor_rules::emulation {
namespace {

constexpr int64_t kIgnored = -100;

// The logits and what forward makes of them, in one piece or two.
struct Forward {
  Forward(Dtype dtype, const Case& shape, double smoothing, std::vector<int64_t> targets,
          const int64_t* second_targets = nullptr)
      : dtype(dtype),
        options{shape.cols, kIgnored, smoothing},
        target(std::move(targets)),
        logits(dtype, shape, 0),
        losses(widened(dtype), shape.rows, 1),
        normalizers(widened(dtype), shape.rows, 2),
        terms(Dtype::kFloat64, 2, shape.rows) {
    logits.randomise();
    if (shape.special) {
      logits.add_special_values();
    }
    if (shape.extreme) {
      logits.add_extreme_values();
    }
    // With smoothing the pieces are merged as those of ranks are, and without as tiles are.
    const int64_t ranks = smoothing > 0 ? std::ssize(pieces_of(shape.cols)) : 1;
    Matrix statistics(widened(dtype), ranks, kernels::kLogitStatistics * shape.rows);
    for (int64_t i = 0; i < ranks * kernels::kLogitStatistics * shape.rows; ++i) {
      statistics.set(i % ranks, i / ranks, 0);
    }
    int64_t index = 0;
    for (const auto& [first, cols] : pieces_of(shape.cols)) {
      kernels::LogitPiece own = piece(first, cols);
      own.target = first > 0 && second_targets != nullptr ? second_targets : own.target;
      run_cuda(kernels::LogitStatisticsArgs{own, options, statistics.row(index++ % ranks)}, {});
    }
    run_cuda(kernels::TokenLossArgs{widened(dtype), shape.rows, ranks, options, statistics.row(0),
                                    target.data(), losses.row(0), normalizers.row(0),
                                    static_cast<double*>(terms.row(0))},
             {});
  }

  [[nodiscard]] kernels::LogitPiece piece(int64_t first, int64_t cols) const {
    return {dtype, std::ssize(target), cols, first, logits.input(first), target.data()};
  }

  Dtype dtype;
  kernels::LossOptions options;
  std::vector<int64_t> target;
  Matrix logits;
  Matrix losses;
  Matrix normalizers;
  Matrix terms;
};

void test_loss(Dtype dtype, const Case& shape, double smoothing) {
  std::vector<int64_t> target;
  for (int64_t row = 0; row < shape.rows; ++row) {
    target.push_back(row % 5 == 4 ? kIgnored : ((row * 13) + shape.cols - 1) % shape.cols);
  }
  Forward forward(dtype, shape, smoothing, target);
  const Matrix& logits = forward.logits;
  const auto classes = static_cast<double>(shape.cols);
  std::vector<double> peaks;
  std::vector<double> log_totals;
  for (int64_t row = 0; row < shape.rows; ++row) {
    double peak = -INFINITY;
    for (int64_t col = 0; col < shape.cols; ++col) {
      peak = std::max(peak, logits.at(row, col));
    }
    long double total = 0;
    for (int64_t col = 0; col < shape.cols; ++col) {
      total += std::exp(logits.at(row, col) - peak);
    }
    peaks.push_back(peak);
    log_totals.push_back(std::log(static_cast<double>(total)));
  }
  const auto log_softmax = [&](int64_t row, int64_t col) {
    return (logits.at(row, col) - peaks[row]) - log_totals[row];
  };
  const auto label = [&](int64_t row, int64_t col) {
    return (col == target[row] ? 1 - smoothing : 0) + (smoothing / classes);
  };
  forward.losses.expect("losses", 3, [&](int64_t row, int64_t /*col*/) {
    long double loss = 0;
    for (int64_t col = 0; target[row] != kIgnored && col < shape.cols; ++col) {
      loss -= label(row, col) == 0 ? 0 : label(row, col) * log_softmax(row, col);
    }
    // Two float32 logits may lie further apart than float32 reaches.
    return loss > FLT_MAX * (1 + 0x1p-24L) ? INFINITY : static_cast<double>(loss);
  });
  for (int64_t row = 0; row < shape.rows; ++row) {
    if (forward.terms.at(1, row) != (target[row] == kIgnored ? 0 : 1)) {
      fail("a token is counted wrongly");
    }
  }

  // With smoothing, the gradient of a mean.
  const double count = smoothing > 0 ? 4 : 1;
  Matrix grad(widened(dtype), shape.rows, 1);
  Matrix grad_logits(dtype, shape, 1);
  grad.randomise();
  for (const auto& [first, cols] : pieces_of(shape.cols)) {
    run_cuda(kernels::CrossEntropyBackwardArgs{forward.piece(first, cols),
                                               forward.options,
                                               {grad.input().data, smoothing > 0 ? 0 : 1},
                                               smoothing > 0 ? &count : nullptr,
                                               forward.normalizers.row(0),
                                               grad_logits.output(first)},
             {});
  }
  grad_logits.expect("grad_logits", 1, [&](int64_t row, int64_t col) {
    const double weight = target[row] == kIgnored ? 0 : grad.at(smoothing > 0 ? 0 : row, 0) / count;
    return weight * (std::exp(log_softmax(row, col)) - label(row, col));
  });
}

// ASan would report a read at such a target.
void test_targets_out_of_range() {
  const Forward forward(Dtype::kFloat32, {5, 8}, 0, {7, 8, -1, kIgnored, int64_t{1} << 40});
  if (failed_assertions != 3) {
    fail("each target out of range must fail an assertion");
  }
}

void test_targets_that_differ_among_ranks() {
  failed_assertions = 0;
  const int64_t others[] = {7, 6, 0, kIgnored, kIgnored};
  const Forward forward(Dtype::kFloat32, {5, 8}, 0.25, {7, 7, 1, 2, kIgnored}, others);
  if (failed_assertions != 3) {
    fail("each target that differs must fail an assertion");
  }
}

void test(Dtype dtype, const Case& shape) {
  test_loss(dtype, shape, 0);
  test_loss(dtype, shape, 0.25);
  if (failed_assertions != 0) {
    fail("a target in range failed an assertion");
  }
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  dtensor_rules::emulation::for_each_case(2, dtensor_rules::emulation::test);
  dtensor_rules::emulation::test_targets_out_of_range();
  dtensor_rules::emulation::test_targets_that_differ_among_ranks();
}
