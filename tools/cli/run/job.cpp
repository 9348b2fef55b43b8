#include "run/job.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/resource.h>

#include <lockstep/error.hpp>

#include "run/attempt.hpp"
#include "run/follower.hpp"
#include "run/guard.hpp"

namespace lockstep::cli {
namespace {

// For each rank: a socket of the store, and on its own host both ends of two pipes and a log.
void make_room_for_files(int ranks, int hosts) {
  const rlim_t needed = (5 + static_cast<rlim_t>(hosts)) * ranks + (hosts > 1 ? hosts + 320 : 64);
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return;
  limit.rlim_cur = needed;
  if (setrlimit(RLIMIT_NOFILE, &limit) == 0) return;
  throw Error(
      ErrorCode::invalid_setting,
      fmt::format("{} ranks need {} open files, but the limit is {}. Raise it with ulimit -n.",
                  ranks * hosts, needed, limit.rlim_max));
}

using Clock = Signals::Clock;

std::string counted(std::size_t number, const char* thing) {
  return fmt::format("{} {}{}", number, thing, number == 1 ? "" : "s");
}

class Job {
 public:
  Job(const RunOptions& options, Signals& signals) : options_(options), hosts_(options, signals) {}

  int lead() {
    int status = 0;
    try {
      const int number = gather();
      status = number != 0 ? 128 + number : run();
    } catch (const std::exception& error) {
      hosts_.announce(error.what());
      status = exit_status(error);
    }
    hosts_.dismiss(status);
    return status;
  }

 private:
  // Waits for the other hosts. Returns 0, or the signal that has ended the wait.
  int gather() {
    if (options_.most_hosts == 1) return 0;
    const auto timeout = detail::Config({}).settings().timeout;
    const auto deadline = Signals::after(timeout);
    auto go_on_at = Signals::after(options_.host_timeout);
    for (bool has_mentioned = false; std::ssize(hosts_.present()) < options_.most_hosts;) {
      if (Clock::now() >= std::min(go_on_at, deadline)) {
        if (std::ssize(hosts_.present()) >= options_.least_hosts) break;
        if (Clock::now() >= deadline)
          throw Error(ErrorCode::timeout,
                      fmt::format("{} did not come within {:g} s", absent(), timeout.count()));
        if (!std::exchange(has_mentioned, true)) say(fmt::format("waiting for {}", absent()));
        go_on_at = deadline;
      }
      const Hosts::Event event = hosts_.next(std::min(go_on_at, deadline));
      if (event.is("hello")) go_on_at = Signals::after(options_.host_timeout);
      if (const int number = ending_signal_in(event.news)) return number;
    }
    if (std::ssize(hosts_.present()) < options_.most_hosts)
      hosts_.announce(fmt::format("starting without {}", absent()));
    return 0;
  }

  [[nodiscard]] std::string absent() const {
    const std::vector<int> present = hosts_.present();
    std::vector<int> absent;
    for (int host = 0; host < options_.most_hosts; ++host) {
      if (!std::ranges::binary_search(present, host)) absent.push_back(host);
    }
    return fmt::format("host{} {}", absent.size() > 1 ? "s" : "", fmt::join(absent, ", "));
  }

  int run() {
    for (int number = 0;; ++number) {
      const std::map<int, int> counts = prepare();
      std::size_t ranks = 0;
      for (const auto& [host, count] : counts) ranks += count;
      if (number > 0) {
        hosts_.announce(fmt::format(
            "restart {} of {}, on {}{}", number, options_.max_restarts, counted(ranks, "rank"),
            options_.most_hosts > 1 ? " and " + counted(counts.size(), "host") : ""));
      }
      const AttemptResult result = run_attempt(options_, hosts_, counts, number);
      if (result.status == 0 || result.status == kStoppedStatus || result.was_told_to_stop)
        return result.status;

      const bool is_hardware = examine(counts, result);
      if (options_.restart == RunOptions::Restart::never ||
          (options_.restart == RunOptions::Restart::hardware && !is_hardware))
        return result.status;
      if (number == options_.max_restarts)
        hosts_.announce(fmt::format("giving up after {} restarts", number));
      if (number == options_.max_restarts || has_been_told_to_stop()) return result.status;
    }
  }

  // How many ranks each host that is fit will start. Throws if that is no job.
  std::map<int, int> prepare() {
    constexpr int kMostRanksOfAHost = 1 << 16;
    std::map<int, int> counts;
    for (const auto& [host, reply] : hosts_.ask(hosts_.present(), {{"is", "prepare"}})) {
      const int ranks = reply.at("ranks");
      const int needed = reply.at("needed");
      if (ranks < 0 || ranks > kMostRanksOfAHost)
        throw Error(ErrorCode::failed, fmt::format("host {} offers {} ranks", host, ranks));
      if (ranks >= needed) {
        counts[host] = ranks;
      } else if (host == 0) {
        throw Error(ErrorCode::failed,
                    fmt::format("the job needs {} devices, and has {}", needed, ranks));
      } else {
        hosts_.announce(fmt::format("host {} has too few healthy devices", host));
      }
    }
    if (std::ssize(counts) < options_.least_hosts)
      throw Error(ErrorCode::failed, fmt::format("the job needs {} hosts, and has {}",
                                                 options_.least_hosts, counts.size()));
    return counts;
  }

  // Whether any host or rank blames its hardware, or is lost.
  bool examine(const std::map<int, int>& counts, const AttemptResult& result) {
    std::map<int, Json> orders;
    for (const auto& [host, count] : counts)
      orders[host] = {{"is", "examine"}, {"backend", result.backend}, {"faulty", Json::array()}};
    for (const Rank& rank : result.faulty) orders[rank.host]["faulty"].push_back(rank.local);
    bool is_faulty = false;
    std::string findings;
    const auto replies = hosts_.ask(orders);
    for (const auto& [host, count] : counts) {
      if (!replies.contains(host)) findings += fmt::format("\n  host {} is lost", host);
    }
    findings += result.faults;
    is_faulty = !findings.empty();
    for (const auto& [host, reply] : replies) {
      is_faulty = is_faulty || reply.at("is_faulty").get<bool>();
      for (const std::string finding : reply.at("findings"))
        findings += options_.most_hosts > 1 ? fmt::format("\n  host {}: {}", host, finding)
                                            : "\n  " + finding;
    }
    hosts_.announce(fmt::format("the health check has found {} hardware fault{}",
                                is_faulty ? "a" : "no", findings));
    return is_faulty || result.has_lost_ranks;
  }

  // By a signal that has come while no rank was there to get it. Other events are over and done
  // with.
  bool has_been_told_to_stop() {
    for (auto event = hosts_.next(Clock::now()); !event.news.is_null();
         event = hosts_.next(Clock::now())) {
      if (ending_signal_in(event.news) != 0 ||
          (event.is("signalled") && event.news.at("number") == SIGUSR1))
        return true;
    }
    return false;
  }

  const RunOptions& options_;
  Hosts hosts_;
};

}  // namespace

int run(const RunOptions& options) {
  make_room_for_files(options.most_ranks, options.most_hosts);
  if (std::error_code failure;
      !options.log_dir.empty() &&
      (std::filesystem::create_directories(options.log_dir, failure), failure))
    throw Error(ErrorCode::invalid_setting,
                fmt::format("cannot make {}: {}", options.log_dir.string(), failure.message()));
  return run_guarded(
      [&](Signals& signals) {
        return options.host_rank == 0 ? Job(options, signals).lead() : follow(options, signals);
      },
      options.heals);
}

}  // namespace lockstep::cli
