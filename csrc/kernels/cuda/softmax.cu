#include "kernels/softmax.h"

#include <cfloat>
#include <type_traits>

#include "kernels/cuda/teams.cuh"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

// Calls `f(outer, column, share)` for each line of the shape.
template <typename Team, int N, typename F>
__device__ __forceinline__ void for_each_softmax_line(SoftmaxShape shape, const F& f) {
  const int64_t inner = std::is_same_v<Team, RowTeam> ? 1 : shape.inner;
  for_each_line<Team, N>(shape.outer * inner, shape.size, inner,
                         [&](int64_t line, auto share) { f(line / inner, line % inner, share); });
}

// The maximum of a line and the sum of e^(x - maximum).
template <typename A>
struct Statistics {
  A peak;
  A total;
};

// One pass, which rescales the sum as the maximum grows. The maximum starts finite so that a run of
// -inf adds zeros. As in aten, a NaN, a +inf or nothing but -inf ends in a line of NaN.
template <typename Out, typename T, typename Team, int N>
__device__ __forceinline__ Statistics<Acc<T>> line_statistics(const Share<Team, N>& share,
                                                              const Held<T, N>& x) {
  using A = Acc<T>;
  A peak = static_cast<A>(std::is_same_v<A, float> ? -FLT_MAX : -DBL_MAX);
  A total = 0;
  share.for_each([&](int slot, int64_t at) {
    const auto values = x(slot, at);
    const A before = peak;
    for_lanes<N>([&](int i) { peak = Max{}(peak, values[i]); });
    const A sum = sum_lanes<N>([&](int i) { return exp_for<Out>(values[i] - peak); });
    total = (total * exp_for<Out>(before - peak)) + sum;
  });
  const A line_peak = Team::reduce(peak, Max{});
  return {line_peak, Team::reduce(total * exp_for<Out>(peak - line_peak), Sum{})};
}

template <typename T, typename Out, typename Team, int N>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) softmax_kernel(SoftmaxArgs args) {
  for_each_softmax_line<Team, N>(args.shape, [&](int64_t outer, int64_t col, auto share) {
    const Held<T, N> x(share, row_of<T>(args.x, outer) + col);
    Out* out = row_of<Out>(args.out, outer) + col;
    const Statistics<Acc<T>> line = line_statistics<Out>(share, x);
    const Acc<T> scale = 1 / line.total;
    share.for_each([&](int slot, int64_t at) {
      const auto values = x(slot, at);
      store<N>(out + at, [&](int i) { return exp_for<Out>(values[i] - line.peak) * scale; });
    });
  });
}

template <typename T, typename Out, typename Team, int N>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) softmax_kernel(SoftmaxBackwardArgs args) {
  for_each_softmax_line<Team, N>(args.shape, [&](int64_t outer, int64_t col, auto share) {
    const Held<Out, N> grads(share, row_of<Out>(args.grad, outer) + col);
    const Held<Out, N> outs(share, row_of<Out>(args.out, outer) + col);
    T* grad_x = row_of<T>(args.grad_x, outer) + col;
    Acc<T> dot = 0;
    share.for_each([&](int slot, int64_t at) {
      const auto grad = grads(slot, at);
      const auto out = outs(slot, at);
      dot += sum_lanes<N>([&](int i) { return grad[i] * out[i]; });
    });
    dot = Team::reduce(dot, Sum{});
    share.for_each([&](int slot, int64_t at) {
      const auto grad = grads(slot, at);
      const auto out = outs(slot, at);
      store<N>(grad_x + at, [&](int i) { return out[i] * (grad[i] - dot); });
    });
  });
}

template <typename Args, typename... Operands>
CudaError run(const Args& args, CudaContext context, const Operands&... operands) {
  using Kernel = void (*)(Args);
  const SoftmaxShape shape = args.shape;
  Dtypes::visit(args.x_dtype, args.out_dtype, [&]<typename T, typename Out>(T, Out) {
    if (shape.inner > 1) {
      const Kernel kernel = softmax_kernel<T, Out, ColumnTeam, 1>;
      launch(kernel, ColumnTeam::geometry(shape.outer * shape.inner, shape.size), context, args);
      return;
    }
    const bool full = shape.size % kFullPack<T> == 0 && rows_aligned<T>(shape.outer, operands...);
    visit_width<T>(full, [&]<int N>(Width<N>) {
      const Kernel kernel = softmax_kernel<T, Out, RowTeam, N>;
      launch(kernel, RowTeam::geometry(shape.outer, shape.size / N), context, args);
    });
  });
  return launch_error();
}

}  // namespace
}  // namespace gpu

CudaError run_cuda(const SoftmaxArgs& args, CudaContext context) {
  return gpu::run(args, context, args.x, args.out);
}

CudaError run_cuda(const SoftmaxBackwardArgs& args, CudaContext context) {
  return gpu::run(args, context, args.grad, args.out, args.grad_x);
}

}  // namespace dtensor_rules::kernels
