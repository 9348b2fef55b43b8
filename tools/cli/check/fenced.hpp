// An array in device memory, between bytes that nothing may touch.
#pragma once

#include <algorithm>

#include "check/array.hpp"

namespace lockstep::check {

class Fenced {
 public:
  // If `is_shifted`, it is aligned to one element and no more.
  Fenced(const Rig& rig, const Array& array, bool is_shifted)
      : rig_(&rig),
        type_(array.type),
        start_(kFence + (is_shifted ? plugin::type_size(type_) : 0)),
        size_(array.bytes.size()) {
    Bytes whole(start_ + size_ + kFence, kFiller);
    std::ranges::copy(array.bytes, &whole[start_]);
    memory_ = rig.holding(rig.stream(), whole);
  }

  // An empty buffer of a job may have no memory at all.
  [[nodiscard]] lks_buffer buffer() const {
    return size_ > 0 || start_ > kFence ? lks_buffer{memory_.get(), start_} : lks_buffer{};
  }

  [[nodiscard]] Array read(std::string_view what) const {
    const Bytes whole = rig_->read(rig_->stream(), {memory_.get(), 0}, start_ + size_ + kFence);
    const std::span all(whole);
    const auto is_intact = [](auto fence) {
      return std::ranges::count(fence, kFiller) == std::ssize(fence);
    };
    if (!is_intact(all.first(start_))) fail("{}: it writes before the start of the buffer", what);
    if (!is_intact(all.last(kFence))) fail("{}: it writes beyond the end of the buffer", what);
    return {type_, {&whole[start_], &whole[start_ + size_]}};
  }

 private:
  static constexpr std::size_t kFence = 256;
  static constexpr std::byte kFiller{0x7B};  // Huge in every type, so reading it shows as well.

  const Rig* rig_;
  lks_type type_;
  std::size_t start_;
  std::size_t size_;
  Owned<lks_memory> memory_;
};

}  // namespace lockstep::check
