// How long the service thread holds back after a wait.
#pragma once

#include <algorithm>
#include <chrono>

namespace lockstep::detail {

// Each of its looks takes a core from a busy job, so it waits for an eighth of the time that waits
// have kept coming. But a long delay would hide the pauses between them, in which their thread does
// other work that its instructions should overlap. So every other one is short.
class ServiceDelay {
 public:
  static constexpr std::chrono::nanoseconds kShortest = std::chrono::milliseconds(1);
  static constexpr std::chrono::nanoseconds kLongest = std::chrono::milliseconds(10);

  [[nodiscard]] std::chrono::nanoseconds next() noexcept {
    is_short_ = !is_short_;
    const auto length = is_short_ ? kShortest : std::clamp(in_a_row_ / 8, kShortest, kLongest);
    in_a_row_ += length;
    return length;
  }

  // A delay has passed without a wait.
  void reset() noexcept { in_a_row_ = {}; }

 private:
  std::chrono::nanoseconds in_a_row_{};
  bool is_short_ = false;
};

}  // namespace lockstep::detail
