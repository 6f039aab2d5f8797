#include "kernels/add.h"

#include "matrix.h"

namespace dtensor_rules::emulation {
namespace {

// Each of `b_rows` and `b_cols` is the size of `a`, or 1.
void test_matrix(Dtype dtype, const Case& shape, int64_t b_rows, int64_t b_cols, bool swap) {
  Matrix a(dtype, shape, 0);
  Matrix b(dtype, b_rows, b_cols, shape.layout_of(1));
  Matrix out(dtype, shape.rows, shape.cols, {.offset = shape.layout_of(2).offset});
  a.randomise();
  b.randomise();
  if (shape.special) {
    a.add_special_values();
  }
  const kernels::Broadcast first{a.input().data, {1, a.input().stride}};
  const kernels::Broadcast second{b.input().data,
                                  {b_cols == 1 ? 0 : 1, b_rows == 1 ? 0 : b.input().stride}};
  run_cuda(
      kernels::AddArgs{.dtype = dtype,
                       .extents = {shape.rows == 1 ? 1 : 2, {shape.cols, shape.rows}, shape.rows},
                       .a = swap ? second : first,
                       .b = swap ? first : second,
                       .out = out.output().data},
      {});
  out.expect("out", 0, [&](int64_t row, int64_t col) {
    return a.at(row, col) + b.at(row % b_rows, col % b_cols);
  });
}

// [2, 1, 3, 1, 2, 16] + [1, 3, 1, 2, 1, 16]
void test_most_dims(Dtype dtype) {
  Matrix a(dtype, 12, 16);
  Matrix b(dtype, 6, 16);
  Matrix out(dtype, 72, 16);
  run_cuda(kernels::AddArgs{.dtype = dtype,
                            .extents = {6, {16, 2, 2, 3, 3, 2}, 72},
                            .a = {a.randomise().input().data, {1, 16, 0, 32, 0, 96}},
                            .b = {b.randomise().input().data, {1, 0, 16, 0, 32, 0}},
                            .out = out.output().data},
           {});
  out.expect("out", 0, [&](int64_t row, int64_t col) {
    return a.at((row / 36 * 6) + (row / 4 % 3 * 2) + (row % 2), col) +
           b.at((row / 12 % 3 * 2) + (row / 2 % 2), col);
  });
}

void test(Dtype dtype, const Case& shape) {
  test_matrix(dtype, shape, shape.rows, shape.cols, false);
  test_matrix(dtype, shape, 1, shape.cols, true);
  test_matrix(dtype, shape, shape.rows, 1, shape.rows % 2 == 0);
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  namespace emulation = dtensor_rules::emulation;
  emulation::for_each_case(3, emulation::test);
  for (const auto dtype : emulation::kDtypes) {
    emulation::test_most_dims(dtype);
  }
}
