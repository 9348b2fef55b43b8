// When a worker leaves work to its submitter.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "graph/node.hpp"

namespace lockstep::detail {

// A burst of work is small if it was short, or its instructions were tiny. Taking one costs its
// submitter more in cache lines than it saves, and so does watching for one. After several small
// bursts in a row, a worker backs off for longer and longer.
class Throttle {
 public:
  static constexpr int kPiecesInABurst = 64;

  void begin(Clock::time_point now) noexcept { began_ = now; }
  void count(int pieces) noexcept { pieces_ += pieces; }
  [[nodiscard]] bool is_burst_over() const noexcept { return pieces_ >= kPiecesInABurst; }

  // Returns how long to back off.
  [[nodiscard]] std::chrono::nanoseconds end(Clock::time_point now) noexcept {
    const bool is_small = now - began_ < kShort + std::exchange(pieces_, 0) * kTiny;
    small_in_a_row_ = is_small ? std::min(small_in_a_row_ + 1, kMostSmall) : 0;
    return std::max(small_in_a_row_ - kTolerated, 0) * kStep;
  }

 private:
  static constexpr std::chrono::microseconds kShort{2};
  // Functions of 350 ns already gain from a second thread.
  static constexpr std::chrono::nanoseconds kTiny{250};
  static constexpr std::chrono::microseconds kStep{6};
  static constexpr int kTolerated = 8;
  static constexpr int kMostSmall = 24;

  Clock::time_point began_;
  int pieces_ = 0;
  int small_in_a_row_ = 0;
};

}  // namespace lockstep::detail
