#include "files/background_write.hpp"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

#include <lockstep/os/blocked_signals.hpp>

namespace lockstep::detail {
namespace {

std::atomic<int> running_writes = 0;

void wait_at_exit() {
  static std::once_flag once;
  std::call_once(once, [] {
    pthread_atfork(nullptr, nullptr, [] { running_writes = 0; });
    std::atexit([] {
      while (running_writes > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    });
  });
}

}  // namespace

void BackgroundWrite::start(std::function<void()> write) {
  wait_at_exit();
  std::packaged_task<void()> task(std::move(write));
  std::future<void> outcome = task.get_future();
  const os::BlockedSignals blocked;
  std::thread([task = std::move(task)]() mutable {
    task();
    --running_writes;
  }).detach();
  ++running_writes;  // Only now, in case there is no thread to be had.
  outcome_ = std::move(outcome);
  process_ = getpid();
}

void BackgroundWrite::wait() {
  if (outcome_.valid() && process_ == getpid()) outcome_.get();
}

bool BackgroundWrite::is_running() {
  if (!outcome_.valid() || process_ != getpid()) return false;
  if (outcome_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return true;
  outcome_.get();
  return false;
}

}  // namespace lockstep::detail
