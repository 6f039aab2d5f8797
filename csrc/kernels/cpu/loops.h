// Loops over threads, rows and vectors.
#pragma once

#include <cstdint>
#include <new>
#include <type_traits>

#include "kernels/cpu/simd.h"
#include "kernels/types.h"

namespace dtensor_rules::kernels::CPU_CAPABILITY {

using std::int64_t;

inline int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

template <typename T>
const T* row_of(Input input, int64_t row) {
  return static_cast<const T*>(input.data) + (row * input.stride);
}

template <typename T>
T* row_of(Output output, int64_t row) {
  return static_cast<T*>(output.data) + (row * output.stride);
}

// Calls `f(dim, index)` for each dim along which the row has a place.
template <typename F>
void locate_row(const Extents& extents, int64_t row, const F& f) {
  for (int dim = 1; dim < extents.dims; ++dim) {
    // The outermost dim needs no division, which would outweigh a short row.
    const int64_t outer = dim + 1 < extents.dims ? row / extents.sizes[dim] : 0;
    f(dim, row - (outer * extents.sizes[dim]));
    row = outer;
  }
}

// Uninitialised scratch memory, aligned for vectors.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t size)
      : data_(size == 0 ? nullptr : static_cast<T*>(operator new(size * sizeof(T), kAlignment))) {}
  ~Buffer() { operator delete(data_, kAlignment); }
  Buffer(const Buffer&) = delete;
  Buffer(Buffer&&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  Buffer& operator=(Buffer&&) = delete;

  [[nodiscard]] T* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{kVectorBytes};
  T* data_;
};

// Shares `count` items of `item_size` elements among the threads, as calls of `f(begin, end)`.
// Flattening keeps a kernel's vectors in registers whatever the inliner makes of its lambdas.
template <typename F>
void parallel_for(Threads threads, int64_t count, int64_t item_size, const F& f) {
  constexpr int64_t kElementsPerThread = 32768;
  struct Body {
    [[gnu::flatten]] static void run(const void* context, int64_t begin, int64_t end) {
      (*static_cast<const F*>(context))(begin, end);
    }
  };
  threads(count, ceil_div(kElementsPerThread, item_size), Body::run, &f);
}

template <typename F>
void parallel_for_rows(Threads threads, int64_t rows, int64_t cols, const F& f) {
  parallel_for(threads, rows, cols, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      f(row);
    }
  });
}

// Shares the elements of a matrix among the threads, as calls of `f(row, col, length)`.
template <typename F>
void parallel_for_segments(Threads threads, int64_t rows, int64_t cols, const F& f) {
  parallel_for(threads, rows * cols, 1, [&](int64_t begin, int64_t end) {
    int64_t row = begin / cols;
    int64_t col = begin % cols;
    while (begin < end) {
      const int64_t length = min(cols - col, end - begin);
      f(row, col, length);
      begin += length;
      ++row;
      col = 0;
    }
  });
}

// Combines `term(i)` for i = 0, step, ... below `end`. Short independent blocks overlap in the
// pipeline, and three levels keep the rounding error of a long sum small.
template <typename R, typename Combine, typename Term>
R fold_blocks(int64_t end, int64_t step, R identity, const Combine& combine, const Term& term) {
  constexpr int64_t kBlock = 16;
  constexpr int64_t kGroup = 32 * kBlock;
  R total = identity;
  for (int64_t i = 0; i < end;) {
    R group = identity;
    for (const int64_t group_end = min(end, i + (kGroup * step)); i < group_end;) {
      R block = identity;
      for (const int64_t block_end = min(end, i + (kBlock * step)); i < block_end; i += step) {
        block = combine(block, term(i));
      }
      group = combine(group, block);
    }
    total = combine(total, group);
  }
  return total;
}

inline constexpr auto kPlus = [](auto a, auto b) { return a + b; };

struct Unused {
  void operator()(int64_t /*index*/, auto /*value*/, auto /*count*/) const {}
};

// Two results of one computation, or where they go.
template <typename X>
struct Both {
  X first;
  X second;
};

template <typename T, typename Count>
void store_at(T* out, int64_t i, Vec<T> value, Count count) {
  store(out + i, value, count);
}

template <typename T>
void store_two_at(T* out, int64_t i, Vec<T> a, Vec<T> b) {
  store_two(out + i, a, b);
}

template <typename Out, typename V, typename Count>
void store_at(Both<Out> out, int64_t i, Both<V> value, Count count) {
  store_at(out.first, i, value.first, count);
  store_at(out.second, i, value.second, count);
}

template <typename Out, typename V>
void store_two_at(Both<Out> out, int64_t i, Both<V> a, Both<V> b) {
  store_two_at(out.first, i, a.first, b.first);
  store_two_at(out.second, i, a.second, b.second);
}

// `size` adjacent elements, visited a vector at a time as `f(index, count)`.
//
// An exponential is a chain too long for the processor to overlap with the next, and the compiler
// moves no load above a store. So `write` and `fold` compute four vectors before they store any.
template <typename T>
struct Row {
  static constexpr int64_t kStep = kLanes<T>;

  int64_t size;

  template <typename F>
  void for_each(const F& f, int64_t first = 0) const {
    const int64_t whole = size - (size % kStep);
    for (int64_t i = first; i < whole; i += kStep) {
      f(i, Full{});
    }
    if (whole < size) {
      f(whole, static_cast<int>(size - whole));
    }
  }

  // Stores `compute(index, count)` in `out`, which is anything that `store_at` takes.
  template <typename Out, typename Compute>
  void write(Out out, const Compute& compute) const {
    const int64_t grouped = size - (size % (4 * kStep));
    for (int64_t i = 0; i < grouped; i += 4 * kStep) {
      const auto [a, b, c, d] = four(compute, i);
      store_two_at(out, i, a, b);
      store_two_at(out, i + (2 * kStep), c, d);
    }
    for_each([&](int64_t i, auto count) { store_at(out, i, compute(i, count), count); }, grouped);
  }

  // Lane by lane. Past `count`, `compute` must give the identity. `use(index, value, count)` gets
  // each of its values.
  template <typename R, typename Combine, typename Compute, typename Use = Unused>
  [[nodiscard]] R fold(R identity, const Combine& combine, const Compute& compute,
                       const Use& use = {}) const {
    const int64_t grouped = size - (size % (4 * kStep));
    R total = fold_blocks(grouped, 4 * kStep, identity, combine, [&](int64_t i) {
      const auto [a, b, c, d] = four(compute, i);
      use(i, a, CountOf<0>{});
      use(i + kStep, b, CountOf<1>{});
      use(i + (2 * kStep), c, CountOf<2>{});
      use(i + (3 * kStep), d, CountOf<3>{});
      return combine(combine(a, b), combine(c, d));
    });
    for_each(
        [&](int64_t i, auto count) {
          const R value = compute(i, count);
          use(i, value, count);
          total = combine(total, value);
        },
        grouped);
    return total;
  }

  // From the result of `fold` to the result of the whole row, in every lane.
  static Vec<T> finish_sum(Vec<T> lanes) { return splat<T>(sum_lanes<T>(lanes)); }
  static Vec<T> finish_max(Vec<T> lanes) { return splat<T>(max_lanes<T>(lanes)); }

  // Between such a result and an array that has an element for each line.
  static Vec<T> load_result(const Acc<T>* from) { return splat<T>(*from); }
  static void store_result(Acc<T>* to, Vec<T> result) { *to = result[0]; }

  // Where `index` lies in an operand, and in a scratch buffer.
  static int64_t at(int64_t index) { return index; }
  static int64_t packed_at(int64_t index) { return index; }

 private:
  template <int kPlace>
  using CountOf = std::conditional_t<kPlace * kStep * sizeof(T) % 64 == 0, Full, Following>;

  template <typename Compute>
  static auto four(const Compute& compute, int64_t i) {
    struct Four {
      decltype(compute(i, Full{})) a, b, c, d;
    };
    return Four{compute(i, CountOf<0>{}), compute(i + kStep, CountOf<1>{}),
                compute(i + (2 * kStep), CountOf<2>{}), compute(i + (3 * kStep), CountOf<3>{})};
  }
};

// Row's interface for adjacent columns of a matrix, one in each lane.
template <typename T, typename Count>
struct Columns {
  int64_t size;
  int64_t pitch;
  Count count;

  template <typename Out, typename Compute>
  void write(Out* out, const Compute& compute) const {
    for (int64_t i = 0; i < size; ++i) {
      store(out + at(i), compute(i, count), count);
    }
  }

  template <typename R, typename Combine, typename Compute, typename Use = Unused>
  [[nodiscard]] R fold(R identity, const Combine& combine, const Compute& compute,
                       const Use& use = {}) const {
    return fold_blocks(size, 1, identity, combine, [&](int64_t i) {
      const R value = compute(i, count);
      use(i, value, count);
      return value;
    });
  }

  static Vec<T> finish_sum(Vec<T> lanes) { return lanes; }
  static Vec<T> finish_max(Vec<T> lanes) { return lanes; }

  [[nodiscard]] Vec<T> load_result(const Acc<T>* from) const { return load(from, count); }
  void store_result(Acc<T>* to, Vec<T> result) const { store(to, result, count); }

  [[nodiscard]] int64_t at(int64_t index) const { return index * pitch; }
  [[nodiscard]] int64_t packed_at(int64_t index) const {
    return index * min<int64_t>(pitch, kLanes<T>);
  }
};

// The sum or maximum of `f(index, count)` along a Row or down Columns.
template <typename T, typename Line, typename F, typename Use = Unused>
Vec<T> sum_of(const Line& line, const F& f, const Use& use = {}) {
  return line.finish_sum(line.fold(Vec<T>{}, kPlus, f, use));
}

template <typename T>
inline constexpr Acc<T> kMinusInfinity = -__builtin_inff();

// A NaN may or may not be passed on.
template <typename T, typename Line, typename F>
Vec<T> max_of(const Line& line, const F& f) {
  const auto greater = [](auto a, auto b) { return max(a, b); };
  return line.finish_max(line.fold(
      splat<T>(kMinusInfinity<T>), greater,
      [&](int64_t i, auto count) { return fill_after<T>(f(i, count), count, kMinusInfinity<T>); }));
}

}  // namespace dtensor_rules::kernels::CPU_CAPABILITY
