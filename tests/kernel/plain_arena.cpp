// The arena on plain threads, for ThreadSanitizer's build of the kernel.
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "scheduler/arena.hpp"

namespace lockstep::detail {

struct Arena::Threads {
  std::mutex mutex;
  std::condition_variable_any filled;
  std::deque<std::pair<void (*)(void*), void*>> queue;  // Guarded by mutex.
  std::vector<std::jthread> threads;

  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex);
    while (filled.wait(lock, stop, [this] { return !queue.empty(); })) {
      const auto [function, argument] = queue.front();
      queue.pop_front();
      lock.unlock();
      function(argument);
      lock.lock();
    }
  }
};

Arena::Arena(int concurrency) : threads_(std::make_unique<Threads>()) {
  for (int i = 0; i < concurrency; ++i) {
    threads_->threads.emplace_back(
        [self = threads_.get()](const std::stop_token& stop) { self->serve(stop); });
  }
}

Arena::~Arena() = default;

void Arena::enqueue(void (*function)(void*), void* argument) {
  const std::scoped_lock lock(threads_->mutex);
  threads_->queue.emplace_back(function, argument);
  threads_->filled.notify_one();
}

}  // namespace lockstep::detail
