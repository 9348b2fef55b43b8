#include <fmt/format.h>

#include <lockstep/access.hpp>
#include <lockstep/buffer.hpp>
#include <lockstep/error.hpp>

#include "memory/allocation.hpp"

namespace lockstep {

const Runtime& Buffer::runtime() const {
  if (!allocation_) {
    throw Error(
        ErrorCode::invalid_argument,
        "this buffer or tensor refers to nothing: it was never assigned, or was moved from");
  }
  return allocation_->runtime;
}

Buffer Buffer::slice(std::size_t offset, std::size_t size) const {
  if (offset > size_ || size > size_ - offset) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("cannot take {} bytes at offset {} from a buffer of {} bytes", size,
                            offset, size_));
  }
  Buffer part = *this;
  part.offset_ += offset;
  part.size_ = size;
  return part;
}

void detail::refuse_elements(const Buffer& buffer, std::size_t size) {
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format(
          "a buffer of {} bytes at offset {} does not hold whole, aligned elements of {} bytes",
          buffer.size(), buffer.offset(), size));
}

}  // namespace lockstep
