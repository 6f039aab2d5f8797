#include "kernels/rope.h"

#include "matrix.h"

namespace dtensor_rules::emulation {
namespace {

// `shape` counts pairs. With `shared`, one row of the tables serves all the rows of x. Each row has
// `rest` more elements, which do not turn.
void test_rotation(Dtype dtype, Dtype table_dtype, const Case& shape, bool interleaved, bool full,
                   bool transposed, bool shared, int64_t rest = 0) {
  const int64_t pairs = shape.cols;
  const int64_t table_rows = shared ? 1 : shape.rows;
  Matrix x(dtype, shape.rows, (2 * pairs) + rest, shape.layout_of(0));
  Matrix cos(table_dtype, table_rows, full ? 2 * pairs : pairs, shape.layout_of(1));
  Matrix sin(table_dtype, table_rows, full ? 2 * pairs : pairs, shape.layout_of(2));
  Matrix out(dtype, shape.rows, (2 * pairs) + rest, {.offset = shape.layout_of(3).offset});
  const auto operand = [](Matrix& matrix, bool one_row) {
    const kernels::Input input = matrix.randomise().input();
    return kernels::Broadcast{input.data, {1, one_row ? 0 : input.stride}};
  };
  run_cuda(kernels::RopeArgs{dtype,
                             table_dtype,
                             interleaved,
                             full,
                             transposed,
                             2 * pairs,
                             {2, {(2 * pairs) + rest, shape.rows}, shape.rows},
                             operand(x, false),
                             operand(cos, shared),
                             operand(sin, shared),
                             out.output().data},
           {});
  out.expect("out", 9, [&](int64_t row, int64_t col) {
    if (col >= 2 * pairs) {
      return x.at(row, col);
    }
    const auto entry = [&](const Matrix& table, int64_t at) {
      const int64_t pair = interleaved ? at / 2 : at % pairs;
      return table.at(row % table_rows, full ? at : pair);
    };
    const int64_t partner = interleaved ? col ^ 1 : (col + pairs) % (2 * pairs);
    // The entry of the matrix that leads from one element of a pair to the other.
    const auto coupling = [&](int64_t to, int64_t from) {
      return entry(sin, to) * (to < from ? -1 : 1);
    };
    return (x.at(row, col) * entry(cos, col)) +
           (x.at(row, partner) * (transposed ? coupling(partner, col) : coupling(col, partner)));
  });
}

void test(Dtype dtype, const Case& shape) {
  for (const Dtype table_dtype : same_or_wider(dtype)) {
    for (int variant = 0; variant < (shape.rows == 3 ? 8 : 2); ++variant) {
      test_rotation(dtype, table_dtype, shape, (variant & 1) != 0, (variant & 2) != 0,
                    (variant & 4) != 0, variant % 3 == 1);
    }
    for (const int64_t rest : {3, 8, 16}) {
      if (shape.rows == 3) {
        test_rotation(dtype, table_dtype, shape, shape.odd_operand % 2 == 1, rest == 8, false,
                      false, rest);
      }
    }
  }
}

}  // namespace
}  // namespace dtensor_rules::emulation

int main() {
  dtensor_rules::emulation::for_each_case(4, dtensor_rules::emulation::test);
}
