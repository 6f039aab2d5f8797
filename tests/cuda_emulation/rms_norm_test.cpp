#include "kernels/rms_norm.h"

#include <cmath>
#include <vector>

#include "matrix.h"

namespace dtensor_rules::emulation {
namespace {

constexpr double kEps = 0.25;

void test_rows(Dtype dtype, Dtype weight_dtype, const Case& shape, bool weighted) {
  Matrix x(dtype, shape, 0);
  Matrix weight(weight_dtype, 1, shape.cols, shape.layout_of(1));
  Matrix out(dtype, shape, 2);
  Matrix grad(dtype, shape, 2);
  Matrix grad_x(dtype, shape, 3);
  Matrix grad_weight(weight_dtype, 1, shape.cols);
  x.randomise();
  weight.randomise();
  grad.randomise();
  if (shape.special) {
    x.add_special_values();
  }
  const kernels::RmsNormInputs in{dtype,
                                  weight_dtype,
                                  shape.rows,
                                  shape.cols,
                                  kEps,
                                  x.input(),
                                  weighted ? weight.input().data : nullptr};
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

  run_cuda(kernels::RmsNormArgs{in, out.output()}, {});
  out.expect("out", 0,
             [&](int64_t row, int64_t col) { return x.at(row, col) / rms[row] * gain(col); });

  const kernels::RmsNormBackwardArgs args{in, grad.input(), grad_x.output(),
                                          weighted ? grad_weight.output().data : nullptr};
  std::vector<unsigned char> workspace(cuda_workspace_bytes(args), 0xff);
  run_cuda(args, {.stream = nullptr, .workspace = workspace.data()});
  grad_x.expect("grad_x", 4, [&](int64_t row, int64_t col) {
    return (grad.at(row, col) * gain(col) / rms[row]) -
           (x.at(row, col) * mean_dot[row] / std::pow(rms[row], 3));
  });
  if (weighted) {
    grad_weight.expect("grad_weight", std::sqrt(shape.rows), [&](int64_t /*row*/, int64_t col) {
      long double sum = 0;
      for (int64_t row = 0; row < shape.rows; ++row) {
        sum += grad.at(row, col) * x.at(row, col) / rms[row];
      }
      return static_cast<double>(sum);
    });
  }
}

void test(Dtype dtype, const Case& shape) {
  for (const Dtype weight_dtype : same_or_wider(dtype)) {
    test_rows(dtype, weight_dtype, shape, true);
  }
  if (shape.rows == 3) {
    test_rows(dtype, dtype, shape, false);
  }
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  namespace emulation = dtensor_rules::emulation;
  emulation::for_each_case(4, emulation::test);
  // Several rows add into the columns that are summed in memory.
  emulation::test_rows(emulation::Dtype::kFloat64, emulation::Dtype::kFloat64, {5, 4100}, true);
}
