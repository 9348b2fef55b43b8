// Keeps the number of computing threads at `threads`, and starts workers when there is work.
//
// Protocol. A thread computes only while it has one of `threads` permits. Workers may take all but
// the last permit, which is kept for a waiter: a user's thread that helps while it waits. That
// saves a hand-over between threads for each wait. The last permit opens to a standby worker when
// the waiter sleeps, cannot use it, or has been away for a while, and closes when a waiter returns.
//
// No work is stranded: whoever adds work calls wake_worker() afterwards, whoever gives up a permit
// looks for work afterwards, and all these steps are sequentially consistent.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "scheduler/arena.hpp"

namespace lockstep::detail {

class WorkSource {
 public:
  [[nodiscard]] virtual bool has_work() noexcept = 0;

  // Runs some of it, and returns how many pieces. `cursor` belongs to the calling worker.
  virtual int work(std::size_t& cursor) noexcept = 0;

  // A permit has become free.
  virtual void permit_freed() noexcept = 0;

 protected:
  ~WorkSource() = default;
};

class Workers {
 public:
  // `threads` may later be changed, up to most_threads.
  Workers(int threads, int most_threads) : threads_(threads), arena_(std::in_place, most_threads) {}

  // No worker is woken before this.
  void start(WorkSource& source) noexcept {
    source_ = &source;
    stopping_ = false;
  }

  [[nodiscard]] int threads() const noexcept { return threads_; }
  void set_threads(int threads) noexcept { threads_ = threads; }

  // Starts a worker, unless one is looking for work already or no permit is open to it.
  void wake_worker() noexcept;

  // Whether a worker should give its permit back.
  [[nodiscard]] bool is_oversubscribed() const noexcept {
    return permits_.load().workers > worker_limit();
  }
  [[nodiscard]] bool any() const noexcept { return permits_.load().workers > 0; }

  [[nodiscard]] bool standby() const noexcept { return standby_; }
  void open_standby() noexcept;
  void close_standby() noexcept;

  // For waiters.
  [[nodiscard]] bool has_free_permit() const noexcept { return is_free(permits_.load()); }
  [[nodiscard]] bool acquire_permit() noexcept;
  void release_permit() noexcept;

  // No worker starts after this. Once has_stopped(), none touches this object again.
  void stop() noexcept { stopping_ = true; }
  [[nodiscard]] bool has_stopped() const noexcept { return alive_ == 0; }
  void release_threads() noexcept { arena_.reset(); }

 private:
  struct alignas(4) Permits {
    std::int16_t workers = 0;
    std::int16_t waiters = 0;
  };

  [[nodiscard]] int worker_limit() const noexcept {
    return stopping_ ? 0 : threads_ - (standby_ ? 0 : 1);
  }
  [[nodiscard]] bool is_free(Permits permits) const noexcept {
    return permits.workers + permits.waiters < threads_;
  }

  // Adds to the permits if the condition holds for them.
  template <class Condition>
  bool change_permits(int workers, int waiters, const Condition& condition) noexcept;

  void serve() noexcept;
  void offer_permit() noexcept;

  WorkSource* source_ = nullptr;
  std::atomic<int> threads_;
  std::atomic<bool> standby_{true};
  std::atomic<bool> stopping_{true};
  std::atomic<Permits> permits_{Permits{}};
  std::atomic<int> alive_{0};  // Arena tasks, and calls that may be about to enqueue one.
  std::optional<Arena> arena_;
  alignas(64) std::atomic<int> searching_{0};  // Workers with a permit and nothing to do.
};

}  // namespace lockstep::detail
