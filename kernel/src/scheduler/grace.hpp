// How long the service thread holds back after a visit.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace lockstep::detail {

// Each of its looks takes a core from a busy job, so it waits for an eighth of the time that visits
// have been dense. Sparse ones must not count: their thread does other work between them, which
// its instructions should overlap.
class Grace {
 public:
  static constexpr std::chrono::milliseconds kShortest{1};
  static constexpr std::chrono::milliseconds kLongest{10};

  // The next one, when so many visits have ended since the last began.
  [[nodiscard]] std::chrono::nanoseconds after(std::uint32_t visits) noexcept {
    dense_for_ = visits * kShortest >= length() ? dense_for_ + length() : kNone;
    return length();
  }

  void reset() noexcept { dense_for_ = kNone; }

 private:
  static constexpr std::chrono::nanoseconds kNone{};

  [[nodiscard]] std::chrono::nanoseconds length() const noexcept {
    return std::clamp<std::chrono::nanoseconds>(dense_for_ / 8, kShortest, kLongest);
  }

  std::chrono::nanoseconds dense_for_{};
};

}  // namespace lockstep::detail
