#include "kernels/softmax.h"

#include <type_traits>

#include "kernels/cpu/exp.h"
#include "kernels/cpu/logits.h"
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

// `pieces` points at the line's first peak.
template <typename T, typename Line>
Statistics<T> merge_pieces(const Line& line, const Acc<T>* pieces, int64_t count, int64_t lines) {
  Statistics<T> whole{splat<T>(kLowest<T>), {}};
  for (int64_t i = 0; i < count; ++i) {
    whole.peak = max(line.load_result(pieces + (2 * i * lines)), whole.peak);
  }
  for (int64_t i = 0; i < count; ++i) {
    const Acc<T>* piece = pieces + (2 * i * lines);
    whole.total += line.load_result(piece + lines) * exp<T>(line.load_result(piece) - whole.peak);
  }
  return whole;
}

template <typename T>
Vec<T> log_of(const Row<T>& /*line*/, Vec<T> total) {
  return splat<T>(static_cast<Acc<T>>(__builtin_log(total[0])));
}

template <typename T, typename Count>
Vec<T> log_of(const Columns<T, Count>& /*line*/, Vec<T> total) {
  for (int i = 0; i < kLanes<T>; ++i) {
    total[i] = static_cast<Acc<T>>(__builtin_log(total[i]));
  }
  return total;
}

// The common case, which takes each exponential once.
template <typename T, typename Out, typename Line>
void whole_softmax(const Line line, const T* x, Out* out, Acc<T>* exps) {
  const auto keep = [&](int64_t i, Vec<T> value, auto count) {
    prefetch(out, line.at(i + line.size), count);
    store(exps + line.packed_at(i), value, count);
  };
  const Vec<T> scale = 1 / line_statistics(line, x, keep).total;
  line.write(out,
             [&](int64_t i, auto count) { return load(exps + line.packed_at(i), count) * scale; });
}

template <typename T, typename Out, typename Line>
void one_line(const SoftmaxArgs& args, const Line line, int64_t outer, int64_t col) {
  const int64_t lines = args.kind.shape.outer * args.kind.shape.inner;
  const int64_t index = (outer * args.kind.shape.inner) + col;
  const T* x = row_of<T>(args.x, outer) + col;
  const auto* given = static_cast<const Acc<T>*>(args.split.given);
  const Statistics<T> known = given != nullptr
                                  ? merge_pieces<T>(line, given + index, args.pieces, lines)
                                  : line_statistics(line, x);
  if (auto* measured = static_cast<Acc<T>*>(args.split.measured)) {
    line.store_result(measured + index, known.peak);
    line.store_result(measured + lines + index, known.total);
    return;
  }
  Out* out = row_of<Out>(args.out, outer) + col;
  const auto shifted = [&](int64_t i, auto count) {
    return load(x + line.at(i), count) - known.peak;
  };
  if (args.kind.log) {
    const Vec<T> norm = log_of(line, known.total);
    line.write(out, [&](int64_t i, auto count) {
      prefetch(out, line.at(i + kAhead), count);
      return shifted(i, count) - norm;
    });
    return;
  }
  const Vec<T> scale = 1 / known.total;
  line.write(out, [&](int64_t i, auto count) { return exp_of_drop<T>(shifted(i, count)) * scale; });
}

template <typename T, typename Out, typename Line>
void one_line(const SoftmaxBackwardArgs& args, const Line line, int64_t outer, int64_t col) {
  const int64_t index = (outer * args.kind.shape.inner) + col;
  const Out* grads = row_of<Out>(args.grad, outer) + col;
  const Out* outs = row_of<Out>(args.out, outer) + col;
  const auto* given = static_cast<const Acc<T>*>(args.split.given);
  const auto grad = [&](int64_t i, auto count) { return load(grads + line.at(i), count); };
  const auto out = [&](int64_t i, auto count) { return load(outs + line.at(i), count); };
  const auto product = [&](int64_t i, auto count) { return grad(i, count) * out(i, count); };
  Vec<T> sum;
  if (given != nullptr) {
    sum = line.load_result(given + index);
  } else {
    sum = args.kind.log ? sum_of<T>(line, grad) : sum_of<T>(line, product);
  }
  if (auto* measured = static_cast<Acc<T>*>(args.split.measured)) {
    line.store_result(measured + index, sum);
    return;
  }
  T* grad_x = row_of<T>(args.grad_x, outer) + col;
  const auto write = [&](const auto& compute) {
    line.write(grad_x, [&](int64_t i, auto count) {
      prefetch(grads, line.at(i + line.size), count);
      prefetch(outs, line.at(i + line.size), count);
      prefetch(grad_x, line.at(i + kAhead), count);
      return compute(grad(i, count), out(i, count));
    });
  };
  if (args.kind.log) {
    write([&](Vec<T> own, Vec<T> result) { return own - (exp_of_drop<T>(result) * sum); });
  } else {
    write([&](Vec<T> own, Vec<T> result) { return result * (own - sum); });
  }
}

template <typename Args>
void run(const Args& args, Threads threads) {
  Dtypes::visit(args.kind.x_dtype, args.kind.out_dtype, [&]<typename T, typename Out>(T, Out) {
    for_each_line<T>(threads, args.kind.shape, 0,
                     [&](auto line, int64_t outer, int64_t col, Acc<T>* /*scratch*/) {
                       one_line<T, Out>(args, line, outer, col);
                     });
  });
}

template <typename Out, typename Wide>
Wide* in_place_if_wide([[maybe_unused]] Out* out, [[maybe_unused]] Wide* scratch) {
  if constexpr (std::is_same_v<Out, Wide>) {
    return out;
  } else {
    return scratch;
  }
}

void run_whole_softmax(const SoftmaxArgs& args, Threads threads) {
  Dtypes::visit(args.kind.x_dtype, args.kind.out_dtype, [&]<typename T, typename Out>(T, Out) {
    const SoftmaxShape shape = args.kind.shape;
    // A row of full precision holds its own exponentials.
    constexpr bool kWide = std::is_same_v<Out, Acc<T>>;
    const int64_t scratch_size =
        kWide && shape.inner == 1 ? 0 : shape.size * min<int64_t>(shape.inner, kLanes<T>);
    for_each_line<T>(threads, shape, scratch_size,
                     [&](auto line, int64_t outer, int64_t col, Acc<T>* exps) {
                       Out* out = row_of<Out>(args.out, outer) + col;
                       if constexpr (std::is_same_v<decltype(line), Row<T>>) {
                         exps = in_place_if_wide(out, exps);
                       }
                       whole_softmax(line, row_of<T>(args.x, outer) + col, out, exps);
                     });
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const SoftmaxArgs& args, Threads threads) {
  if (args.kind.log || args.split.measured != nullptr || args.split.given != nullptr) {
    CPU_CAPABILITY::run(args, threads);
  } else {
    CPU_CAPABILITY::run_whole_softmax(args, threads);
  }
}

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const SoftmaxBackwardArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

}  // namespace dtensor_rules::kernels
