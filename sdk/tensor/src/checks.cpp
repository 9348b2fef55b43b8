#include "checks.hpp"

#include <lockstep/creation.hpp>

namespace lockstep::detail {

std::size_t bytes_of(const Shape& shape, Type type) {
  std::size_t bytes = 0;
  if (!__builtin_mul_overflow(shape.elements(), size_of(type), &bytes)) return bytes;
  throw Error(ErrorCode::out_of_memory,
              fmt::format("cannot allocate {}{}: its size in bytes overflows 64 bits",
                          to_string(type), to_string(shape)));
}

void check_alike(std::string_view call, const Tensor& a, const Tensor& b) {
  if (a.shape() == b.shape() && a.type() == b.type()) return;
  refuse(call, "{} and {} must have the same shape and type", describe(a), describe(b));
}

void check_range(std::string_view call, std::string_view name, double value, double lowest,
                 double highest) {
  if (value >= lowest && value <= highest) return;
  refuse(call, "{} is {}, but must be from {:g} to {:g}", name, value, lowest, highest);
}

Tensor result(std::string_view call, Into given, const Tensor& input, const Shape& shape,
              Type type) {
  if (given.tensor == nullptr) return empty(input.runtime(), shape, type);
  if (given.tensor->shape() == shape && given.tensor->type() == type) return *given.tensor;
  refuse(call, "the result is {}{}, and does not go into {}", to_string(type), to_string(shape),
         describe(*given.tensor));
}

}  // namespace lockstep::detail
