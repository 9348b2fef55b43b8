#include "scheduler/scheduler.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>
#include <thread>

#include <lockstep/os/backoff.hpp>
#include <lockstep/os/float_mode.hpp>

#include "errors/forking.hpp"
#include "memory/internals.hpp"
#include "scheduler/service_delay.hpp"
#include "scheduler/waiter.hpp"
#include "trace/tracer.hpp"

namespace lockstep::detail {
namespace {

// How long the service thread leaves the polling to a waiter before it looks whether that still
// polls. That is longer than the longest nap.
constexpr std::chrono::milliseconds kPollCheckPeriod{30};

// How many successors a worker runs in a row before it looks at older work.
constexpr int kLongestRun = 256;

thread_local void (*submit_held_back)() = nullptr;

void check_outside(std::string_view action) {
  check_not_forked();
  if (submit_held_back != nullptr) std::exchange(submit_held_back, nullptr)();
  if (!InsideInstruction::now()) return;
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format("cannot {} inside an instruction. Declare the buffers that it uses instead.",
                  action));
}

bool is_small(const Node& node) {
  return std::ranges::all_of(node.bindings, [](const Binding& each) { return each.size <= 4096; });
}

}  // namespace

void hold_back(void (*submit_them)()) noexcept { submit_held_back = submit_them; }

Scheduler::Scheduler(ThreadPool& pool, Device& device, MemoryPool& memory,
                     std::size_t held_bytes_limit, Tracer* tracer)
    : workers_(pool.workers),
      loops_(pool.loops),
      waiters_(pool.waiters),
      device_(device),
      memory_(memory),
      held_bytes_limit_(held_bytes_limit),
      window_(tracer),
      executor_(device, window_, workers_, waiters_, poller_) {
  workers_.start(*this);
  service_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "lockstep");
    serve();
  });
}

Node& Scheduler::enter(const Instruction& instruction, bool asynchronous) {
  while (true) {
    if (Node* node = window_.enter(instruction, asynchronous)) return *node;
    Waiter waiter(*this);
    waiter.until_or_interrupted([this] { return window_.has_room(); });
    waiter.let_drain();
  }
}

std::unique_lock<std::recursive_mutex> Scheduler::take_turn() {
  check_outside("submit");
  return std::unique_lock(turn_);
}

void Scheduler::submit(const Instruction& instruction) {
  check_outside("submit");
  const auto within_bytes = [this] { return memory_.held_bytes() <= held_bytes_limit_; };
  if (!within_bytes()) Waiter(*this).until_or_interrupted(within_bytes);

  std::unique_lock turn(turn_, std::defer_lock);
  if (stopped_ || !device_.host_addressable()) turn.lock();
  Node& node = enter(instruction, !instruction.on_host && device_.asynchronous());
  if (node.blockers.fetch_sub(1) == 1) {
    // Issuing to a device takes less time than handing the node to another thread would.
    const bool issue = node.asynchronous && node.lane != Lane::communication;
    // So does posting a few bytes, which then travel while this thread goes on.
    const bool start = node.lane == Lane::communication && (node.asynchronous || is_small(node));
    if (Node* ready = issue ? executor_.run(node) : &node) executor_.publish(*ready);
    if (start) {
      const os::DefaultFloatMode mode;
      executor_.poll();
    }
  }
  // Read again: a stop that came meanwhile may have missed this node.
  if (stopped_) drain(false);
}

// The waits that follow this cannot be given up, since other threads refer to their stack.
void Scheduler::wait_while_interruptible(const Buffer& buffer, bool selective) {
  if (interruption.load(std::memory_order_relaxed) == nullptr) return;
  SlotMask needed;
  const NodeId writer = window_.pending_writer(*Internals::allocation(buffer), needed);
  if (writer == 0) return;
  (selective ? Waiter(*this, needed, writer + 1) : Waiter(*this)).until_or_interrupted([&] {
    return window_.has_finished(writer);
  });
}

void Scheduler::await(const Instruction& instruction) {
  check_outside("wait");
  for (const Use& use : instruction.uses) wait_while_interruptible(*use.buffer, true);
  Node& node = enter(instruction, false);
  // The submitter's own blocker stays, so no other thread ever takes this node.
  const auto due = [&node] { return node.blockers.load() == 1; };
  if (!due()) Waiter(*this, window_.ancestors(node), node.id).until(due);
  if (const FailurePtr failure = executor_.run_awaited(node)) failure->raise();
}

void Scheduler::wait(const Buffer& buffer, bool selective) {
  check_outside("wait");
  wait_while_interruptible(buffer, selective);
  Watch watch{{},
              {Internals::allocation(buffer),
               {nullptr, buffer.offset()},
               nullptr,
               buffer.size(),
               Access::read}};
  SlotMask needed;
  if (const NodeId writer = window_.attach(watch, selective ? &needed : nullptr)) {
    const auto is_over = [&] { return window_.has_finished(writer); };
    (selective ? Waiter(*this, needed, writer + 1) : Waiter(*this)).until(is_over);
  }
  if (const FailurePtr dropped = executor_.dropped()) dropped->raise();
  if (watch.failure) watch.failure->raise();
}

void Scheduler::drain(bool is_interruptible) {
  check_outside("wait");
  const NodeId horizon = window_.horizon();
  const auto done = [&] { return window_.is_finished_below(horizon); };
  if (done()) return;
  Waiter waiter(*this, kAllSlots, horizon);
  // Checking takes the window's lock, so it is done once for each batch.
  const auto is_done_after_batch = [&] {
    waiter.linger();
    return done();
  };
  is_interruptible ? waiter.until_or_interrupted(is_done_after_batch)
                   : waiter.until(is_done_after_batch);
}

void Scheduler::help_until(const std::function<bool()>& condition) {
  check_outside("wait");
  Waiter(*this).until_or_interrupted(condition);
}

bool Scheduler::has_work() noexcept { return executor_.ready().any() || loops_.any(); }

int Scheduler::work(std::size_t& cursor) noexcept {
  const auto slot = executor_.ready().take(cursor);
  if (!slot) return help_loop() ? 1 : 0;
  cursor = (*slot + 1) % kSlots;
  if (has_work()) workers_.wake_worker();
  Node* node = &window_.at(*slot);
  int count = 0;
  while (node != nullptr && count < kLongestRun) {
    node = executor_.run(*node);
    ++count;
    if (workers_.is_oversubscribed()) break;
  }
  if (node != nullptr) {
    executor_.publish(*node);
    waiters_.ring();
  }
  return count;
}

bool Scheduler::help_loop() noexcept {
  Tracer* tracer = window_.tracer();
  if (tracer == nullptr) return loops_.help();
  const auto start = Clock::now();
  const bool has_helped = loops_.help();
  if (has_helped) tracer->note_help(start);
  return has_helped;
}

void Scheduler::serve() noexcept {
  std::uint32_t seen = 0;  // The waits that had ended when this thread last held back.
  std::uint32_t polls_seen = 0;
  const os::DefaultFloatMode mode;
  os::Backoff backoff;
  ServiceDelay delay;
  while (!stopped_) {
    const std::uint32_t ended = waits_ended_;
    const auto unchanged = [&] { return !stopped_ && waits_ended_ == ended; };
    const bool attended = waits_begun_ != ended;
    if (ended != seen && (attended || !workers_.standby())) {
      seen = ended;
      const auto ticket = stopper_.ticket();
      if (!stopped_) stopper_.sleep(ticket, delay.next());
      continue;
    }
    delay.reset();
    if (!attended) workers_.open_standby();
    // A waiter that is deep in one long instruction does not poll.
    const std::uint32_t polls = waiters_polls_.load(std::memory_order_relaxed);
    const bool covered = std::exchange(polls_seen, polls) != polls && attended;
    if (covered || !executor_.needs_polling()) {
      const auto ticket = poller_.ticket();
      if (unchanged() && covered) poller_.sleep(ticket, kPollCheckPeriod);
      if (unchanged() && !covered && !executor_.needs_polling()) poller_.sleep(ticket);
      // A wake-up during a wait is for work that the waiter polls itself.
      if (attended) seen = ended - 1;
      backoff.reset();
    } else if (executor_.poll()) {
      backoff.reset();
    } else if (!backoff.spin() && !executor_.idle(backoff.nap())) {
      poller_.sleep(poller_.ticket(), backoff.nap());
    }
  }
}

void Scheduler::stop_threads() noexcept {
  stopped_ = true;
  workers_.stop();
  stopper_.ring();
  poller_.ring();
  waiters_.ring();
}

void Scheduler::stop() {
  drain(false);
  stop_threads();
  drain(false);  // What other threads have submitted meanwhile.
  service_.join();
  for (os::Backoff backoff; !workers_.has_stopped();) {
    if (!backoff.spin()) std::this_thread::sleep_for(backoff.nap());
  }
  workers_.release_threads();
}

bool Scheduler::abandon(std::chrono::nanoseconds patience) noexcept {
  stop_threads();
  if (InsideInstruction::now()) {  // This thread may be a worker, or the service thread itself.
    service_.detach();
    return false;
  }
  service_.join();
  const auto deadline = Clock::now() + patience;
  const NodeId horizon = window_.horizon();
  for (os::Backoff backoff; !window_.is_finished_below(horizon) || !workers_.has_stopped();) {
    // Skipping an instruction computes nothing, so it needs no permit.
    std::size_t cursor = 0;
    if (executor_.poll() || work(cursor) > 0 || backoff.spin()) continue;
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(backoff.nap());
  }
  workers_.release_threads();
  executor_.stop_dropping();
  return true;
}

}  // namespace lockstep::detail
