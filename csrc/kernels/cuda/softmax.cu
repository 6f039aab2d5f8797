#include "kernels/softmax.h"

#include <cmath>
#include <type_traits>

#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/logits.cuh"
#include "kernels/cuda/rows.cuh"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

// Calls `f(outer, column, share)` for each line of the shape. `head(outer)` says where a row is
// cut.
template <typename Share, typename Head, typename F>
__device__ __forceinline__ void for_each_softmax_line(SoftmaxShape shape, Ring ring,
                                                      const Head& head, const F& f) {
  if constexpr (std::is_same_v<Share, ColumnShare>) {
    for_each_line<ColumnTeam>(shape.outer * shape.inner, [&](int64_t line, bool real) {
      f(line / shape.inner, line % shape.inner, Share(real ? shape.size : 0, shape.inner));
    });
  } else {
    for_each_line<RowTeam>(shape.outer, [&](int64_t row, bool real) {
      f(row, 0, Share(ring, real ? shape.size : 0, head(row)));
    });
  }
}

template <typename T, typename Out, typename Share>
__global__ void __launch_bounds__(kMaxTeamThreads, kTeamBlocks<Out>)
    softmax_kernel(SoftmaxArgs args, Ring ring) {
  using A = Acc<T>;
  const SoftmaxShape& shape = args.kind.shape;
  A* measured = static_cast<A*>(args.split.measured);
  const auto head = [&](int64_t row) {
    return measured != nullptr ? head_of<T, kFullPack<T>>(args.x, row)
                               : head_of<Out, kFullPack<T>>(args.out, row);
  };
  for_each_softmax_line<Share>(shape, ring, head, [&](int64_t outer, int64_t col, Share share) {
    const auto x = share.operand(row_of<T>(args.x, outer) + col);
    const int64_t lines = shape.outer * shape.inner;
    const int64_t index = (outer * shape.inner) + col;
    Statistics<Out> line;
    if (const A* given = static_cast<const A*>(args.split.given)) {
#pragma unroll 1
      for (int64_t at = index; at < 2 * args.pieces * lines; at += 2 * lines) {
        line.add_piece(given[at], given[at + lines]);
      }
    } else {
      share.visit([&](auto /*width*/, int64_t /*at*/, const auto& values) { line.add(values); }, x);
      line.template reduce<typename Share::Team>();
    }
    if (measured != nullptr) {
      if (share.leads()) {
        measured[index] = line.peak;
        measured[lines + index] = line.total;
      }
      return;
    }
    Out* out = row_of<Out>(args.out, outer) + col;
    const A norm = args.kind.log ? std::log(line.total) : 1 / line.total;
    const auto write = [&]<int K>(Width<K>, int64_t at, const auto& values) {
      if (args.kind.log) {
        store<K>(out + at, [&](int i) { return (values[i] - line.peak) - norm; });
      } else {
        store<K>(out + at, [&](int i) { return exp_for<Out>(values[i] - line.peak) * norm; });
      }
    };
    share.revisit(write, x);
  });
}

// The sum of a log-softmax needs only the gradient.
__host__ __device__ ReadBy result_read_by(const SoftmaxBackwardArgs& args) {
  if (!args.kind.log) {
    return ReadBy::kAll;
  }
  return args.split.measured == nullptr ? ReadBy::kRevisit : ReadBy::kNone;
}

template <typename T, typename Out, typename Share>
__global__ void __launch_bounds__(kMaxTeamThreads, kTeamBlocks<Out>)
    softmax_kernel(SoftmaxBackwardArgs args, Ring ring) {
  using A = Acc<T>;
  const SoftmaxShape& shape = args.kind.shape;
  A* measured = static_cast<A*>(args.split.measured);
  const auto head = [&](int64_t row) {
    return measured != nullptr ? head_of<Out, kFullPack<T>>(args.grad, row)
                               : head_of<T, kFullPack<T>>(args.grad_x, row);
  };
  for_each_softmax_line<Share>(shape, ring, head, [&](int64_t outer, int64_t col, Share share) {
    const auto grads = share.operand(row_of<Out>(args.grad, outer) + col);
    const auto outs = share.operand(row_of<Out>(args.out, outer) + col, result_read_by(args));
    const int64_t index = (outer * shape.inner) + col;
    A sum = 0;
    if (const A* given = static_cast<const A*>(args.split.given)) {
      sum = given[index];
    } else {
      const auto add = [&]<int K>(Width<K>, int64_t /*at*/, const auto& grad, const auto& out) {
        if (args.kind.log) {
          sum += sum_lanes<K>([&](int i) { return grad[i]; });
        } else {
          sum += sum_lanes<K>([&](int i) { return grad[i] * out[i]; });
        }
      };
      share.visit(add, grads, outs);
      sum = Share::Team::reduce(sum, Sum{});
    }
    if (measured != nullptr) {
      if (share.leads()) {
        measured[index] = sum;
      }
      return;
    }
    T* grad_x = row_of<T>(args.grad_x, outer) + col;
    const auto write = [&]<int K>(Width<K>, int64_t at, const auto& grad, const auto& out) {
      if (args.kind.log) {
        store<K>(grad_x + at, [&](int i) { return grad[i] - (exp_for<T>(out[i]) * sum); });
      } else {
        store<K>(grad_x + at, [&](int i) { return out[i] * (grad[i] - sum); });
      }
    };
    share.revisit(write, grads, outs);
  });
}

template <typename Args>
CudaError run_softmax(const Args& args, CudaContext context) {
  using Kernel = void (*)(Args, Ring);
  const SoftmaxShape shape = args.kind.shape;
  Dtypes::visit(args.kind.x_dtype, args.kind.out_dtype, [&]<typename T, typename Out>(T, Out) {
    if (shape.inner > 1) {
      const Kernel kernel = softmax_kernel<T, Out, ColumnShare>;
      launch(kernel, plan_columns(shape.outer * shape.inner, shape.size), context, args, Ring{});
      return;
    }
    const std::size_t bytes = std::is_same_v<Args, SoftmaxArgs> ? sizeof(T) : 2 * sizeof(Out);
    const RowPlan plan =
        plan_rows<kFullPack<T>>(shape.outer, shape.size, {bytes, is_whole(args.split)});
    const Kernel kernel = softmax_kernel<T, Out, RowShare<kFullPack<T>>>;
    launch(kernel, plan.geometry, context, args, plan.ring);
  });
  return launch_error();
}

}  // namespace
}  // namespace gpu

CudaError run_cuda(const SoftmaxArgs& args, CudaContext context) {
  return gpu::run_softmax(args, context);
}

CudaError run_cuda(const SoftmaxBackwardArgs& args, CudaContext context) {
  return gpu::run_softmax(args, context);
}

}  // namespace dtensor_rules::kernels
