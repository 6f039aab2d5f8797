#include "kernels/softmax.h"

#include <type_traits>

#include "kernels/cpu/exp.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"

namespace dtensor_rules::kernels {
namespace CPU_CAPABILITY {
namespace {

// Calls `f(line, outer, first_column, scratch)` for every Row or Columns of the shape. Each thread
// has `scratch_size` elements of its own.
template <typename T, typename F>
void for_each_line(Threads threads, SoftmaxShape shape, int64_t scratch_size, const F& f) {
  const int64_t groups = ceil_div(shape.inner, kLanes<T>);
  const int64_t group_size = shape.size * min<int64_t>(shape.inner, kLanes<T>);
  parallel_for(threads, shape.outer * groups, group_size, [&](int64_t begin, int64_t end) {
    const Buffer<Acc<T>> scratch(scratch_size);
    for (int64_t item = begin; item < end; ++item) {
      if (shape.inner == 1) {
        f(Row<T>{shape.size}, item, 0, scratch.data());
        continue;
      }
      const int64_t outer = item / groups;
      const int64_t col = item % groups * kLanes<T>;
      if (const int64_t left = shape.inner - col; left < kLanes<T>) {
        f(Columns<T, int>{shape.size, shape.inner, static_cast<int>(left)}, outer, col,
          scratch.data());
      } else {
        f(Columns<T, Full>{shape.size, shape.inner, {}}, outer, col, scratch.data());
      }
    }
  });
}

// As in aten, a NaN, a +inf or nothing but -inf makes the sum NaN, and with it the whole line.
template <typename T, typename Out, typename Line>
void softmax_line(const Line line, const T* x, Out* out, Acc<T>* exps) {
  const Vec<T> peak =
      max_of<T>(line, [&](int64_t i, auto count) { return load(x + line.at(i), count); });
  const Vec<T> total = sum_of<T>(line, [&](int64_t i, auto count) {
    const Vec<T> value = exp<T>(load(x + line.at(i), count) - peak);
    store(exps + line.packed_at(i), value, count);
    return fill_after<T>(value, count, 0);
  });
  const Vec<T> scale = 1 / total;
  line.for_each([&](int64_t i, auto count) {
    store(out + line.at(i), load(exps + line.packed_at(i), count) * scale, count);
  });
}

template <typename T, typename Out, typename Line>
void softmax_backward_line(const Line line, const Out* grad, const Out* out, T* grad_x) {
  const Vec<T> dot = sum_of<T>(line, [&](int64_t i, auto count) {
    return load(grad + line.at(i), count) * load(out + line.at(i), count);
  });
  line.for_each([&](int64_t i, auto count) {
    const int64_t at = line.at(i);
    store(grad_x + at, load(out + at, count) * (load(grad + at, count) - dot), count);
  });
}

void run(const SoftmaxArgs& args, Threads threads) {
  Dtypes::visit(args.x_dtype, args.out_dtype, [&]<typename T, typename Out>(T, Out) {
    const SoftmaxShape shape = args.shape;
    // A row of full precision holds its own exponentials.
    constexpr bool kWide = std::is_same_v<Out, Acc<T>>;
    const int64_t scratch_size =
        kWide && shape.inner == 1 ? 0 : shape.size * min<int64_t>(shape.inner, kLanes<T>);
    for_each_line<T>(threads, shape, scratch_size,
                     [&](auto line, int64_t outer, int64_t col, Acc<T>* exps) {
                       Out* out = row_of<Out>(args.out, outer) + col;
                       if constexpr (kWide && std::is_same_v<decltype(line), Row<T>>) {
                         exps = out;
                       }
                       softmax_line(line, row_of<T>(args.x, outer) + col, out, exps);
                     });
  });
}

void run(const SoftmaxBackwardArgs& args, Threads threads) {
  Dtypes::visit(args.x_dtype, args.out_dtype, [&]<typename T, typename Out>(T, Out) {
    for_each_line<T>(threads, args.shape, 0, [&](auto line, int64_t outer, int64_t col, Acc<T>*) {
      softmax_backward_line(line, row_of<Out>(args.grad, outer) + col,
                            row_of<Out>(args.out, outer) + col,
                            row_of<T>(args.grad_x, outer) + col);
    });
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const SoftmaxArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const SoftmaxBackwardArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

}  // namespace dtensor_rules::kernels
