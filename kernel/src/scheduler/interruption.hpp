// Lets the program that has loaded the kernel, such as an interpreter, break into a wait.
#pragma once

#include <atomic>
#include <chrono>

#include <lockstep/detail/backend.hpp>

#include "graph/node.hpp"

namespace lockstep::detail {

inline constexpr std::chrono::milliseconds kInterruptionPeriod{50};

inline std::atomic<Interruption> interruption{nullptr};

// True once in each period, for each thread.
[[nodiscard]] inline bool is_interruption_due() noexcept {
  thread_local Clock::time_point next;
  const auto now = Clock::now();
  if (now < next) return false;
  next = now + kInterruptionPeriod;
  return true;
}

}  // namespace lockstep::detail
