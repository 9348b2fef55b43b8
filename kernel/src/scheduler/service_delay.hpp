// How long the service thread holds back after a wait.
#pragma once

#include <algorithm>
#include <chrono>

namespace lockstep::detail {

// Each of its wake-ups takes a core from a busy job. So it sleeps for an eighth of the time for
// which a user's thread has been waiting often. Every other sleep is short, to catch the pauses in
// which that thread does other work, which its instructions should overlap.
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

  // No user's thread has waited during the delay.
  void reset() noexcept { in_a_row_ = {}; }

 private:
  std::chrono::nanoseconds in_a_row_{};
  bool is_short_ = false;
};

}  // namespace lockstep::detail
