// Operands for the kernels under test, and their comparison with float64.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "emulator.h"
#include "kernels/types.h"

namespace dtensor_rules::emulation {

using kernels::Dtype;
using std::int64_t;

inline constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kFloat64, Dtype::kBFloat16,
                                    Dtype::kFloat16};

// The dtype itself, and float32 as well for a 16-bit one.
std::vector<Dtype> same_or_wider(Dtype dtype);

// In elements: the distance from an aligned address, and the gap after each row.
struct Layout {
  int64_t offset = 0;
  int64_t gap = 0;
};

struct Case {
  int64_t rows;
  int64_t cols;
  // Of each operand in turn, while the others are plain.
  Layout layout = {};
  // Put NaN and infinities in the first input.
  bool special = false;

  [[nodiscard]] Layout layout_of(int operand) const;

  static constexpr int kEveryOperand = -1;
  int odd_operand = 0;
  // Put the largest finite numbers in the first input.
  bool extreme = false;
  Device device = kSm86;
};

// Calls `test` for rows of every kind of team, in every layout, and names each case on stdout.
void for_each_case(int operands, const std::function<void(Dtype, const Case&)>& test);

// The same, and more rows for the kernels that reduce them: every head and tail, and rows longer
// than shared memory.
void for_each_row_case(int operands, const std::function<void(Dtype, const Case&)>& test);

// Aborts unless `run` copies this many times 16 bytes to shared memory, at least 8 at a time.
void expect_copies(int64_t copies, const std::function<void()>& run);

// The memory ends with the last element, so that ASan sees an overrun. It starts as NaN.
class Matrix {
 public:
  Matrix(Dtype dtype, int64_t rows, int64_t cols, Layout layout = {});
  Matrix(Dtype dtype, const Case& shape, int operand);

  Matrix& randomise();
  // Rows 0 to 3 get a NaN, a +inf, a run of -inf, and only -inf.
  Matrix& add_special_values();

  // Rows 0 to 2 get the lowest finite number in every column, in all but the last, and by turns
  // with the highest.
  Matrix& add_extreme_values();

  // Adds the rows up in the first, as an all-reduce does.
  Matrix& sum_rows();

  void* row(int64_t index);
  [[nodiscard]] double at(int64_t row, int64_t col) const;
  void set(int64_t row, int64_t col, double value);

  // From column `first` on.
  [[nodiscard]] kernels::Input input(int64_t first = 0) const;
  kernels::Output output(int64_t first = 0);

  [[nodiscard]] bool has_bits_of(const Matrix& other) const { return bytes_ == other.bytes_; }

  // Aborts unless each element is `exact(row, col)` rounded, give or take a few roundings of the
  // arithmetic at `scale`, and the gaps are untouched.
  void expect(const char* name, double scale,
              const std::function<double(int64_t, int64_t)>& exact) const;

 private:
  [[nodiscard]] int64_t byte_of(int64_t row, int64_t col) const;

  Dtype dtype_;
  int64_t rows_;
  int64_t cols_;
  Layout layout_;
  std::vector<unsigned char> bytes_;
};

// Where the arithmetic on `dtype` is done.
inline Dtype widened(Dtype dtype) {
  return same_or_wider(dtype).back();
}

// The first column and the width of each piece, where rows are split in two.
std::vector<std::pair<int64_t, int64_t>> pieces_of(int64_t cols);

// Calls `run(first, size, split)` on whole lines, or in both passes on each of their pieces.
// `statistics` has a row for each piece.
template <typename F>
void run_lines(bool split, int64_t size, Matrix statistics, bool add_up, const F& run) {
  if (!split) {
    run(0, size, kernels::Split{});
    return;
  }
  int64_t index = 0;
  for (const auto& [first, length] : pieces_of(size)) {
    run(first, length, kernels::Split{statistics.row(index++), nullptr});
  }
  const void* given = (add_up ? statistics.sum_rows() : statistics).row(0);
  for (const auto& [first, length] : pieces_of(size)) {
    run(first, length, kernels::Split{nullptr, given});
  }
}

}  // namespace dtensor_rules::emulation
