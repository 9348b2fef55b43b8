// Does on one host what the launcher of host 0 orders, and tells what happens there.
//
// Protocol. Orders and news are JSON objects, whose member `is` says what they are.
//
//   Order    With                              Reply, whose `is` is "reply"
//   prepare                                    ranks: how many this host can start; needed
//   start    see Launch in variables.hpp       processes: their numbers
//   signal   number, and perhaps one rank      none
//   add      rank, local, seed                 none. It starts a replacement
//   print    local, text                       none. It goes out as if that rank had printed it
//   finish                                     last_lines: of each rank. Nothing is left running
//   examine  backend, faulty                   is_faulty, and findings as text
//
// A reply may have `error` and `status` instead. News is "ended", with rank, by_signal and number;
// "added", with rank and process; and "signalled", with number.
#pragma once

#include <nlohmann/json.hpp>

#include <deque>
#include <optional>

#include "run/hardware.hpp"
#include "run/rank_process.hpp"
#include "run/relay.hpp"
#include "run/signals.hpp"
#include "run/variables.hpp"

namespace lockstep::cli {

using Json = nlohmann::json;

// The signal that ends the job, if that is the news. Else 0.
[[nodiscard]] inline int ending_signal_in(const Json& news) {
  return !news.is_null() && news.at("is") == "signalled" && ends_job(news.at("number"))
             ? news.at("number").get<int>()
             : 0;
}

class Agent {
 public:
  Agent(const RunOptions& options, Signals& signals)
      : options_(options), signals_(signals), hardware_(options) {}
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent();

  // The reply, or null.
  Json obey(const Json& order);

  // Null if the deadline has passed, and "nothing" if something else has ended the wait.
  [[nodiscard]] Json next_news(std::optional<Signals::Clock::time_point> deadline);

  [[nodiscard]] bool has_ranks() const { return !ranks_.empty(); }
  [[nodiscard]] bool is_any_running() const;
  void signal(int number);

 private:
  Json prepare();
  Json start(const Json& order);
  Json finish();
  pid_t start_rank(const Launch& launch, int local, int local_size, const std::string& seed);
  void add(const Json& order);
  Json examine(const Json& order);
  void end_ranks();

  const RunOptions& options_;
  Signals& signals_;
  Hardware hardware_;
  std::vector<RankPlace> places_;
  Launch launch_;
  std::deque<Relay>
      relays_;  // One for the first local ranks, and one for each that has been added.
  std::vector<std::pair<Relay*, int>> outputs_;  // By local rank: its relay, and its place there.
  std::map<int, RankProcess> ranks_;
  std::deque<Json> news_;
  bool may_have_orphans_ = false;
};

}  // namespace lockstep::cli
