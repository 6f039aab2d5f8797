#include "kernels/rope.h"

#include "kernels/cuda/elementwise.cuh"

namespace dtensor_rules::kernels {
namespace gpu {
namespace {

template <typename A, int N>
struct Pairs {
  Lanes<A, N> first;
  Lanes<A, N> second;
};

// A thread maps N pairs, which lie in two packs, or past the pairs it copies two packs.
template <typename T, typename W, bool kInterleaved>
struct Rotate {
  using A = Acc<T>;

  RopeArgs args;

  template <int N>
  __device__ __forceinline__ void operator()(Width<N> /*width*/, int64_t row, int64_t pair) const {
    const T* x = static_cast<const T*>(args.x.data);
    const W* cos = static_cast<const W*>(args.cos.data);
    const W* sin = static_cast<const W*>(args.sin.data);
    locate_row(args.extents, row, [&](int dim, int64_t index) {
      x += index * args.x.strides[dim];
      cos += index * args.cos.strides[dim];
      sin += index * args.sin.strides[dim];
    });
    T* out_row = static_cast<T*>(args.out) + (row * args.extents.sizes[0]);
    if (2 * pair >= args.rotary) {
      for_lanes<2>([&](int pack) {
        if (const int64_t at = (2 * pair) + (int64_t{pack} * N); at < args.extents.sizes[0]) {
          store_packed(out_row + at, load_packed<N>(x + at));
        }
      });
      return;
    }
    const Pairs<A, N> v = load_pairs<N>(x, pair);
    const Pairs<A, N> c = load_table<N>(cos, pair);
    const Pairs<A, N> s = load_table<N>(sin, pair);
    Pairs<A, N> out;
    for_lanes<N>([&](int i) {
      const A into_first = args.transposed ? s.second[i] : -s.first[i];
      const A into_second = args.transposed ? -s.first[i] : s.second[i];
      out.first[i] = (v.first[i] * c.first[i]) + (v.second[i] * into_first);
      out.second[i] = (v.second[i] * c.second[i]) + (v.first[i] * into_second);
    });
    for_lanes<2>([&](int pack) {
      store<N>(out_row + start_of<N>(pack, pair), [&](int i) {
        const Place place = place_of<N>(pack, i);
        return place.second ? out.second[place.pair] : out.first[place.pair];
      });
    });
  }

  struct Place {
    int pair;
    bool second;
  };

  template <int N>
  static __device__ __forceinline__ Place place_of(int pack, int lane) {
    const int index = (pack * N) + lane;
    return kInterleaved ? Place{index / 2, index % 2 == 1} : Place{lane, pack == 1};
  }

  template <int N>
  __device__ __forceinline__ int64_t start_of(int pack, int64_t pair) const {
    return kInterleaved ? (2 * pair) + (int64_t{pack} * N) : pair + (pack * (args.rotary >> 1));
  }

  template <int N, typename Element>
  __device__ __forceinline__ Pairs<A, N> load_pairs(const Element* row, int64_t pair) const {
    Pairs<A, N> pairs;
    for_lanes<2>([&](int pack) {
      const auto values = load<N>(row + start_of<N>(pack, pair));
      for_lanes<N>([&](int i) {
        const Place place = place_of<N>(pack, i);
        (place.second ? pairs.second : pairs.first)[place.pair] = values[i];
      });
    });
    return pairs;
  }

  template <int N>
  __device__ __forceinline__ Pairs<A, N> load_table(const W* row, int64_t pair) const {
    if (args.full_tables) {
      return load_pairs<N>(row, pair);
    }
    const auto values = load<N>(row + pair);
    return {values, values};
  }
};

CudaError run(const RopeArgs& args, CudaContext context) {
  Dtypes::visit(args.dtype, args.table_dtype, [&]<typename T, typename W>(T, W) {
    const Extents& extents = args.extents;
    const int64_t pairs = ceil_div(extents.sizes[0], 2);
    const bool aligned = extents.sizes[0] % (2 * kFullPack<T>) == 0 &&
                         args.rotary % (2 * kFullPack<T>) == 0 && is_aligned(args.out) &&
                         rows_aligned<T>(extents, args.x) && rows_aligned<W>(extents, args.cos) &&
                         rows_aligned<W>(extents, args.sin);
    if (args.interleaved) {
      launch_elementwise<T>(Rotate<T, W, true>{args}, extents.rows, pairs, aligned, context);
    } else {
      launch_elementwise<T>(Rotate<T, W, false>{args}, extents.rows, pairs, aligned, context);
    }
  });
  return launch_error();
}

}  // namespace
}  // namespace gpu

CudaError run_cuda(const RopeArgs& args, CudaContext context) {
  return gpu::run(args, context);
}

}  // namespace dtensor_rules::kernels
