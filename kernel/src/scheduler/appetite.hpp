// When a worker leaves work to its submitter.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "scheduler/backoff.hpp"

namespace lockstep::detail {

// A scrap is a stretch of work that was short, or whose instructions were tiny. It costs its
// submitter more in cache lines than it saves, and so does a worker that watches for scraps. After
// several in a row, a worker looks away for longer and longer.
class Appetite {
 public:
  static constexpr int kPiecesInAStretch = 64;

  void begin(Clock::time_point now) noexcept { began_ = now; }
  void count(int pieces) noexcept { pieces_ += pieces; }
  [[nodiscard]] bool is_stretch_over() const noexcept { return pieces_ >= kPiecesInAStretch; }

  // Returns how long to look away.
  [[nodiscard]] std::chrono::nanoseconds end(Clock::time_point now) noexcept {
    const bool is_scrap = now - began_ < kShort + std::exchange(pieces_, 0) * kTiny;
    scraps_ = is_scrap ? std::min(scraps_ + 1, kMostScraps) : 0;
    return std::max(scraps_ - kTolerated, 0) * kStep;
  }

 private:
  static constexpr std::chrono::microseconds kShort{2};
  // Functions of 350 ns already gain from a second thread.
  static constexpr std::chrono::nanoseconds kTiny{250};
  static constexpr std::chrono::microseconds kStep{6};
  static constexpr int kTolerated = 8;
  static constexpr int kMostScraps = 24;

  Clock::time_point began_;
  int pieces_ = 0;
  int scraps_ = 0;
};

}  // namespace lockstep::detail
