// Runs tasks in order on a thread of its own, for threads that must not block.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include <lockstep/os/blocked_signals.hpp>

namespace lockstep::os {

// Thread-safe. The thread starts with the first task. It is never joined, since a task may
// destroy this very object, or be stuck in a lost device.
class SerialQueue {
 public:
  ~SerialQueue() { run(nullptr); }

  // An empty one ends the thread.
  void run(std::function<void()> task) {
    const std::scoped_lock lock(queue_->mutex);
    if (task && !std::exchange(has_started_, true)) {
      const BlockedSignals blocked;
      std::thread(serve, queue_).detach();
    }
    queue_->tasks.push_back(std::move(task));
    queue_->changed.notify_all();
  }

  void wait() const {
    std::unique_lock lock(queue_->mutex);
    queue_->changed.wait(lock, [this] { return queue_->tasks.empty(); });
  }

 private:
  struct Queue {
    std::mutex mutex;  // Guards the tasks, and has_started_.
    std::condition_variable changed;
    std::deque<std::function<void()>> tasks;  // The first may be running.
  };

  static void serve(const std::shared_ptr<Queue>& queue) {
    for (std::unique_lock lock(queue->mutex);; queue->changed.notify_all()) {
      queue->changed.wait(lock, [&] { return !queue->tasks.empty(); });
      auto task = std::move(queue->tasks.front());
      if (!task) return;
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      queue->tasks.pop_front();
    }
  }

  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  bool has_started_ = false;
};

}  // namespace lockstep::os
