#include <algorithm>

#include "bias_silu.h"

namespace custom_op {
namespace {

template <class T>
__global__ void kernel(Work<T> work) {
  const int64_t step = static_cast<int64_t>(gridDim.x) * blockDim.x;
  for (int64_t i = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x; i < work.size;
       i += step) {
    work(i);
  }
}

}  // namespace

template <class T>
void launch(const Work<T>& work, void* stream) {
  constexpr int kThreads = 256;
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(work.size / kThreads + 1, 65535));
  kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(work);
}

template void launch(const Work<float>&, void*);
template void launch(const Work<double>&, void*);

}  // namespace custom_op
