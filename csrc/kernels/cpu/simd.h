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

// A count of lanes is `Full{}`, or an int for the end of a row. It is `Following{}` for a full
// vector that is less than a cache line after a `Full{}` one, which spares it a prefetch.
struct Full {};
struct Following : Full {};

template <typename Count>
inline constexpr bool kIsFull = std::is_base_of_v<Full, Count>;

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
template <typename T, typename Count>
void prefetch(const T* at, std::int64_t ahead, Count /*count*/) {
  if constexpr (!std::is_same_v<Count, Following>) {
    const auto address = reinterpret_cast<std::uintptr_t>(at) + (ahead * sizeof(T));
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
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

#if defined(CPU_CAPABILITY_AVX2)
// In one shuffle, since loading a vector into both halves of a register costs no arithmetic.
inline Floats widen_from(const BFloat16* from) {
  constexpr char kZero = -1;
  const __m256i places = _mm256_setr_epi8(kZero, kZero, 0, 1, kZero, kZero, 2, 3, kZero, kZero, 4,
                                          5, kZero, kZero, 6, 7, kZero, kZero, 8, 9, kZero, kZero,
                                          10, 11, kZero, kZero, 12, 13, kZero, kZero, 14, 15);
  const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return bit_cast<Floats>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), places));
}

// Parts the upper and lower halves of both vectors' lanes, and rounds all of them at once. A NaN
// must be quiet, as arithmetic leaves it.
inline __m256i narrow_two(Floats first, Floats second) {
  const __m256i by_half = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i a = _mm256_shuffle_epi8(bit_cast<__m256i>(first), by_half);
  const __m256i b = _mm256_shuffle_epi8(bit_cast<__m256i>(second), by_half);
  const __m256i upper = _mm256_unpackhi_epi64(a, b);
  const __m256i is_even = _mm256_andnot_si256(upper, _mm256_set1_epi16(1));
  const __m256i lower = _mm256_subs_epu16(_mm256_unpacklo_epi64(a, b), is_even);
  const __m256i rounds_up = _mm256_cmpgt_epi16(_mm256_setzero_si256(), lower);
  // Saturation and the maximum keep the last NaN of each sign from wrapping around.
  const __m256i rounded = _mm256_max_epu16(upper, _mm256_subs_epi16(upper, rounds_up));
  return _mm256_permute4x64_epi64(rounded, 0b11'01'10'00);
}
#endif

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
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<T, BFloat16> && kIsFull<Count>) {
    return detail::widen_from(from);
  }
#endif
  std::conditional_t<sizeof(T) == 2, Bits16, Vec<T>> raw;
  if constexpr (kIsFull<Count>) {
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
template <typename T, typename Count>
Vec<T> load_doubled(const T* from, Count count) {
  Vec<T> single;
  if constexpr (kIsFull<Count>) {
#if defined(CPU_CAPABILITY_AVX2)
    // A masked load of 16-bit elements takes several steps.
    if constexpr (sizeof(T) == 2) {
      const __m128i half = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
      return detail::widen(bit_cast<Bits16>(_mm_unpacklo_epi16(half, half)), T{});
    }
#endif
    single = load(from, kLanes<T> / 2);
  } else {
    single = load(from, count / 2);
  }
  return from_lanes<T>([&](int i) { return single[i / 2]; });
}

template <typename T, typename Count>
void store(T* to, Vec<T> value, Count count) {
  std::conditional_t<sizeof(T) == 2, Bits16, Vec<T>> raw;
  if constexpr (sizeof(T) == 2) {
    raw = detail::narrow(value, T{});
  } else {
    raw = value;
  }
  if constexpr (kIsFull<Count>) {
    std::memcpy(to, &raw, sizeof(raw));
  } else {
    detail::write(to, raw, count * sizeof(T));
  }
}

// Stores two full vectors, which are results of arithmetic, one after the other.
template <typename T>
void store_two(T* to, Vec<T> first, Vec<T> second) {
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<T, BFloat16>) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), detail::narrow_two(first, second));
    return;
  }
#endif
  store(to, first, Full{});
  store(to + kLanes<T>, second, Full{});
}

// `value` in the first `count` lanes and `rest` in the others.
template <typename T, typename Count>
Vec<T> fill_after(Vec<T> value, Count count, Acc<T> rest) {
  if constexpr (kIsFull<Count>) {
    return value;
  } else {
    const Vec<T> lane = from_lanes<T>([](int i) { return static_cast<Acc<T>>(i); });
    return lane < static_cast<Acc<T>>(count) ? value : splat<T>(rest);
  }
}

// Combines the lanes pairwise, and gives the result in the first of them.
template <typename T, int kDistance = kLanes<T> / 2, typename Combine>
Acc<T> fold_lanes(Vec<T> value, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return value[0];
  } else {
    const Vec<T> other = from_lanes<T>([&](int i) { return value[i ^ kDistance]; });
    return fold_lanes<T, kDistance / 2>(combine(value, other), combine);
  }
}

template <typename T>
Acc<T> sum_lanes(Vec<T> value) {
  return fold_lanes<T>(value, [](Vec<T> a, Vec<T> b) { return a + b; });
}

template <typename T>
Acc<T> max_lanes(Vec<T> value) {
  return fold_lanes<T>(value, [](Vec<T> a, Vec<T> b) { return max(a, b); });
}

}  // namespace dtensor_rules::kernels::CPU_CAPABILITY
