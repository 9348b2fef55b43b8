// The element types of the ABI as C++ types, and conversion between them as "lks.cast" defines it.
//
// Thread safety: these are pure functions.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string_view>
#include <type_traits>

#include <lockstep/plugin/abi.h>

namespace lockstep::plugin {

// A 16-bit floating-point number, for storage. convert() makes and reads it.
template <int Exponent>
struct Float16 {
  static constexpr int kFraction = 15 - Exponent;
  static constexpr int kBias = (1 << (Exponent - 1)) - 1;
  static constexpr unsigned kInfinity = ((1U << Exponent) - 1) << kFraction;

  std::uint16_t bits;

  friend constexpr bool operator==(Float16, Float16) = default;  // Compares bits, not values.
};

using Half = Float16<5>;
using BFloat16 = Float16<8>;

template <class T>
inline constexpr bool kIsFloat16 = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

inline constexpr int kTypeCount = LKS_U8 + 1;
inline constexpr std::uint64_t kAllTypes = LKS_BIT(kTypeCount) - 1;
inline constexpr std::uint64_t kF32 = LKS_BIT(LKS_F32);
inline constexpr std::uint64_t kHalves = LKS_BIT(LKS_F16) | LKS_BIT(LKS_BF16);
inline constexpr std::uint64_t kFloats = LKS_BIT(LKS_F32) | LKS_BIT(LKS_F64);

constexpr std::string_view type_name(lks_type type) {
  constexpr std::array<std::string_view, kTypeCount> kNames{"f32", "f64", "f16", "bf16",
                                                            "i32", "i64", "u8"};
  return type >= 0 && type < kTypeCount ? kNames[static_cast<std::size_t>(type)] : "unknown";
}

// Calls visitor with a value of the type's C++ type.
template <class Visitor>
constexpr decltype(auto) visit_type(lks_type type, const Visitor& visitor) {
  switch (type) {
    case LKS_F32: return visitor(float{});
    case LKS_F64: return visitor(double{});
    case LKS_F16: return visitor(Half{});
    case LKS_BF16: return visitor(BFloat16{});
    case LKS_I32: return visitor(std::int32_t{});
    case LKS_I64: return visitor(std::int64_t{});
    case LKS_U8: return visitor(std::uint8_t{});
    default: throw std::invalid_argument("unknown element type");
  }
}

// The same for one of kFloats.
template <class Visitor>
void visit_float(lks_type type, const Visitor& visitor) {
  if (type == LKS_F32) {
    visitor(float{});
  } else {
    visitor(double{});
  }
}

constexpr std::size_t type_size(lks_type type) {
  return visit_type(type, [](auto value) { return sizeof(value); });
}

// The value, or for any NaN the one that the arithmetic allows: positive, quiet, with no payload.
template <class T>
constexpr T canonical(T value) {
  if constexpr (kIsFloat16<T>) {
    constexpr auto kNaN = static_cast<std::uint16_t>(T::kInfinity | 1U << (T::kFraction - 1));
    return (value.bits & 0x7FFFU) > T::kInfinity ? T{kNaN} : value;
  } else if constexpr (std::is_floating_point_v<T>) {
    // On the bits, since a compiler may take one NaN to be as good as another.
    using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
    constexpr auto kInfinity = std::bit_cast<Bits>(std::numeric_limits<T>::infinity());
    const auto bits = std::bit_cast<Bits>(value);
    const bool is_nan = (bits & std::numeric_limits<Bits>::max()) > kInfinity;
    return std::bit_cast<T>(is_nan ? kInfinity | kInfinity >> 1 : bits);
  } else {
    return value;
  }
}

namespace detail {

template <class From>
constexpr float widen(From value) {
  constexpr int kShift = 23 - From::kFraction;
  const std::uint32_t sign = (value.bits & 0x8000U) << 16U;
  const std::uint32_t magnitude = value.bits & 0x7FFFU;
  if constexpr (From::kBias == 127) {
    return std::bit_cast<float>(sign | magnitude << kShift);
  } else {
    if (magnitude >= From::kInfinity)
      return std::bit_cast<float>(sign | 0x7F800000U | magnitude << kShift);
    // The product moves the exponent to its new bias, for subnormal numbers too.
    constexpr auto kRebias = std::bit_cast<float>(std::uint32_t{254 - From::kBias} << 23U);
    return std::bit_cast<float>(sign | magnitude << kShift) * kRebias;
  }
}

template <class To>
constexpr To narrow(double value) {
  const auto bits = std::bit_cast<std::uint64_t>(value);
  const auto with_sign = [&](std::uint64_t magnitude) {
    return To{static_cast<std::uint16_t>((bits >> 48U & 0x8000U) | magnitude)};
  };
  const int exponent = static_cast<int>(bits >> 52U & 0x7FFU) - 1023 + To::kBias;
  const std::uint64_t fraction = bits & (LKS_BIT(52) - 1);
  if ((bits >> 52U & 0x7FFU) == 0x7FFU && fraction != 0) {
    return with_sign(To::kInfinity | 1U << (To::kFraction - 1));
  }
  if (exponent > 2 * To::kBias) return with_sign(To::kInfinity);
  if (exponent < -To::kFraction) return with_sign(0);
  // Rounds to nearest even. A carry runs on into the exponent, and from the top one to infinity.
  const int dropped = 52 - To::kFraction + (exponent < 1 ? 1 - exponent : 0);
  const std::uint64_t whole = fraction | LKS_BIT(52);
  const std::uint64_t rounded =
      (whole + LKS_BIT(dropped - 1) - 1 + (whole >> dropped & 1U)) >> dropped;
  return with_sign(rounded +
                   (static_cast<std::uint64_t>(exponent < 1 ? 0 : exponent - 1) << To::kFraction));
}

// A double that rounds to 16 bits as the integer would. One too long for a double keeps a trace of
// its low bits, or else rounding twice could take it for a tie.
constexpr double with_sticky_bit(std::int64_t value) {
  constexpr std::int64_t kExact = std::int64_t{1} << 53;
  constexpr std::int64_t kSticky = 2048;
  if (value >= -kExact && value <= kExact) return static_cast<double>(value);
  return static_cast<double>((value & ~(kSticky - 1)) |
                             ((value & (kSticky - 1)) != 0 ? kSticky : 0));
}

}  // namespace detail

template <class To, class From>
constexpr To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsFloat16<From>) {
    return convert<To>(detail::widen(value));
  } else if constexpr (kIsFloat16<To> && std::is_integral_v<From>) {
    return detail::narrow<To>(detail::with_sticky_bit(value));
  } else if constexpr (kIsFloat16<To>) {
    return detail::narrow<To>(static_cast<double>(value));
  } else if constexpr (std::is_floating_point_v<To>) {
    return static_cast<To>(value);
  } else {
    using Wide = std::conditional_t<std::is_integral_v<From>, std::int64_t, From>;
    using Limits = std::numeric_limits<To>;
    const auto wide = static_cast<Wide>(value);
    if (wide >= static_cast<Wide>(Limits::max())) return Limits::max();
    if (wide > static_cast<Wide>(Limits::min())) return static_cast<To>(wide);
    return wide <= static_cast<Wide>(Limits::min()) ? Limits::min() : To{0};  // Else a NaN.
  }
}

}  // namespace lockstep::plugin
