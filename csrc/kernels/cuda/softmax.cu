#include "kernels/softmax.h"

#include <cmath>
#include <type_traits>

#include "kernels/cuda/logits.cuh"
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

template <typename T, typename Out, typename Team, int N>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) softmax_kernel(SoftmaxArgs args) {
  using A = Acc<T>;
  const SoftmaxShape& shape = args.kind.shape;
  for_each_softmax_line<Team, N>(shape, [&](int64_t outer, int64_t col, auto share) {
    const Held<T, N> x(share, row_of<T>(args.x, outer) + col);
    const int64_t lines = shape.outer * shape.inner;
    const int64_t index = (outer * shape.inner) + col;
    Statistics<Out> line;
    if (const A* given = static_cast<const A*>(args.split.given)) {
#pragma unroll 1
      for (int64_t at = index; at < 2 * args.pieces * lines; at += 2 * lines) {
        line.add_piece(given[at], given[at + lines]);
      }
    } else {
      share.for_each([&](int slot, int64_t at) { line.add(x(slot, at)); });
      line.template reduce<Team>();
    }
    if (A* measured = static_cast<A*>(args.split.measured)) {
      if (share.leads()) {
        measured[index] = line.peak;
        measured[lines + index] = line.total;
      }
      return;
    }
    Out* out = row_of<Out>(args.out, outer) + col;
    const A norm = args.kind.log ? std::log(line.total) : 1 / line.total;
    share.for_each([&](int slot, int64_t at) {
      const auto values = x(slot, at);
      if (args.kind.log) {
        store<N>(out + at, [&](int i) { return (values[i] - line.peak) - norm; });
      } else {
        store<N>(out + at, [&](int i) { return exp_for<Out>(values[i] - line.peak) * norm; });
      }
    });
  });
}

template <typename T, typename Out, typename Team, int N>
__global__ void __launch_bounds__(kMaxTeamThreads, 1) softmax_kernel(SoftmaxBackwardArgs args) {
  using A = Acc<T>;
  for_each_softmax_line<Team, N>(args.kind.shape, [&](int64_t outer, int64_t col, auto share) {
    const Held<Out, N> grads(share, row_of<Out>(args.grad, outer) + col);
    const Held<Out, N> outs(share, row_of<Out>(args.out, outer) + col);
    const int64_t index = (outer * args.kind.shape.inner) + col;
    A sum = 0;
    if (const A* given = static_cast<const A*>(args.split.given)) {
      sum = given[index];
    } else {
      share.for_each([&](int slot, int64_t at) {
        const auto grad = grads(slot, at);
        if (args.kind.log) {
          sum += sum_lanes<N>([&](int i) { return grad[i]; });
        } else {
          const auto out = outs(slot, at);
          sum += sum_lanes<N>([&](int i) { return grad[i] * out[i]; });
        }
      });
      sum = Team::reduce(sum, Sum{});
    }
    if (A* measured = static_cast<A*>(args.split.measured)) {
      if (share.leads()) {
        measured[index] = sum;
      }
      return;
    }
    T* grad_x = row_of<T>(args.grad_x, outer) + col;
    share.for_each([&](int slot, int64_t at) {
      const auto grad = grads(slot, at);
      const auto out = outs(slot, at);
      if (args.kind.log) {
        store<N>(grad_x + at, [&](int i) { return grad[i] - (exp_for<T>(out[i]) * sum); });
      } else {
        store<N>(grad_x + at, [&](int i) { return out[i] * (grad[i] - sum); });
      }
    });
  });
}

template <typename Args, typename... Operands>
CudaError run(const Args& args, CudaContext context, const Operands&... operands) {
  using Kernel = void (*)(Args);
  const SoftmaxShape shape = args.kind.shape;
  Dtypes::visit(args.kind.x_dtype, args.kind.out_dtype, [&]<typename T, typename Out>(T, Out) {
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
