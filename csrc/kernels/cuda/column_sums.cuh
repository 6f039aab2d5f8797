// Sums over the rows of a matrix that a kernel of rows never stores, such as a weight's gradient.
//
// Each team adds up its rows in shared memory, each block adds up its teams into a row of a
// workspace, and a second kernel adds up those. Without atomics, every run gives the same bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/rows.cuh"

namespace dtensor_rules::kernels::gpu {

// The sums of a block. Rows that are N apart have the same head, and `summing_blocks` gives a team
// only such rows. So a thread adds to the same columns in every row, and needs no barrier.
template <typename T, int N>
class ColumnSums {
 public:
  using A = Acc<T>;

  static int64_t team_bytes(int64_t cols) { return packs_for(cols) * N * int64_t{sizeof(A)}; }

  // `cut` is the result by which rows are cut.
  __device__ __forceinline__ ColumnSums(Output cut, int64_t cols)
      : cut_(cut), cols_(static_cast<int>(cols)), own_(origin(RowTeam::team())) {}

  // The whole block must call this and `finish`.
  __device__ __forceinline__ void start() const {
#pragma unroll 1
    for (int word = thread(); word < kWords * pitch(); word += threads()) {
      words()[word] = Bytes16{};
    }
    sync_block();
  }

  template <int K, typename F>
  __device__ __forceinline__ void add(int64_t at, const F& term) const {
    const unsigned place = own_ + static_cast<unsigned>(at);
    if constexpr (K == 1) {
      element(place) += term(0);
    } else {
      for_lanes<kWords>([&](int index) {
        Bytes16& word = words()[(index * pitch()) + (place / N)];
        const auto sums = unpack(Packed<A, kLanes>{word});
        const auto sum = [&](int i) { return sums[i] + term((index * kLanes) + i); };
        word = pack_lanes<A, kLanes>(sum).words[0];
      });
    }
  }

  __device__ __forceinline__ void finish(A* workspace) const {
    sync_block();
#pragma unroll 1
    for (int col = thread(); col < cols_; col += threads()) {
      A sum = 0;
#pragma unroll 1
      for (int team = 0; team < RowTeam::teams(); ++team) {
        sum += element(origin(team) + col);
      }
      workspace[(int64_t{blockIdx.x} * cols_) + col] = sum;
    }
  }

 private:
  static constexpr int kLanes = kFullPack<A>;
  static constexpr int kWords = N / kLanes;

  // With room for the head and the tail.
  static __host__ __device__ int64_t packs_for(int64_t cols) { return ceil_div(cols, N) + 1; }

  static __device__ __forceinline__ int threads() { return RowTeam::size() * RowTeam::teams(); }
  static __device__ __forceinline__ int thread() {
    return (RowTeam::team() * RowTeam::size()) + RowTeam::rank();
  }
  static __device__ __forceinline__ Bytes16* words() {
    return shared_memory<Bytes16>() + (RowTeam::kSharedBytes / sizeof(Bytes16));
  }

  // The words of a pack lie this far apart, so that a warp's accesses have no bank conflicts.
  __device__ __forceinline__ int pitch() const {
    return RowTeam::teams() * static_cast<int>(packs_for(cols_));
  }

  // The place of a team's column 0, such that its packs start at multiples of N.
  __device__ __forceinline__ unsigned origin(int team) const {
    const int head = head_of<T, N>(cut_, (int64_t{blockIdx.x} * RowTeam::teams()) + team);
    return (team * static_cast<int>(packs_for(cols_)) * N) + N - head;
  }

  __device__ __forceinline__ A& element(unsigned place) const {
    Bytes16* word = words() + ((place % N / kLanes * pitch()) + (place / N));
    return reinterpret_cast<A*>(word)[place % kLanes];
  }

  Output cut_;
  int cols_;
  unsigned own_;
};

// About as many blocks as the device runs at once, and few enough that the workspace is little
// beside the rows.
template <int N>
int64_t summing_blocks(int64_t rows, const Geometry& geometry) {
  constexpr int64_t kMinRowsPerTeam = 4;
  // CUDA keeps this much shared memory for each block.
  constexpr int64_t kReserved = 1024;
  const int64_t resident =
      std::min<int64_t>(kMaxTeamThreads / (geometry.block.x * geometry.block.y),
                        (max_shared_bytes() + kReserved) / (geometry.shared_bytes + kReserved));
  const int64_t blocks =
      std::min(ceil_div(rows, geometry.block.y * kMinRowsPerTeam), resident * multiprocessors());
  // The grid's teams come to a multiple of N.
  const int64_t unit = ceil_div(N, geometry.block.y);
  return std::max(blocks / unit * unit, unit);
}

template <typename W>
__global__ void __launch_bounds__(kMaxTeamThreads, 1)
    sum_columns_kernel(const Acc<W>* matrix, int64_t rows, int64_t cols, W* sums) {
  for_each_line<ColumnTeam>(cols, [&](int64_t col, bool real) {
    const ColumnShare share(real ? rows : 0, cols);
    double sum = 0;
    share.visit([&](Width<1>, int64_t /*at*/, const auto& term) { sum += term[0]; },
                share.operand(matrix + col));
    sum = ColumnTeam::reduce(sum, Sum{});
    if (share.leads()) {
      store<1>(sums + col, [&](int /*lane*/) { return static_cast<Acc<W>>(sum); });
    }
  });
}

}  // namespace dtensor_rules::kernels::gpu
