#include "scheduler/arena.hpp"

#include <tbb/global_control.h>
#include <tbb/task_arena.h>

#include "processors.hpp"

namespace lockstep::detail {

struct Arena::Threads {
  explicit Threads(int concurrency) : arena(concurrency, 0) {}

  // oneTBB gives a process one worker less than it has cores, for all arenas together, unless told
  // otherwise. The lowest limit in force wins, so a high one restricts neither the user nor another
  // Env, and each arena is still held to its own concurrency.
  tbb::global_control limit{tbb::global_control::max_allowed_parallelism, kMostThreads + 1};
  tbb::task_arena arena;
};

Arena::Arena(int concurrency) : threads_(std::make_unique<Threads>(concurrency)) {}

Arena::~Arena() = default;

void Arena::enqueue(void (*function)(void*), void* argument) {
  threads_->arena.enqueue([function, argument] { function(argument); });
}

}  // namespace lockstep::detail
