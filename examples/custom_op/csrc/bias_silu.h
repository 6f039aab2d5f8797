// The arithmetic, which the CPU and the CUDA kernels share.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define CUSTOM_OP_ANYWHERE __host__ __device__
#else
#define CUSTOM_OP_ANYWHERE
#endif

namespace custom_op {

// Contiguous arrays. Without `grad` it is the forward pass, and with it the gradient of x.
template <class T>
struct Work {
  const T* grad;
  const T* x;
  const T* bias;
  T* out;
  int64_t size;
  int64_t columns;

  CUSTOM_OP_ANYWHERE void operator()(int64_t i) const {
    const T z = x[i] + bias[i % columns];
    const T sigmoid = 1 / (1 + std::exp(-z));
    out[i] = grad == nullptr ? z * sigmoid : grad[i] * sigmoid * (1 + z * (1 - sigmoid));
  }
};

template <class T>
void launch(const Work<T>& work, void* stream);

}  // namespace custom_op
