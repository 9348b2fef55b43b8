// Keeps signals from a thread. It may change at any time.
#pragma once

#include <pthread.h>

#include <csignal>

namespace lockstep::os {

// While it exists, the caller gets none, and threads that it starts never will.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t all{};
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;

  // It drops a SIGPIPE or SIGXFSZ that a write has caused meanwhile, whose error says as much.
  ~BlockedSignals() {
    sigset_t dropped{};
    sigemptyset(&dropped);
    sigaddset(&dropped, SIGPIPE);
    sigaddset(&dropped, SIGXFSZ);
    const timespec at_once{};
    sigtimedwait(&dropped, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &before_, nullptr);
  }

 private:
  sigset_t before_{};
};

}  // namespace lockstep::os
