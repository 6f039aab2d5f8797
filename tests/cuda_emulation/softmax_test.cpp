#include "kernels/softmax.h"

#include <cmath>
#include <vector>

#include "matrix.h"

namespace dtensor_rules::emulation {
namespace {

// Each row of `shape` is a [cols / inner, inner] slice, reduced along its first dim.
void test_lines(Dtype dtype, Dtype out_dtype, const Case& shape, int64_t inner, bool log = false,
                bool split = false) {
  Matrix x(dtype, shape, 0);
  Matrix out(out_dtype, shape, 1);
  Matrix grad(out_dtype, shape, 0);
  Matrix grad_x(dtype, shape, 2);
  x.randomise();
  grad.randomise();
  if (shape.special) {
    x.add_special_values();
  }
  const int64_t size = shape.cols / inner;
  const int64_t lines = shape.rows * inner;
  const int64_t pieces = std::ssize(pieces_of(size));
  const auto kind = [&](int64_t length) {
    return kernels::SoftmaxKind{dtype, out_dtype, log, {shape.rows, length, inner}};
  };
  const auto line_of = [&](int64_t row, int64_t col) { return (row * inner) + (col % inner); };
  const auto sums = [&](const auto& term) {
    std::vector<long double> totals(lines);
    for (int64_t i = 0; i < shape.rows * shape.cols; ++i) {
      totals[line_of(i / shape.cols, i % shape.cols)] += term(i / shape.cols, i % shape.cols);
    }
    return std::vector<double>(totals.begin(), totals.end());
  };

  // The logits are small, so the reference needs no maximum, but +inf spoils its whole line.
  const auto weight = [&](int64_t row, int64_t col) {
    const double value = std::exp(x.at(row, col));
    return std::isinf(value) ? std::nan("") : value;
  };
  const std::vector<double> totals = sums(weight);
  run_lines(split, size, Matrix(widened(dtype), pieces, 2 * lines), false,
            [&](int64_t first, int64_t length, kernels::Split pass) {
              run_cuda(kernels::SoftmaxArgs{kind(length), x.input(first * inner),
                                            out.output(first * inner), pass, pieces},
                       {});
            });
  out.expect("out", log ? 1 : 0, [&](int64_t row, int64_t col) {
    const double share = weight(row, col) / totals[line_of(row, col)];
    return log ? std::log(share) : share;
  });

  const std::vector<double> dots = sums(
      [&](int64_t row, int64_t col) { return grad.at(row, col) * (log ? 1 : out.at(row, col)); });
  run_lines(split, size, Matrix(widened(dtype), pieces, lines), true,
            [&](int64_t first, int64_t length, kernels::Split pass) {
              run_cuda(kernels::SoftmaxBackwardArgs{kind(length), grad.input(first * inner),
                                                    out.input(first * inner),
                                                    grad_x.output(first * inner), pass},
                       {});
            });
  grad_x.expect("grad_x", log ? 3 : 3.0 / static_cast<double>(size), [&](int64_t row, int64_t col) {
    const double dot = dots[line_of(row, col)];
    return log ? grad.at(row, col) - (std::exp(out.at(row, col)) * dot)
               : out.at(row, col) * (grad.at(row, col) - dot);
  });
}

// Logits far from zero overflow unless the true maximum is taken off.
void test_large_logits(Dtype dtype, int64_t size, int64_t inner) {
  Matrix x(dtype, 1, size * inner);
  Matrix out(dtype, 1, size * inner);
  const auto is_peak = [&](int64_t col) {
    return col / inner == (size - 3 - (col % inner)) % size;
  };
  for (int64_t col = 0; col < size * inner; ++col) {
    x.set(0, col, is_peak(col) ? -2048 : -8192);
  }
  run_cuda(
      kernels::SoftmaxArgs{{dtype, dtype, false, {1, size, inner}}, x.input(), out.output(), {}, 0},
      {});
  out.expect("out", 0, [&](int64_t /*row*/, int64_t col) { return is_peak(col) ? 1 : 0; });
}

// An H100 holds 28 packs of one operand for each of 512 threads, or 14 of two.
void test_traffic() {
  device = kSm90;
  constexpr int64_t kPacks = int64_t{512} * 28;
  constexpr Dtype kDtype = Dtype::kFloat32;
  Matrix x(kDtype, 1, kPacks * 4);
  Matrix out(kDtype, 1, kPacks * 4);
  Matrix grad_x(kDtype, 1, kPacks * 4);
  const auto kind = [](int64_t cols, bool log) {
    return kernels::SoftmaxKind{kDtype, kDtype, log, {1, cols, 1}};
  };
  const auto forward = [&](int64_t cols) {
    run_cuda(kernels::SoftmaxArgs{kind(cols, false), x.input(), out.output(), {}, 0}, {});
  };
  const auto backward = [&](int64_t cols, bool log) {
    run_cuda(
        kernels::SoftmaxBackwardArgs{kind(cols, log), x.input(), out.input(), grad_x.output(), {}},
        {});
  };
  expect_copies(kPacks, [&] { forward(kPacks * 4); });
  expect_copies(kPacks - 1, [&] { forward((kPacks * 4) - 1); });
  expect_copies(kPacks, [&] { backward(kPacks * 2, false); });
  // Of a longer row, what is not held is read again, and only if both passes need it.
  expect_copies(3 * kPacks, [&] { backward(kPacks * 4, false); });
  expect_copies(5 * kPacks / 2, [&] { backward(kPacks * 4, true); });
}

void test(Dtype dtype, const Case& shape) {
  for (const Dtype out_dtype : same_or_wider(dtype)) {
    test_lines(dtype, out_dtype, shape, 1);
    for (const int64_t inner : {11, 16}) {
      if (shape.cols % inner == 0) {
        test_lines(dtype, out_dtype, shape, inner);
      }
    }
  }
  if (shape.rows > 1 && shape.rows < 7) {
    const int64_t inner = shape.cols == 33 && !shape.special ? 11 : 1;
    test_lines(dtype, dtype, shape, inner, /*log=*/true, /*split=*/false);
    test_lines(dtype, widened(dtype), shape, inner, /*log=*/shape.rows == 5, /*split=*/true);
  }
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  namespace emulation = dtensor_rules::emulation;
  emulation::for_each_row_case(3, emulation::test);
  emulation::test_traffic();
  for (const auto dtype : emulation::kDtypes) {
    emulation::test_large_logits(dtype, 2048, 1);
    emulation::test_large_logits(dtype, 70, 3);
  }
  // More columns than the grid covers.
  emulation::test_lines(emulation::Dtype::kFloat32, emulation::Dtype::kFloat32,
                        {9, int64_t{65} * 37}, 37);
  // Enough columns for a warp to read 32, and columns of several batches of loads.
  emulation::test_lines(emulation::Dtype::kFloat32, emulation::Dtype::kFloat32,
                        {1, int64_t{9} * 2050}, 2050);
  emulation::test_lines(emulation::Dtype::kBFloat16, emulation::Dtype::kBFloat16,
                        {2, int64_t{1100} * 3}, 3, /*log=*/true);
}
