#include "run/agent.hpp"

#include <fmt/format.h>

#include <algorithm>

#include <lockstep/error.hpp>

#include "run/guard.hpp"

namespace lockstep::cli {

Agent::~Agent() { end_ranks(); }

Json Agent::obey(const Json& order) {
  const std::string what = order.at("is");
  if (what == "signal" && order.contains("rank")) {
    if (const auto one = ranks_.find(order.at("rank")); one != ranks_.end())
      one->second.signal(order.at("number"));
  } else if (what == "signal") {
    signal(order.at("number"));
  } else if (what == "add") {
    add(order);
  } else if (what == "print") {
    const auto& [relay, place] = outputs_.at(order.at("local"));
    relay->print(place, order.at("text"));
  }
  if (what == "signal" || what == "add" || what == "print") return {};
  Json reply;
  try {
    reply = what == "prepare"  ? prepare()
            : what == "start"  ? start(order)
            : what == "finish" ? finish()
                               : examine(order);
  } catch (const std::exception& error) {
    reply = {{"error", error.what()}, {"status", exit_status(error)}};
  }
  reply["is"] = "reply";
  return reply;
}

Json Agent::prepare() {
  places_ = hardware_.place_ranks();
  // A host that cannot do without a lost device stays out, if the job can do without the host.
  if (hardware_.has_lost_device() && !options_.is_elastic && options_.host_rank != 0 &&
      options_.least_hosts < options_.most_hosts)
    places_.clear();
  return {{"ranks", places_.size()}, {"needed", options_.least_ranks}};
}

Json Agent::start(const Json& order) {
  launch_ = order.get<Launch>();
  const int count = static_cast<int>(places_.size());
  Relay& relay = relays_.emplace_back(launch_.first_rank, count, options_.log_dir, launch_.attempt);
  Json processes = Json::array();
  for (int local = 0; local < count; ++local) {
    outputs_.emplace_back(&relay, local);
    processes.push_back(start_rank(launch_, local, count, ""));
  }
  relay.start(launch_.heals);
  return {{"processes", processes}};
}

pid_t Agent::start_rank(const Launch& launch, int local, int local_size, const std::string& seed) {
  const int rank = launch.first_rank + local;
  const RankPlace none;
  const RankPlace& place = local < std::ssize(places_) ? places_[local] : none;
  auto variables = variables_of(options_, launch, local, local_size, place.device);
  if (!seed.empty()) variables["LOCKSTEP_SEED"] = seed;
  const auto& [relay, output] = outputs_.at(local);
  const RankProcess& process =
      ranks_
          .try_emplace(rank, RankProcess::Setup{options_.command, std::move(variables),
                                                signals_.original_mask(), rank == 0,
                                                relay->ends_of(output), place.binding})
          .first->second;
  if (!process.warning().empty()) say(fmt::format("warning: rank {} {}", rank, process.warning()));
  return process.id();
}

void Agent::add(const Json& order) {
  const int rank = order.at("rank");
  const int local = order.at("local");
  Launch launch = launch_;
  launch.first_rank = rank - local;
  launch.world_size = rank + 1;
  try {
    while (std::ssize(outputs_) <= local) {
      outputs_.emplace_back(&relays_.emplace_back(rank, 1, options_.log_dir, launch.attempt), 0);
      relays_.back().start(true);
    }
    const int local_size = std::min(static_cast<int>(outputs_.size()), launch.world_size);
    news_.push_back({{"is", "added"},
                     {"rank", rank},
                     {"process", start_rank(launch, local, local_size, order.at("seed"))}});
  } catch (const std::exception& error) {
    say(error.what());
    news_.push_back({{"is", "ended"}, {"rank", rank}, {"by_signal", false}, {"number", 1}});
  }
}

void Agent::end_ranks() {
  signal(SIGKILL);
  ranks_.clear();
  news_.clear();
  end_descendants();
  for (Relay& relay : relays_)
    await_unless_stopped(std::async(std::launch::async, &Relay::finish, &relay),
                         std::chrono::seconds(1));
}

Json Agent::finish() {
  end_ranks();
  Json lines = Json::array();
  for (const auto& [relay, place] : std::exchange(outputs_, {}))
    lines.push_back(relay->last_lines(place));
  relays_.clear();
  return {{"last_lines", lines}};
}

Json Agent::examine(const Json& order) {
  const std::string backend = order.at("backend");
  for (const int local : order.at("faulty")) hardware_.lose_device_of(local);
  Findings findings;
  const std::shared_future done =
      std::async(std::launch::async, [&] { findings = hardware_.examine(backend); });
  await_unless_stopped(done, std::chrono::milliseconds(250));
  done.get();
  Json shown = Json::array();
  for (const Finding& finding : findings) {
    if (finding.status == Finding::Status::fault || finding.status == Finding::Status::note)
      shown.push_back(describe(finding));
  }
  return {{"is_faulty", has_fault(findings)}, {"findings", shown}};
}

Json Agent::next_news(std::optional<Signals::Clock::time_point> deadline) {
  if (!news_.empty()) {
    Json first = std::move(news_.front());
    news_.pop_front();
    return first;
  }
  for (auto& [rank, process] : ranks_) {
    if (!process.has_just_ended()) continue;
    may_have_orphans_ =
        false;  // Looking is slow, so it is left until a signal has no other explanation.
    const Ending ending = process.ending().value_or(Ending{});
    return {{"is", "ended"},
            {"rank", rank},
            {"by_signal", ending.by_signal},
            {"number", ending.number}};
  }
  if (std::exchange(may_have_orphans_, false))
    reap_orphans([this](pid_t child) {
      return std::ranges::any_of(ranks_,
                                 [=](const auto& rank) { return rank.second.keeps(child); });
    });
  const int number = signals_.next(deadline);
  may_have_orphans_ = number == SIGCHLD;
  if (number < 0) return {};
  if (number == SIGCHLD || number == SIGPIPE || number == kNews) return {{"is", "nothing"}};
  return {{"is", "signalled"}, {"number", number}};
}

bool Agent::is_any_running() const {
  return std::ranges::any_of(ranks_, [](const auto& rank) { return !rank.second.ending(); });
}

void Agent::signal(int number) {
  for (auto& [rank, process] : ranks_) process.signal(number);
}

}  // namespace lockstep::cli
