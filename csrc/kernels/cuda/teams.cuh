// Kernels in which a team of threads reduces a line, that is a row or a column, and then maps it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/packs.cuh"

namespace dtensor_rules::kernels::gpu {

// With this many threads each may use 128 registers. Kernels bound themselves to one such block per
// multiprocessor, or the compiler spills registers to fit more.
inline constexpr int kMaxTeamThreads = 512;

// A thread keeps its first few full packs in registers between passes and reads the rest again.
inline constexpr int kPacksPerThread = 4;
template <int N>
inline constexpr int kHeldPacks = N == 1 ? 0 : kPacksPerThread;

struct Geometry {
  int64_t blocks;
  dim3 block;
  std::size_t shared_bytes;
};

// The power of two, at most `limit`, that gives each thread no more than kPacksPerThread.
inline unsigned team_size_for(int64_t packs, unsigned limit) {
  unsigned size = 1;
  while (size < limit && int64_t{size} * kPacksPerThread < packs) {
    size *= 2;
  }
  return size;
}

struct Sum {
  template <typename A>
  __device__ __forceinline__ A operator()(A a, A b) const {
    return a + b;
  }
};

// Ignores NaN, so that all threads of a team agree.
struct Max {
  template <typename A>
  __device__ __forceinline__ A operator()(A a, A b) const {
    return std::fmax(a, b);
  }
};

// The threads along x share a row. A team is part of a warp, a warp, or the whole block.
struct RowTeam {
  static __device__ __forceinline__ int size() { return static_cast<int>(blockDim.x); }
  static __device__ __forceinline__ int rank() { return static_cast<int>(threadIdx.x); }
  static __device__ __forceinline__ int teams() { return static_cast<int>(blockDim.y); }
  static __device__ __forceinline__ int team() { return static_cast<int>(threadIdx.y); }

  static Geometry geometry(int64_t lines, int64_t packs) {
    constexpr unsigned kSmallBlock = 128;
    const unsigned threads = team_size_for(packs, kMaxTeamThreads);
    const bool spans_warps = threads > kWarpSize;
    const unsigned count = spans_warps ? 1 : kSmallBlock / threads;
    return {std::min(ceil_div(lines, count), kMaxBlocks), dim3(threads, count),
            spans_warps ? threads / kWarpSize * sizeof(double) : 0};
  }

  // Every thread of the block must call this. Each gets the result of its team.
  template <typename A, typename Combine>
  static __device__ __forceinline__ A reduce(A value, Combine combine) {
    if (size() <= kWarpSize) {
      return reduce_lanes(value, size(), combine);
    }
    value = reduce_lanes(value, kWarpSize, combine);
    const int warps = size() / kWarpSize;
    A* partial = shared_memory<A>();
    if (rank() % kWarpSize == 0) {
      partial[rank() / kWarpSize] = value;
    }
    sync_block();
    value = partial[rank() & (warps - 1)];
    // The next reduction overwrites `partial`.
    sync_block();
    return reduce_lanes(value, warps, combine);
  }

 private:
  template <typename A, typename Combine>
  static __device__ __forceinline__ A reduce_lanes(A value, int lanes, Combine combine) {
#pragma unroll
    for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
      if (mask < lanes) {
        value = combine(value, shuffle_xor(value, mask));
      }
    }
    return value;
  }
};

// The threads along y share a column, so a warp reads adjacent columns.
struct ColumnTeam {
  static __device__ __forceinline__ int size() { return static_cast<int>(blockDim.y); }
  static __device__ __forceinline__ int rank() { return static_cast<int>(threadIdx.y); }
  static __device__ __forceinline__ int teams() { return static_cast<int>(blockDim.x); }
  static __device__ __forceinline__ int team() { return static_cast<int>(threadIdx.x); }

  static Geometry geometry(int64_t lines, int64_t packs) {
    const unsigned threads = team_size_for(packs, kMaxTeamThreads / kWarpSize);
    const unsigned count = kMaxTeamThreads / threads;
    return {std::min(ceil_div(lines, count), kMaxBlocks), dim3(count, threads),
            kMaxTeamThreads * sizeof(double)};
  }

  template <typename A, typename Combine>
  static __device__ __forceinline__ A reduce(A value, Combine combine) {
    A* partial = shared_memory<A>() + team();
    partial[int64_t{rank()} * teams()] = value;
    sync_block();
    value = partial[0];
    for (int other = 1; other < size(); ++other) {
      value = combine(value, partial[int64_t{other} * teams()]);
    }
    sync_block();
    return value;
  }
};

// The packs of one line that fall to this thread. Their elements lie `pitch` apart, which is 1
// unless N is.
template <typename Team, int N>
struct Share {
  int64_t packs;
  int64_t pitch;

  // True for one thread of each line.
  __device__ __forceinline__ bool leads() const { return packs != 0 && Team::rank() == 0; }

  // Calls `f(slot, offset)`. Slots under kHeldPacks are constants once this is inlined.
  template <typename F>
  __device__ __forceinline__ void for_each(const F& f) const {
    for_each_held(f);
#pragma unroll 1
    for (int64_t pack = Team::rank() + (kHeldPacks<N> * Team::size()); pack < packs;
         pack += Team::size()) {
      f(kHeldPacks<N>, pack * N * pitch);
    }
  }

  template <typename F>
  __device__ __forceinline__ void for_each_held(const F& f) const {
    for_lanes<kHeldPacks<N>>([&](int slot) {
      const int pack = Team::rank() + (slot * Team::size());
      if (pack < packs) {
        f(slot, int64_t{pack} * N);
      }
    });
  }
};

// An operand's line, read through the thread's Share.
template <typename T, int N>
class Held {
 public:
  template <typename Team>
  __device__ __forceinline__ Held(const Share<Team, N>& share, const T* line) : line_(line) {
    share.for_each_held([&](int slot, int64_t at) { held_[slot] = load_packed<N>(line + at); });
  }

  __device__ __forceinline__ Lanes<Acc<T>, N> operator()(int slot, int64_t at) const {
    return slot < kHeldPacks<N> ? unpack(held_[slot]) : load<N>(line_ + at);
  }

  __device__ __forceinline__ const T* line() const { return line_; }

  // Writes the sum of this operand and `other` to `line`, and stands for that from then on.
  template <typename Team>
  __device__ __forceinline__ void add_into(const Share<Team, N>& share, const Held& other,
                                           T* line) {
    share.for_each([&](int slot, int64_t at) {
      const auto a = (*this)(slot, at);
      const auto b = other(slot, at);
      const Packed<T, N> sum = pack_lanes<T, N>([&](int i) { return a[i] + b[i]; });
      store_packed(line + at, sum);
      if (slot < kHeldPacks<N>) {
        held_[slot] = sum;
      }
    });
    line_ = line;
  }

 private:
  const T* line_;
  Packed<T, N> held_[kPacksPerThread]{};
};

// Calls `f(line, share)` for the lines of this thread's team. A team past the last line gets line 0
// with no packs, because it must still take part in its block's reductions.
template <typename Team, int N, typename F>
__device__ __forceinline__ void for_each_line(int64_t lines, int64_t size, int64_t pitch,
                                              const F& f) {
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x} * Team::teams(); first < lines;
       first += int64_t{gridDim.x} * Team::teams()) {
    const int64_t line = first + Team::team();
    f(line < lines ? line : 0, Share<Team, N>{line < lines ? size / N : 0, pitch});
  }
}

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), const Geometry& geometry, CudaContext context,
            const Args&... args) {
  launch(kernel, geometry.blocks, geometry.block, geometry.shared_bytes, context, args...);
}

}  // namespace dtensor_rules::kernels::gpu
