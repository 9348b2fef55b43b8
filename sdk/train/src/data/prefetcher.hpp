// Makes a run of items in order, on a thread of its own, a few ahead of their use.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace lockstep::detail {

template <class Item>
class Prefetcher {
 public:
  Prefetcher(std::function<Item(std::int64_t)> make, std::int64_t begin, std::int64_t end,
             std::size_t ahead)
      : thread_([=, this, make = std::move(make)](const std::stop_token& stop) {
          for (std::int64_t next = begin; next < end; ++next) {
            std::packaged_task<Item(std::int64_t)> task(std::cref(make));
            std::unique_lock lock(mutex_);
            changed_.wait(lock, stop, [&] { return begun_.size() < ahead; });
            if (stop.stop_requested()) return;
            begun_.push_back(task.get_future());
            lock.unlock();
            changed_.notify_all();
            task(next);
          }
        }) {}

  // The next item, of which there must be one, or its exception.
  [[nodiscard]] Item take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !begun_.empty(); });
    std::future<Item> item = std::move(begun_.front());
    begun_.pop_front();
    lock.unlock();
    changed_.notify_all();
    return item.get();
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::future<Item>> begun_;  // Guarded by mutex_.
  std::jthread thread_;                  // Last, so that it ends first.
};

}  // namespace lockstep::detail
