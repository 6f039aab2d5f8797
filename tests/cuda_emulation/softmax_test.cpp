#include "kernels/softmax.h"

#include <cmath>
#include <vector>

#include "matrix.h"

namespace dtensor_rules::emulation {
namespace {

// Each row of `shape` is a [cols / inner, inner] slice, reduced along its first dim.
void test_lines(Dtype dtype, Dtype out_dtype, const Case& shape, int64_t inner) {
  Matrix x(dtype, shape, 0);
  Matrix out(out_dtype, shape, 1);
  Matrix grad(out_dtype, shape, 0);
  Matrix grad_x(dtype, shape, 2);
  x.randomise();
  grad.randomise();
  if (shape.special) {
    x.add_special_values();
  }
  const kernels::SoftmaxShape lines{shape.rows, shape.cols / inner, inner};
  const auto line_of = [&](int64_t row, int64_t col) { return (row * inner) + (col % inner); };
  const auto sums = [&](const auto& term) {
    std::vector<long double> totals(shape.rows * inner);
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
  run_cuda(kernels::SoftmaxArgs{dtype, out_dtype, lines, x.input(), out.output()}, {});
  out.expect("out", 0, [&](int64_t row, int64_t col) {
    return weight(row, col) / totals[line_of(row, col)];
  });

  const std::vector<double> dots =
      sums([&](int64_t row, int64_t col) { return grad.at(row, col) * out.at(row, col); });
  run_cuda(kernels::SoftmaxBackwardArgs{dtype, out_dtype, lines, grad.input(), out.input(),
                                        grad_x.output()},
           {});
  grad_x.expect("grad_x", 3.0 / static_cast<double>(lines.size), [&](int64_t row, int64_t col) {
    return out.at(row, col) * (grad.at(row, col) - dots[line_of(row, col)]);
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
  run_cuda(kernels::SoftmaxArgs{dtype, dtype, {1, size, inner}, x.input(), out.output()}, {});
  out.expect("out", 0, [&](int64_t /*row*/, int64_t col) { return is_peak(col) ? 1 : 0; });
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
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  namespace emulation = dtensor_rules::emulation;
  emulation::for_each_case(3, emulation::test);
  for (const auto dtype : emulation::kDtypes) {
    emulation::test_large_logits(dtype, 2048, 1);
    emulation::test_large_logits(dtype, 70, 3);
  }
  // More columns than the grid covers.
  emulation::test_lines(emulation::Dtype::kFloat32, emulation::Dtype::kFloat32,
                        {9, int64_t{65} * 37}, 37);
}
