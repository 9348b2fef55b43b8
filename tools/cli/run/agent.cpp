#include "run/agent.hpp"

#include <fmt/format.h>

#include <algorithm>

#include <lockstep/error.hpp>

#include "run/guard.hpp"
#include "run/variables.hpp"

namespace lockstep::cli {

Agent::~Agent() { end_ranks(); }

Json Agent::obey(const Json& order) {
  const std::string what = order.at("is");
  if (what == "signal") {
    signal(order.at("number"));
    return {};
  }
  Json reply;
  try {
    reply = what == "prepare"  ? prepare()
            : what == "start"  ? start(order)
            : what == "finish" ? finish()
                               : examine(order.at("backend"));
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
  const auto launch = order.get<Launch>();
  const int count = static_cast<int>(places_.size());
  first_rank_ = launch.first_rank;
  relay_ = std::make_unique<Relay>(first_rank_, count, options_.log_dir, launch.attempt);
  Json processes = Json::array();
  for (int local = 0; local < count; ++local) {
    const RankProcess& process = ranks_.emplace_back(RankProcess::Setup{
        options_.command, variables_of(options_, launch, local, count, places_[local].device),
        signals_.original_mask(), first_rank_ + local == 0, relay_->ends_of(local),
        places_[local].binding});
    if (!process.warning().empty())
      say(fmt::format("warning: rank {} {}", first_rank_ + local, process.warning()));
    processes.push_back(process.id());
  }
  relay_->start();
  return {{"processes", processes}};
}

void Agent::end_ranks() {
  signal(SIGKILL);
  ranks_.clear();
  end_descendants();
  if (relay_)
    await_unless_stopped(std::async(std::launch::async, &Relay::finish, relay_.get()),
                         std::chrono::seconds(1));
}

Json Agent::finish() {
  const std::size_t count = ranks_.size();
  end_ranks();
  Json lines = Json::array();
  for (std::size_t local = 0; local < count; ++local)
    lines.push_back(relay_->last_lines(static_cast<int>(local)));
  relay_.reset();
  return {{"last_lines", lines}};
}

Json Agent::examine(const std::string& backend) {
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
  for (int local = 0; local < std::ssize(ranks_); ++local) {
    if (!ranks_[local].has_just_ended()) continue;
    may_have_orphans_ =
        false;  // Looking is slow, so it is left until a signal has no other explanation.
    const Ending ending = ranks_[local].ending().value_or(Ending{});
    return {{"is", "ended"},
            {"rank", first_rank_ + local},
            {"by_signal", ending.by_signal},
            {"number", ending.number}};
  }
  if (std::exchange(may_have_orphans_, false))
    reap_orphans([this](pid_t child) {
      return std::ranges::any_of(ranks_,
                                 [=](const RankProcess& rank) { return rank.keeps(child); });
    });
  const int number = signals_.next(deadline);
  may_have_orphans_ = number == SIGCHLD;
  if (number < 0) return {};
  if (number == SIGCHLD || number == SIGPIPE || number == kNews) return {{"is", "nothing"}};
  return {{"is", "signalled"}, {"number", number}};
}

bool Agent::is_any_running() const {
  return std::ranges::any_of(ranks_, [](const RankProcess& rank) { return !rank.ending(); });
}

void Agent::signal(int number) {
  for (RankProcess& rank : ranks_) rank.signal(number);
}

}  // namespace lockstep::cli
