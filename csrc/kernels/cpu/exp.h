#pragma once

#include <type_traits>

#include "kernels/cpu/simd.h"

namespace dtensor_rules::kernels::CPU_CAPABILITY {

template <typename A>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  using Bits = Bits32;
  static constexpr int kFractionBits = 23;
  static constexpr int kDegree = 5;
  static constexpr int kTaylorDegree = 7;
  // Of the polynomial whose relative error from 2 e^r is least, 9.2e-08, where |r| <= ln(2) / 2.
  static constexpr float kCoefficients[] = {
      2, 1.9999994039F, 0.9999829530F, 0.3333527445F, 0.0837960466F, 0.0165805947F};
  static constexpr float kLowest = -87.5F;
  static constexpr float kHighest = 89.0F;
  static constexpr float kRounder = 0x1.8p23F + 126;
  static constexpr float kLn2High = 0x1.62e4p-1F;
  static constexpr float kLn2Low = 0x1.7f7d1cp-20F;
};

template <>
struct ExpConstants<double> {
  using Bits = Bits64;
  static constexpr int kFractionBits = 52;
  static constexpr int kDegree = 13;
  static constexpr int kTaylorDegree = 13;
  static constexpr double kLowest = -708.5;
  static constexpr double kHighest = 710.0;
  static constexpr double kRounder = 0x1.8p52 + 1022;
  static constexpr double kLn2High = 0x1.62e42feep-1;
  static constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
};

template <int kN>
inline constexpr double kFactorial = kN * kFactorial<kN - 1>;
template <>
inline constexpr double kFactorial<0> = 1;

// For float64, the Taylor series.
template <typename A, int kTerm>
inline constexpr A kCoefficient = 2 / kFactorial<kTerm>;
template <int kTerm>
inline constexpr float kCoefficient<float, kTerm> = ExpConstants<float>::kCoefficients[kTerm];

// The polynomial for 2 * e^r from its term `kTerm` on, divided by r^kTerm.
template <typename A, int kTerm = 0>
Vec<A> twice_exp_series(Vec<A> r) {
  if constexpr (kTerm == ExpConstants<A>::kDegree) {
    return splat<A>(kCoefficient<A, kTerm>);
  } else {
    return (twice_exp_series<A, kTerm + 1>(r) * r) + kCoefficient<A, kTerm>;
  }
}

// x = n ln 2 + r, where |r| <= ln(2) / 2.
template <typename A>
struct Reduced {
  Vec<A> r;
  Vec<A> half_power;  // 2^(n - 1)
};

// Adding kRounder leaves the biased exponent of 2^(n - 1) in the low bits. It is 0, which encodes
// zero, at kLowest, and still finite at kHighest.
//
// Unless `kExact`, float32 takes ln 2 in one fused step. That costs a twentieth of what rounding x
// does, so it serves where x is a difference or the result has 16 bits.
template <typename A, bool kExact>
Reduced<A> reduce_exponent(Vec<A> x) {
  using C = ExpConstants<A>;
  constexpr auto kLog2E = static_cast<A>(0x1.71547652b82fep0);
  const Vec<A> rounded = (x * kLog2E) + C::kRounder;
  const Vec<A> n = rounded - C::kRounder;
  constexpr bool kFused = kIsa != Isa::kPortable;
  const Vec<A> r = !kExact && kFused && std::is_same_v<A, float>
                       ? x - (n * (C::kLn2High + C::kLn2Low))
                       : (x - (n * C::kLn2High)) - (n * C::kLn2Low);
  return {r, bit_cast<Vec<A>>(bit_cast<typename C::Bits>(rounded) << C::kFractionBits)};
}

template <typename T>
Vec<T> clamp_for_exp(Vec<T> x) {
  return max(splat<T>(ExpConstants<Acc<T>>::kLowest), x);
}

// e^x for x from kLowest to kHighest, or NaN. Results under 1.5 times the least normal number are
// zero, since subnormal ones would make every masked logit cost a microcode assist.
template <typename T, bool kExact = false>
Vec<T> exp_of_clamped(Vec<T> x) {
  const auto [r, half_power] = reduce_exponent<Acc<T>, kExact>(x);
  return twice_exp_series<Acc<T>>(r) * half_power;
}

// For a difference that is not positive.
template <typename T>
Vec<T> exp_of_drop(Vec<T> x) {
  return exp_of_clamped<T>(clamp_for_exp<T>(x));
}

template <typename T>
Vec<T> exp(Vec<T> x) {
  const Vec<T> bounded = min(splat<T>(ExpConstants<Acc<T>>::kHighest), x);
  return exp_of_clamped<T, sizeof(T) != 2>(clamp_for_exp<T>(bounded));
}

// The Taylor series of 2 * e^r from its term `kTerm` on, divided by r^kTerm. Unlike the shorter
// polynomial, it stays exact relative to e^r - 1.
template <typename A, int kTerm>
Vec<A> twice_taylor_series(Vec<A> r) {
  constexpr auto kOwn = static_cast<A>(2 / kFactorial<kTerm>);
  if constexpr (kTerm == ExpConstants<A>::kTaylorDegree) {
    return splat<A>(kOwn);
  } else {
    return (twice_taylor_series<A, kTerm + 1>(r) * r) + kOwn;
  }
}

// From e^(-2 |x|) - 1, so that it is as exact near zero as elsewhere.
template <typename T>
Vec<T> tanh(Vec<T> x) {
  using A = Acc<T>;
  using Bits = typename ExpConstants<A>::Bits;
  const Bits sign = bit_cast<Bits>(x) & bit_cast<Bits>(-Vec<A>{});
  const auto magnitude = bit_cast<Vec<A>>(bit_cast<Bits>(x) ^ sign);
  const auto [r, half_power] = reduce_exponent<A, false>(clamp_for_exp<T>(magnitude * -2));
  const Vec<A> lack = (1 - (2 * half_power)) - ((twice_taylor_series<A, 1>(r) * r) * half_power);
  return bit_cast<Vec<A>>(bit_cast<Bits>(lack / (2 - lack)) | sign);
}

}  // namespace dtensor_rules::kernels::CPU_CAPABILITY
