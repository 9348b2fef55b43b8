#include "scheduler/workers.hpp"

#include "scheduler/appetite.hpp"
#include "scheduler/backoff.hpp"
#include "scheduler/float_mode.hpp"

namespace lockstep::detail {
namespace {

void end_stretch(Appetite& appetite) noexcept {
  const auto now = Clock::now();
  const auto until = now + appetite.end(now);
  for (Backoff backoff; until != now && Clock::now() < until && backoff.spin();) continue;
}

}  // namespace

template <class Condition>
bool Workers::change_seats(int workers, int visitors, const Condition& condition) noexcept {
  for (Seats seats = seats_.load(); condition(seats);) {
    const Seats changed{static_cast<std::int16_t>(seats.workers + workers),
                        static_cast<std::int16_t>(seats.visitors + visitors)};
    if (seats_.compare_exchange_weak(seats, changed)) return true;
  }
  return false;
}

void Workers::recruit() noexcept {
  const auto open = [this](Seats seats) {
    return seats.workers < worker_limit() && is_free(seats);
  };
  if (!open(seats_.load()) || searching_ > 0) return;
  ++alive_;  // Before the check of stopping_ in open(), so that a shutdown sees one or the other.
  if (!change_seats(1, 0, open)) {
    --alive_;
    return;
  }
  ++searching_;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): it exists until has_stopped().
  arena_->enqueue([](void* self) { static_cast<Workers*>(self)->serve(); }, this);
}

// Lingers after the work has run out, because enqueuing a task costs more than many instructions.
void Workers::serve() noexcept {
  const auto too_many = [this](Seats seats) { return seats.workers > worker_limit(); };
  const DefaultFloatMode mode;
  std::size_t cursor = 0;
  bool searching = true;
  bool has_seat = true;
  Backoff backoff;
  Appetite appetite;
  // Looks for work before it yields its seat, so that returning visitors cannot starve that work.
  while (has_seat) {
    if (searching && source_->has_work()) {
      searching = false;
      --searching_;
      appetite.begin(Clock::now());
    }
    if (const int pieces = searching ? 0 : source_->work(cursor); pieces > 0) {
      backoff.reset();
      appetite.count(pieces);
      if (appetite.is_stretch_over()) {
        end_stretch(appetite);
        appetite.begin(Clock::now());
      }
    } else if (!searching) {
      searching = true;
      ++searching_;
      end_stretch(appetite);
    } else if (!backoff.spin()) {
      has_seat = !change_seats(-1, 0, [](Seats) { return true; });
    }
    if (has_seat) has_seat = !change_seats(-1, 0, too_many);
  }
  if (searching) --searching_;
  offer_seat();
  --alive_;
}

void Workers::offer_seat() noexcept {
  if (source_->has_work()) recruit();
  source_->seat_freed();
}

void Workers::open_standby() noexcept {
  if (standby_) return;
  standby_ = true;
  if (source_->has_work()) recruit();
}

void Workers::close_standby() noexcept {
  if (standby_) standby_ = false;
}

bool Workers::take_seat() noexcept {
  close_standby();
  return change_seats(0, 1, [this](Seats seats) { return is_free(seats); });
}

void Workers::leave_seat() noexcept {
  change_seats(0, -1, [](Seats) { return true; });
  offer_seat();
}

}  // namespace lockstep::detail
