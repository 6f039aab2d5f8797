#include "kernels/add.h"

#include "kernels/cuda/elementwise.cuh"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

template <typename T>
struct Add {
  AddArgs args;

  template <int N>
  __device__ __forceinline__ void operator()(Width<N> /*width*/, int64_t row, int64_t col) const {
    T* out = static_cast<T*>(args.out) + (row * args.extents.sizes[0]) + col;
    const T* a = static_cast<const T*>(args.a.data);
    const T* b = static_cast<const T*>(args.b.data);
    locate_row(args.extents, row, [&](int dim, int64_t index) {
      a += index * args.a.strides[dim];
      b += index * args.b.strides[dim];
    });
    const auto left = read<N>(a, args.a.strides[0], col);
    const auto right = read<N>(b, args.b.strides[0], col);
    store<N>(out, [&](int i) { return left[i] + right[i]; });
  }

  template <int N>
  static __device__ __forceinline__ Lanes<Acc<T>, N> read(const T* row, int64_t stride,
                                                          int64_t col) {
    if (stride != 0) {
      return load<N>(row + col);
    }
    const Acc<T> value = load<1>(row)[0];
    Lanes<Acc<T>, N> values;
    for_lanes<N>([&](int i) { values[i] = value; });
    return values;
  }
};

CudaError run(const AddArgs& args, CudaContext context) {
  Dtypes::visit(args.dtype, [&]<typename T>(T) {
    const int64_t cols = args.extents.sizes[0];
    const int64_t rows = args.extents.rows;
    // An operand that is constant along a row is read one element at a time, wherever it lies.
    const auto fits = [&](const Broadcast& operand) {
      return operand.strides[0] == 0 || rows_aligned<T>(args.extents, operand);
    };
    const bool aligned =
        fits(args.a) && fits(args.b) && rows_aligned<T>(rows, Output{args.out, cols});
    launch_elementwise<T>(Add<T>{args}, rows, cols, aligned, context);
  });
  return launch_error();
}

}  // namespace
}  // namespace gpu

CudaError run_cuda(const AddArgs& args, CudaContext context) {
  return gpu::run(args, context);
}

}  // namespace dtensor_rules::kernels
