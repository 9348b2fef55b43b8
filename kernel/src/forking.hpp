// What happens to Envs in the child of a fork, where their threads are gone and their locks may be
// held for good: using one is an error, and nothing of one is released.
#pragma once

#include <pthread.h>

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

// Called before each Env starts.
inline void watch_for_forks() {
  check_not_forked();
  [[maybe_unused]] static const int kRegistered =
      pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
}

}  // namespace lockstep::detail
