#include "kernels/rope.h"

#include <cstring>

#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"

namespace dtensor_rules::kernels {
namespace CPU_CAPABILITY {
namespace {

template <typename T, typename W>
void rotate_halves(const RopeArgs& args, const T* x, const W* cos, const W* sin, T* out) {
  const int64_t half = args.rotary / 2;
  const int64_t second = args.full_tables ? half : 0;
  // Transposing swaps the two sines, and their signs.
  const W* first_sin = sin + (args.transposed ? second : 0);
  const W* second_sin = sin + (args.transposed ? 0 : second);
  const Acc<T> sign = args.transposed ? -1 : 1;
  Row<T>{half}.write(Both<T*>{out, out + half}, [&](int64_t i, auto count) {
    prefetch(x + i, kAhead, count);
    prefetch(x + half + i, kAhead, count);
    prefetch(out + i, kAhead, count);
    prefetch(out + half + i, kAhead, count);
    const Vec<T> a = load(x + i, count);
    const Vec<T> b = load(x + half + i, count);
    const Vec<T> into_a = b * sign * load(first_sin + i, count);
    const Vec<T> into_b = a * sign * load(second_sin + i, count);
    return Both<Vec<T>>{(a * load(cos + i, count)) - into_a,
                        (b * load(cos + second + i, count)) + into_b};
  });
}

template <typename T, typename W>
void rotate_neighbours(const RopeArgs& args, int64_t length, const T* x, const W* cos, const W* sin,
                       T* out) {
  const bool full_tables = args.full_tables;
  const bool transposed = args.transposed;
  const auto swap_pairs = [](Vec<T> v) { return from_lanes<T>([&](int i) { return v[i ^ 1]; }); };
  const auto entries = [&](const W* table, int64_t at, auto count) {
    return full_tables ? load(table + at, count) : load_doubled(table + (at / 2), count);
  };
  const Vec<T> signs = from_lanes<T>([](int i) { return static_cast<Acc<T>>((i % 2 * 2) - 1); });
  Row<T>{length}.write(out, [&](int64_t i, auto count) {
    prefetch(x + i, kAhead, count);
    prefetch(out + i, kAhead, count);
    const Vec<T> value = load(x + i, count);
    const Vec<T> sines = entries(sin, i, count) * signs;
    const Vec<T> turned = transposed ? swap_pairs(value * sines) : swap_pairs(value) * sines;
    return (value * entries(cos, i, count)) + turned;
  });
}

// How many rows at a time make one long row. Neighbours do not mind where a row ends.
int64_t adjoining_rows(const RopeArgs& args) {
  const int64_t width = args.extents.sizes[0];
  const int64_t table_width = args.full_tables ? width : width / 2;
  const bool adjoin = args.interleaved && args.rotary == width && args.extents.dims > 1 &&
                      args.x.strides[1] == width && args.cos.strides[1] == table_width &&
                      args.sin.strides[1] == table_width;
  return adjoin ? args.extents.sizes[1] : 1;
}

template <typename T, typename W>
void rotate_rows(const RopeArgs& args, int64_t row, int64_t count) {
  const T* x = static_cast<const T*>(args.x.data);
  const W* cos = static_cast<const W*>(args.cos.data);
  const W* sin = static_cast<const W*>(args.sin.data);
  T* out = static_cast<T*>(args.out) + (row * args.extents.sizes[0]);
  locate_row(args.extents, row, [&](int dim, int64_t index) {
    x += index * args.x.strides[dim];
    cos += index * args.cos.strides[dim];
    sin += index * args.sin.strides[dim];
  });
  if (args.interleaved) {
    rotate_neighbours(args, count * args.rotary, x, cos, sin, out);
  } else {
    rotate_halves(args, x, cos, sin, out);
  }
  if (const int64_t rest = args.extents.sizes[0] - args.rotary; rest > 0) {
    std::memcpy(out + args.rotary, x + args.rotary, rest * sizeof(T));
  }
}

void run(const RopeArgs& args, Threads threads) {
  Dtypes::visit(args.dtype, args.table_dtype, [&]<typename T, typename W>(T, W) {
    const int64_t together = adjoining_rows(args);
    parallel_for(threads, args.extents.rows, args.extents.sizes[0], [&](int64_t row, int64_t end) {
      for (int64_t count = together - (row % together); row < end; row += count, count = together) {
        rotate_rows<T, W>(args, row, min(count, end - row));
      }
    });
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<CPU_CAPABILITY::kIsa>(const RopeArgs& args, Threads threads) {
  CPU_CAPABILITY::run(args, threads);
}

}  // namespace dtensor_rules::kernels
