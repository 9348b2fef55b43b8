// A user's thread that waits inside the scheduler, and helps meanwhile.
#pragma once

#include <bit>
#include <chrono>
#include <limits>
#include <utility>

#include <lockstep/os/backoff.hpp>
#include <lockstep/os/float_mode.hpp>

#include "scheduler/interruption.hpp"
#include "scheduler/scheduler.hpp"

namespace lockstep::detail {

class Scheduler::Waiter {
 public:
  // Computes only the nodes in `wanted` whose numbers are below the horizon. A thread that awaits
  // one result must not pick up an unrelated instruction, which might take long or never end.
  explicit Waiter(Scheduler& scheduler, const SlotMask& wanted = kAllSlots,
                  NodeId horizon = std::numeric_limits<NodeId>::max())
      : scheduler_(scheduler),
        wanted_(wanted),
        horizon_(horizon),
        cursor_(scheduler.waiters_cursor_.load(std::memory_order_relaxed)) {
    arrive();
  }

  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

  ~Waiter() {
    if (next_ != nullptr) cursor_ = slot_of(next_->id);
    scheduler_.waiters_cursor_.store(cursor_, std::memory_order_relaxed);
    put_back();
    // A thread that keeps coming back for single results would starve all other work.
    const bool selective = horizon_ != std::numeric_limits<NodeId>::max();
    if (selective && scheduler_.has_work()) scheduler_.workers_.open_standby();
    depart();
  }

  template <class Condition>
  void until(const Condition& done) {
    for (os::Backoff backoff; !done();) pass_time(done, backoff);
  }

  // The same for a caller that holds nothing of the scheduler's, so that an interruption may throw,
  // and may itself submit and wait.
  template <class Condition>
  void until_or_interrupted(const Condition& done) {
    const Interruption check = interruption.load(std::memory_order_relaxed);
    if (check == nullptr) return until(done);
    is_interruptible_ = true;
    for (os::Backoff backoff; !done(); pass_time(done, backoff)) {
      if (!is_interruption_due()) continue;
      put_back();
      release_permit();
      check();
    }
  }

  // Goes on helping for a moment, or until nothing is left to help with.
  void linger() {
    const auto start = Clock::now();
    for (std::size_t count = 1; count <= kSlots / 4 && help(); ++count) {
      if (std::has_single_bit(count) && Clock::now() - start > kMoment) return;
    }
  }

  // Lets a full window empty for a moment. Refilling it node by node would take the cache lines
  // from under the workers at each one.
  void let_drain() {
    const auto start = Clock::now();
    linger();
    for (os::Backoff backoff; Clock::now() - start < kMoment && backoff.spin();) {
      if (could_compute()) linger();
    }
  }

 private:
  static constexpr std::chrono::microseconds kMoment{20};

  template <class Condition>
  void pass_time(const Condition& done, os::Backoff& backoff) {
    if (help()) {
      backoff.reset();
    } else if (!backoff.spin()) {
      sleep(done, backoff.nap());
    }
  }

  [[nodiscard]] bool could_compute() const {
    return next_ != nullptr || scheduler_.executor_.ready().any(wanted_) || scheduler_.loops_.any();
  }

  // False if there was nothing to do.
  bool help() {
    auto& polls = scheduler_.waiters_polls_;
    polls.store(polls.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    const bool polled = scheduler_.executor_.poll();
    if (could_compute()) {
      has_permit_ = has_permit_ || scheduler_.workers_.acquire_permit();
      if (has_permit_) return compute() || polled;
    } else if (scheduler_.has_work() && !could_compute()) {
      step_aside();
    }
    return polled;
  }

  bool compute() {
    Node* node = std::exchange(next_, nullptr);
    if (node == nullptr) {
      const auto slot = scheduler_.executor_.ready().take(cursor_, wanted_);
      if (!slot) return scheduler_.help_loop();
      cursor_ = *slot;
      node = &scheduler_.window_.at(*slot);
      if (scheduler_.has_work()) scheduler_.workers_.wake_worker();
    }
    if (node->id < horizon_ &&
        (!is_interruptible_ || scheduler_.stopped_ || !node->task->needs_worker())) {
      next_ = scheduler_.executor_.run(*node);
      if (next_ != nullptr && !wanted_.contains(slot_of(next_->id))) put_back();
    } else {  // It is for a worker, or another submitter has reused the slot.
      wanted_.erase(slot_of(node->id));
      next_ = node;
      put_back();
    }
    return true;
  }

  void put_back() {
    if (next_ == nullptr) return;
    scheduler_.executor_.publish(*std::exchange(next_, nullptr));
    scheduler_.waiters_.ring();
  }

  void release_permit() {
    if (std::exchange(has_permit_, false)) scheduler_.workers_.release_permit();
  }

  void step_aside() {
    release_permit();
    scheduler_.workers_.open_standby();
  }

  template <class Condition>
  void sleep(const Condition& done, std::chrono::nanoseconds nap) {
    Executor& executor = scheduler_.executor_;
    Workers& workers = scheduler_.workers_;
    // With no worker running, only a peer can end the wait, and the plugin knows when it has acted.
    if (!workers.any() && !could_compute()) {
      release_permit();
      if (executor.idle(nap)) return;
    }
    // A waiter that lacks only a permit keeps its claim on the last one.
    const bool lacks_permit = could_compute();
    if (!lacks_permit) step_aside();
    const bool polls = executor.needs_polling() && (lacks_permit || !workers.any());
    if (!polls) depart();
    const auto ticket = scheduler_.waiters_.ticket();
    if (!done() && !(could_compute() && workers.has_free_permit())) {
      if (polls || scheduler_.stopped_) {
        scheduler_.waiters_.sleep(ticket, nap);
      } else if (is_interruptible_) {
        scheduler_.waiters_.sleep(ticket, kInterruptionPeriod);
      } else {
        scheduler_.waiters_.sleep(ticket);
      }
    }
    if (!polls) ++scheduler_.waits_begun_;
  }

  void arrive() {
    ++scheduler_.waits_begun_;
    scheduler_.workers_.close_standby();
  }

  void depart() {
    release_permit();
    ++scheduler_.waits_ended_;
    scheduler_.poller_.ring();
  }

  const os::DefaultFloatMode mode_;
  Scheduler& scheduler_;
  SlotMask wanted_;
  const NodeId horizon_;
  std::size_t cursor_;
  Node* next_ = nullptr;  // Ready, and known to no other thread. Only ever held with a permit.
  bool has_permit_ = false;
  bool is_interruptible_ = false;
};

}  // namespace lockstep::detail
