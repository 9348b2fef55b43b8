#include "run/attempt.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>

#include <lockstep/detail/store_server.hpp>
#include <lockstep/error.hpp>

#include "run/guard.hpp"
#include "run/rank_process.hpp"
#include "run/relay.hpp"
#include "run/variables.hpp"

namespace lockstep::cli {
namespace {

using Clock = Signals::Clock;

// A rank that its peers blame may still be unwinding, and its own status says more than theirs.
constexpr std::chrono::seconds kTimeForCulprit{2};

Clock::duration ticks(std::chrono::duration<double> time) {
  return std::chrono::duration_cast<Clock::duration>(time);
}

class Attempt {
 public:
  Attempt(const RunOptions& options, const std::vector<RankPlace>& places, int number,
          Signals& signals)
      : options_(options),
        size_(static_cast<int>(places.size())),
        signals_(signals),
        store_(size_),
        variables_(options, size_, number, store_.address()),
        relay_(size_, options.log_dir, number) {
    for (int rank = 0; rank < size_; ++rank) {
      const RankProcess& process = ranks_.emplace_back(RankProcess::Setup{
          options.command, variables_.of(rank, places[rank]), signals.original_mask(), rank == 0,
          relay_.ends_of(rank), places[rank].binding});
      if (!process.warning().empty())
        say(fmt::format("warning: rank {} {}", rank, process.warning()));
    }
    relay_.start();
  }

  AttemptResult supervise() {
    while (!is_orphaned_) {
      // Looking for orphans is slow, so it is left until a signal has no other explanation.
      if (!note_endings() && std::exchange(has_had_sigchld_, false))
        reap_orphans([this](pid_t child) {
          return std::ranges::count(ranks_, child, &RankProcess::id) > 0;
        });
      if (first_seen_ && !status_) judge(*first_seen_);
      if (std::ranges::all_of(ranks_,
                              [](const RankProcess& rank) { return rank.ending().has_value(); }))
        break;
      if (kill_at_ && Clock::now() >= *kill_at_) kill_stragglers();
      if (const auto stalls = stalls_at(); stalls && Clock::now() >= *stalls) stop_stalled();
      const bool is_judging = first_seen_ && !status_;
      handle(signals_.next(is_judging  ? std::optional(judge_by_)
                           : stopping_ ? kill_at_
                                       : stalls_at()));
    }
    send(SIGKILL);
    end_descendants();
    relay_.finish();
    // Last of all, so that it is not lost among what the other ranks say as they end.
    if (culprit_) {
      const std::string lines = relay_.last_lines(*culprit_);
      say(fmt::format("{}{}{}", verdict_, lines.empty() ? "" : ". Its last output:", lines));
    }
    return {status_.value_or(is_orphaned_ ? 1 : 0), was_told_to_stop_ || is_orphaned_,
            store_.backend()};
  }

 private:
  bool note_endings() {
    bool has_any = false;
    for (int rank = 0; rank < size_; ++rank) {
      if (!ranks_[rank].has_just_ended()) continue;
      has_any = true;
      store_.mark_ended(rank);
      if (first_seen_ || !has_failed(rank)) continue;
      first_seen_ = rank;
      judge_by_ = Clock::now() + kTimeForCulprit;
    }
    return has_any;
  }

  [[nodiscard]] bool has_failed(int rank) const {
    const auto& ending = ranks_[rank].ending();
    return ending && ending->failed();
  }

  // Follows the blame from a rank that has failed to the one that failed first, and stops the rest.
  void judge(int rank) {
    auto culprit = store_.culprit_of(rank);
    for (int steps = 0; culprit && has_failed(*culprit) && steps < size_; ++steps) {
      rank = *culprit;
      culprit = store_.culprit_of(rank);
    }
    std::string reason;
    if (culprit && !has_failed(*culprit)) {
      const bool running = !ranks_[*culprit].ending();
      if (running && Clock::now() < judge_by_) return;
      reason = fmt::format(" because of rank {}, which {}", *culprit,
                           running ? "is still running" : "had exited with status 0");
    }
    const Ending ending = ranks_[rank].ending().value_or(Ending{});
    status_ = ending.status();
    if (status_ == kStoppedStatus) {  // The others are stopping too, and need only the time for it.
      if (!stopping_) stop(0);
      return;
    }
    if (stopping_ && ending.by_signal && ending.number == *stopping_) return;  // As it was told to.
    culprit_ = rank;
    verdict_ = fmt::format("rank {} (process {}) {}{}", rank, ranks_[rank].id(), ending.describe(),
                           reason);
    if (!stopping_) stop(SIGTERM);
  }

  [[nodiscard]] std::optional<Clock::time_point> stalls_at() const {
    if (!options_.stall_timeout || stopping_ || is_paused_) return std::nullopt;
    return std::max(awake_since_, store_.latest_progress()) + ticks(*options_.stall_timeout);
  }

  void stop_stalled() {
    const auto timeout = options_.stall_timeout.value_or(std::chrono::seconds());
    std::string report =
        fmt::format("no instruction has completed on any rank for {:g} s", timeout.count());
    for (int rank = 0; rank < size_; ++rank) {
      const auto pulse = store_.latest_pulse(rank);
      std::string state = !pulse                    ? "has not joined the job"
                          : pulse->activity.empty() ? "has nothing pending"
                                                    : pulse->activity;
      if (pulse && Clock::now() - pulse->time > timeout / 2) state = "does not answer";
      report += fmt::format("\n  rank {} {}", rank, ranks_[rank].ending() ? "has ended" : state);
    }
    say(report);
    status_ = 1;
    stop(SIGTERM);
  }

  void handle(int number) {
    if (number < 0 || number == SIGPIPE) return;
    if (number == SIGCHLD) {
      has_had_sigchld_ = true;
    } else if (number == kOrphaned) {
      is_orphaned_ = true;
    } else if (number == SIGTSTP || number == SIGCONT) {
      is_paused_ = number == SIGTSTP;
      awake_since_ = Clock::now();
      send(is_paused_ ? SIGSTOP : SIGCONT);
    } else if (number == SIGUSR1 || number == SIGUSR2) {
      send(number);
    } else {
      was_told_to_stop_ = true;
      if (stopping_ && number == SIGINT) kill_stragglers();
      if (!stopping_) stop(number);
    }
  }

  void stop(int number) {
    stopping_ = number;
    kill_at_ = Clock::now() + ticks(options_.grace);
    send(number);
    send(SIGCONT);  // A stopped rank could not act on it.
  }

  void kill_stragglers() {
    for (int rank = 0; rank < size_; ++rank) {
      if (!ranks_[rank].ending()) say(fmt::format("killing rank {}, which has not stopped", rank));
    }
    kill_at_.reset();
    send(SIGKILL);
  }

  void send(int number) const {
    for (const RankProcess& rank : ranks_) rank.signal(number);
  }

  const RunOptions& options_;
  const int size_;
  Signals& signals_;
  detail::StoreServer store_;
  const RankVariables variables_;
  Relay relay_;
  std::deque<RankProcess> ranks_;

  std::optional<int> first_seen_;  // The first rank that was seen to have failed.
  Clock::time_point judge_by_;
  std::optional<int> status_;
  std::optional<int> culprit_;
  std::string verdict_;
  std::optional<int> stopping_;  // The signal that the ranks were sent.
  std::optional<Clock::time_point> kill_at_;
  Clock::time_point awake_since_ = Clock::now();
  bool has_had_sigchld_ = false;
  bool is_paused_ = false;
  bool was_told_to_stop_ = false;
  bool is_orphaned_ = false;
};

}  // namespace

AttemptResult run_attempt(const RunOptions& options, const std::vector<RankPlace>& places,
                          int number, Signals& signals) {
  return Attempt(options, places, number, signals).supervise();
}

}  // namespace lockstep::cli
