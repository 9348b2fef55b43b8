// Does on one host what the launcher of host 0 orders, and tells what happens there.
//
// Protocol. Orders and news are JSON objects, whose member `is` says what they are.
//
//   Order    With                              Reply, whose `is` is "reply"
//   prepare                                    ranks: how many this host can start; needed
//   start    see Launch in variables.hpp       processes: their numbers
//   signal   number                            none
//   finish                                     last_lines: of each rank. Nothing is left running
//   examine  backend                           is_faulty, and findings as text
//
// A reply may have `error` and `status` instead. News is "ended", with rank, by_signal and number,
// and "signalled", with number.
#pragma once

#include <nlohmann/json.hpp>

#include <deque>
#include <optional>

#include "run/hardware.hpp"
#include "run/rank_process.hpp"
#include "run/relay.hpp"
#include "run/signals.hpp"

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
  Json examine(const std::string& backend);
  void end_ranks();

  const RunOptions& options_;
  Signals& signals_;
  Hardware hardware_;
  std::vector<RankPlace> places_;
  int first_rank_ = 0;
  std::unique_ptr<Relay> relay_;
  std::deque<RankProcess> ranks_;
  bool may_have_orphans_ = false;
};

}  // namespace lockstep::cli
