#include "kernels/rms_norm.h"

#include <cstring>

#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"
#include "kernels/row_scale.h"

namespace dtensor_rules::kernels {
namespace CPU_CAPABILITY {
namespace {

// The weight gradient is summed in three levels: a batch of rows in the arithmetic type, the
// batches of a chunk in double, then the chunks in order. Threads take whole chunks, so their
// number does not change the result.
constexpr int64_t kBatchRows = 32;
constexpr int64_t kMaxChunks = 64;

// Converts the weight once, which spares the row loops a variant for each kind of weight.
template <typename T>
void widen_weight(const RmsNormInputs& in, Acc<T>* wide) {
  Row<T>{in.cols}.for_each([&](int64_t i, auto count) {
    Vec<T> weight = splat<T>(1);
    if (in.weight != nullptr) {
      weight = in.weight_dtype == in.dtype ? load(static_cast<const T*>(in.weight) + i, count)
                                           : load(static_cast<const Acc<T>*>(in.weight) + i, count);
    }
    store(wide + i, weight, count);
  });
}

// Without `grads`, the dot is zero.
template <typename T>
RmsNormSums<double> sums_in_float64(Row<T> row, const T* x, const T* grads, const Acc<T>* weight) {
  RmsNormSums<double> sums{};
  row.for_each([&](int64_t i, auto count) {
    const Vec<T> values = load(x + i, count);
    const Vec<T> grad = grads == nullptr ? Vec<T>{} : load(grads + i, count);
    const Vec<T> gain = load(weight + i, count);
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const double value = values[lane];
      sums.squares += value * value;
      sums.dot += grads == nullptr ? 0 : value * grad[lane] * gain[lane];
    }
  });
  return sums;
}

template <typename T>
double row_squares(const RmsNormInputs& in, const T* x, const Acc<T>* weight) {
  const Row<T> row{in.cols};
  const Acc<T> squares = sum_of<T>(row, [&](int64_t i, auto count) {
    const Vec<T> value = load(x + i, count);
    return value * value;
  })[0];
  return needs_float64<Acc<T>>({squares, 0}, in)
             ? sums_in_float64<T>(row, x, nullptr, weight).squares
             : squares;
}

template <typename T>
void forward_row(const RmsNormArgs& args, const Acc<T>* weight, int64_t index) {
  const Row<T> row{args.in.cols};
  const T* const given_x = row_of<T>(args.in.x, index);
  const T* x = given_x;
  if (args.residual.data != nullptr) {
    const T* residual = row_of<T>(args.residual, index);
    T* sum = row_of<T>(args.sum, index);
    row.write(sum, [&](int64_t i, auto count) {
      prefetch(residual + i, kAhead, count);
      prefetch(sum + i, kAhead, count);
      return load(x + i, count) + load(residual + i, count);
    });
    x = sum;
  }
  const auto* given = static_cast<const double*>(args.split.given);
  const double squares = given != nullptr ? given[index] : row_squares(args.in, x, weight);
  if (auto* measured = static_cast<double*>(args.split.measured)) {
    measured[index] = squares;
    return;
  }
  const Acc<T> scale = row_scale<Acc<T>>({squares, 0}, args.in).scale;
  T* out = row_of<T>(args.out, index);
  const int64_t next = args.in.x.stride;
  row.write(out, [&](int64_t i, auto count) {
    prefetch(given_x + i, next, count);
    prefetch(out + i, kAhead, count);
    return load(x + i, count) * scale * load(weight + i, count);
  });
}

template <typename T>
RmsNormSums<double> row_sums(const RmsNormInputs& in, const T* x, const T* grads,
                             const Acc<T>* weight) {
  const Row<T> row{in.cols};
  struct Lanes {
    Vec<T> squares;
    Vec<T> dot;
  };
  const auto add = [](Lanes a, Lanes b) { return Lanes{a.squares + b.squares, a.dot + b.dot}; };
  const Lanes lanes = row.fold(Lanes{}, add, [&](int64_t i, auto count) {
    const Vec<T> value = load(x + i, count);
    return Lanes{value * value, load(grads + i, count) * load(weight + i, count) * value};
  });
  const RmsNormSums<Acc<T>> sums{sum_lanes<T>(lanes.squares), sum_lanes<T>(lanes.dot)};
  return needs_float64(sums, in) ? sums_in_float64(row, x, grads, weight)
                                 : RmsNormSums<double>{sums.squares, sums.dot};
}

// Adds the row's share of the weight gradient to `batch`, unless that is null.
template <typename T>
void backward_row(const RmsNormBackwardArgs& args, const Acc<T>* weight, int64_t index,
                  Acc<T>* batch) {
  using A = Acc<T>;
  const Row<T> row{args.in.cols};
  const T* x = row_of<T>(args.in.x, index);
  const T* grads = row_of<T>(args.grad, index);
  const auto* given = static_cast<const RmsNormSums<double>*>(args.split.given);
  const RmsNormSums<double> sums =
      given != nullptr ? given[index] : row_sums(args.in, x, grads, weight);
  if (auto* measured = static_cast<RmsNormSums<double>*>(args.split.measured)) {
    measured[index] = sums;
    return;
  }
  const RowScale<A> by = row_scale<A>(sums, args.in);
  const T* grad_sum = args.grad_sum.data == nullptr ? nullptr : row_of<T>(args.grad_sum, index);
  T* grad_x = row_of<T>(args.grad_x, index);
  const int64_t next_x = args.in.x.stride;
  const int64_t next_grads = args.grad.stride;
  const auto own = [&](int64_t i, auto count) {
    prefetch(x + i, next_x, count);
    prefetch(grads + i, next_grads, count);
    prefetch(grad_x + i, kAhead, count);
    const Vec<T> normed = load(x + i, count) * by.scale;
    const Vec<T> grad = load(grads + i, count);
    const Vec<T> gain = load(weight + i, count);
    if (batch != nullptr) {
      store(batch + i, load(batch + i, count) + (grad * normed), count);
    }
    return ((grad * gain) - (normed * by.projection)) * by.scale;
  };
  if (grad_sum == nullptr) {
    row.write(grad_x, own);
    return;
  }
  row.write(grad_x, [&](int64_t i, auto count) {
    prefetch(grad_sum + i, kAhead, count);
    return own(i, count) + load(grad_sum + i, count);
  });
}

template <typename T>
void backward_chunk(const RmsNormBackwardArgs& args, const Acc<T>* weight, int64_t begin,
                    int64_t end, double* total) {
  const int64_t cols = args.in.cols;
  const Buffer<Acc<T>> buffer(cols);
  Acc<T>* batch = buffer.data();
  for (int64_t first = begin; first < end; first += kBatchRows) {
    std::memset(batch, 0, cols * sizeof(*batch));
    for (int64_t row = first; row < min(end, first + kBatchRows); ++row) {
      backward_row<T>(args, weight, row, batch);
    }
    for (int64_t i = 0; i < cols; ++i) {
      total[i] = (first == begin ? 0 : total[i]) + batch[i];
    }
  }
}

// Adds the rows of `totals` into the first, and rounds that to `grad_weight`.
template <typename W>
void sum_chunks(Threads threads, double* totals, int64_t chunks, int64_t cols, W* grad_weight) {
  parallel_for(threads, cols, chunks, [=](int64_t begin, int64_t end) {
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      for (int64_t i = begin; i < end; ++i) {
        totals[i] += totals[(chunk * cols) + i];
      }
    }
    const Buffer<Acc<W>> rounded(end - begin);
    for (int64_t i = begin; i < end; ++i) {
      rounded.data()[i - begin] = static_cast<Acc<W>>(totals[i]);
    }
    Row<W>{end - begin}.for_each([&](int64_t i, auto count) {
      store(grad_weight + begin + i, load(rounded.data() + i, count), count);
    });
  });
}

template <typename T>
void all_rows(const RmsNormArgs& args, const Acc<T>* weight, Threads threads) {
  parallel_for_rows(threads, args.in.rows, args.in.cols,
                    [&](int64_t row) { forward_row<T>(args, weight, row); });
}

template <typename T>
void all_rows(const RmsNormBackwardArgs& args, const Acc<T>* weight, Threads threads) {
  const int64_t rows = args.in.rows;
  const int64_t cols = args.in.cols;
  if (args.grad_weight == nullptr) {
    parallel_for_rows(threads, rows, cols,
                      [&](int64_t row) { backward_row<T>(args, weight, row, nullptr); });
    return;
  }
  const int64_t chunk_rows = max(kBatchRows, ceil_div(rows, kMaxChunks));
  const int64_t chunks = ceil_div(rows, chunk_rows);
  const Buffer<double> totals(chunks * cols);
  parallel_for(threads, chunks, chunk_rows * cols, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      backward_chunk<T>(args, weight, chunk * chunk_rows, min(rows, (chunk + 1) * chunk_rows),
                        totals.data() + (chunk * cols));
    }
  });
  Dtypes::visit(args.in.weight_dtype, [&]<typename W>(W) {
    sum_chunks(threads, totals.data(), chunks, cols, static_cast<W*>(args.grad_weight));
  });
}

template <typename Args>
void run(const Args& args, Threads threads) {
  Dtypes::visit(args.in.dtype, [&]<typename T>(T) {
    const Buffer<Acc<T>> weight(args.in.cols);
    widen_weight<T>(args.in, weight.data());
    all_rows<T>(args, weight.data(), threads);
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const RmsNormArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const RmsNormBackwardArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

}  // namespace dtensor_rules::kernels
