#include "scheduler/arena.hpp"

#include <tbb/global_control.h>
#include <tbb/info.h>
#include <tbb/task_arena.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace lockstep::detail {
namespace {

// oneTBB gives a process one worker less than it has cores, for all arenas together, unless told
// otherwise. The lowest limit in force wins, so all Envs share one, and a user's own still holds.
void change_demand(int workers) {
  struct Demand {
    std::mutex mutex;
    int workers = 0;
    std::unique_ptr<tbb::global_control> limit;
  };
  static auto* const kDemand = new Demand;  // An Env may outlive any static object.
  const std::scoped_lock lock(kDemand->mutex);
  const int total = kDemand->workers + workers;
  kDemand->limit = total < tbb::info::default_concurrency()
                       ? nullptr
                       : std::make_unique<tbb::global_control>(
                             tbb::global_control::max_allowed_parallelism, total + 1);
  kDemand->workers = total;
}

// oneTBB's finaliser crashes if one of its workers calls exit(), as a host function may. This
// library's finaliser runs just before it, after the program's own, and ends the process there.
thread_local bool is_worker = false;
int exit_code = EXIT_FAILURE;

[[gnu::destructor]] void exit_before_tbb() {
  if (!is_worker) return;
  std::fflush(nullptr);
  _exit(exit_code);
}

}  // namespace

struct Arena::Threads {
  explicit Threads(int workers) : concurrency(workers), arena(workers, 0) {
    change_demand(workers);
  }
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;

  ~Threads() {
    arena.terminate();
    change_demand(-concurrency);
  }

  const int concurrency;
  tbb::task_arena arena;
};

Arena::Arena(int concurrency) : threads_(std::make_unique<Threads>(concurrency)) {
  [[maybe_unused]] static const int kRegistered =
      on_exit([](int code, void*) { exit_code = code; }, nullptr);
}

Arena::~Arena() = default;

void Arena::enqueue(void (*function)(void*), void* argument) {
  threads_->arena.enqueue([function, argument] {
    is_worker = true;
    function(argument);
  });
}

}  // namespace lockstep::detail
