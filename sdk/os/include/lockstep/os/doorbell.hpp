// Lets threads or processes sleep until a condition may have changed.
//
// Protocol. A sleeper takes a ticket, checks its condition, and only then sleeps on the ticket. A
// waker changes the condition and then rings. Both the change and the check must be sequentially
// consistent: then either the sleeper sees the change, or the waker sees the ticket. The word's low
// bit says that a ticket is out, so that ringing costs one load while nobody sleeps.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

namespace lockstep::os {

// Works in memory that processes share, where zeroed bytes are a valid doorbell.
class Doorbell {
 public:
  [[nodiscard]] std::uint32_t ticket() noexcept { return word_.fetch_or(1U) | 1U; }

  // Both may return early.
  void sleep(std::uint32_t ticket) noexcept { futex(FUTEX_WAIT, ticket, nullptr); }
  void sleep(std::uint32_t ticket, std::chrono::nanoseconds limit) noexcept {
    const timespec time{limit.count() / std::nano::den, limit.count() % std::nano::den};
    futex(FUTEX_WAIT, ticket, &time);
  }

  void ring() noexcept {
    std::uint32_t word = word_.load();
    if ((word & 1U) != 0 && word_.compare_exchange_strong(word, word + 1)) {
      futex(FUTEX_WAKE, INT_MAX, nullptr);
    }
  }

 private:
  void futex(int operation, std::uint32_t value, const timespec* time) noexcept {
    syscall(SYS_futex, &word_, operation, value, time, nullptr, 0);
  }

  std::atomic<std::uint32_t> word_{0};
};

}  // namespace lockstep::os
