// Kernels in which a team of threads reduces a line, that is a row or a column, and then maps it.
//
// rows.cuh and columns.cuh each give a thread its share of a line, with one interface:
//
//   auto x = share.operand(line);
//   share.visit([&]<int K>(Width<K>, int64_t at, const auto& values) { ... }, x);
//   ... Team::reduce ...
//   share.revisit(the same, x);
//
// The function gets K adjacent elements of each operand, `at` elements into the line. Both calls
// keep several loads in flight.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/packs.cuh"

namespace dtensor_rules::kernels::gpu {

inline constexpr int kMaxTeamThreads = 512;

// How many of the largest blocks a kernel on T must fit into a multiprocessor's registers. Two
// leave a thread 64, which is too few for float64.
template <typename T>
inline constexpr int kTeamBlocks = sizeof(T) == sizeof(double) ? 1 : 2;

// Of each operand, by each thread.
inline constexpr int kLoadsInFlight = 8;

// The visits that read an operand. In the others its values mean nothing.
enum class ReadBy : std::uint8_t { kNone, kRevisit, kAll };

// Whether a kernel both reduces and maps its lines.
inline bool is_whole(Split split) {
  return split.measured == nullptr && split.given == nullptr;
}

struct Geometry {
  int64_t blocks;
  dim3 block;
  std::size_t shared_bytes;
};

// The power of two, at most `limit`, that gives each thread no more than `each` of the items.
inline unsigned team_size_for(int64_t items, int each, unsigned limit) {
  unsigned size = 1;
  while (size < limit && int64_t{size} * each < items) {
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

  // What `reduce` needs at the start of shared memory.
  static constexpr int kSharedBytes = kMaxTeamThreads / kWarpSize * sizeof(double);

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

  static constexpr int kSharedBytes = kMaxTeamThreads * sizeof(double);

  template <typename A, typename Combine>
  static __device__ __forceinline__ A reduce(A value, Combine combine) {
    A* partial = shared_memory<A>();
    const int own = (rank() * teams()) + team();
    partial[own] = value;
    sync_block();
#pragma unroll 1
    for (int half = size() / 2; half > 0; half /= 2) {
      if (rank() < half) {
        partial[own] = combine(partial[own], partial[own + (half * teams())]);
      }
      sync_block();
    }
    value = partial[team()];
    sync_block();
    return value;
  }
};

// How many of a line's items fall to this thread when they are dealt in turn.
template <typename Team>
__device__ __forceinline__ int64_t dealt(int64_t items) {
  return (items + (Team::size() - 1 - Team::rank())) >> log2_of(Team::size());
}

// Calls `f(line, real)` for the lines of this thread's team. A team past the last line gets line 0
// as one that is not real, because it must still take part in its block's reductions.
template <typename Team, typename F>
__device__ __forceinline__ void for_each_line(int64_t lines, const F& f) {
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x} * Team::teams(); first < lines;
       first += int64_t{gridDim.x} * Team::teams()) {
    const int64_t line = first + Team::team();
    f(line < lines ? line : 0, line < lines);
  }
}

template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), const Geometry& geometry, CudaContext context,
            const Args&... args) {
  launch(kernel, geometry.blocks, geometry.block, geometry.shared_bytes, context, args...);
}

}  // namespace dtensor_rules::kernels::gpu
