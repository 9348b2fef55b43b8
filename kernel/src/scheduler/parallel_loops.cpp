#include "scheduler/parallel_loops.hpp"

#include <mutex>

#include <lockstep/os/backoff.hpp>

#include "graph/node.hpp"

namespace lockstep::detail {

struct ParallelLoops::Loop {
  const std::uint64_t count;
  void (*const body)(void*, std::uint64_t);
  void* const argument;
  std::atomic<std::uint64_t> unfinished;  // A helper's last access to the loop.
  std::uint64_t taken = 0;                // Guarded by lock_, like next.
  std::atomic<Loop*> next{nullptr};
};

void ParallelLoops::run(std::uint64_t count, void (*body)(void*, std::uint64_t),
                        void* argument) noexcept {
  if (count < 2 || workers_.threads() == 1) {
    for (std::uint64_t index = 0; index < count; ++index) body(argument, index);
    return;
  }
  Loop loop{count, body, argument, count};
  {
    const std::scoped_lock lock(lock_);
    loop.next = open_.load();
    open_ = &loop;
  }
  workers_.wake_worker();
  waiters_.ring();
  while (run_piece(&loop)) continue;
  for (os::Backoff backoff; loop.unfinished > 0;) {
    if (backoff.spin()) continue;
    const auto ticket = waiters_.ticket();
    if (loop.unfinished > 0) waiters_.sleep(ticket);
  }
}

bool ParallelLoops::run_piece(Loop* own) noexcept {
  std::unique_lock lock(lock_);
  Loop* loop = own != nullptr ? own : open_.load();
  if (loop == nullptr || loop->taken == loop->count) return false;
  const std::uint64_t index = loop->taken++;
  if (loop->taken == loop->count) {
    std::atomic<Loop*>* link = &open_;
    while (*link != loop) link = &link->load()->next;
    *link = loop->next.load();
  }
  lock.unlock();

  if (any()) workers_.wake_worker();
  const InsideInstruction inside;
  loop->body(loop->argument, index);
  if (--loop->unfinished == 0) waiters_.ring();
  return true;
}

}  // namespace lockstep::detail
