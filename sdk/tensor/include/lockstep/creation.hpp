// Making, filling, copying and converting tensors, of any type. Every call returns at once.
//
// Thread safety: any thread may call these outside an instruction, but a RandomStream, even the
// default one, serves one thread at a time. A wrong call throws, and submits nothing.
#pragma once

#include <concepts>
#include <cstdint>
#include <ranges>
#include <span>

#include <lockstep/random.hpp>
#include <lockstep/tensor.hpp>

namespace lockstep {

// Its elements are unspecified.
[[nodiscard]] Tensor empty(const Runtime& runtime, const Shape& shape, Type type = Type::f32);
[[nodiscard]] Tensor zeros(const Runtime& runtime, const Shape& shape, Type type = Type::f32);
[[nodiscard]] Tensor ones(const Runtime& runtime, const Shape& shape, Type type = Type::f32);

// A copy of the values, with their type.
template <std::ranges::contiguous_range Values>
[[nodiscard]] Tensor tensor(const Runtime& runtime, const Values& values, const Shape& shape);
template <std::ranges::contiguous_range Values>
[[nodiscard]] Tensor tensor(const Runtime& runtime, const Values& values) {
  return tensor(runtime, values, {std::ranges::ssize(values)});
}

// The value is converted as a cast would.
void fill(const Tensor& y, double value);
void fill(const Tensor& y, std::int64_t value);
template <std::integral Integer>
void fill(const Tensor& y, Integer value) {
  fill(y, static_cast<std::int64_t>(value));
}

Tensor copy(const Tensor& x, Into y = {});

// To a floating type, a value is rounded to nearest even. To an integer type it is cut towards zero
// and saturates, and NaN becomes 0.
Tensor cast(const Tensor& x, Type type, Into y = {});

// Row i of the result is row indices[i] of the table. The indices are i64, with one axis.
Tensor gather_rows(const Tensor& table, const Tensor& indices, Into y = {});

// f32 values from the Env's default stream: in [low, high), or normally distributed.
[[nodiscard]] Tensor uniform(const Runtime& runtime, const Shape& shape, double low = 0,
                             double high = 1);
[[nodiscard]] Tensor normal(const Runtime& runtime, const Shape& shape, double mean = 0,
                            double deviation = 1);

// The same from any stream.
void fill_uniform(const Tensor& y, RandomStream& random, double low = 0, double high = 1);
void fill_normal(const Tensor& y, RandomStream& random, double mean = 0, double deviation = 1);

namespace detail {
[[nodiscard]] Tensor upload(const Runtime& runtime, std::span<const std::byte> bytes,
                            const Shape& shape, Type type);
}  // namespace detail

template <std::ranges::contiguous_range Values>
Tensor tensor(const Runtime& runtime, const Values& values, const Shape& shape) {
  return detail::upload(runtime, std::as_bytes(std::span(values)), shape,
                        type_of<std::ranges::range_value_t<Values>>());
}

}  // namespace lockstep
