// Takes instructions from ready to complete. Which thread does so is the scheduler's business.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <vector>

#include <lockstep/os/backoff.hpp>
#include <lockstep/os/doorbell.hpp>

#include "errors/failure.hpp"
#include "plugins/device.hpp"
#include "scheduler/device_queues.hpp"
#include "scheduler/window.hpp"
#include "scheduler/workers.hpp"

namespace lockstep::detail {

// Thread-safe. There are two kinds of work. Computing needs a permit, and may take long. Polling,
// of collectives and of device events, needs none and never blocks; one thread at a time does it.
class Executor {
 public:
  // `waiters` is rung when an instruction completes, and `poller` when there is something to poll.
  Executor(Device& device, Window& window, Workers& workers, os::Doorbell& waiters,
           os::Doorbell& poller)
      : device_(device),
        window_(window),
        tracer_(window.tracer()),
        workers_(workers),
        waiters_(waiters),
        poller_(poller),
        queues_(device) {}

  // Offers a node that has no blocker left to whichever thread may take it.
  void publish(Node& node) noexcept;

  [[nodiscard]] SlotSet& ready() noexcept { return ready_; }

  // Runs or issues a node that is not on the communication lane. Returns a successor that this has
  // made ready, which the caller must run or publish, or null.
  [[nodiscard]] Node* run(Node& node) noexcept;

  // Runs a host node that its submitter awaits, and returns its failure, or null.
  [[nodiscard]] FailurePtr run_awaited(Node& node) noexcept;

  [[nodiscard]] bool needs_polling() const noexcept { return exchange_count_ > 0 || queues_.any(); }

  // True if anything has moved.
  bool poll() noexcept;
  [[nodiscard]] std::uint64_t moves() const noexcept {
    return moves_.load(std::memory_order_relaxed);
  }

  // Sleeps until polling may have news, but no longer than the limit. False, at once, if another
  // thread is polling or there is no collective to sleep on.
  [[nodiscard]] bool idle(std::chrono::nanoseconds limit) noexcept;

  // While set, nodes are skipped and fail with this error. An asynchronous device is given up.
  void drop_pending(const std::exception_ptr& error) noexcept;
  [[nodiscard]] FailurePtr dropped() const noexcept { return dropping_ ? dropped_ : nullptr; }
  void stop_dropping() noexcept { dropping_ = false; }

  [[nodiscard]] FailureLog& failures() noexcept { return failures_; }

 private:
  // A node on the communication lane that is under way.
  struct Exchange {
    Node* node = nullptr;
    DeviceQueues::Submission* submission = nullptr;
    bool begun = false;
    Tickets after{};
  };

  [[nodiscard]] Progress step(Node& node, bool first, const Tickets* after) noexcept;
  void fail(Node& node, FailurePtr failure) noexcept;
  [[nodiscard]] Progress advance(Exchange& exchange) noexcept;
  [[nodiscard]] Node* issue(Node& node) noexcept;
  void complete_on_device(Node& node, const std::exception_ptr& error) noexcept;
  [[nodiscard]] Node* complete(Node& node) noexcept;
  [[nodiscard]] Node* release(EdgeList& successors) noexcept;
  void publish_any(Node* node) noexcept;

  Device& device_;
  Window& window_;
  Tracer* const tracer_;
  Workers& workers_;
  os::Doorbell& waiters_;
  os::Doorbell& poller_;
  FailureLog failures_;
  DeviceQueues queues_;
  FailurePtr dropped_;  // Set before dropping_, and then fixed.
  std::atomic<bool> dropping_{false};
  std::atomic<int> exchange_count_{0};  // Ready or under way.

  SlotSet ready_;
  SlotSet ready_exchanges_;

  os::SpinLock polling_;
  std::vector<Exchange> exchanges_;  // Guarded by polling_, like the next.
  std::size_t exchange_cursor_ = 0;
  std::atomic<std::uint64_t> moves_{0};  // Written only with polling_.
};

}  // namespace lockstep::detail
