// The computing threads of an Env, which both its scheduler and its plugin give work to.
#pragma once

#include <lockstep/os/doorbell.hpp>

#include "scheduler/parallel_loops.hpp"
#include "scheduler/workers.hpp"

namespace lockstep::detail {

struct ThreadPool {
  ThreadPool(int threads, int most_threads)
      : workers(threads, most_threads), loops(workers, waiters) {}

  alignas(64) os::Doorbell waiters;  // Rung at whatever may end a wait.
  alignas(64) Workers workers;
  ParallelLoops loops;
};

}  // namespace lockstep::detail
