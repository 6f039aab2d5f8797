#include "matrix.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <limits>
#include <random>

#include "emulator.h"
#include "kernels/dtypes.h"

namespace dtensor_rules::emulation {
namespace {

using Dtypes = kernels::DtypeSwitch<c10::BFloat16, c10::Half>;

constexpr unsigned char kUntouched = 0xff;

int64_t size_of(Dtype dtype) {
  int64_t size = 0;
  Dtypes::visit(dtype, [&](auto element) { size = sizeof(element); });
  return size;
}

double tolerance(Dtype dtype, double exact, double scale) {
  double bound = 0;
  Dtypes::visit(dtype, [&]<typename T>(T) {
    using Limits = std::numeric_limits<T>;
    bound = (static_cast<double>(Limits::epsilon()) / 2 * std::abs(exact)) +
            static_cast<double>(Limits::denorm_min()) +
            (16 * std::numeric_limits<kernels::Acc<T>>::epsilon() * (std::abs(exact) + scale));
  });
  return bound;
}

void run_cases(Dtype dtype, const std::vector<Case>& cases,
               const std::function<void(Dtype, const Case&)>& test) {
  for (const Case& shape : cases) {
    std::printf(
        "dtype %d, %ld x %ld, operand %d at offset %ld with gap %ld, special %d, extreme %d\n",
        static_cast<int>(dtype), shape.rows, shape.cols, shape.odd_operand, shape.layout.offset,
        shape.layout.gap, static_cast<int>(shape.special), static_cast<int>(shape.extreme));
    std::fflush(stdout);
    device = shape.device;
    test(dtype, shape);
  }
}

}  // namespace

std::vector<Dtype> same_or_wider(Dtype dtype) {
  return size_of(dtype) == 2 ? std::vector{dtype, Dtype::kFloat32} : std::vector{dtype};
}

std::vector<std::pair<int64_t, int64_t>> pieces_of(int64_t cols) {
  // Long rows are cut between full packs.
  const int64_t first = cols < 16 ? 1 : cols / 16 * 8;
  if (cols == first) {
    return {{0, cols}};
  }
  return {{0, first}, {first, cols - first}};
}

Layout Case::layout_of(int operand) const {
  return operand == odd_operand || odd_operand == kEveryOperand ? layout : Layout{};
}

void for_each_case(int operands, const std::function<void(Dtype, const Case&)>& test) {
  for (const Dtype dtype : kDtypes) {
    const int64_t pack = 16 / size_of(dtype);
    std::vector<Case> cases = {
        {1, 1},
        {3, 31},
        {3, 32},
        {3, 33},
        {1300, pack},             // A thread for a row, and more rows than the grid covers.
        {7, 130 * pack},          // A warp for a row, and a last block that is not full.
        {11, 260 * pack},         // Two warps, each block reducing several rows.
        {1, (2048 + 70) * pack},  // The largest team.
        {1, 2049},
        {5, 33, {}, true},
        {4, 260 * pack, {}, true},
    };
    // References are in float64, so they would overflow with it.
    if (dtype != Dtype::kFloat64) {
      cases.push_back({.rows = 4, .cols = 33, .extreme = true});
      cases.push_back({.rows = 4, .cols = 260 * pack, .extreme = true});
    }
    for (int operand = 0; operand < operands; ++operand) {
      for (const Layout layout : {Layout{1, 0}, Layout{0, 1}, Layout{0, pack}}) {
        cases.push_back({3, 2 * pack, layout, false, operand});
      }
    }
    run_cases(dtype, cases, test);
  }
}

void for_each_row_case(int operands, const std::function<void(Dtype, const Case&)>& test) {
  for_each_case(operands, test);
  for (const Dtype dtype : kDtypes) {
    const int64_t pack = 16 / size_of(dtype);
    std::vector<Case> cases = {
        {9, pack - 1},  // No pack, and rows that end before their first would start.
        {9, pack + 1},
        {5, (20 * pack) + 1, {1, 0}, true, Case::kEveryOperand},
    };
    for (int operand = 0; operand < operands; ++operand) {
      cases.push_back({3, (20 * pack) + 1, {1, 1}, false, operand});
    }
    // The two 16-bit dtypes take the same paths, and float64 those of float32.
    if (dtype == Dtype::kBFloat16 || dtype == Dtype::kFloat32) {
      // Each team takes several rows, whose heads differ from those of the next team.
      cases.push_back({701, (3 * pack) + 1});
      cases.push_back({37, (260 * pack) + 3});
      // Rings that wrap, once or several times, and not at the same pack for all threads.
      cases.push_back({.rows = 2, .cols = (4500 * pack) + 1, .device = kSm75});
    }
    if (dtype == Dtype::kBFloat16) {
      cases.push_back({.rows = 1, .cols = 6500 * pack, .layout = {3, 0}});
      cases.push_back({.rows = 1, .cols = (4700 * pack) + 5, .device = kSm90});
    }
    run_cases(dtype, cases, test);
  }
}

void expect_copies(int64_t copies, const std::function<void()>& run) {
  traffic = {};
  run();
  if (traffic.copies != copies || traffic.most_in_flight < 8) {
    std::fprintf(stderr, "%ld copies, not %ld, and %ld in flight\n", traffic.copies, copies,
                 traffic.most_in_flight);
    fail("a kernel reads too much, or too little at a time");
  }
}

Matrix::Matrix(Dtype dtype, int64_t rows, int64_t cols, Layout layout)
    : dtype_(dtype),
      rows_(rows),
      cols_(cols),
      layout_(layout),
      bytes_(byte_of(rows - 1, cols), kUntouched) {}

Matrix::Matrix(Dtype dtype, const Case& shape, int operand)
    : Matrix(dtype, shape.rows, shape.cols, shape.layout_of(operand)) {}

Matrix& Matrix::randomise() {
  static std::mt19937 generator(0);
  std::uniform_real_distribution<float> distribution(-3, 3);
  for (int64_t i = 0; i < rows_ * cols_; ++i) {
    set(i / cols_, i % cols_, distribution(generator));
  }
  return *this;
}

Matrix& Matrix::add_special_values() {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  set(0, cols_ - 1, std::nan(""));
  set(1, cols_ / 2, kInfinity);
  for (int64_t col = 0; col < cols_; ++col) {
    set(2, col, col + 1 < cols_ ? -kInfinity : 1);
    set(3, col, -kInfinity);
  }
  return *this;
}

Matrix& Matrix::add_extreme_values() {
  double highest = 0;
  Dtypes::visit(
      dtype_, [&]<typename T>(T) { highest = static_cast<double>(std::numeric_limits<T>::max()); });
  for (int64_t col = 0; col < cols_; ++col) {
    set(0, col, -highest);
    set(1, col, col + 1 < cols_ ? -highest : 1);
    set(2, col, col % 2 == 0 ? -highest : highest);
  }
  return *this;
}

Matrix& Matrix::sum_rows() {
  for (int64_t i = cols_; i < rows_ * cols_; ++i) {
    set(0, i % cols_, at(0, i % cols_) + at(i / cols_, i % cols_));
  }
  return *this;
}

void* Matrix::row(int64_t index) {
  return &bytes_[byte_of(index, 0)];
}

int64_t Matrix::byte_of(int64_t row, int64_t col) const {
  return (layout_.offset + (row * (cols_ + layout_.gap)) + col) * size_of(dtype_);
}

double Matrix::at(int64_t row, int64_t col) const {
  double value = 0;
  Dtypes::visit(dtype_, [&](auto element) {
    std::memcpy(static_cast<void*>(&element), &bytes_[byte_of(row, col)], sizeof(element));
    value = static_cast<double>(element);
  });
  return value;
}

void Matrix::set(int64_t row, int64_t col, double value) {
  Dtypes::visit(dtype_, [&]<typename T>(T element) {
    element = static_cast<T>(static_cast<kernels::Acc<T>>(value));
    std::memcpy(&bytes_[byte_of(row, col)], &element, sizeof(element));
  });
}

kernels::Input Matrix::input(int64_t first) const {
  return {&bytes_[byte_of(0, first)], cols_ + layout_.gap};
}

kernels::Output Matrix::output(int64_t first) {
  return {&bytes_[byte_of(0, first)], cols_ + layout_.gap};
}

void Matrix::expect(const char* name, double scale,
                    const std::function<double(int64_t, int64_t)>& exact) const {
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t i = row == 0 ? 0 : byte_of(row - 1, cols_); i < byte_of(row, 0); ++i) {
      if (bytes_[i] != kUntouched) {
        fail("a kernel wrote between the rows");
      }
    }
    for (int64_t col = 0; col < cols_; ++col) {
      const double actual = at(row, col);
      const double expected = exact(row, col);
      const bool close = std::isfinite(expected)
                             ? std::abs(actual - expected) <= tolerance(dtype_, expected, scale)
                             : actual == expected || (std::isnan(actual) && std::isnan(expected));
      if (!close) {
        std::fprintf(stderr, "%s[%ld, %ld] is %.9g, not %.9g\n", name, row, col, actual, expected);
        fail("wrong value");
      }
    }
  }
}

}  // namespace dtensor_rules::emulation
