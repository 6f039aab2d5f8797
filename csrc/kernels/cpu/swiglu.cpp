#include "kernels/swiglu.h"

#include "kernels/cpu/exp.h"
#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"

namespace dtensor_rules::kernels {
namespace CPU_CAPABILITY {
namespace {

template <typename T, typename Use>
void for_each_sigmoid(const T* x, int64_t length, const Use& use) {
  Row<T>{length}.map([&](int64_t i, auto count) { return 1 / (1 + exp<T>(-load(x + i, count))); },
                     use);
}

template <typename T>
void segment(const SwigluArgs& args, int64_t row, int64_t col, int64_t length) {
  const T* gates = row_of<T>(args.in.gate, row) + col;
  const T* ups = row_of<T>(args.in.up, row) + col;
  T* out = row_of<T>(args.out, row) + col;
  for_each_sigmoid(gates, length, [&](int64_t i, Vec<T> sigmoid, auto count) {
    store(out + i, load(gates + i, count) * sigmoid * load(ups + i, count), count);
  });
}

template <typename T>
void segment(const SwigluBackwardArgs& args, int64_t row, int64_t col, int64_t length) {
  const T* gates = row_of<T>(args.in.gate, row) + col;
  const T* ups = row_of<T>(args.in.up, row) + col;
  const T* grads = row_of<T>(args.grad, row) + col;
  T* grad_gate = row_of<T>(args.grad_gate, row) + col;
  T* grad_up = row_of<T>(args.grad_up, row) + col;
  for_each_sigmoid(gates, length, [&](int64_t i, Vec<T> sigmoid, auto count) {
    const Vec<T> gate = load(gates + i, count);
    const Vec<T> grad = load(grads + i, count);
    const Vec<T> slope = sigmoid * (1 + (gate * (1 - sigmoid)));
    // The slope comes first: it may be zero where grad * up overflows.
    store(grad_gate + i, grad * slope * load(ups + i, count), count);
    store(grad_up + i, grad * (gate * sigmoid), count);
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
