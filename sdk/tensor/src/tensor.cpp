#include <utility>

#include <lockstep/tensor.hpp>

#include "checks.hpp"

namespace lockstep {

using detail::refuse;

Tensor::Tensor(Buffer buffer, const Shape& shape, Type type)
    : buffer_(std::move(buffer)), shape_(shape), type_(type) {
  static_cast<void>(runtime());
  if (buffer_.size() == detail::bytes_of(shape, type) && buffer_.offset() % size_of(type) == 0)
    return;
  refuse("Tensor", "a buffer of {} bytes at offset {} does not hold {}", buffer_.size(),
         buffer_.offset(), describe(*this));
}

Tensor Tensor::slice(std::int64_t begin, std::int64_t end) const {
  if (shape_.axes() == 0 || begin < 0 || begin > end || end > shape_[0]) {
    refuse("slice", "{} has no rows from {} up to {}", describe(*this), begin, end);
  }
  const Shape row = shape_.without(0);
  const std::size_t bytes = shape_[0] > 0 ? buffer_.size() / shape_[0] : 0;
  return {buffer_.slice(begin * bytes, (end - begin) * bytes), row.prepend(end - begin), type_};
}

Tensor Tensor::operator[](std::int64_t row) const {
  if (shape_.axes() == 0 || row < 0 || row >= shape_[0])
    refuse("index", "{} has no row {}", describe(*this), row);
  return slice(row, row + 1).reshape(shape_.without(0));
}

Tensor Tensor::reshape(const Shape& shape) const {
  if (shape.elements() != elements()) {
    refuse("reshape", "{} has {} elements, and {} has {}", describe(*this), elements(),
           to_string(shape), shape.elements());
  }
  return {buffer_, shape, type_};
}

const Buffer& Tensor::buffer_as(Type type) const {
  if (type == type_ || !buffer_) return buffer_;
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format("cannot take the elements of {} as {}. Name their own type, or cast the tensor.",
                  describe(*this), to_string(type)));
}

void Tensor::read_item(Type type, std::span<std::byte> to) const {
  if (elements() != 1) refuse("item", "{} does not have exactly one element", describe(*this));
  runtime().read(to, buffer_as(type));
}

std::string describe(const Tensor& tensor) {
  if (!tensor) return "an unassigned tensor";
  return fmt::format("{}{}", to_string(tensor.type()), to_string(tensor.shape()));
}

}  // namespace lockstep
