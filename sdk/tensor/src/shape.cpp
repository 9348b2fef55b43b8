#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include <lockstep/error.hpp>
#include <lockstep/shape.hpp>

namespace lockstep {

Shape::Shape(std::span<const std::int64_t> sizes) : axes_(static_cast<int>(sizes.size())) {
  const auto refuse = [&](std::string_view reason) {
    return Error(ErrorCode::invalid_argument,
                 fmt::format("[{}] is no shape: {}", fmt::join(sizes, ", "), reason));
  };
  if (sizes.size() > kMostAxes) throw refuse(fmt::format("it has more than {} axes", kMostAxes));
  std::ranges::copy(sizes, sizes_.begin());
  // Zeros are left out, so that no product of some of the sizes can overflow either.
  std::int64_t product = 1;
  for (const std::int64_t size : sizes) {
    if (size < 0) throw refuse("a size is negative");
    if (size > 0 && __builtin_mul_overflow(product, size, &product))
      throw refuse("its size overflows 64 bits");
    elements_ *= size;
  }
}

int Shape::place_of(int axis) const {
  if (axis >= -axes_ && axis < axes_) return axis < 0 ? axis + axes_ : axis;
  throw Error(ErrorCode::invalid_argument,
              fmt::format("the shape {} has no axis {}", to_string(*this), axis));
}

Shape Shape::without(int axis) const {
  auto rest = sizes_;
  std::shift_left(rest.begin() + place_of(axis), rest.end(), 1);
  return Shape(std::span(rest).first(axes_ - 1));
}

Shape Shape::prepend(std::int64_t size) const {
  std::array<std::int64_t, kMostAxes + 1> longer{size};
  std::ranges::copy(sizes_, longer.begin() + 1);
  return Shape(std::span(longer).first(axes_ + 1));
}

std::string to_string(const Shape& shape) {
  return fmt::format("[{}]", fmt::join(shape.sizes(), ", "));
}

}  // namespace lockstep
