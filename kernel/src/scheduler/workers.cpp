#include "scheduler/workers.hpp"

#include <lockstep/os/backoff.hpp>
#include <lockstep/os/float_mode.hpp>

#include "scheduler/throttle.hpp"

namespace lockstep::detail {
namespace {

void end_burst(Throttle& throttle) noexcept {
  const auto now = Clock::now();
  const auto until = now + throttle.end(now);
  for (os::Backoff backoff; until != now && Clock::now() < until && backoff.spin();) continue;
}

}  // namespace

template <class Condition>
bool Workers::change_permits(int workers, int waiters, const Condition& condition) noexcept {
  for (Permits permits = permits_.load(); condition(permits);) {
    const Permits changed{static_cast<std::int16_t>(permits.workers + workers),
                          static_cast<std::int16_t>(permits.waiters + waiters)};
    if (permits_.compare_exchange_weak(permits, changed)) return true;
  }
  return false;
}

void Workers::wake_worker() noexcept {
  const auto open = [this](Permits permits) {
    return permits.workers < worker_limit() && is_free(permits);
  };
  if (!open(permits_.load()) || searching_ > 0) return;
  ++alive_;  // Before the check of stopping_ in open(), so that a shutdown sees one or the other.
  if (!change_permits(1, 0, open)) {
    --alive_;
    return;
  }
  ++searching_;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): it exists until has_stopped().
  arena_->enqueue([](void* self) { static_cast<Workers*>(self)->serve(); }, this);
}

// Lingers after the work has run out, because enqueuing a task costs more than many instructions.
void Workers::serve() noexcept {
  const auto too_many = [this](Permits permits) { return permits.workers > worker_limit(); };
  const os::DefaultFloatMode mode;
  std::size_t cursor = 0;
  bool searching = true;
  bool has_permit = true;
  os::Backoff backoff;
  Throttle throttle;
  // Looks for work before it yields its permit, so that returning waiters cannot starve that work.
  while (has_permit) {
    if (searching && source_->has_work()) {
      searching = false;
      --searching_;
      throttle.begin(Clock::now());
    }
    if (const int pieces = searching ? 0 : source_->work(cursor); pieces > 0) {
      backoff.reset();
      throttle.count(pieces);
      if (throttle.is_burst_over()) {
        end_burst(throttle);
        throttle.begin(Clock::now());
      }
    } else if (!searching) {
      searching = true;
      ++searching_;
      end_burst(throttle);
    } else if (!backoff.spin()) {
      has_permit = !change_permits(-1, 0, [](Permits) { return true; });
    }
    if (has_permit) has_permit = !change_permits(-1, 0, too_many);
  }
  if (searching) --searching_;
  offer_permit();
  --alive_;
}

void Workers::offer_permit() noexcept {
  if (source_->has_work()) wake_worker();
  source_->permit_freed();
}

void Workers::open_standby() noexcept {
  if (standby_) return;
  standby_ = true;
  if (source_->has_work()) wake_worker();
}

void Workers::close_standby() noexcept {
  if (standby_) standby_ = false;
}

bool Workers::acquire_permit() noexcept {
  close_standby();
  return change_permits(0, 1, [this](Permits permits) { return is_free(permits); });
}

void Workers::release_permit() noexcept {
  change_permits(0, -1, [](Permits) { return true; });
  offer_permit();
}

}  // namespace lockstep::detail
