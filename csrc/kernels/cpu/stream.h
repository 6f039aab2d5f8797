// Stores that go around the caches, which saves reading the memory first. That pays only for a
// result that would not stay in them anyway.
#pragma once

#include <cstdint>

#include "kernels/cpu/loops.h"
#include "kernels/cpu/simd.h"

namespace dtensor_rules::kernels::CPU_CAPABILITY {

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
// Memory that is aligned for vectors.
template <typename T>
struct Streamed {
  T* data;
};

template <typename T, typename Count>
void store_at(Streamed<T> out, int64_t i, Vec<T> value, Count count) {
  store(out.data + i, value, count);
}

template <typename T>
void store_two_at(Streamed<T> out, int64_t i, Vec<T> a, Vec<T> b) {
  Floats words[sizeof(T) == 2 ? 1 : 2];
  store_two(reinterpret_cast<T*>(words), a, b);
  auto* to = reinterpret_cast<float*>(out.data + i);
  for (const Floats word : words) {
#if defined(CPU_CAPABILITY_AVX512)
    _mm512_stream_ps(to, word);
#else
    _mm256_stream_ps(to, word);
#endif
    to += kLanes<float>;
  }
}

template <typename T>
Streamed<T> streamed(T* out, int64_t from) {
  return {out + from};
}

template <typename T>
Both<Streamed<T>> streamed(Both<T*> out, int64_t from) {
  return {{out.first + from}, {out.second + from}};
}

// How many elements come before the first aligned vector, or -1 if two results differ in that.
template <typename T>
int64_t head_of(T* out) {
  return static_cast<int64_t>(-reinterpret_cast<std::uintptr_t>(out) % kVectorBytes / sizeof(T));
}

template <typename T>
int64_t head_of(Both<T*> out) {
  return head_of(out.first) == head_of(out.second) ? head_of(out.first) : -1;
}
#endif

// Row::write, streamed if the whole result `is_large`.
template <typename T, typename Out, typename Compute>
void write_segment(Out out, int64_t size, [[maybe_unused]] bool is_large, const Compute& compute) {
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  constexpr int64_t kWorthAFence = 4096;
  if (const int64_t head = head_of(out); is_large && size >= kWorthAFence && head >= 0) {
    Row<T>{head}.for_each(
        [&](int64_t i, auto count) { store_at(out, i, compute(i, count), count); });
    Row<T>{size - head}.write(streamed(out, head),
                              [&](int64_t i, auto count) { return compute(head + i, count); });
    _mm_sfence();
    return;
  }
#endif
  Row<T>{size}.write(out, compute);
}

}  // namespace dtensor_rules::kernels::CPU_CAPABILITY
