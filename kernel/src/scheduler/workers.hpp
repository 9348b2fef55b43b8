// Keeps the number of computing threads at `threads`, and starts workers when there is work.
//
// Protocol. A thread computes only while it has one of `threads` seats. Workers may take all but
// the last seat, which is kept for a visitor: a user's thread that helps while it waits. That saves
// a hand-over between threads for each wait. The last seat opens to a standby worker when the
// visitor sleeps, cannot use it, or has been away for a while, and closes when a visitor returns.
//
// No work is stranded: whoever adds work calls recruit() afterwards, whoever gives up a seat looks
// for work afterwards, and all these steps are sequentially consistent.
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

  // A seat has become free.
  virtual void seat_freed() noexcept = 0;

 protected:
  ~WorkSource() = default;
};

class Workers {
 public:
  // `threads` may later be changed, up to most_threads.
  Workers(int threads, int most_threads) : threads_(threads), arena_(std::in_place, most_threads) {}

  // No worker is recruited before this.
  void start(WorkSource& source) noexcept {
    source_ = &source;
    stopping_ = false;
  }

  [[nodiscard]] int threads() const noexcept { return threads_; }
  void set_threads(int threads) noexcept { threads_ = threads; }

  // Starts a worker, unless one is looking for work already or no seat is open to it.
  void recruit() noexcept;

  // Whether a worker should give its seat back.
  [[nodiscard]] bool overstaffed() const noexcept { return seats_.load().workers > worker_limit(); }
  [[nodiscard]] bool any() const noexcept { return seats_.load().workers > 0; }

  [[nodiscard]] bool standby() const noexcept { return standby_; }
  void open_standby() noexcept;
  void close_standby() noexcept;

  // For visitors.
  [[nodiscard]] bool has_free_seat() const noexcept { return is_free(seats_.load()); }
  [[nodiscard]] bool take_seat() noexcept;
  void leave_seat() noexcept;

  // No worker starts after this. Once has_stopped(), none touches this object again.
  void stop() noexcept { stopping_ = true; }
  [[nodiscard]] bool has_stopped() const noexcept { return alive_ == 0; }
  void release_threads() noexcept { arena_.reset(); }

 private:
  struct alignas(4) Seats {
    std::int16_t workers = 0;
    std::int16_t visitors = 0;
  };

  [[nodiscard]] int worker_limit() const noexcept {
    return stopping_ ? 0 : threads_ - (standby_ ? 0 : 1);
  }
  [[nodiscard]] bool is_free(Seats seats) const noexcept {
    return seats.workers + seats.visitors < threads_;
  }

  // Adds to the seats if the condition holds for them.
  template <class Condition>
  bool change_seats(int workers, int visitors, const Condition& condition) noexcept;

  void serve() noexcept;
  void offer_seat() noexcept;

  WorkSource* source_ = nullptr;
  std::atomic<int> threads_;
  std::atomic<bool> standby_{true};
  std::atomic<bool> stopping_{true};
  std::atomic<Seats> seats_{Seats{}};
  std::atomic<int> alive_{0};  // Arena tasks, and calls that may be about to enqueue one.
  std::optional<Arena> arena_;
  alignas(64) std::atomic<int> searching_{0};  // Workers with a seat and nothing to do.
};

}  // namespace lockstep::detail
