// The sizes of a tensor.
//
// Thread safety: as for std::vector. Threads may share const calls; a change needs the object
// alone.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace lockstep {

// Up to 8 sizes, outermost first. With none, it is the shape of a single value.
class Shape {
 public:
  static constexpr int kMostAxes = 8;

  Shape() = default;

  // Throw if a size is negative, or if the product of those that are not 0 overflows.
  Shape(std::initializer_list<std::int64_t> sizes) : Shape(std::span(sizes)) {}
  explicit Shape(std::span<const std::int64_t> sizes);

  [[nodiscard]] int axes() const noexcept { return axes_; }
  [[nodiscard]] std::int64_t elements() const noexcept { return elements_; }
  [[nodiscard]] std::span<const std::int64_t> sizes() const noexcept {
    return {sizes_.data(), static_cast<std::size_t>(axes_)};
  }

  // A negative axis counts from the end.
  [[nodiscard]] std::int64_t operator[](int axis) const {
    return sizes()[static_cast<std::size_t>(place_of(axis))];
  }
  [[nodiscard]] Shape without(int axis) const;

  // With one more axis in front.
  [[nodiscard]] Shape prepend(std::int64_t size) const;

  // The axis as a number from 0. Throws if there is no such axis.
  [[nodiscard]] int place_of(int axis) const;

  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  std::array<std::int64_t, kMostAxes> sizes_{};
  std::int64_t elements_ = 1;
  int axes_ = 0;
};

// Such as "[2, 3]".
[[nodiscard]] std::string to_string(const Shape& shape);

}  // namespace lockstep
