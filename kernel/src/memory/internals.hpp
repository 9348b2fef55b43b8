// The kernel's way into the private parts of its public handles.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include <lockstep/buffer.hpp>
#include <lockstep/runtime.hpp>

namespace lockstep::detail {

struct Internals {
  [[nodiscard]] static Core& core(const Runtime& runtime) noexcept { return *runtime.core_; }
  [[nodiscard]] static Allocation* allocation(const Buffer& buffer) noexcept {
    return buffer.allocation_.get();
  }

  [[nodiscard]] static const std::shared_ptr<Allocation>& handle(const Buffer& buffer) noexcept {
    return buffer.allocation_;
  }

  [[nodiscard]] static Buffer buffer(std::shared_ptr<Allocation> allocation,
                                     std::size_t size) noexcept {
    Buffer buffer;
    buffer.allocation_ = std::move(allocation);
    buffer.size_ = size;
    return buffer;
  }

  // The shortest range that holds two ranges of one allocation.
  [[nodiscard]] static Buffer hull(Buffer a, const Buffer& b) noexcept {
    const std::size_t end = std::max(a.offset_ + a.size_, b.offset_ + b.size_);
    a.offset_ = std::min(a.offset_, b.offset_);
    a.size_ = end - a.offset_;
    return a;
  }
};

}  // namespace lockstep::detail
