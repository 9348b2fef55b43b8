// How a collective combines two elements, as abi.h defines it.
//
// Thread safety: these are pure functions.
#pragma once

#include <type_traits>

#include <lockstep/plugin/types.hpp>

namespace lockstep::plugin {

template <int Reduction, class T>
constexpr T reduce(T a, T b) {
  if constexpr (kIsFloat16<T>) {
    // A float has over twice the digits, so rounding twice gives what rounding once would.
    return convert<T>(reduce<Reduction>(convert<float>(a), convert<float>(b)));
  } else if constexpr (Reduction == LKS_MIN) {
    return canonical(a <= b || a != a ? a : b);  // NOLINT(misc-redundant-expression)
  } else if constexpr (Reduction == LKS_MAX) {
    return canonical(a >= b || a != a ? a : b);  // NOLINT(misc-redundant-expression)
  } else if constexpr (std::is_integral_v<T> && std::is_signed_v<T>) {
    return static_cast<T>(reduce<Reduction, std::make_unsigned_t<T>>(a, b));
  } else {
    return canonical(static_cast<T>(Reduction == LKS_SUM ? a + b : a * b));
  }
}

}  // namespace lockstep::plugin
