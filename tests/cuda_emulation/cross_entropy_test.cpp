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
  // The pieces are merged as those of ranks are, or else as tiles are.
  Forward(Dtype dtype, const Case& shape, kernels::LossOptions given, bool as_ranks,
          std::vector<int64_t> targets, const int64_t* second_targets = nullptr)
      : dtype(dtype),
        options(given),
        target(std::move(targets)),
        logits(dtype, shape, 0),
        results(widened(dtype), options.log_probs ? 3 : 1, shape.rows),
        normalizers(widened(dtype), shape.rows, kernels::kNormalizerSize),
        terms(Dtype::kFloat64, 2, shape.rows) {
    logits.randomise();
    if (shape.special) {
      logits.add_special_values();
    }
    if (shape.extreme) {
      logits.add_extreme_values();
    }
    const int64_t ranks = as_ranks ? std::ssize(pieces_of(shape.cols)) : 1;
    const int64_t size =
        shape.rows * (options.log_probs ? kernels::kLogProbStatistics : kernels::kLossStatistics);
    Matrix statistics(widened(dtype), ranks, size);
    for (int64_t i = 0; i < ranks * size; ++i) {
      statistics.set(i % ranks, i / ranks, 0);
    }
    int64_t index = 0;
    for (const auto& [first, cols] : pieces_of(shape.cols)) {
      kernels::LogitPiece own = piece(first, cols);
      own.target = first > 0 && second_targets != nullptr ? second_targets : own.target;
      run_cuda(kernels::LogitStatisticsArgs{own, options, statistics.row(index++ % ranks)}, {});
    }
    const auto result = [&](int i) {
      return i == 0 || options.log_probs ? results.row(i) : nullptr;
    };
    run_cuda(kernels::TokenLossArgs{widened(dtype),
                                    shape.rows,
                                    ranks,
                                    options,
                                    statistics.row(0),
                                    target.data(),
                                    {result(0), result(1), result(2)},
                                    normalizers.row(0),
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
  Matrix results;
  Matrix normalizers;
  Matrix terms;
};

// A token's distribution, by the definitions.
struct Exact {
  Exact(const Forward& forward, int64_t row) {
    const kernels::LossOptions& options = forward.options;
    const double cap = options.softcap;
    double peak = -INFINITY;
    for (int64_t col = 0; col < options.classes; ++col) {
      const double logit = forward.logits.at(row, col);
      const double capped = cap > 0 ? cap * std::tanh(logit / cap) : logit;
      log_probs.push_back(capped / options.temperature);
      slopes.push_back((cap > 0 ? 1 - std::pow(capped / cap, 2) : 1) / options.temperature);
      weights.push_back((col == forward.target[row] ? 1 - options.label_smoothing : 0) +
                        (options.label_smoothing / static_cast<double>(options.classes)));
      peak = std::max(peak, log_probs.back());
    }
    long double total = 0;
    for (const double score : log_probs) {
      total += std::exp(score - peak);
    }
    const double log_total = std::log(static_cast<double>(total));
    const auto masked = [](double score) { return score == -INFINITY; };
    logsumexp = std::ranges::all_of(log_probs, masked) ? -INFINITY : peak + log_total;
    for (int64_t col = 0; col < options.classes; ++col) {
      log_probs[col] = (log_probs[col] - peak) - log_total;
      loss -= weights[col] == 0 ? 0 : weights[col] * log_probs[col];
      entropy += surprise(col);
    }
    loss += options.z_loss > 0 ? options.z_loss * logsumexp * logsumexp : 0;
  }

  // The class's term of the entropy.
  [[nodiscard]] double surprise(int64_t col) const {
    return log_probs[col] == -INFINITY ? 0 : -std::exp(log_probs[col]) * log_probs[col];
  }

  std::vector<double> log_probs;
  std::vector<double> slopes;   // Of the capped and divided logits.
  std::vector<double> weights;  // In the loss.
  long double loss = 0;
  long double entropy = 0;
  double logsumexp = 0;
};

// With `mean`, the pieces are those of ranks, and all tokens have one gradient and a count.
void test_options(Dtype dtype, const Case& shape, const kernels::LossOptions& options, bool mean) {
  std::vector<int64_t> target;
  for (int64_t row = 0; row < shape.rows; ++row) {
    target.push_back(row % 5 == 4 ? kIgnored : ((row * 13) + shape.cols - 1) % shape.cols);
  }
  Forward forward(dtype, shape, options, mean, target);
  std::vector<Exact> exact;
  for (int64_t row = 0; row < shape.rows; ++row) {
    exact.emplace_back(forward, row);
    if (forward.terms.at(1, row) != (target[row] == kIgnored ? 0 : 1)) {
      fail("a token is counted wrongly");
    }
  }
  forward.results.expect("results", 3, [&](int64_t result, int64_t row) {
    const Exact& token = exact[row];
    const long double all[] = {options.log_probs ? -token.loss : token.loss, token.entropy,
                               token.logsumexp};
    const long double value = target[row] == kIgnored ? 0 : all[result];
    // Two float32 logits may lie further apart than float32 reaches.
    return static_cast<double>(std::abs(value) > FLT_MAX * (1 + 0x1p-24L) ? value * INFINITY
                                                                          : value);
  });

  const double count = mean ? 4 : 1;
  Matrix grads(widened(dtype), 3, shape.rows);
  Matrix apart(dtype, shape, 1);
  grads.randomise();
  const auto given = [&](int i) {
    return i == 0 || options.log_probs ? kernels::Input{grads.row(i), mean ? 0 : 1}
                                       : kernels::Input{};
  };
  // Tiles get their gradient in their own memory.
  const bool in_place = !mean && shape.odd_operand <= 0;
  Matrix tile = forward.logits;
  Matrix& grad_logits = in_place ? tile : apart;
  for (const auto& [first, cols] : pieces_of(shape.cols)) {
    kernels::LogitPiece piece = forward.piece(first, cols);
    piece.logits = tile.input(first);
    run_cuda(kernels::CrossEntropyBackwardArgs{piece,
                                               options,
                                               {given(0), given(1), given(2)},
                                               mean ? &count : nullptr,
                                               forward.normalizers.row(0),
                                               grad_logits.output(first)},
             {});
  }
  grad_logits.expect("grad_logits", 1, [&](int64_t row, int64_t col) -> double {
    const Exact& token = exact[row];
    const auto grad = [&](int i) {
      return target[row] == kIgnored ? 0 : grads.at(i, mean ? 0 : row) / count * token.slopes[col];
    };
    const double share = std::exp(token.log_probs[col]);
    if (!options.log_probs) {
      const double z_slope = options.z_loss > 0 ? 2 * options.z_loss * token.logsumexp : 0;
      return grad(0) * ((share * (1 + z_slope)) - token.weights[col]);
    }
    const double by_entropy = token.surprise(col) - (share * static_cast<double>(token.entropy));
    const double sum =
        (grad(0) * (token.weights[col] - share)) + (grad(1) * by_entropy) + (grad(2) * share);
    return target[row] == kIgnored ? 0 : sum;
  });
}

// ASan would report a read at such a target.
void test_targets_out_of_range() {
  const Forward forward(Dtype::kFloat32, {5, 8}, {8, kIgnored}, false,
                        {7, 8, -1, kIgnored, int64_t{1} << 40});
  if (failed_assertions != 3) {
    fail("each target out of range must fail an assertion");
  }
}

void test_targets_that_differ_among_ranks() {
  failed_assertions = 0;
  const int64_t others[] = {7, 6, 0, kIgnored, kIgnored};
  const Forward forward(Dtype::kFloat32, {5, 8}, {8, kIgnored}, true, {7, 7, 1, 2, kIgnored},
                        others);
  if (failed_assertions != 3) {
    fail("each target that differs must fail an assertion");
  }
}

// A row is read once, and that of an ignored token not at all.
void test_traffic() {
  constexpr int64_t kPacks = 6000;
  const kernels::LossOptions options{
      .classes = kPacks * 4, .ignore_index = kIgnored, .log_probs = true};
  expect_copies(kPacks,
                [&] { Forward(Dtype::kFloat32, {2, kPacks * 4}, options, false, {1, kIgnored}); });
}

void test(Dtype dtype, const Case& shape) {
  const int64_t n = shape.cols;
  test_options(dtype, shape, {n, kIgnored}, false);
  test_options(dtype, shape, {.classes = n, .ignore_index = kIgnored, .label_smoothing = 0.25},
               true);
  kernels::LossOptions log_probs{
      .classes = n, .ignore_index = kIgnored, .temperature = 0.75, .log_probs = true};
  test_options(dtype, shape, log_probs, shape.rows % 2 == 0);
  log_probs.softcap = 2.5;
  const kernels::LossOptions loss{.classes = n,
                                  .ignore_index = kIgnored,
                                  .softcap = 2.5,
                                  .label_smoothing = 0.25,
                                  .z_loss = 0.125};
  test_options(dtype, shape, n % 2 == 0 ? loss : log_probs, shape.rows % 2 == 1);
  if (failed_assertions != 0) {
    fail("a target in range failed an assertion");
  }
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  dtensor_rules::emulation::for_each_row_case(2, dtensor_rules::emulation::test);
  dtensor_rules::emulation::test_traffic();
  dtensor_rules::emulation::test_targets_out_of_range();
  dtensor_rules::emulation::test_targets_that_differ_among_ranks();
}
