#include "scheduler/device_queues.hpp"

#include <algorithm>
#include <utility>

namespace lockstep::detail {

Tickets DeviceQueues::dependencies_of(const Node& node) noexcept {
  Tickets after{};
  for (const Binding& binding : node.bindings) {
    const Allocation& allocation = *binding.allocation;
    for (std::size_t stream = 0; stream < kStreamCount; ++stream) {
      after[stream] = std::max(after[stream], allocation.written[stream]);
      if (changes(binding.access)) after[stream] = std::max(after[stream], allocation.read[stream]);
    }
  }
  return after;
}

DeviceQueues::~DeviceQueues() {
  if (device_.abandoned()) return;
  for (lks_event* event : spare_events_) device_.backend().event_destroy(event);
}

void DeviceQueues::begin(const Node& node) {
  const Tickets after = dependencies_of(node);
  std::array<lks_event*, kStreamCount> events{};
  {
    const std::scoped_lock lock(mutex_);
    if (device_.abandoned()) std::rethrow_exception(device_.loss());
    for (std::size_t stream = 0; stream < kStreamCount; ++stream) {
      const Queue& other = queues_[stream];
      if (&other == &queue(node.lane) || after[stream] <= other.completed) continue;
      events[stream] = other.submissions[after[stream] - other.completed - 1].event;
    }
    queue(node.lane).awaited = events;
  }
  // Outside the lock, because a stream whose queue is full blocks.
  for (lks_event* event : events) {
    if (event != nullptr)
      call("cannot order two streams", device_.backend().stream_wait, device_.stream(node.lane),
           event);
  }
}

bool DeviceQueues::has_passed(const Tickets& tickets) const noexcept {
  return std::ranges::equal(tickets, queues_, [](std::uint64_t ticket, const Queue& queue) {
    return ticket <= queue.completed;
  });
}

bool DeviceQueues::inputs_settled(const Node& node) const noexcept {
  return std::ranges::all_of(node.bindings, [this](const Binding& binding) {
    return binding.access == Access::write || binding.access == Access::order ||
           has_passed(binding.allocation->written);
  });
}

lks_event* DeviceQueues::record_event(Lane lane) {
  lks_event* event = nullptr;
  {
    const std::scoped_lock lock(mutex_);
    if (device_.abandoned()) return nullptr;
    queue(lane).awaited = {};
    const auto is_unawaited = [this](lks_event* spare) {
      return std::ranges::none_of(queues_, [&](const Queue& other) {
        return std::ranges::count(other.awaited, spare) > 0;
      });
    };
    if (const auto spare = std::ranges::find_if(spare_events_, is_unawaited);
        spare != spare_events_.end()) {
      event = std::exchange(*spare, spare_events_.back());
      spare_events_.pop_back();
    }
  }
  if (event == nullptr)
    call("cannot create an event", device_.backend().event_create, device_.handle(), &event);
  call("cannot record an event", device_.backend().stream_record, device_.stream(lane), event);
  return event;
}

DeviceQueues::Submission& DeviceQueues::end(Node& node) noexcept {
  lks_event* event = nullptr;
  try {
    event = record_event(node.lane);
  } catch (...) {
    device_.abandon(
        std::current_exception());  // Without an event, nobody can tell when the work has ended.
  }
  const std::scoped_lock lock(mutex_);
  Queue& own = queue(node.lane);
  Submission& submission = own.submissions.emplace_back(&node, event, dependencies_of(node));
  ++in_flight_;
  const auto stream = static_cast<std::size_t>(node.lane);
  const std::uint64_t ticket = own.completed + own.submissions.size();
  for (const Binding& binding : node.bindings) {
    Allocation& allocation = *binding.allocation;
    if (changes(binding.access)) allocation.written = allocation.read = {};
    (changes(binding.access) ? allocation.written : allocation.read)[stream] = ticket;
  }
  return submission;
}

void DeviceQueues::release(Submission& submission) noexcept { submission.released = true; }

std::optional<DeviceQueues::Completion> DeviceQueues::next_completion() noexcept {
  for (Queue& own : queues_) {
    std::unique_lock lock(mutex_);
    if (own.submissions.empty()) continue;
    const Submission& submission = own.submissions.front();
    if (!submission.released || !has_passed(submission.after)) continue;
    if (device_.abandoned()) return Completion{submission.node, device_.loss()};
    lock.unlock();
    try {
      int32_t complete = 0;
      call("", device_.backend().event_query, submission.event, &complete);
      if (complete != 0) return Completion{submission.node, nullptr};
    } catch (const Error& error) {
      if (error.code() == ErrorCode::device_lost) device_.abandon(std::current_exception());
      return Completion{submission.node, std::current_exception()};
    }
  }
  return std::nullopt;
}

void DeviceQueues::retire(Lane lane) noexcept {
  const std::scoped_lock lock(mutex_);
  Queue& own = queue(lane);
  if (lks_event* event = own.submissions.front().event) spare_events_.push_back(event);
  own.submissions.pop_front();
  ++own.completed;
  --in_flight_;
}

}  // namespace lockstep::detail
