#include "kernels/add.h"

#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/stream.h"

namespace dtensor_rules::kernels {
namespace CPU_CAPABILITY {
namespace {

// In bytes: a result that, with its operands, outgrows a last-level cache.
constexpr int64_t kStreamedResult = int64_t{1} << 23;

template <typename T>
void add_segment(const AddArgs& args, int64_t row, int64_t col, int64_t length) {
  const bool a_varies = args.a.strides[0] != 0;
  const bool b_varies = args.b.strides[0] != 0;
  const T* a = static_cast<const T*>(args.a.data) + (a_varies ? col : 0);
  const T* b = static_cast<const T*>(args.b.data) + (b_varies ? col : 0);
  T* out = static_cast<T*>(args.out) + (row * args.extents.sizes[0]) + col;
  locate_row(args.extents, row, [&](int dim, int64_t index) {
    a += index * args.a.strides[dim];
    b += index * args.b.strides[dim];
  });
  const Vec<T> a_first = a_varies ? Vec<T>{} : splat<T>(load(a, 1)[0]);
  const Vec<T> b_first = b_varies ? Vec<T>{} : splat<T>(load(b, 1)[0]);
  const auto sum = [&](int64_t i, auto count) {
    prefetch(a + i, kAhead, count);
    prefetch(b + i, kAhead, count);
    const Vec<T> left = a_varies ? load(a + i, count) : a_first;
    const Vec<T> right = b_varies ? load(b + i, count) : b_first;
    return left + right;
  };
  const int64_t bytes = args.extents.rows * args.extents.sizes[0] * int64_t{sizeof(T)};
  write_segment<T>(out, length, bytes >= kStreamedResult, sum);
}

void run(const AddArgs& args, Threads threads) {
  Dtypes::visit(args.dtype, [&]<typename T>(T) {
    parallel_for_segments(
        threads, args.extents.rows, args.extents.sizes[0],
        [&](int64_t row, int64_t col, int64_t length) { add_segment<T>(args, row, col, length); });
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const AddArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

}  // namespace dtensor_rules::kernels
