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
};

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
              const bool adds = variant.residual && pass.given == nullptr;
              run_cuda(
                  kernels::RmsNormArgs{inputs(adds ? given : x, first, cols), out.output(first),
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
              const bool sums = weighted && pass.measured == nullptr;
              const kernels::RmsNormBackwardArgs args{
                  inputs(x, first, cols),
                  grad.input(first),
                  grad_x.output(first),
                  sums ? grad_weight.output(first).data : nullptr,
                  variant.residual ? other.input(first) : kernels::Input{},
                  pass};
              std::vector<unsigned char> workspace(cuda_workspace_bytes(args), 0xff);
              run_cuda(args, {.stream = nullptr, .workspace = workspace.data()});
            });
  grad_x.expect("grad_x", 4, [&](int64_t row, int64_t col) {
    return (grad.at(row, col) * gain(col) / rms[row]) -
           (x.at(row, col) * mean_dot[row] / std::pow(rms[row], 3)) +
           (variant.residual ? other.at(row, col) : 0);
  });
  if (weighted) {
    grad_weight.expect("grad_weight", std::sqrt(shape.rows), [&](int64_t /*row*/, int64_t col) {
      long double total = 0;
      for (int64_t row = 0; row < shape.rows; ++row) {
        total += grad.at(row, col) * x.at(row, col) / rms[row];
      }
      return static_cast<double>(total);
    });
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
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  namespace emulation = dtensor_rules::emulation;
  emulation::for_each_case(6, emulation::test);
  // Several rows add into the columns that are summed in memory.
  emulation::test_rows(emulation::Dtype::kFloat64, emulation::Dtype::kFloat64, {5, 4100}, {});
}
