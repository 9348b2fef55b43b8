// Spreads the pieces of one large operation over the threads that have a permit.
#pragma once

#include <atomic>
#include <cstdint>

#include <lockstep/os/backoff.hpp>
#include <lockstep/os/doorbell.hpp>

#include "scheduler/workers.hpp"

namespace lockstep::detail {

// Thread-safe. A piece should take some microseconds, since each is handed out under a lock.
class ParallelLoops {
 public:
  // `waiters` is rung when a loop opens or ends.
  ParallelLoops(Workers& workers, os::Doorbell& waiters) : workers_(workers), waiters_(waiters) {}

  // The ABI's parallel_for.
  void run(std::uint64_t count, void (*body)(void*, std::uint64_t), void* argument) noexcept;

  [[nodiscard]] bool any() const noexcept { return open_.load() != nullptr; }

  // Runs one piece of any loop. False if there is none.
  bool help() noexcept { return any() && run_piece(nullptr); }

 private:
  struct Loop;

  bool run_piece(Loop* own) noexcept;

  Workers& workers_;
  os::Doorbell& waiters_;
  os::SpinLock lock_;
  std::atomic<Loop*> open_{nullptr};  // The loops with pieces left. Changed under lock_.
};

}  // namespace lockstep::detail
