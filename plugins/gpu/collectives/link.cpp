#include "collectives/link.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <utility>

namespace lockstep::gpu {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr milliseconds kTick{50};
constexpr seconds kPatience{5};  // For an abort or a release.

// Spins at first, since most calls are in progress for only some microseconds.
template <class Condition>
void poll_until(const Condition& condition, Clock::duration limit = Clock::duration::max()) {
  for (const auto start = Clock::now(); !condition() && Clock::now() - start < limit;) {
    if (Clock::now() - start < milliseconds(1)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

std::atomic<int> failed_links{0};
std::atomic<bool> exiting{false};

// NCCL's own exit handlers must not come in the middle of an abort, nor any release after them.
void prepare_for_exit() {
  poll_until([] { return failed_links == 0; }, kPatience);
  exiting = true;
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
  std::thread([link] { link->serve(); }).detach();
  std::thread([link] { link->watch(); }).detach();
  const auto call = [self = link.get()](Function function) {
    self->start([self, function = std::move(function)] { self->call(function); });
    poll_until([self] { return self->has_job_ended(); });
  };
  try {
    const plugin::Store store(group.store);
    const auto id = std::make_shared<nccl::Id>();
    if (group.rank == 0) {
      call([id](const nccl::Api& own, nccl::Comm) { return own.get_unique_id(id.get()); });
      store.put("nccl/id", {id->bytes.data(), id->bytes.size()});
    }
    store.get(0, "nccl/id").copy(id->bytes.data(), id->bytes.size());
    call([id, comm = &link->comm_, size = group.size, rank = group.rank, config = nccl::Config()](
             const nccl::Api& own, nccl::Comm) mutable {
      return own.init(comm, size, *id, rank, &config);
    });
  } catch (...) {
    link->fail({LKS_ABORTED, "the ranks could not connect"});
    link->close();
    throw;
  }
  link->note_progress();
  // Only now, so that it runs before the handlers that NCCL has registered.
  [[maybe_unused]] static const int kRegistered = std::atexit(prepare_for_exit);
  return link;
}

void Link::start(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  job_ = std::move(job);
  for_caller_.notify_one();
}

nccl::Result Link::state() const {
  nccl::Result state = nccl::kSuccess;
  const nccl::Result result = api_.get_async_error(comm_, &state);
  return result != nccl::kSuccess ? result : state;
}

void Link::call(const Function& function) {
  check();
  nccl::Result result = function(api_, comm_);
  poll_until([&] {
    check();
    if (result == nccl::kInProgress) result = state();
    return result != nccl::kInProgress;
  });
  if (result == nccl::kSuccess) return;
  const std::string_view detail = api_.get_last_error(comm_);
  throw plugin::Error(
      LKS_FAILED, fmt::format("{} reports: {}{}{}", vendor::kNccl, api_.get_error_string(result),
                              detail.empty() ? "" : ". ", detail));
}

bool Link::has_job_ended() {
  std::unique_lock lock(mutex_);
  const bool has_ended = !job_;
  lock.unlock();
  check();
  return has_ended;
}

void Link::check() {
  const std::scoped_lock lock(mutex_);
  if (!failure_) return;
  if (failure_->device_lost) throw plugin::Error::lost_device(failure_->what());
  throw plugin::Error(failure_->code, failure_->what());
}

std::uint64_t Link::begin(const collectives::Call& call) {
  const std::scoped_lock lock(mutex_);
  open_.emplace_back(call);
  return ended_ + open_.size() - 1;
}

bool Link::is_oldest(std::uint64_t number) {
  const std::scoped_lock lock(mutex_);
  return number == ended_;
}

void Link::note_progress() noexcept {
  const std::scoped_lock lock(mutex_);
  stalled_ = {};
}

void Link::end() noexcept {
  const std::scoped_lock lock(mutex_);
  open_.pop_front();
  ++ended_;
  stalled_ = {};
}

void Link::fail(const plugin::Error& cause) noexcept {
  const std::scoped_lock lock(mutex_);
  if (failure_ || released_) return;
  failure_ = cause;
  ++failed_links;
  for_others_.notify_all();
}

bool Link::close() noexcept {
  if (exiting) return false;
  std::unique_lock lock(mutex_);
  closing_ = true;
  for_caller_.notify_one();
  return for_others_.wait_for(lock, kPatience, [this] { return released_; });
}

void Link::mark_released() noexcept {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(released_, true) && failure_) --failed_links;
  for_caller_.notify_one();
  for_others_.notify_all();
}

void Link::run(std::function<void()> job) {
  try {
    if (exiting) throw plugin::Error::lost_device("the process is exiting, and NCCL has shut down");
    const Scope scope(context_);
    std::exchange(job, nullptr)();
  } catch (const plugin::Error& error) {
    fail(error);
  } catch (const std::exception& error) {
    fail({LKS_FAILED, error.what()});
  }
}

void Link::release() {
  // NCCL may want the peers to take part in this, and they may be busy for long.
  nccl::Result result = api_.finalize(comm_);
  poll_until([&] { return result != nccl::kInProgress || (result = state()) != nccl::kInProgress; },
             seconds(2));
  if (result != nccl::kSuccess) throw plugin::Error(LKS_ABORTED, "this rank has left");
  api_.destroy(std::exchange(comm_, nullptr));
  mark_released();
}

// It stays until the communicator is gone, since an abort may look into its storage.
void Link::serve() noexcept {  // NOLINT(bugprone-exception-escape): only if memory has run out.
  std::unique_lock lock(mutex_);
  while (!released_) {
    for_caller_.wait_for(lock, kTick,
                         [this] { return released_ || (!failure_ && (job_ || closing_)); });
    if (released_ || failure_) continue;
    const bool has_job = static_cast<bool>(job_);
    std::function<void()> job = job_;
    if (!job && closing_) job = [this] { release(); };
    if (!job && !open_.empty() && comm_ != nullptr)
      job = [this] { call([](const nccl::Api&, nccl::Comm) { return nccl::kInProgress; }); };
    if (!job) continue;
    calling_ = true;
    lock.unlock();
    run(std::move(job));
    lock.lock();
    calling_ = false;
    if (has_job) job_ = nullptr;
    if (failure_) for_others_.notify_all();
  }
}

void Link::watch() noexcept {  // NOLINT(bugprone-exception-escape): only if memory has run out.
  std::unique_lock lock(mutex_);
  while (!for_others_.wait_for(lock, kTick, [this] { return failure_ || released_; })) {
    // Ticks are counted, and not the clock, so that time spent stopped by Ctrl-Z is not.
    if (!open_.empty()) stalled_ += kTick;
    if (stalled_ <= timeout_) continue;
    const std::optional<collectives::Call> oldest = open_.front();
    lock.unlock();
    fail({LKS_TIMEOUT,
          fmt::format("{} did not finish on the devices within {:g} s. If it is only slow, raise "
                      "LOCKSTEP_TIMEOUT.",
                      oldest ? oldest->describe() : "connecting the ranks", timeout_.count())});
    lock.lock();
  }
  // No call starts from now on. One that is stuck ends only through the abort.
  for_others_.wait_for(lock, seconds(1), [this] { return !calling_; });
  if (released_) return;
  lock.unlock();

  // An abort also waits for the device's other work, so it gets as long as a collective does.
  *abort_deadline_ =
      Clock::now() + std::chrono::duration_cast<Clock::duration>(
                         std::max<std::chrono::duration<double>>(kPatience, timeout_));
  if (comm_ != nullptr && !exiting) {
    const Scope scope(context_);
    api_.abort(comm_);
  }
  *abort_deadline_ = Clock::time_point::max();
  mark_released();
}

}  // namespace lockstep::gpu
