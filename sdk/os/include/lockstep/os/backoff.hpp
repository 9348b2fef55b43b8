// How a thread passes the time while it has nothing to do, and a lock that uses the same rule.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

namespace lockstep::os {

// Spins for about a microsecond, then offers the processor to others, and then advises sleep.
// Yielding matters where ranks outnumber cores: the thread that is awaited may need this core.
class Backoff {
 public:
  void reset() noexcept { spins_ = 0; }

  // Pauses briefly. False, without a pause, once the caller should sleep instead.
  bool spin() noexcept {
    if (spins_ < kSpins) {
      if (++spins_ == kSpins) since_ = Clock::now();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
      return true;
    }
    if (Clock::now() - since_ > kYieldFor) return false;
    sched_yield();
    return true;
  }

  // How long to sleep if nobody will ring: an eighth of the wait so far, within bounds.
  [[nodiscard]] std::chrono::nanoseconds nap() const noexcept {
    return std::clamp<std::chrono::nanoseconds>((Clock::now() - since_) / 8, kShortestNap,
                                                kLongestNap);
  }

 private:
  using Clock = std::chrono::steady_clock;

  static constexpr int kSpins = 32;
  static constexpr std::chrono::microseconds kYieldFor{200};
  static constexpr std::chrono::microseconds kShortestNap{20};
  static constexpr std::chrono::milliseconds kLongestNap{25};

  int spins_ = 0;
  Clock::time_point since_;
};

// For sections of some dozen nanoseconds, where a mutex's second atomic step would show.
class SpinLock {
 public:
  [[nodiscard]] bool try_lock() noexcept {
    return !held_.load(std::memory_order_relaxed) &&
           !held_.exchange(true, std::memory_order_acquire);
  }

  void lock() noexcept {
    for (Backoff backoff; !try_lock();) {
      if (!backoff.spin()) std::this_thread::sleep_for(backoff.nap());
    }
  }

  void unlock() noexcept { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace lockstep::os
