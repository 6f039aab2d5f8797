#include "kernels/swiglu.h"

#include "kernels/cpu/exp.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/stream.h"

namespace dtensor_rules::kernels {
namespace CPU_CAPABILITY {
namespace {

// A matrix product reads the result next, so it is streamed only if no cache would hold it.
bool is_large(const SwigluInputs& in) {
  return in.rows * in.cols >= int64_t{1} << 23;
}

template <typename T>
void segment(const SwigluArgs& args, int64_t row, int64_t col, int64_t length) {
  const T* gates = row_of<T>(args.in.gate, row) + col;
  const T* ups = row_of<T>(args.in.up, row) + col;
  T* out = row_of<T>(args.out, row) + col;
  write_segment<T>(out, length, is_large(args.in), [&](int64_t i, auto count) {
    const Vec<T> gate = load(gates + i, count);
    return gate / (1 + exp<T>(-gate)) * load(ups + i, count);
  });
}

template <typename T>
void segment(const SwigluBackwardArgs& args, int64_t row, int64_t col, int64_t length) {
  const T* gates = row_of<T>(args.in.gate, row) + col;
  const T* ups = row_of<T>(args.in.up, row) + col;
  const T* grads = row_of<T>(args.grad, row) + col;
  T* grad_gate = row_of<T>(args.grad_gate, row) + col;
  T* grad_up = row_of<T>(args.grad_up, row) + col;
  const Both<T*> out{grad_gate, grad_up};
  write_segment<T>(out, length, is_large(args.in), [&](int64_t i, auto count) {
    const Vec<T> gate = load(gates + i, count);
    const Vec<T> grad = load(grads + i, count);
    const Vec<T> sigmoid = 1 / (1 + exp<T>(-gate));
    const Vec<T> silu = gate * sigmoid;
    const Vec<T> slope = sigmoid + (silu * (1 - sigmoid));
    // The slope comes first: it may be zero where grad * up overflows.
    return Both<Vec<T>>{grad * slope * load(ups + i, count), grad * silu};
  });
}

template <typename Args>
void run(const Args& args, Threads threads) {
  Dtypes::visit(args.in.dtype, [&]<typename T>(T) {
    parallel_for_segments(
        threads, args.in.rows, args.in.cols,
        [&](int64_t row, int64_t col, int64_t length) { segment<T>(args, row, col, length); });
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const SwigluArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const SwigluBackwardArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

}  // namespace dtensor_rules::kernels
