#include "run/attempt.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include <lockstep/error.hpp>
#include <lockstep/rendezvous/store_server.hpp>
#include <lockstep/rendezvous/token.hpp>

#include "run/healer.hpp"
#include "run/variables.hpp"

namespace lockstep::cli {
namespace {

using Clock = Signals::Clock;

// A rank that its peers blame may still be unwinding, and its own status says more than theirs.
constexpr std::chrono::seconds kTimeForCulprit{2};

std::vector<Rank> ranks_of(const std::map<int, int>& counts) {
  std::vector<Rank> ranks;
  for (const auto& [host, count] : counts) {
    for (int local = 0; local < count; ++local) ranks.push_back({host, local});
  }
  return ranks;
}

class Attempt {
 public:
  Attempt(const RunOptions& options, Hosts& hosts, const std::map<int, int>& counts, int number)
      : options_(options),
        hosts_(hosts),
        ranks_(ranks_of(counts)),
        store_(static_cast<int>(ranks_.size()), name_, detail::StoreServer::Owner::launcher) {
    if (options.heals) healer_.emplace(options, hosts, store_, ranks_);
    Launch launch{.attempt = number,
                  .world_size = static_cast<int>(ranks_.size()),
                  .hosts = static_cast<int>(counts.size()),
                  .store = name_,
                  .master_port = master_port_.number(),
                  .heartbeat = options.stall_timeout ? options.stall_timeout->count() / 8 : 0,
                  .heals = options.heals};
    if (launch.hosts > 1)
      launch.store_port = store_.listen({options.address.host, 0}, detail::read_token());
    std::map<int, Json> orders;
    for (const auto& [host, count] : counts) {
      (orders[host] = launch)["is"] = "start";
      launch.first_rank += count;
      ++launch.host;
      members_.push_back(host);
    }
    const auto replies = hosts.ask(orders);
    for (Rank& rank : ranks_) {
      if (replies.contains(rank.host))
        rank.process = replies.at(rank.host).at("processes").at(rank.local);
    }
  }

  AttemptResult supervise() {
    while (true) {
      if (healer_) heal(*healer_);
      if (first_seen_ && !status_) judge(*first_seen_);
      if (std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.ending.has_value(); }))
        break;
      if (kill_at_ && Clock::now() >= *kill_at_) kill_stragglers();
      if (const auto stalls = stalls_at(); stalls && Clock::now() >= *stalls) handle_stall();
      const bool is_judging = first_seen_ && !status_;
      auto deadline = is_judging ? std::optional(judge_by_) : stopping_ ? kill_at_ : stalls_at();
      if (healer_) deadline = std::min(healer_->deadline(), deadline.value_or(healer_->deadline()));
      handle(hosts_.next(deadline));
    }
    const auto replies = hosts_.ask(members_, {{"is", "finish"}});
    // Last of all, so that it is not lost among what the other ranks say as they end.
    if (culprit_) {
      const Rank& rank = ranks_[*culprit_];
      const std::string lines =
          replies.contains(rank.host) ? replies.at(rank.host).at("last_lines").at(rank.local) : "";
      hosts_.announce(
          fmt::format("{}{}{}", verdict_, lines.empty() ? "" : ". Its last output:", lines));
    }
    result_.status = status_.value_or(has_stopped_ ? kStoppedStatus : 0);
    result_.backend = store_.backend();
    collect_faults();
    return result_;
  }

 private:
  void heal(Healer& healer) {
    healer.serve();
    awake_since_ = std::max(awake_since_, healer.latest_change());
    if (!first_seen_ && !has_stopped_) first_seen_ = healer.unhealed();
  }

  void collect_faults() {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const auto fault = store_.fault_of(rank);
      if (!fault) continue;
      result_.faulty.push_back(ranks_[rank]);
      if (!healer_ || healer_->is_unsettled() || !healer_->has_given_up_on(rank))
        result_.faults += fmt::format("\n  fault    rank {}: {}", rank, *fault);
    }
  }

  void handle(const Hosts::Event& event) {
    if (std::ranges::count(members_, event.host) == 0) return;
    if (event.is("signalled")) pass_on(event.host, event.news.at("number"));
    if (event.is("lost")) lose(event.host, event.news.at("why"));
    if (!event.is("ended") && !event.is("added")) return;
    const int rank = event.news.at("rank");
    if (rank < 0 || rank >= std::ssize(ranks_))
      return lose(event.host, "it names no rank of the job");
    if (event.is("added")) ranks_[rank].process = event.news.at("process");
    if (event.is("added") || ranks_[rank].ending) return;
    const Ending ending{event.news.at("by_signal"), event.news.at("number")};
    ranks_.at(rank).ending = ending;
    store_.mark_ended(rank);
    if (healer_ && healer_->absorbs(rank)) return;
    if (ending.status() == kStoppedStatus) {
      has_stopped_ = true;
      if (!stopping_) stop(0);  // The others are stopping too, and need only the time for it.
    }
    // After that, only a failure of a rank's own says that the job has not saved.
    const bool is_aftermath = has_stopped_ && (has_killed_ || store_.culprit_of(rank));
    if (first_seen_ || !has_failed(rank) || is_aftermath) return;
    first_seen_ = rank;
    judge_by_ = Clock::now() + kTimeForCulprit;
  }

  void lose(int host, const std::string& why) {
    std::erase(members_, host);
    if (std::ranges::any_of(ranks_,
                            [&](const Rank& rank) { return rank.host == host && !rank.ending; }))
      hosts_.announce(fmt::format("host {} is lost: {}", host, why));
    bool was_needed = false;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (ranks_[rank].host != host || ranks_[rank].ending) continue;
      ranks_[rank].ending = {true, SIGKILL};
      store_.mark_ended(rank);
      if (!healer_ || !healer_->absorbs(rank)) was_needed = true;
    }
    if (!was_needed) return;
    result_.has_lost_ranks = true;
    status_ = status_.value_or(1);
    if (!stopping_) stop(SIGTERM);
    if (kill_at_) kill_at_ = std::min(*kill_at_, Signals::after(kGraceAfterLoss));
  }

  [[nodiscard]] bool has_failed(int rank) const {
    const auto& ending = ranks_[rank].ending;
    return ending && ending->failed() && ending->status() != kStoppedStatus;
  }

  // Follows the blame from a rank that has failed to the one that failed first, and stops the rest.
  void judge(int rank) {
    auto culprit = store_.culprit_of(rank);
    for (int steps = 0; culprit && has_failed(*culprit) && steps < std::ssize(ranks_); ++steps) {
      rank = *culprit;
      culprit = store_.culprit_of(rank);
    }
    std::string reason;
    if (culprit && !has_failed(*culprit)) {
      const bool running = !ranks_[*culprit].ending;
      if (running && Clock::now() < judge_by_) return;
      reason =
          fmt::format(" because of rank {}, which {}", *culprit,
                      running ? "is still running"
                              : "had " + ranks_[*culprit].ending.value_or(Ending{}).describe());
    }
    const Ending ending = ranks_[rank].ending.value_or(Ending{});
    status_ = ending.status();
    if (healer_ && (healer_->is_unsettled() || is_loss(ending))) result_.has_lost_ranks = true;
    if (was_asked_to_save_ && ending.by_signal && ending.number == SIGUSR1)
      result_.was_told_to_stop = true;
    if (stopping_ && ending.by_signal && ending.number == *stopping_) return;  // As it was told to.
    culprit_ = rank;
    verdict_ =
        fmt::format("rank {} (process {}{}) {}{}", rank, ranks_[rank].process,
                    options_.most_hosts > 1 ? fmt::format(" on host {}", ranks_[rank].host) : "",
                    ending.describe(), reason);
    if (!stopping_) stop(SIGTERM);
  }

  [[nodiscard]] std::optional<Clock::time_point> stalls_at() const {
    if (!options_.stall_timeout || stopping_ || is_paused_) return std::nullopt;
    return std::max(awake_since_, store_.latest_progress()) +
           std::chrono::duration_cast<Clock::duration>(*options_.stall_timeout);
  }

  void handle_stall() {
    if (healer_ && healer_->absorbs_stall()) {
      awake_since_ = Clock::now();
      return;
    }
    const auto timeout = options_.stall_timeout.value_or(std::chrono::seconds());
    std::string report =
        fmt::format("no instruction has completed on any rank for {:g} s", timeout.count());
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const auto heartbeat = store_.latest_heartbeat(rank);
      std::string state = !heartbeat                    ? "has not joined the job"
                          : heartbeat->activity.empty() ? "has nothing pending"
                                                        : heartbeat->activity;
      if (heartbeat && Clock::now() - heartbeat->time > timeout / 2) state = "does not answer";
      report += fmt::format("\n  rank {} {}", rank, ranks_[rank].ending ? "has ended" : state);
    }
    hosts_.announce(report);
    if (healer_) result_.has_lost_ranks = true;
    status_ = 1;
    stop(SIGTERM);
  }

  // A scheduler signals all hosts at once, so that is neither repeated nor a second Ctrl-C.
  void pass_on(int host, int number) {
    if (number == SIGTSTP || number == SIGCONT) {
      is_paused_ = number == SIGTSTP;
      awake_since_ = Clock::now();
      send(is_paused_ ? SIGSTOP : SIGCONT);
      if (healer_) healer_->pause(is_paused_);
    } else if (number == SIGTTIN || number == SIGTTOU) {
      if (healer_) number == SIGTTIN ? healer_->grow(host) : healer_->shrink(host);
    } else if (!ends_job(number)) {
      was_asked_to_save_ = was_asked_to_save_ || number == SIGUSR1;
      hosts_.tell(host, {{"is", "signal"}, {"number", number}});
    } else {
      result_.was_told_to_stop = true;
      const bool is_repeated = number == SIGINT && !interrupted_.insert(host).second;
      if (stopping_ && number == SIGINT && (is_repeated || stopping_ != SIGINT)) kill_stragglers();
      if (!stopping_) stop(number);
    }
  }

  void stop(int number) {
    if (healer_) status_ ? healer_->give_up("it has failed") : healer_->stop(number);
    stopping_ = number;
    kill_at_ = Signals::after(options_.grace);
    send(number);
    send(SIGCONT);  // A stopped rank could not act on it.
  }

  void kill_stragglers() {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (!ranks_[rank].ending)
        hosts_.announce(fmt::format("killing rank {}, which has not stopped", rank));
    }
    kill_at_.reset();
    has_killed_ = true;
    send(SIGKILL);
  }

  void send(int number) {
    for (const int host : members_) hosts_.tell(host, {{"is", "signal"}, {"number", number}});
  }

  const RunOptions& options_;
  Hosts& hosts_;
  std::vector<int> members_;  // The hosts that take part, and are not lost.
  std::vector<Rank> ranks_;
  const std::string name_ = "lockstep-" + detail::random_word();
  const ReservedPort master_port_;
  detail::StoreServer store_;
  std::optional<Healer> healer_;

  std::optional<int> first_seen_;  // The first rank that was seen to have failed.
  Clock::time_point judge_by_;
  std::optional<int> status_;
  std::optional<int> culprit_;
  std::string verdict_;
  std::optional<int> stopping_;  // The signal that the ranks were sent.
  std::optional<Clock::time_point> kill_at_;
  Clock::time_point awake_since_ = Clock::now();
  bool is_paused_ = false;
  bool was_asked_to_save_ = false;
  bool has_stopped_ = false;  // A rank has, on request.
  bool has_killed_ = false;
  std::set<int> interrupted_;  // Hosts.
  AttemptResult result_;
};

}  // namespace

AttemptResult run_attempt(const RunOptions& options, Hosts& hosts, const std::map<int, int>& counts,
                          int number) {
  return Attempt(options, hosts, counts, number).supervise();
}

}  // namespace lockstep::cli
