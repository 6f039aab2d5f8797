// From a run-time Dtype to element types, for both backends.
#pragma once

#include <type_traits>

#include "kernels/types.h"

namespace dtensor_rules::kernels {

// The type in which arithmetic on T is done.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Each backend has its own types for the 16-bit formats.
template <typename BFloat16, typename Float16>
struct DtypeSwitch {
  // Calls `f(T{})` with the element type of `dtype`.
  template <typename F>
  static void visit(Dtype dtype, const F& f) {
    switch (dtype) {
      case Dtype::kFloat32:
        return f(float{});
      case Dtype::kFloat64:
        return f(double{});
      case Dtype::kBFloat16:
        return f(BFloat16{});
      case Dtype::kFloat16:
        return f(Float16{});
    }
  }

  // Calls `f(T{}, Wide{})`, where `wide` is `dtype` or the dtype of its arithmetic.
  template <typename F>
  static void visit(Dtype dtype, Dtype wide, const F& f) {
    visit(dtype, [&](auto element) {
      if (wide == dtype) {
        f(element, element);
      } else {
        f(element, Acc<decltype(element)>{});
      }
    });
  }
};

}  // namespace dtensor_rules::kernels
