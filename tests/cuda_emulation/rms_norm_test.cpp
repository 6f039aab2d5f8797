#include "kernels/rms_norm.h"

#include <cmath>
#include <vector>

#include "matrix.h"

namespace dtensor_rules::emulation {
namespace {

constexpr double kEps = 0.25;

struct Variant {
  bool weighted = true;
  bool residual = false;
  bool split = false;
  bool weight_grad = true;
};

void run_backward(const kernels::RmsNormBackwardArgs& args) {
  std::vector<unsigned char> workspace(cuda_workspace_bytes(args), 0xff);
  run_cuda(args, {.stream = nullptr, .workspace = workspace.data()});
}

void test_rows(Dtype dtype, Dtype weight_dtype, const Case& shape, Variant variant) {
  const bool weighted = variant.weighted;
  Matrix given(dtype, shape, 0);
  Matrix weight(weight_dtype, 1, shape.cols, shape.layout_of(1));
  Matrix out(dtype, shape, 2);
  Matrix grad(dtype, shape, 2);
  Matrix grad_x(dtype, shape, 3);
  Matrix grad_weight(weight_dtype, 1, shape.cols);
  // The residual in forward, and the gradient of the sum in backward.
  Matrix other(dtype, shape, 4);
  Matrix sum(dtype, shape, 5);
  given.randomise();
  weight.randomise();
  grad.randomise();
  other.randomise();
  if (shape.special) {
    given.add_special_values();
  }
  if (shape.extreme) {
    given.add_extreme_values();
  }
  const Matrix& x = variant.residual ? sum : given;
  const int64_t pieces = std::ssize(pieces_of(shape.cols));
  const auto inputs = [&](const Matrix& rows, int64_t first, int64_t cols) {
    return kernels::RmsNormInputs{
        dtype,      weight_dtype, shape.rows,        cols,
        shape.cols, kEps,         rows.input(first), weighted ? weight.input(first).data : nullptr};
  };

  run_lines(variant.split, shape.cols, Matrix(Dtype::kFloat64, pieces, shape.rows), true,
            [&](int64_t first, int64_t cols, kernels::Split pass) {
              const bool adds = variant.residual;
              run_cuda(kernels::RmsNormArgs{inputs(given, first, cols), out.output(first),
                                            adds ? other.input(first) : kernels::Input{},
                                            adds ? sum.output(first) : kernels::Output{}, pass},
                       {});
            });
  if (variant.residual) {
    sum.expect("sum", 0,
               [&](int64_t row, int64_t col) { return given.at(row, col) + other.at(row, col); });
  }
  const auto gain = [&](int64_t col) { return weighted ? weight.at(0, col) : 1; };
  std::vector<double> rms;
  std::vector<double> mean_dot;
  for (int64_t row = 0; row < shape.rows; ++row) {
    long double squares = 0;
    long double dot = 0;
    for (int64_t col = 0; col < shape.cols; ++col) {
      squares += x.at(row, col) * x.at(row, col);
      dot += grad.at(row, col) * gain(col) * x.at(row, col);
    }
    rms.push_back(std::sqrt(static_cast<double>(squares / shape.cols) + kEps));
    mean_dot.push_back(static_cast<double>(dot / shape.cols));
  }

  out.expect("out", 0,
             [&](int64_t row, int64_t col) { return x.at(row, col) / rms[row] * gain(col); });

  run_lines(variant.split, shape.cols, Matrix(Dtype::kFloat64, pieces, 2 * shape.rows), true,
            [&](int64_t first, int64_t cols, kernels::Split pass) {
              const bool sums = weighted && variant.weight_grad && pass.measured == nullptr;
              const kernels::RmsNormBackwardArgs args{
                  inputs(x, first, cols),
                  grad.input(first),
                  grad_x.output(first),
                  sums ? grad_weight.output(first).data : nullptr,
                  variant.residual ? other.input(first) : kernels::Input{},
                  pass};
              run_backward(args);
            });
  grad_x.expect("grad_x", 4, [&](int64_t row, int64_t col) {
    return (grad.at(row, col) * gain(col) / rms[row]) -
           (x.at(row, col) * mean_dot[row] / std::pow(rms[row], 3)) +
           (variant.residual ? other.at(row, col) : 0);
  });
  if (weighted && variant.weight_grad) {
    grad_weight.expect("grad_weight", std::sqrt(shape.rows), [&](int64_t /*row*/, int64_t col) {
      long double total = 0;
      for (int64_t row = 0; row < shape.rows; ++row) {
        total += grad.at(row, col) * x.at(row, col) / rms[row];
      }
      return static_cast<double>(total);
    });
  }
}

// Threads and blocks run in another order each time.
void test_repeatable(int64_t rows, int64_t cols) {
  constexpr Dtype kDtype = Dtype::kFloat32;
  Matrix x(kDtype, rows, cols);
  Matrix grad(kDtype, rows, cols);
  Matrix weight(kDtype, 1, cols);
  const kernels::RmsNormInputs in{
      kDtype, kDtype, rows, cols, cols, kEps, x.randomise().input(), weight.randomise().row(0)};
  std::vector<Matrix> grad_x(2, grad.randomise());
  std::vector<Matrix> grad_weight(2, weight);
  for (const int run : {0, 1}) {
    run_backward({in, grad.input(), grad_x[run].output(), grad_weight[run].row(0), {}, {}});
  }
  if (!grad_x[0].has_bits_of(grad_x[1]) || !grad_weight[0].has_bits_of(grad_weight[1])) {
    fail("two runs differ");
  }
}

void test_traffic() {
  device = kSm90;
  constexpr Dtype kDtype = Dtype::kBFloat16;
  constexpr int64_t kPacks = int64_t{512} * 7;
  Matrix x(kDtype, 1, kPacks * 8);
  Matrix weight = x.randomise();
  Matrix out = x;
  Matrix grad_weight = x;
  const auto backward = [&](int64_t rows, int64_t cols) {
    return kernels::RmsNormBackwardArgs{
        {kDtype, kDtype, rows, cols, cols, kEps, x.input(), weight.row(0)},
        x.input(),
        out.output(),
        grad_weight.row(0),
        {},
        {}};
  };
  // The longest row that an H100 holds beside its sums.
  expect_copies(2 * kPacks, [&] { run_backward(backward(1, kPacks * 8)); });
  // The second kernel adds up a row for each block, however many teams a block has.
  if (cuda_workspace_bytes(backward(1 << 20, 128)) > int64_t{device.multiprocessors} * 4 * 512) {
    fail("the workspace of a narrow norm has too many rows");
  }
}

void test(Dtype dtype, const Case& shape) {
  for (const Dtype weight_dtype : same_or_wider(dtype)) {
    test_rows(dtype, weight_dtype, shape, {.residual = shape.odd_operand > 3});
  }
  if (shape.rows == 3) {
    test_rows(dtype, dtype, shape, {.weighted = false});
  }
  if (shape.rows < 7 && shape.odd_operand == 0) {
    test_rows(dtype, dtype, shape, {.residual = true, .split = shape.rows > 1});
  }
  if (shape.rows == 2 || shape.rows == 9) {
    test_rows(dtype, dtype, shape, {.residual = true, .weight_grad = shape.rows == 9});
  }
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  namespace emulation = dtensor_rules::emulation;
  emulation::for_each_row_case(6, emulation::test);
  emulation::test_repeatable(300, 33);
  emulation::test_repeatable(20, 1201);
  emulation::test_traffic();
  // Tiles, each with several rows for a team.
  emulation::device = emulation::kSm75;
  emulation::test_rows(emulation::Dtype::kFloat64, emulation::Dtype::kFloat64, {9, 4101}, {});
}
