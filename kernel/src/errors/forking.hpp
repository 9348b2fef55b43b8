// What happens to Envs in the child of a fork, where their threads are gone and their locks may be
// held for good: using one is an error, and nothing of one is released.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <iostream>

#include <lockstep/error.hpp>

namespace lockstep::detail {

// Set only while the child has its one thread.
inline bool is_forked_child = false;

inline void check_not_forked() {
  if (!is_forked_child) return;
  throw Error(ErrorCode::unsupported,
              "this process was forked from one that had started an Env, so it can neither use "
              "that one nor start "
              "another. Fork before the first Env, or start processes with exec.");
}

// Libraries' own exit handlers, such as oneTBB's, would wait for those locks. This is registered
// before each fork, so that it runs before them all.
inline void cut_exit_short(int status, void* /*unused*/) {
  if (!is_forked_child) return;
  std::cout.flush();
  std::fflush(nullptr);
  _exit(status);
}

// Called before each Env starts.
inline void watch_for_forks() {
  check_not_forked();
  [[maybe_unused]] static const int kRegistered = pthread_atfork(
      [] { on_exit(cut_exit_short, nullptr); }, nullptr, [] { is_forked_child = true; });
}

}  // namespace lockstep::detail
