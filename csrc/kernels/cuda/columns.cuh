// A thread's share of a column. teams.cuh describes the interface.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/teams.cuh"

namespace dtensor_rules::kernels::gpu {

// A warp reads 32 adjacent columns, or only 8 where that would leave most of a GPU without a block.
inline Geometry plan_columns(int64_t columns, int64_t size) {
  constexpr int64_t kFewColumns = 2048;
  const unsigned adjacent = columns <= kFewColumns ? kWarpSize / 4 : kWarpSize;
  const unsigned threads = team_size_for(size, kLoadsInFlight, kMaxTeamThreads / adjacent);
  const unsigned teams = kMaxTeamThreads / threads;
  return {std::min(ceil_div(columns, teams), kMaxBlocks), dim3(teams, threads),
          ColumnTeam::kSharedBytes};
}

class ColumnShare {
 public:
  using Team = ColumnTeam;

  // The column has `size` elements that lie `pitch` apart.
  __device__ __forceinline__ ColumnShare(int64_t size, int64_t pitch)
      : size_(size), pitch_(pitch) {}

  // True for one thread of each column.
  __device__ __forceinline__ bool leads() const { return size_ != 0 && Team::rank() == 0; }

  template <typename T>
  struct Operand {
    const T* column;
    ReadBy read_by;
  };

  template <typename T>
  __device__ __forceinline__ Operand<T> operand(const T* column,
                                                ReadBy read_by = ReadBy::kAll) const {
    return {column, read_by};
  }

  template <typename F, typename... T>
  __device__ __forceinline__ void visit(const F& f, Operand<T>... operands) const {
    sweep(ReadBy::kAll, f, operands...);
  }

  template <typename F, typename... T>
  __device__ __forceinline__ void revisit(const F& f, Operand<T>... operands) const {
    sweep(ReadBy::kRevisit, f, operands...);
  }

 private:
  template <typename T>
  struct Batch {
    Packed<T, 1> elements[kLoadsInFlight];
  };

  __device__ __forceinline__ int64_t step() const { return Team::size() * pitch_; }

  template <typename T>
  __device__ __forceinline__ Batch<T> load_batch(ReadBy least, Operand<T> operand, int64_t first,
                                                 int count) const {
    Batch<T> batch{};
    count = operand.read_by < least ? 0 : count;
    for_lanes<kLoadsInFlight>([&](int i) {
      if (i < count) {
        batch.elements[i] = load_packed<1>(operand.column + first + (i * step()));
      }
    });
    return batch;
  }

  template <typename F, typename... T>
  __device__ __forceinline__ void sweep(ReadBy least, const F& f, Operand<T>... operands) const {
    int64_t at = Team::rank() * pitch_;
#pragma unroll 1
    for (int64_t left = dealt<Team>(size_); left > 0; left -= kLoadsInFlight) {
      const int count = left < kLoadsInFlight ? static_cast<int>(left) : kLoadsInFlight;
      [&](const Batch<T>&... batches) {
        for_lanes<kLoadsInFlight>([&](int i) {
          if (i < count) {
            f(Width<1>{}, at, unpack(batches.elements[i])...);
            at += step();
          }
        });
      }(load_batch(least, operands, at, count)...);
    }
  }

  int64_t size_;
  int64_t pitch_;
};

}  // namespace dtensor_rules::kernels::gpu
