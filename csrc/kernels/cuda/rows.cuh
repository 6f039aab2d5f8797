// A thread's share of a row. teams.cuh describes the interface.
//
// A row is cut where its result is aligned, into a head, full packs and a tail. Packs are dealt to
// the team's threads in turn, and so are the single elements of the head and the tail.
//
// A thread copies its packs into a ring of slots in shared memory, kLoadsInFlight ahead of the one
// in use. No other thread touches those slots, so they need no barrier. `revisit` goes backwards.
// It starts with what the ring still has, and then copies the rest again, latest first, since that
// is the likeliest to be in L2. With 20 packs and 16 slots:
//
//   visit      copies 0 to 19, and leaves 4 to 19 in the ring
//   revisit    uses 19 to 4, and meanwhile copies 3 to 0 into the slots of 19 to 16
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/teams.cuh"

namespace dtensor_rules::kernels::gpu {

struct Ring {
  // Where it starts in shared memory, in units of Bytes16.
  int start;
  // Enough for all of a thread's packs, or else at least kLoadsInFlight.
  int slots;
};

// What a kernel keeps in shared memory.
struct RowNeeds {
  // Of one element of each operand that it reads.
  std::size_t element_bytes;
  // Whether it both visits and revisits a row.
  bool twice;
  // For the kernel's own use, after RowTeam::kSharedBytes. A multiple of 16.
  int64_t team_bytes = 0;
};

struct RowPlan {
  Geometry geometry;
  Ring ring;
  bool holds_row;
};

// With `team_bytes`, only a plan that holds the row is sure to fit the device.
template <int N>
RowPlan plan_rows(int64_t rows, int64_t cols, RowNeeds needs) {
  constexpr unsigned kSmallBlock = 128;
  // Many packs for each thread pay for a row's reduction. Half as many are better where the
  // kernel's own shared memory would leave room for few warps, and in a team of under 8 threads,
  // which cannot read a cache line at once. The head and the tail need threads too.
  constexpr int kFewPacks = kLoadsInFlight / 2;
  // A row that is not held needs no large team, and more blocks hide each other's reductions.
  const unsigned largest = needs.twice ? kMaxTeamThreads : kMaxTeamThreads / 2;
  const int64_t packs = cols / N;
  const int64_t edges = cols % N == 0 ? 0 : std::min(cols, int64_t{2} * N);
  const unsigned wanted =
      std::max(team_size_for(packs, needs.team_bytes == 0 ? kLoadsInFlight : kFewPacks, largest),
               team_size_for(std::max(packs, edges), kFewPacks, 8));
  const int64_t limit = max_shared_bytes();
  for (unsigned block = std::max(wanted, kSmallBlock);; block /= 2) {
    const unsigned threads = std::min(wanted, block);
    const unsigned teams = threads > kWarpSize ? 1 : block / threads;
    const int64_t start = RowTeam::kSharedBytes + (teams * needs.team_bytes);
    const auto slot_bytes = static_cast<int64_t>(needs.element_bytes * N * threads * teams);
    const int64_t own = std::max<int64_t>(ceil_div(packs, threads), 1);
    const int64_t least = std::min<int64_t>(own, kLoadsInFlight);
    const int64_t slots = std::min(needs.twice ? own : least, (limit - start) / slot_bytes);
    if (slots >= least || block == kWarpSize) {
      return {{std::min(ceil_div(rows, teams), kMaxBlocks), dim3(threads, teams),
               static_cast<std::size_t>(start + (slots * slot_bytes))},
              {static_cast<int>(start / sizeof(Bytes16)), static_cast<int>(slots)},
              slots == own};
    }
  }
}

// How many elements of a row come before its first aligned pack of N. The row need not exist.
template <typename T, int N, typename Rows>
__device__ __forceinline__ int head_of(Rows rows, int64_t row) {
  const auto first = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(rows.data) / sizeof(T));
  return static_cast<int>(-(first + static_cast<unsigned>(row * rows.stride)) % N);
}

// A pack of a thread: its place in the row, and that of its slot among an operand's words.
struct Cursor {
  int64_t at;
  int slot;
};

// Not inlined, or its instructions would be issued, under a false predicate, for aligned packs too.
template <typename T>
__device__ __attribute__((noinline)) void copy_unaligned(int word, const T* from) {
  shared_memory<Bytes16>()[word] = load_unaligned<kFullPack<T>>(from).words[0];
}

// An operand that passes through the ring.
template <typename T, int N>
struct Staged {
  static constexpr int kWords = Packed<T, N>::kWords;

  const T* row;
  ReadBy read_by;
  // Whether its packs are aligned. If not, they are read element by element.
  bool aligned;
  // In shared memory: this thread's first word, and the distance to the next word of a pack.
  int start;
  int pitch;

  // Starts to copy `count` packs that lie `step` apart, if a visit from `least` on reads them.
  __device__ __forceinline__ void fetch(Cursor pack, Cursor step, int count, ReadBy least) const {
    const auto for_words = [&](const auto& copy) {
      int64_t at = pack.at;
      int word = start + pack.slot;
#pragma unroll 1
      for (int left = count; left > 0; --left) {
        for_lanes<kWords>(
            [&](int i) { copy(word + (i * pitch), row + at + (int64_t{i} * kFullPack<T>)); });
        at += step.at;
        word += step.slot;
      }
    };
    if (read_by < least) {
      return;
    }
    if (aligned) {
      for_words([](int word, const T* from) {
        copy_async(shared_memory<Bytes16>() + word, reinterpret_cast<const Bytes16*>(from));
      });
    } else {
      for_words([](int word, const T* from) { copy_unaligned(word, from); });
    }
  }

  __device__ __forceinline__ void prepare(int64_t /*at*/) const {}

  __device__ __forceinline__ Lanes<Acc<T>, N> take(int slot) const {
    Packed<T, N> pack{};
    if (read_by != ReadBy::kNone) {
      for_lanes<kWords>(
          [&](int i) { pack.words[i] = shared_memory<Bytes16>()[start + slot + (i * pitch)]; });
    }
    return unpack(pack);
  }

  __device__ __forceinline__ Lanes<Acc<T>, 1> element(int64_t at) const {
    return read_by == ReadBy::kNone ? Lanes<Acc<T>, 1>{} : load<1>(row + at);
  }
};

// A vector that all rows share, such as a weight. It comes from the cache and takes no room in the
// ring. Each pack is loaded while the one before is in use, ahead of that one's stores.
template <typename T, int N>
struct Cached {
  // Null stands for `fill` everywhere.
  const T* row;
  Acc<T> fill;
  bool aligned;
  Packed<T, N> next;

  __device__ __forceinline__ void fetch(Cursor, Cursor, int, ReadBy) const {}

  __device__ __forceinline__ void prepare(int64_t at) {
    if (aligned) {
      next = load_packed<N>(row + at);
    } else if (row != nullptr) {
      next = load_unaligned<N>(row + at);
    }
  }

  __device__ __forceinline__ Lanes<Acc<T>, N> take(int /*slot*/) const { return unpack(next); }

  __device__ __forceinline__ Lanes<Acc<T>, 1> element(int64_t at) const {
    return row == nullptr ? Lanes<Acc<T>, 1>{fill} : load<1>(row + at);
  }
};

template <int N>
class RowShare {
 public:
  using Team = RowTeam;

  __device__ __forceinline__ RowShare(Ring ring, int64_t cols, int head)
      : ring_(ring),
        cols_(cols),
        head_(head < cols ? head : static_cast<int>(cols)),
        edges_(head_ + static_cast<int>((cols - head_) & (N - 1))),
        free_word_(ring.start + (Team::team() * Team::size()) + Team::rank()),
        packs_(static_cast<int>(dealt<Team>((cols - head_) >> log2_of(N)))) {}

  // True for one thread of each row.
  __device__ __forceinline__ bool leads() const { return cols_ != 0 && Team::rank() == 0; }

  // Whether the packs of another row of the same width are aligned too.
  template <typename T>
  __device__ __forceinline__ bool aligns(const T* row) const {
    return (reinterpret_cast<std::uintptr_t>(row) + (head_ * sizeof(T))) % sizeof(Bytes16) == 0;
  }

  // RowNeeds::element_bytes must count it, unless nothing reads it. Then its values are zeros.
  template <typename T>
  __device__ __forceinline__ Staged<T, N> operand(const T* row, ReadBy read_by = ReadBy::kAll) {
    const Staged<T, N> staged{row, read_by, aligns(row), free_word_, words()};
    free_word_ += read_by == ReadBy::kNone ? 0 : staged.kWords * words();
    return staged;
  }

  template <typename T>
  __device__ __forceinline__ Cached<T, N> cached(const T* row, Acc<T> fill) const {
    return {row, fill, row != nullptr && aligns(row), pack_lanes<T, N>([&](int) { return fill; })};
  }

  template <typename F, typename... Operands>
  __device__ __forceinline__ void visit(const F& f, Operands... operands) {
    slot_ = sweep<1>({first(), 0}, f, operands...);
    visited_ = true;
  }

  // After a visit, the operands must be those of the visit, but for cached ones.
  template <typename F, typename... Operands>
  __device__ __forceinline__ void revisit(const F& f, Operands... operands) const {
    sweep<-1>(moved<-1>({first() + (int64_t{packs_} * step()), slot_}, 1), f, operands...);
  }

  // Calls `f(at)` for each element of the share. It is slow, and takes few registers.
  template <typename F>
  __device__ __forceinline__ void for_each_element(const F& f) const {
    for_each_edge(f);
#pragma unroll 1
    for (int64_t i = 0; i < int64_t{packs_} * N; ++i) {
      f(first() + (i / N * step()) + (i % N));
    }
  }

 private:
  static __device__ __forceinline__ int step() { return Team::size() * N; }
  static __device__ __forceinline__ int threads() { return Team::size() * Team::teams(); }
  __device__ __forceinline__ int words() const { return ring_.slots * threads(); }
  __device__ __forceinline__ int first() const { return head_ + (Team::rank() * N); }

  template <typename F>
  __device__ __forceinline__ void for_each_edge(const F& f) const {
#pragma unroll 1
    for (int i = Team::rank(); i < edges_; i += Team::size()) {
      f(i < head_ ? i : cols_ - edges_ + i);
    }
  }

  // By no more packs than the ring has slots.
  template <int kDirection>
  __device__ __forceinline__ Cursor moved(Cursor pack, int packs) const {
    const int slot = pack.slot + (kDirection * packs * threads());
    const int wrapped = slot - (kDirection * words());
    // Of the two, the one outside the ring is larger as an unsigned number.
    return {pack.at + (int64_t{kDirection} * packs * step()),
            static_cast<int>(std::min<unsigned>(slot, wrapped))};
  }

  // Gives the slot after the last that it used.
  template <int kDirection, typename F, typename... Operands>
  __device__ __forceinline__ int sweep(Cursor pack, const F& f, Operands&... operands) const {
    // `left` counts the first pack and those after it. The revisit finds the last ones in the ring.
    const auto fetch = [&](Cursor first, int count, int left) {
      const bool kept = kDirection < 0 || left - count < ring_.slots;
      const Cursor next{int64_t{kDirection} * step(), kDirection * threads()};
      (operands.fetch(first, next, count, kept ? ReadBy::kRevisit : ReadBy::kAll), ...);
    };
    const bool filled = kDirection < 0 && visited_;
    const int ahead = filled ? ring_.slots : kLoadsInFlight;
    if (packs_ > 0) {
      if (!filled) {
        fetch(pack, packs_ < ahead ? packs_ : ahead, packs_);
        // The loop below takes each pack to be kLoadsInFlight groups old, or more.
        for_lanes<kLoadsInFlight>([](int /*group*/) { commit_copies(); });
      }
      (operands.prepare(pack.at), ...);
    }
    for_each_edge([&](int64_t at) { f(Width<1>{}, at, operands.element(at)...); });
#pragma unroll 1
    for (int left = packs_; left > 0; --left) {
      const Cursor next = moved<kDirection>(pack, 1);
      await_copies<kLoadsInFlight - 1>();
      [&](const auto&... values) {
        if (left > 1) {
          (operands.prepare(next.at), ...);
        }
        f(Width<N>{}, pack.at, values...);
      }(operands.take(pack.slot)...);
      if (left > ahead) {
        fetch(moved<kDirection>(pack, ahead), 1, left - ahead);
      }
      commit_copies();
      pack = next;
    }
    return pack.slot;
  }

  Ring ring_;
  int64_t cols_;
  int head_;
  int edges_;
  int free_word_;
  // Of this thread.
  int packs_;
  int slot_ = 0;
  bool visited_ = false;
};

}  // namespace dtensor_rules::kernels::gpu
