#include "run/supervisor.hpp"

#include <fmt/core.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <deque>
#include <optional>

#include <lockstep/detail/store_server.hpp>
#include <lockstep/error.hpp>

#include "run/rank_process.hpp"

namespace lockstep::cli {
namespace {

using Clock = std::chrono::steady_clock;

// A rank that its peers blame may still be unwinding, and its own status says more than theirs.
constexpr std::chrono::seconds kTimeForCulprit{2};

// Not fmt::print, which would throw if nobody reads standard error any more.
void say(const std::string& text) { std::fprintf(stderr, "lockstep: %s\n", text.c_str()); }

// The store holds a socket for each rank until all have joined.
void make_room_for_sockets(int ranks) {
  const rlim_t needed = ranks + rlim_t{64};
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return;
  limit.rlim_cur = needed;
  if (setrlimit(RLIMIT_NOFILE, &limit) == 0) return;
  throw Error(
      ErrorCode::invalid_setting,
      fmt::format("{} ranks need {} open files, but the limit is {}. Raise it with ulimit -n.",
                  ranks, needed, limit.rlim_max));
}

// Blocks the signals that the supervisor takes in turn, for the rest of the process.
class Signals {
 public:
  Signals() {
    std::signal(SIGCHLD, SIG_DFL);  // If it came ignored, no exit status could be read.
    sigemptyset(&taken_);
    for (const int number :
         {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGPIPE}) {
      // One that is ignored, as SIGHUP is under nohup, stays so.
      struct sigaction action{};
      if (sigaction(number, nullptr, &action) == 0 && action.sa_handler != SIG_IGN)
        sigaddset(&taken_, number);
    }
    pthread_sigmask(SIG_BLOCK, &taken_, &original_);
  }

  [[nodiscard]] const sigset_t& original_mask() const { return original_; }

  // The next signal, or -1 if the wait has ended without one.
  [[nodiscard]] int next(std::optional<Clock::time_point> deadline) {
    if (!deadline) return sigwaitinfo(&taken_, &latest_);
    const auto left =
        std::max(std::chrono::nanoseconds(*deadline - Clock::now()).count(), std::int64_t{0});
    const timespec time{left / std::nano::den, left % std::nano::den};
    return sigtimedwait(&taken_, &latest_, &time);
  }

  [[nodiscard]] bool latest_came_from_terminal() const { return latest_.si_code == SI_KERNEL; }

 private:
  sigset_t taken_{};
  sigset_t original_{};
  siginfo_t latest_{};
};

class Supervisor {
 public:
  explicit Supervisor(const RunOptions& options) : options_(options), store_(options.ranks) {
    const std::string size = std::to_string(options.ranks);
    for (int rank = 0; rank < options.ranks; ++rank) {
      ranks_.emplace_back(RankProcess::Setup{options.command,
                                             {{"LOCKSTEP_RANK", std::to_string(rank)},
                                              {"LOCKSTEP_LOCAL_RANK", std::to_string(rank)},
                                              {"LOCKSTEP_WORLD_SIZE", size},
                                              {"LOCKSTEP_LOCAL_WORLD_SIZE", size},
                                              {detail::kStoreVariable, store_.address()}},
                                             signals_.original_mask(),
                                             rank == 0});
    }
  }

  int supervise() {
    while (true) {
      note_endings();
      if (first_seen_ && !status_) judge(*first_seen_);
      if (std::ranges::all_of(ranks_,
                              [](const RankProcess& rank) { return rank.ending().has_value(); })) {
        return status_.value_or(0);
      }
      if (kill_at_ && Clock::now() >= *kill_at_) kill_stragglers();
      const bool judging = first_seen_ && !status_;
      handle(signals_.next(judging ? std::optional(judge_by_) : kill_at_));
    }
  }

  [[nodiscard]] bool was_stopped_by_ctrl_c() const { return ctrl_c_; }

 private:
  void note_endings() {
    for (int rank = 0; rank < options_.ranks; ++rank) {
      if (!ranks_[rank].has_just_ended()) continue;
      store_.mark_ended(rank);
      if (first_seen_ || !has_failed(rank)) continue;
      first_seen_ = rank;
      judge_by_ = Clock::now() + kTimeForCulprit;
    }
  }

  [[nodiscard]] bool has_failed(int rank) const {
    const auto& ending = ranks_[rank].ending();
    return ending && ending->failed();
  }

  // Follows the blame from a rank that has failed to the one that failed first, and stops the rest.
  void judge(int rank) {
    auto culprit = store_.culprit_of(rank);
    for (int steps = 0; culprit && has_failed(*culprit) && steps < options_.ranks; ++steps) {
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
    if (stopping_ && ending.by_signal && ending.number == *stopping_) return;  // As it was told to.
    say(fmt::format("rank {} (process {}) {}{}", rank, ranks_[rank].id(), ending.describe(),
                    reason));
    if (!stopping_) stop(SIGTERM);
  }

  void handle(int number) {
    if (number < 0 || number == SIGCHLD || number == SIGPIPE) return;
    if (number == SIGTSTP) {
      send(SIGSTOP);
      raise(SIGSTOP);
    } else if (number == SIGCONT || number == SIGUSR1 || number == SIGUSR2) {
      send(number);
    } else if (!stopping_) {
      ctrl_c_ = number == SIGINT && signals_.latest_came_from_terminal();
      stop(number);
    } else if (number == SIGINT) {
      kill_stragglers();
    }
  }

  void stop(int number) {
    stopping_ = number;
    kill_at_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(options_.grace);
    send(number);
    send(SIGCONT);  // A stopped rank could not act on it.
  }

  void kill_stragglers() {
    for (int rank = 0; rank < options_.ranks; ++rank) {
      if (!ranks_[rank].ending()) say(fmt::format("killing rank {}, which has not stopped", rank));
    }
    kill_at_.reset();
    send(SIGKILL);
  }

  void send(int number) const {
    for (const RankProcess& rank : ranks_) rank.signal(number);
  }

  const RunOptions& options_;
  Signals signals_;  // Before the store, whose thread inherits the mask.
  detail::StoreServer store_;
  std::deque<RankProcess> ranks_;

  std::optional<int> first_seen_;  // The first rank that was seen to have failed.
  Clock::time_point judge_by_;
  std::optional<int> status_;
  std::optional<int> stopping_;  // The signal that the ranks were sent.
  std::optional<Clock::time_point> kill_at_;
  bool ctrl_c_ = false;
};

}  // namespace

int run(const RunOptions& options) {
  make_room_for_sockets(options.ranks);
  std::optional<Supervisor> supervisor(std::in_place, options);
  const int status = supervisor->supervise();
  if (status == 128 + SIGINT && supervisor->was_stopped_by_ctrl_c()) {
    // A shell leaves a loop only if its child has died of the signal.
    supervisor.reset();
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    pthread_sigmask(SIG_UNBLOCK, &interrupt, nullptr);
    raise(SIGINT);
  }
  return status;
}

}  // namespace lockstep::cli
