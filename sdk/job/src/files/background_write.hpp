// A write that goes on in a thread of its own.
#pragma once

#include <unistd.h>

#include <functional>
#include <future>

namespace lockstep::detail {

// One at a time. exit() waits for it. In the child of a fork, there is none.
class BackgroundWrite {
 public:
  // The one before must have been waited for.
  void start(std::function<void()> write);

  // Each throws, once, what the write has thrown.
  void wait();
  [[nodiscard]] bool is_running();

 private:
  std::future<void> outcome_;
  pid_t process_ = 0;
};

}  // namespace lockstep::detail
