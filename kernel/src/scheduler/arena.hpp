// The threads that workers run on. This is the only place that knows oneTBB.
#pragma once

#include <memory>

namespace lockstep::detail {

class Arena {
 public:
  explicit Arena(int concurrency);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Every function must have returned, or be about to.
  ~Arena();

  // Calls the function soon, on another thread. Thread-safe, and costs microseconds.
  void enqueue(void (*function)(void*), void* argument);

 private:
  struct Threads;
  std::unique_ptr<Threads> threads_;
};

}  // namespace lockstep::detail
