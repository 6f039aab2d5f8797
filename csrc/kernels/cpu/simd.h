// Vectors of the widest kind that this translation unit is compiled for.
//
// The files of this folder are compiled once per instruction set. All their code therefore lives in
// a namespace named after it, and calls no inline function of the standard library, of which the
// linker could hand the AVX-512 copy to a machine without AVX-512.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
#include <immintrin.h>
#endif

#include "kernels/dtypes.h"
#include "kernels/types.h"

namespace dtensor_rules::kernels::CPU_CAPABILITY {

#if defined(CPU_CAPABILITY_AVX512)
inline constexpr Isa kIsa = Isa::kAvx512;
inline constexpr int kVectorBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
inline constexpr Isa kIsa = Isa::kAvx2;
inline constexpr int kVectorBytes = 32;
#else
inline constexpr Isa kIsa = Isa::kPortable;
inline constexpr int kVectorBytes = 16;
#endif

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
using Dtypes = DtypeSwitch<BFloat16, Float16>;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Bits32 = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using Bits64 = std::uint64_t __attribute__((vector_size(kVectorBytes)));
using Bits16 = std::uint16_t __attribute__((vector_size(kVectorBytes / 2)));

template <typename T>
struct VectorOf {
  using Type = Floats;
};

template <>
struct VectorOf<double> {
  using Type = Doubles;
};

// The vector in which arithmetic on elements of type T is done, and its number of lanes.
template <typename T>
using Vec = typename VectorOf<T>::Type;
template <typename T>
inline constexpr int kLanes = kVectorBytes / sizeof(Acc<T>);

// A count of lanes is `Full{}`, or an int for the end of a row.
struct Full {};

template <typename To, typename From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename T>
Vec<T> splat(Acc<T> value) {
  return value - Vec<T>{};
}

// The vector of `f(lane)`. Compilers make one shuffle of lanes picked from another vector.
template <typename T, typename F>
Vec<T> from_lanes(const F& f) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Vec<T>{f(kLane)...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// These give `b` where either is NaN.
template <typename V>
V max(V a, V b) {
  return a > b ? a : b;
}

template <typename V>
V min(V a, V b) {
  return a < b ? a : b;
}

#if defined(CPU_CAPABILITY_AVX512)
inline Floats max(Floats a, Floats b) {
  return _mm512_maskz_max_ps(0xffff, a, b);
}

inline Floats min(Floats a, Floats b) {
  return _mm512_maskz_min_ps(0xffff, a, b);
}
#elif defined(CPU_CAPABILITY_AVX2)
// Beside a constant, GCC makes a comparison and a blend of the forms above.
inline Floats max(Floats a, Floats b) {
  return _mm256_max_ps(a, b);
}

inline Floats min(Floats a, Floats b) {
  return _mm256_min_ps(a, b);
}
#endif

// A distance in elements that covers the latency of memory.
inline constexpr std::int64_t kAhead = 512;

// Asks for the memory `ahead` elements after `at`, which need not exist. A pass over a row that is
// in the cache does this for the next row, or the memory would idle meanwhile.
template <typename T>
void prefetch(const T* at, std::int64_t ahead) {
  const auto address = reinterpret_cast<std::uintptr_t>(at) + (ahead * sizeof(T));
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

namespace detail {

// Memory to register and back. Lanes past `bytes` are read as zero and are not written.
template <typename V>
V read(const void* from, int bytes) {
#if defined(CPU_CAPABILITY_AVX512)
  const std::uint64_t mask = ~std::uint64_t{0} >> (64 - bytes);
  if constexpr (sizeof(V) == 64) {
    return bit_cast<V>(_mm512_maskz_loadu_epi8(mask, from));
  } else {
    return bit_cast<V>(_mm256_maskz_loadu_epi8(static_cast<__mmask32>(mask), from));
  }
#elif defined(CPU_CAPABILITY_AVX2)
  const __m256i words =
      _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes / 4), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  if constexpr (sizeof(V) == 32) {
    return bit_cast<V>(_mm256_maskload_epi32(static_cast<const int*>(from), words));
  } else {
    // The masks cover pairs of 16-bit elements, so the last one is read by itself.
    const auto pairs = bit_cast<V>(
        _mm_maskload_epi32(static_cast<const int*>(from), _mm256_castsi256_si128(words)));
    std::uint16_t last = 0;
    std::memcpy(&last, static_cast<const char*>(from) + bytes - 2, 2);
    return V{0, 1, 2, 3, 4, 5, 6, 7} == static_cast<std::uint16_t>((bytes / 2) - 1) ? V{} + last
                                                                                    : pairs;
  }
#else
  V value{};
  std::memcpy(&value, from, bytes);
  return value;
#endif
}

template <typename V>
void write(void* to, V value, int bytes) {
#if defined(CPU_CAPABILITY_AVX512)
  const std::uint64_t mask = ~std::uint64_t{0} >> (64 - bytes);
  if constexpr (sizeof(V) == 64) {
    _mm512_mask_storeu_epi8(to, mask, bit_cast<__m512i>(value));
  } else {
    _mm256_mask_storeu_epi8(to, static_cast<__mmask32>(mask), bit_cast<__m256i>(value));
  }
#else
  std::memcpy(to, &value, bytes);
#endif
}

// The AVX-512 conversions take a mask of all lanes because their unmasked forms draw a false
// warning about uninitialised values from GCC 12.
inline constexpr std::uint16_t kAllLanes = 0xffff;

inline Bits32 extend(Bits16 bits) {
#if defined(CPU_CAPABILITY_AVX512)
  return bit_cast<Bits32>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bit_cast<__m256i>(bits)));
#elif defined(CPU_CAPABILITY_AVX2)
  return bit_cast<Bits32>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(bits)));
#else
  return __builtin_convertvector(bits, Bits32);
#endif
}

// Every lane fits in 16 bits.
inline Bits16 truncate(Bits32 bits) {
#if defined(CPU_CAPABILITY_AVX512)
  return bit_cast<Bits16>(_mm512_maskz_cvtepi32_epi16(kAllLanes, bit_cast<__m512i>(bits)));
#elif defined(CPU_CAPABILITY_AVX2)
  const auto both = bit_cast<__m256i>(bits);
  return bit_cast<Bits16>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(bits, Bits16);
#endif
}

inline Floats widen(Bits16 bits, BFloat16 /*format*/) {
  return bit_cast<Floats>(extend(bits) << 16);
}

// Narrowing rounds to nearest, ties to even.
inline Bits16 narrow(Floats value, BFloat16 /*format*/) {
  const auto bits = bit_cast<Bits32>(value);
  const Bits32 rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  // NOLINTNEXTLINE(misc-redundant-expression): only NaN differs from itself.
  return truncate(value == value ? rounded : Bits32{} + 0x7fc0);
}

// The difference of the exponent biases of float32 and float16, in float32's exponent field.
inline constexpr std::uint32_t kRebias = (127U - 15U) << 23U;

inline Floats widen(Bits16 bits, Float16 /*format*/) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_maskz_cvtph_ps(kAllLanes, bit_cast<__m256i>(bits));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
#else
  const Bits32 half = extend(bits);
  const Bits32 magnitude = half & 0x7fff;
  const Bits32 normal = (magnitude << 13) + kRebias;
  // The last place of 0.5f is worth 2^-24, as is that of a subnormal float16.
  const auto subnormal = bit_cast<Bits32>(bit_cast<Floats>(magnitude | 0x3f000000) - 0.5F);
  const Bits32 finite = magnitude < 0x400 ? subnormal : normal;
  const Bits32 result = magnitude < 0x7c00 ? finite : normal | 0x7f800000;
  return bit_cast<Floats>(result | ((half & 0x8000) << 16));
#endif
}

inline Bits16 narrow(Floats value, Float16 /*format*/) {
#if defined(CPU_CAPABILITY_AVX512)
  return bit_cast<Bits16>(_mm512_maskz_cvtps_ph(kAllLanes, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CPU_CAPABILITY_AVX2)
  return bit_cast<Bits16>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const auto bits = bit_cast<Bits32>(value);
  const Bits32 magnitude = bits & 0x7fffffff;
  const Bits32 normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits32 subnormal = bit_cast<Bits32>(bit_cast<Floats>(magnitude) + 0.5F) - 0x3f000000;
  const Bits32 number = magnitude < 0x38800000 ? subnormal : min(normal, Bits32{} + 0x7c00);
  const Bits32 result = magnitude > 0x7f800000 ? Bits32{} + 0x7e00 : number;
  return truncate(result | ((bits >> 16) & 0x8000));
#endif
}

}  // namespace detail

// Reads `count` elements, of any alignment. The other lanes are zero.
template <typename T, typename Count>
Vec<T> load(const T* from, Count count) {
  std::conditional_t<sizeof(T) == 2, Bits16, Vec<T>> raw;
  if constexpr (std::is_same_v<Count, Full>) {
    std::memcpy(&raw, from, sizeof(raw));
  } else {
    raw = detail::read<decltype(raw)>(from, count * sizeof(T));
  }
  if constexpr (sizeof(T) == 2) {
    return detail::widen(raw, T{});
  } else {
    return raw;
  }
}

// Fills `count` lanes with half as many elements, each of them twice.
template <typename T>
Vec<T> load_doubled(const T* from, int count) {
  const Vec<T> single = load(from, count / 2);
  return from_lanes<T>([&](int i) { return single[i / 2]; });
}

template <typename T>
Vec<T> load_doubled(const T* from, Full /*count*/) {
  return load_doubled(from, kLanes<T>);
}

template <typename T, typename Count>
void store(T* to, Vec<T> value, Count count) {
  std::conditional_t<sizeof(T) == 2, Bits16, Vec<T>> raw;
  if constexpr (sizeof(T) == 2) {
    raw = detail::narrow(value, T{});
  } else {
    raw = value;
  }
  if constexpr (std::is_same_v<Count, Full>) {
    std::memcpy(to, &raw, sizeof(raw));
  } else {
    detail::write(to, raw, count * sizeof(T));
  }
}

// `value` in the first `count` lanes and `rest` in the others.
template <typename T, typename Count>
Vec<T> fill_after(Vec<T> value, Count count, Acc<T> rest) {
  if constexpr (std::is_same_v<Count, Full>) {
    return value;
  } else {
    const Vec<T> lane = from_lanes<T>([](int i) { return static_cast<Acc<T>>(i); });
    return lane < static_cast<Acc<T>>(count) ? value : splat<T>(rest);
  }
}

// Combines the lanes pairwise. `combine` takes scalars as well as vectors.
template <typename A, int kCount = kLanes<A>, typename V, typename Combine>
A fold_lanes(V value, const Combine& combine) {
  if constexpr (kCount == 2) {
    return combine(value[0], value[1]);
  } else {
    // NOLINTNEXTLINE(modernize-use-using): GCC ignores a dependent size in an alias.
    typedef A Half __attribute__((vector_size(sizeof(A) * kCount / 2)));
    struct Halves {
      Half low;
      Half high;
    };
    const auto halves = bit_cast<Halves>(value);
    return fold_lanes<A, kCount / 2>(combine(halves.low, halves.high), combine);
  }
}

template <typename T>
Acc<T> sum_lanes(Vec<T> value) {
  return fold_lanes<Acc<T>>(value, [](auto a, auto b) { return a + b; });
}

template <typename T>
Acc<T> max_lanes(Vec<T> value) {
  return fold_lanes<Acc<T>>(value, [](auto a, auto b) { return max(a, b); });
}

}  // namespace dtensor_rules::kernels::CPU_CAPABILITY
