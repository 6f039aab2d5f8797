#include "kernels/swiglu.h"

#include <cmath>

#include "matrix.h"

namespace dtensor_rules::emulation {
namespace {

void test(Dtype dtype, const Case& shape) {
  Matrix gate(dtype, shape, 0);
  Matrix up(dtype, shape, 1);
  Matrix grad(dtype, shape, 2);
  Matrix out(dtype, shape, 2);
  Matrix grad_gate(dtype, shape, 3);
  Matrix grad_up(dtype, shape, 4);
  const kernels::SwigluInputs in{dtype, shape.rows, shape.cols, gate.randomise().input(),
                                 up.randomise().input()};
  if (shape.special) {
    gate.add_special_values();
  }
  const auto sigmoid = [&](int64_t row, int64_t col) {
    return 1 / (1 + std::exp(-gate.at(row, col)));
  };

  run_cuda(kernels::SwigluArgs{in, out.output()}, {});
  out.expect("out", 0, [&](int64_t row, int64_t col) {
    return gate.at(row, col) * sigmoid(row, col) * up.at(row, col);
  });

  run_cuda(kernels::SwigluBackwardArgs{in, grad.randomise().input(), grad_gate.output(),
                                       grad_up.output()},
           {});
  grad_gate.expect("grad_gate", 1, [&](int64_t row, int64_t col) {
    const double open = sigmoid(row, col);
    return grad.at(row, col) * up.at(row, col) * (open + (gate.at(row, col) * open * (1 - open)));
  });
  grad_up.expect("grad_up", 0, [&](int64_t row, int64_t col) {
    return grad.at(row, col) * gate.at(row, col) * sigmoid(row, col);
  });
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  dtensor_rules::emulation::for_each_case(5, dtensor_rules::emulation::test);
}
