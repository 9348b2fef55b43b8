// What every operation checks of its arguments, at the call.
#pragma once

#include <fmt/format.h>

#include <limits>
#include <string_view>
#include <utility>

#include <lockstep/tensor.hpp>

namespace lockstep::detail {

template <class... Values>
[[noreturn]] void refuse(std::string_view call, fmt::format_string<Values...> format,
                         Values&&... values) {
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{}: {}", call, fmt::format(format, std::forward<Values>(values)...)));
}

inline constexpr double kLargestFloat = std::numeric_limits<float>::max();

// The bytes of such a tensor. Throws ErrorCode::out_of_memory if their number overflows.
[[nodiscard]] std::size_t bytes_of(const Shape& shape, Type type);

// That two tensors have one shape and type.
void check_alike(std::string_view call, const Tensor& a, const Tensor& b);

// That a number is within the bounds, and so no NaN.
void check_range(std::string_view call, std::string_view name, double value, double lowest,
                 double highest);

// The tensor that a call writes: a new one beside `input`, or the given one after a check.
[[nodiscard]] Tensor result(std::string_view call, Into given, const Tensor& input,
                            const Shape& shape, Type type);

[[nodiscard]] inline Tensor result_like(std::string_view call, Into given, const Tensor& input) {
  return result(call, given, input, input.shape(), input.type());
}

}  // namespace lockstep::detail
