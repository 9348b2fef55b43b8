// The instructions that are in flight on an asynchronous device's streams.
//
// Each gets a ticket, its number on its stream, and an event after it. An allocation remembers the
// tickets of its last uses, so that a later use on another stream can wait for them on the device.
// Instructions are reported complete in dependency order, whatever order their events are seen in:
// that lets a failure that shows only late still reach every dependant.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <vector>

#include "graph/node.hpp"
#include "plugins/device.hpp"

namespace lockstep::detail {

class DeviceQueues {
 public:
  explicit DeviceQueues(Device& device) : device_(device) {}
  DeviceQueues(const DeviceQueues&) = delete;
  DeviceQueues& operator=(const DeviceQueues&) = delete;
  ~DeviceQueues();

  // Held around begin, the node's own calls on its stream, and end.
  [[nodiscard]] std::mutex& stream_lock(Lane lane) { return queue(lane).stream_lock; }

  // Makes the node's stream wait for what the node depends on. Throws if the device is unusable.
  void begin(const Node& node);

  // What a node that is not yet in flight follows, and whether all that has completed.
  [[nodiscard]] static Tickets dependencies_of(const Node& node) noexcept;
  [[nodiscard]] bool has_passed(const Tickets& tickets) const noexcept;

  // Whether the writers of all that the node reads have completed, so that their marks are final.
  [[nodiscard]] bool inputs_settled(const Node& node) const noexcept;

  // Puts the node in flight, even if it has failed: its successors rely on its waits. It cannot
  // complete until it is released, which leaves the caller time to finish with it.
  struct Submission;
  [[nodiscard]] Submission& end(Node& node) noexcept;
  static void release(Submission& submission) noexcept;

  [[nodiscard]] bool any() const noexcept { return in_flight_ > 0; }

  // A node whose work on the device has ended, and the error if it has failed there. One thread at
  // a time, which must call retire() once it has set the node's marks.
  struct Completion {
    Node* node;
    std::exception_ptr error;
  };
  [[nodiscard]] std::optional<Completion> next_completion() noexcept;
  void retire(Lane lane) noexcept;

  struct Submission {
    Node* const node;
    lks_event* event;  // Null if none could be recorded.
    const Tickets after;
    std::atomic<bool> released{false};
  };

 private:
  struct Queue {
    std::mutex stream_lock;
    std::deque<Submission> submissions;  // Guarded by mutex_. The first has ticket completed + 1.
    std::array<lks_event*, kStreamCount> awaited{};  // Likewise. Not to be recorded again for now.
    std::atomic<std::uint64_t> completed{0};
  };

  [[nodiscard]] Queue& queue(Lane lane) { return queues_[static_cast<std::size_t>(lane)]; }
  [[nodiscard]] lks_event* record_event(Lane lane);

  Device& device_;
  std::array<Queue, kStreamCount> queues_;
  std::atomic<int> in_flight_{0};

  std::mutex mutex_;                      // Never held across a call that may block.
  std::vector<lks_event*> spare_events_;  // Guarded by mutex_.
};

}  // namespace lockstep::detail
