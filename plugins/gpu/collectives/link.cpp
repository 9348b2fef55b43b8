#include "collectives/link.hpp"

#include <fmt/core.h>

#include <cstdlib>
#include <thread>

namespace lockstep::gpu {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr milliseconds kTick{50};
constexpr seconds kPatience{5};  // For an abort or a release.

template <class Condition>
void poll_until(Clock::duration limit, const Condition& condition) {
  const auto deadline = Clock::now() + limit;
  while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(milliseconds(1));
}

// A process that exits after a failure must not unload the runtime in the middle of an abort.
std::atomic<int> failed_links{0};

void await_aborts() {
  poll_until(kPatience, [] { return failed_links == 0; });
}

}  // namespace

Link::Link(const Device& device, const nccl::Api& api, const lks_group& group)
    : api_(api),
      context_(device.context()),
      abort_deadline_(device.abort_deadline()),
      timeout_(group.timeout_seconds),
      open_(1) {}

std::shared_ptr<Link> Link::open(const Device& device, const nccl::Api& api,
                                 const lks_group& group) {
  auto link = std::make_shared<Link>(device, api, group);
  std::thread([link] { link->watch(); }).detach();
  try {
    const plugin::Store store(group.store);
    nccl::Id id{};
    if (group.rank == 0) {
      link->call([&](const nccl::Api&, nccl::Comm) { return api.get_unique_id(&id); });
      store.put("nccl/id", {id.bytes.data(), id.bytes.size()});
    }
    store.get(0, "nccl/id").copy(id.bytes.data(), id.bytes.size());
    nccl::Config config;
    link->call([&](const nccl::Api&, nccl::Comm) {
      return api.init(&link->comm_, group.size, id, group.rank, &config);
    });
    while (!link->is_ready()) std::this_thread::sleep_for(milliseconds(1));
  } catch (...) {
    link->fail({LKS_ABORTED, "the ranks could not connect"});
    link->close();
    throw;
  }
  link->end();
  // Only now, so that it runs before the exit handlers that NCCL has registered.
  [[maybe_unused]] static const int kRegistered = std::atexit(await_aborts);
  return link;
}

void Link::accept(nccl::Result result) {
  in_progress_ = result == nccl::kInProgress;
  if (result == nccl::kSuccess || in_progress_) return;
  const std::string_view detail = api_.get_last_error(comm_);
  fail({LKS_FAILED, fmt::format("{} reports: {}{}{}", vendor::kNccl, api_.get_error_string(result),
                                detail.empty() ? "" : ". ", detail)});
}

nccl::Result Link::state() const {
  nccl::Result state = nccl::kSuccess;
  const nccl::Result result = api_.get_async_error(comm_, &state);
  return result != nccl::kSuccess ? result : state;
}

void Link::call(const Function& function) {
  const std::scoped_lock lock(calling_);
  check();
  const Scope scope(context_);
  accept(function(api_, comm_));
  check();
}

bool Link::is_ready() {
  const std::scoped_lock lock(calling_);
  check();
  if (in_progress_) accept(state());
  check();
  return !in_progress_;
}

void Link::check() {
  const std::scoped_lock lock(mutex_);
  if (failure_) throw plugin::Error(failure_->code, failure_->what());
}

void Link::begin(const plugin::Call& call) {
  const std::scoped_lock lock(mutex_);
  open_.emplace_back(call);
}

void Link::end() noexcept {
  const std::scoped_lock lock(mutex_);
  open_.pop_front();
  ++ended_;
}

void Link::fail(const plugin::Error& cause) noexcept {
  const std::scoped_lock lock(mutex_);
  if (failure_ || released_) return;
  failure_ = cause;
  ++failed_links;
  changed_.notify_all();
}

bool Link::close() noexcept {
  std::unique_lock lock(mutex_);
  closing_ = true;
  changed_.notify_all();
  return changed_.wait_for(lock, kPatience, [this] { return released_; });
}

// Returns whether the link has failed.
bool Link::await_the_end() {
  Clock::duration stalled{};
  std::unique_lock lock(mutex_);
  while (true) {
    const std::uint64_t seen = ended_;
    const bool was_busy = !open_.empty();
    if (changed_.wait_for(lock, kTick, [this] { return failure_ || closing_; }))
      return failure_.has_value();

    // Ticks are counted, and not the clock, so that time spent stopped by Ctrl-Z is not.
    stalled = was_busy && ended_ == seen ? stalled + kTick : Clock::duration{};
    if (stalled == Clock::duration{}) continue;
    const std::optional<plugin::Call> oldest = open_.front();
    lock.unlock();
    if (stalled >= timeout_) {
      fail({LKS_TIMEOUT,
            fmt::format("{} did not finish on the devices within {:g} s. If it is only slow, raise "
                        "LOCKSTEP_TIMEOUT.",
                        oldest ? oldest->describe() : "connecting the ranks", timeout_.count())});
    } else if (const std::unique_lock idle(calling_, std::try_to_lock); idle && comm_ != nullptr) {
      accept(state());
    }
    lock.lock();
  }
}

// NCCL may want the peers to take part in this, and they may be busy for long.
bool Link::finalize() {
  nccl::Result result = api_.finalize(comm_);
  poll_until(seconds(2), [&] {
    return result != nccl::kInProgress || (result = state()) != nccl::kInProgress;
  });
  return result == nccl::kSuccess;
}

void Link::watch() noexcept {  // NOLINT(bugprone-exception-escape): only if memory has run out.
  const bool failed = await_the_end();
  if (failed) *abort_deadline_ = Clock::now() + kPatience;
  // No call starts from now on. One that is stuck ends only through the abort.
  if (calling_.try_lock_for(seconds(1))) calling_.unlock();
  if (comm_ != nullptr) {
    const Scope scope(context_);
    (!failed && finalize() ? api_.destroy : api_.abort)(comm_);
  }
  if (failed) *abort_deadline_ = Clock::time_point::max();

  const std::scoped_lock lock(mutex_);
  released_ = true;
  if (failure_) --failed_links;
  changed_.notify_all();
}

}  // namespace lockstep::gpu
