#include "scheduler/executor.hpp"

#include <mutex>
#include <utility>

#include <lockstep/os/float_mode.hpp>

#include "trace/tracer.hpp"

namespace lockstep::detail {

void Executor::publish(Node& node) noexcept {
  const std::size_t slot = slot_of(node.id);
  if (node.lane == Lane::communication) {
    ++exchange_count_;
    ready_exchanges_.insert(slot);
    poller_.ring();
  } else {
    ready_.insert(slot);
    workers_.wake_worker();
  }
}

void Executor::publish_any(Node* node) noexcept {
  if (node == nullptr) return;
  publish(*node);
  waiters_.ring();
}

Node* Executor::run(Node& node) noexcept {
  const InsideInstruction inside;
  if (node.asynchronous) return issue(node);
  node.prefetch_for_completion();
  static_cast<void>(step(node, true, nullptr));
  if (node.lane == Lane::host) os::DefaultFloatMode::restore();
  node.mark_outputs();
  return complete(node);
}

FailurePtr Executor::run_awaited(Node& node) noexcept {
  const InsideInstruction inside;
  static_cast<void>(step(node, true, nullptr));
  node.mark_outputs();
  FailurePtr failure = node.failure;
  publish_any(complete(node));
  return failure;
}

// Takes one step of the node's task, unless it must be skipped. A failure counts as done. `after`
// is given for a collective on an asynchronous device.
Progress Executor::step(Node& node, bool first, const Tickets* after) noexcept {
  if (tracer_ != nullptr && first) tracer_->note_start(node);
  try {
    FailurePtr reason = dropped();
    if (first && !reason) {
      if (node.asynchronous) queues_.begin(node);
      if (!node.asynchronous || queues_.inputs_settled(node)) reason = node.failed_input();
    }
    const bool settled = after != nullptr ? queues_.has_passed(*after) : !node.asynchronous;
    if (!reason && settled && after != nullptr) reason = node.failed_input();
    if (!reason) return node.task->step({node.bindings, device_.stream(node.lane), settled});
    fail(node, std::move(reason));
  } catch (...) {
    fail(node, failures_.record(node.name, std::current_exception()));
    if (node.asynchronous && node.failure->error.code() == ErrorCode::device_lost) {
      device_.abandon(std::current_exception());
    }
  }
  return Progress::done;
}

void Executor::fail(Node& node, FailurePtr failure) noexcept {
  node.failure = std::move(failure);
  node.task->fail(node.failure->error);
}

Node* Executor::issue(Node& node) noexcept {
  std::unique_lock lock(queues_.stream_lock(node.lane));
  static_cast<void>(step(node, true, nullptr));
  DeviceQueues::Submission& submission = queues_.end(node);
  lock.unlock();
  // The successors of a failed node stay blocked until it completes, when its marks are final.
  Node* next = node.failure ? nullptr : release(node.on_issue);
  DeviceQueues::release(submission);
  poller_.ring();
  waiters_.ring();
  return next;
}

void Executor::complete_on_device(Node& node, const std::exception_ptr& error) noexcept {
  if (!node.failure) {
    FailurePtr reason = node.failed_input();
    // An error of a node that ran on failed input says nothing new.
    if (!reason && error) reason = dropping_ ? dropped_ : failures_.record(node.name, error);
    if (reason) fail(node, std::move(reason));
  }
  node.mark_outputs();
  queues_.retire(node.lane);
  publish_any(release(node.on_issue));
  publish_any(complete(node));
}

// The task and the memory go first, so that both are gone once anybody's wait returns.
Node* Executor::complete(Node& node) noexcept {
  if (tracer_ != nullptr) tracer_->note_end(node);
  node.destroy_task();
  if (node.failure) node.failure = nullptr;
  for (const Binding& binding : node.bindings) end_use(*binding.allocation);
  Node* next = release(node.on_completion);
  window_.leave(node);
  waiters_.ring();
  return next;
}

// Keeps the earliest computing successor for the caller, whose cache has its input.
Node* Executor::release(EdgeList& successors) noexcept {
  Node* kept = nullptr;
  Edge* const edges = successors.close();
  for (Edge* edge = edges; edge != nullptr; edge = edge->next) {
    if (edge->successor == nullptr) static_cast<Watch*>(edge)->look();
  }
  for (Edge* edge = edges; edge != nullptr;) {
    Node* successor = std::exchange(edge, edge->next)->successor;
    if (successor == nullptr || successor->blockers.fetch_sub(1) != 1) continue;
    if (successor->lane != Lane::communication) std::swap(successor, kept);
    if (successor != nullptr) publish(*successor);
  }
  return kept;
}

Progress Executor::advance(Exchange& exchange) noexcept {
  Node& node = *exchange.node;
  const bool first = !std::exchange(exchange.begun, true);
  if (first && node.asynchronous) exchange.after = DeviceQueues::dependencies_of(node);
  const auto began = tracer_ != nullptr ? Clock::now() : Clock::time_point();
  Progress progress = step(node, first, node.asynchronous ? &exchange.after : nullptr);
  if (tracer_ != nullptr) tracer_->note_step(node, progress, began);
  if (!node.asynchronous) {
    if (progress != Progress::done) return progress;
    node.mark_outputs();
    publish_any(complete(node));
    return progress;
  }
  // Only the poller uses the communication stream, so it needs no stream lock.
  if (exchange.submission == nullptr && progress >= Progress::enqueued) {
    exchange.submission = &queues_.end(node);
    if (!node.failure) publish_any(release(node.on_issue));
    if (progress == Progress::enqueued) progress = Progress::moving;
  }
  if (progress == Progress::done) DeviceQueues::release(*exchange.submission);
  return progress == Progress::enqueued ? Progress::waiting : progress;
}

bool Executor::poll() noexcept {
  if (!needs_polling()) return false;
  const std::unique_lock lock(polling_, std::try_to_lock);
  if (!lock) return false;
  const InsideInstruction inside;
  while (std::cmp_less(exchanges_.size(), exchange_count_.load())) {
    const auto slot = ready_exchanges_.take(exchange_cursor_);
    if (!slot) break;
    exchange_cursor_ = *slot;
    exchanges_.emplace_back().node = &window_.at(*slot);
  }
  bool moved = false;
  for (auto exchange = exchanges_.begin(); exchange != exchanges_.end();) {
    const Progress progress = advance(*exchange);
    moved = moved || progress != Progress::waiting;
    if (progress == Progress::done) --exchange_count_;
    exchange = progress == Progress::done ? exchanges_.erase(exchange) : exchange + 1;
  }
  while (queues_.any()) {
    const auto completion = queues_.next_completion();
    if (!completion) break;
    complete_on_device(*completion->node, completion->error);
    moved = true;
  }
  if (moved) moves_.store(moves() + 1, std::memory_order_relaxed);
  return moved;
}

bool Executor::idle(std::chrono::nanoseconds limit) noexcept {
  const std::unique_lock lock(polling_, std::try_to_lock);
  if (!lock || exchanges_.empty()) return false;
  if (ready_exchanges_.any()) return true;
  const Node& oldest = *exchanges_.front().node;
  oldest.task->idle(limit);
  if (tracer_ != nullptr) tracer_->note_step(oldest, Progress::waiting, {});
  return true;
}

void Executor::drop_pending(const std::exception_ptr& error) noexcept {
  // Not in the log: whoever drops work does not need to be told so.
  dropped_ = std::make_shared<Failure>(InstructionError("pending work", error));
  dropping_ = true;
  if (device_.asynchronous()) device_.abandon(error);
}

}  // namespace lockstep::detail
