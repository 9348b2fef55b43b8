// An array in device memory, between bytes that nothing may touch.
#pragma once

#include <algorithm>

#include "check/array.hpp"

namespace lockstep::check {

class Fenced {
 public:
  // If `is_shifted`, it is aligned to one element and no more.
  Fenced(const Fixture& fixture, const Array& array, bool is_shifted)
      : fixture_(&fixture),
        type_(array.type),
        start_(kFence + (is_shifted ? plugin::type_size(type_) : 0)),
        size_(array.bytes.size()),
        memory_(fixture.allocate(whole())),
        before_(fixture.allocate_staging(whole())),
        after_(fixture.allocate_staging(whole())) {
    std::fill_n(before_.get(), whole(), kFiller);
    std::fill_n(after_.get(), whole(), kFiller);
    std::ranges::copy(array.bytes, before_.get() + start_);
  }

  // An empty buffer of a job may have no memory at all.
  [[nodiscard]] lks_buffer buffer() const {
    return size_ > 0 || start_ > kFence ? lks_buffer{memory_.get(), start_} : lks_buffer{};
  }

  // Both only enqueue.
  void upload(lks_stream* stream) const {
    fixture_->upload(stream, {memory_.get(), 0}, before_.get(), whole());
  }
  void download(lks_stream* stream) const {
    fixture_->download(stream, after_.get(), {memory_.get(), 0}, whole());
  }

  // What has been downloaded.
  [[nodiscard]] Array result(std::string_view what) const {
    const std::span all(after_.get(), whole());
    const auto is_intact = [](auto fence) {
      return std::ranges::count(fence, kFiller) == std::ssize(fence);
    };
    if (!is_intact(all.first(start_))) fail("{}: it writes before the start of the buffer", what);
    if (!is_intact(all.last(kFence))) fail("{}: it writes beyond the end of the buffer", what);
    return {type_, {&all[start_], &all[start_ + size_]}};
  }

 private:
  static constexpr std::size_t kFence = 256;
  static constexpr std::byte kFiller{0x7B};  // Huge in every type, so reading it shows as well.

  [[nodiscard]] std::size_t whole() const { return start_ + size_ + kFence; }

  const Fixture* fixture_;
  lks_type type_;
  std::size_t start_;
  std::size_t size_;
  Owned<lks_memory> memory_;
  Owned<std::byte> before_;
  Owned<std::byte> after_;
};

}  // namespace lockstep::check
