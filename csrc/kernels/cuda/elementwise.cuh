// Kernels in which each thread maps one pack of a matrix.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/packs.cuh"

namespace dtensor_rules::kernels::gpu {

inline constexpr int kElementwiseThreads = 256;

// A 64-bit division takes several times as long as a 32-bit one.
__device__ __forceinline__ int64_t divide_index(int64_t a, int64_t b) {
  return ((a | b) >> 32) == 0 ? static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b)
                              : a / b;
}

// Calls `f(dim, index)` for each dim along which the row has a place.
template <typename F>
__device__ __forceinline__ void locate_row(const Extents& extents, int64_t row, const F& f) {
  // Unrolled, so that the arrays stay in parameter space.
#pragma unroll
  for (int dim = 1; dim < kMaxDims; ++dim) {
    if (dim < extents.dims) {
      const int64_t outer = dim + 1 < extents.dims ? divide_index(row, extents.sizes[dim]) : 0;
      f(dim, row - (outer * extents.sizes[dim]));
      row = outer;
    }
  }
}

template <typename T>
bool rows_aligned(const Extents& extents, const Broadcast& operand) {
  return is_aligned(operand.data) &&
         std::all_of(operand.strides + 1, operand.strides + extents.dims,
                     [](int64_t stride) { return stride % kFullPack<T> == 0; });
}

template <int N, typename Body>
__global__ void __launch_bounds__(kElementwiseThreads, 1)
    elementwise_kernel(Body body, int64_t rows, int64_t cols) {
  const int64_t row_packs = ceil_div(cols, N);
  const int64_t step = int64_t{gridDim.x} * kElementwiseThreads;
#pragma unroll 1
  for (int64_t pack = (int64_t{blockIdx.x} * kElementwiseThreads) + threadIdx.x;
       pack < rows * row_packs; pack += step) {
    const int64_t row = rows == 1 ? 0 : divide_index(pack, row_packs);
    const int64_t first = (pack - (row * row_packs)) * N;
    if (first + N <= cols) {
      body(Width<N>{}, row, first);
    } else if constexpr (N > 1) {
#pragma unroll 1
      for (int64_t col = first; col < cols; ++col) {
        body(Width<1>{}, row, col);
      }
    }
  }
}

// Calls `body(Width<N>{}, row, col)` for every pack. The end of a row is done element by element.
template <int N, typename Body>
void launch_packs(const Body& body, int64_t rows, int64_t cols, CudaContext context) {
  const int64_t blocks = ceil_div(rows * ceil_div(cols, N), kElementwiseThreads);
  launch(elementwise_kernel<N, Body>, std::min(blocks, kMaxBlocks), dim3(kElementwiseThreads), 0,
         context, body, rows, cols);
}

template <typename T, typename Body>
void launch_elementwise(const Body& body, int64_t rows, int64_t cols, bool aligned,
                        CudaContext context) {
  visit_width<T>(aligned, [&]<int N>(Width<N>) { launch_packs<N>(body, rows, cols, context); });
}

}  // namespace dtensor_rules::kernels::gpu
