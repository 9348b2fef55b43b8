// Decides which thread runs what: workers, waiters, and the service thread.
//
// A waiter is a user's thread that waits inside the scheduler. It polls, and it computes what it
// waits for. The service thread stands in when there is no waiter: it polls, and it opens the last
// permit to a standby worker. It holds back for a moment after each wait, since in a busy job the
// next one comes at once, and a hand-over between threads would cost more than the delay.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include <lockstep/detail/task.hpp>
#include <lockstep/os/doorbell.hpp>

#include "memory/memory_pool.hpp"
#include "plugins/device.hpp"
#include "scheduler/executor.hpp"
#include "scheduler/thread_pool.hpp"
#include "scheduler/window.hpp"
#include "scheduler/workers.hpp"

namespace lockstep::detail {

// Thread-safe. Every call that may wait throws if it comes from inside an instruction.
class Scheduler final : WorkSource {
 public:
  // It must be stopped or abandoned before it is destroyed.
  Scheduler(ThreadPool& pool, Device& device, MemoryPool& memory, std::size_t held_bytes_limit,
            Tracer* tracer);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() = default;

  void submit(const Instruction& instruction);

  // On a device that the host cannot address, keeps other threads from submitting meanwhile.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> take_turn();

  // Runs a host instruction on this thread once it is due, and throws if what it reads has failed.
  // Meanwhile the thread computes only what that instruction needs.
  void await(const Instruction& instruction);

  // As await, for an instruction that reads the buffer and does nothing. Unless `selective`, the
  // thread helps with any work meanwhile.
  void wait(const Buffer& buffer, bool selective);

  // Waits for all that has been submitted so far.
  void drain(bool is_interruptible);

  // Helps with any instruction until the condition holds, which the waiters' doorbell must
  // announce.
  void help_until(const std::function<bool()>& condition);

  // Both stop the threads; from then on, submit runs an instruction at once. stop first finishes
  // the pending work. abandon waits only for what is running, and returns false if that has not
  // ended in time: the scheduler must then never be destroyed.
  void stop();
  [[nodiscard]] bool abandon(std::chrono::nanoseconds patience) noexcept;

  [[nodiscard]] Window& window() noexcept { return window_; }
  [[nodiscard]] Executor& executor() noexcept { return executor_; }

 private:
  class Waiter;

  [[nodiscard]] bool has_work() noexcept override;
  int work(std::size_t& cursor) noexcept override;
  void permit_freed() noexcept override { waiters_.ring(); }

  [[nodiscard]] Node& enter(const Instruction& instruction, bool asynchronous);
  void wait_while_interruptible(const Buffer& buffer, bool selective);
  bool help_loop() noexcept;
  void serve() noexcept;
  void stop_threads() noexcept;

  Workers& workers_;
  ParallelLoops& loops_;
  os::Doorbell& waiters_;
  Device& device_;
  MemoryPool& memory_;
  const std::size_t held_bytes_limit_;
  std::atomic<bool> stopped_{false};

  alignas(64) os::Doorbell poller_;  // Wakes the service thread for something to poll.
  os::Doorbell stopper_;             // Wakes it while it holds back.

  alignas(64) std::atomic<std::uint32_t> waits_begun_{0};
  std::atomic<std::uint32_t> waits_ended_{0};
  std::atomic<std::uint32_t> waiters_polls_{0};  // Only its changes matter.
  std::atomic<std::size_t> waiters_cursor_{0};

  Window window_;
  Executor executor_;

  // Submitters take turns where one instruction may become several, and after the stop, so that
  // each instruction stays on its own submitter.
  std::recursive_mutex turn_;
  std::thread service_;
};

}  // namespace lockstep::detail
