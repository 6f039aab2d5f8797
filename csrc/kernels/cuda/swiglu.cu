#include "kernels/swiglu.h"

#include "kernels/cuda/elementwise.cuh"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

template <typename T>
__device__ __forceinline__ Acc<T> sigmoid(Acc<T> x) {
  return divide_for<T>(1, 1 + exp_for<T>(-x));
}

template <typename T>
struct Forward {
  SwigluArgs args;

  template <int N>
  __device__ __forceinline__ void operator()(Width<N> /*width*/, int64_t row, int64_t col) const {
    const auto gate = load<N>(row_of<T>(args.in.gate, row) + col);
    const auto up = load<N>(row_of<T>(args.in.up, row) + col);
    store<N>(row_of<T>(args.out, row) + col,
             [&](int i) { return gate[i] * sigmoid<T>(gate[i]) * up[i]; });
  }
};

template <typename T>
struct Backward {
  SwigluBackwardArgs args;

  template <int N>
  __device__ __forceinline__ void operator()(Width<N> /*width*/, int64_t row, int64_t col) const {
    const auto gate = load<N>(row_of<T>(args.in.gate, row) + col);
    const auto up = load<N>(row_of<T>(args.in.up, row) + col);
    const auto grad = load<N>(row_of<T>(args.grad, row) + col);
    Lanes<Acc<T>, N> open;
    for_lanes<N>([&](int i) { open[i] = sigmoid<T>(gate[i]); });
    // The slope comes first: it may be zero where grad * up overflows.
    store<N>(row_of<T>(args.grad_gate, row) + col,
             [&](int i) { return grad[i] * (open[i] * (1 + (gate[i] * (1 - open[i])))) * up[i]; });
    store<N>(row_of<T>(args.grad_up, row) + col,
             [&](int i) { return grad[i] * (gate[i] * open[i]); });
  }
};

template <template <typename> class Body, typename Args, typename... Operands>
CudaError run(const Args& args, CudaContext context, const Operands&... others) {
  const SwigluInputs& in = args.in;
  Dtypes::visit(in.dtype, [&]<typename T>(T) {
    launch_elementwise<T>(Body<T>{args}, in.rows, in.cols,
                          rows_aligned<T>(in.rows, in.gate, in.up, others...), context);
  });
  return launch_error();
}

}  // namespace
}  // namespace gpu

CudaError run_cuda(const SwigluArgs& args, CudaContext context) {
  return gpu::run<gpu::Forward>(args, context, args.out);
}

CudaError run_cuda(const SwigluBackwardArgs& args, CudaContext context) {
  return gpu::run<gpu::Backward>(args, context, args.grad, args.grad_gate, args.grad_up);
}

}  // namespace dtensor_rules::kernels
