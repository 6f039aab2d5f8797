// Packs: the N adjacent elements that a thread moves at once, 16 bytes of them where alignment
// allows.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/platform.cuh"
#include "kernels/dtypes.h"
#include "kernels/types.h"

namespace dtensor_rules::kernels::gpu {

using std::int64_t;
using Dtypes = DtypeSwitch<BFloat16, Float16>;

inline constexpr int kWarpSize = 32;

template <typename T>
inline constexpr int kFullPack = sizeof(Bytes16) / sizeof(T);

template <int N>
using Width = std::integral_constant<int, N>;

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

// A pack as it lies in memory, which is also the smallest way to hold it in registers.
template <typename T, int N>
struct Packed {
  using Word = std::conditional_t<N == 1, T, Bytes16>;
  static constexpr int kWords = N * sizeof(T) / sizeof(Word);
  Word words[kWords];
};

// A pack in the type of its arithmetic.
template <typename A, int N>
struct Lanes {
  A lanes[N];

  __device__ __forceinline__ A& operator[](int i) { return lanes[i]; }
  __device__ __forceinline__ A operator[](int i) const { return lanes[i]; }
};

template <int N, typename F>
__device__ __forceinline__ void for_lanes(const F& f) {
  if constexpr (N > 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      f(i);
    }
  }
}

template <int N, typename F>
__device__ __forceinline__ auto sum_lanes(const F& f) {
  auto sum = f(0);
  for_lanes<N - 1>([&](int i) { sum += f(i + 1); });
  return sum;
}

template <int N, typename T>
__device__ __forceinline__ Packed<T, N> load_packed(const T* from) {
  using Pack = Packed<T, N>;
  Pack pack;
  for_lanes<Pack::kWords>(
      [&](int i) { pack.words[i] = reinterpret_cast<const typename Pack::Word*>(from)[i]; });
  return pack;
}

// The same from an address that is aligned to an element only.
template <int N, typename T>
__device__ __forceinline__ Packed<T, N> load_unaligned(const T* from) {
  T elements[N];
  for_lanes<N>([&](int i) { elements[i] = from[i]; });
  Packed<T, N> pack;
  memcpy(static_cast<void*>(&pack), elements, sizeof(pack));
  return pack;
}

template <typename T, int N>
__device__ __forceinline__ Lanes<Acc<T>, N> unpack(const Packed<T, N>& pack) {
  Lanes<Acc<T>, N> values;
  if constexpr (std::is_same_v<T, BFloat16> && N > 1) {
    // One instruction for each element. A conversion takes two for the upper one of a pair.
    std::uint32_t pairs[N / 2];
    memcpy(pairs, &pack, sizeof(pack));
    for_lanes<N>([&](int i) {
      const std::uint32_t bits = i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U;
      memcpy(&values[i], &bits, sizeof(bits));
    });
  } else {
    T elements[N];
    memcpy(static_cast<void*>(elements), &pack, sizeof(pack));
    for_lanes<N>([&](int i) { values[i] = static_cast<Acc<T>>(elements[i]); });
  }
  return values;
}

template <int N, typename T>
__device__ __forceinline__ Lanes<Acc<T>, N> load(const T* from) {
  return unpack(load_packed<N>(from));
}

// The pack of `f(lane)`, rounded.
template <typename T, int N, typename F>
__device__ __forceinline__ Packed<T, N> pack_lanes(const F& f) {
  T elements[N];
  for_lanes<N>([&](int i) { elements[i] = static_cast<T>(f(i)); });
  Packed<T, N> pack;
  memcpy(static_cast<void*>(&pack), elements, sizeof(pack));
  return pack;
}

template <typename T, int N>
__device__ __forceinline__ void store_packed(T* to, const Packed<T, N>& pack) {
  if constexpr (N == 1) {
    *to = pack.words[0];
  } else {
    for_lanes<Packed<T, N>::kWords>(
        [&](int i) { store_global(reinterpret_cast<Bytes16*>(to) + i, pack.words[i]); });
  }
}

template <typename T, int N>
__device__ __forceinline__ void store_unaligned(T* to, const Packed<T, N>& pack) {
  T elements[N];
  memcpy(static_cast<void*>(elements), &pack, sizeof(pack));
  for_lanes<N>([&](int i) { to[i] = elements[i]; });
}

template <int N, typename T, typename F>
__device__ __forceinline__ void store(T* to, const F& f) {
  store_packed(to, pack_lanes<T, N>(f));
}

template <typename T>
__device__ __forceinline__ const T* row_of(Input input, int64_t row) {
  return static_cast<const T*>(input.data) + (row * input.stride);
}

template <typename T>
__device__ __forceinline__ T* row_of(Output output, int64_t row) {
  return static_cast<T*>(output.data) + (row * output.stride);
}

inline bool is_aligned(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % sizeof(Bytes16) == 0;
}

// Whether every row of every operand starts on a full pack of T.
template <typename T, typename... Operands>
bool rows_aligned(int64_t rows, const Operands&... operands) {
  return ((is_aligned(operands.data) && (rows == 1 || operands.stride % kFullPack<T> == 0)) && ...);
}

// Calls `f(Width<N>{})` with full packs or with single elements.
template <typename T, typename F>
void visit_width(bool full, const F& f) {
  if (full) {
    f(Width<kFullPack<T>>{});
  } else {
    f(Width<1>{});
  }
}

// e^x and a / b, as exact as a result of type Out needs.
template <typename Out>
__device__ __forceinline__ Acc<Out> exp_for(Acc<Out> x) {
  if constexpr (sizeof(Out) == 2) {
    return fast_exp(x);
  } else {
    return std::exp(x);
  }
}

// e^x as a term of a sum that is at least 1.
template <typename Out>
__device__ __forceinline__ Acc<Out> exp_term_for(Acc<Out> x) {
  if constexpr (sizeof(Out) == 2) {
    return fast_normal_exp(x);
  } else {
    return std::exp(x);
  }
}

template <typename Out>
__device__ __forceinline__ Acc<Out> divide_for(Acc<Out> a, Acc<Out> b) {
  if constexpr (sizeof(Out) == 2) {
    return fast_divide(a, b);
  } else {
    return a / b;
  }
}

}  // namespace dtensor_rules::kernels::gpu
