// The hosts of a job, as the launcher of host 0 sees them. Its own is just one of them.
//
// Protocol. Another host's launcher starts with "hello", with host, least and most. Besides its
// agent's orders it then takes "say", with text, and "exit", with status and perhaps text.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "run/agent.hpp"
#include "run/links.hpp"

namespace lockstep::cli {

class Hosts {
 public:
  // An agent's news, or "lost" with why, or "hello".
  struct Event {
    int host = 0;
    Json news;  // Null if the deadline has passed.

    [[nodiscard]] bool is(const char* what) const {
      return !news.is_null() && news.at("is") == what;
    }
  };

  Hosts(const RunOptions& options, Signals& signals);

  [[nodiscard]] std::vector<int> present() const;

  [[nodiscard]] Event next(std::optional<Signals::Clock::time_point> deadline);

  void tell(int host, const Json& order);

  // The replies of those that are not lost meanwhile. Throws a host's error. Other events are kept.
  std::map<int, Json> ask(const std::map<int, Json>& orders);
  std::map<int, Json> ask(const std::vector<int>& hosts, const Json& order);

  // On every host.
  void announce(const std::string& text);

  // Lets the other hosts' launchers exit.
  void dismiss(int status);

 private:
  Event receive(std::optional<Signals::Clock::time_point> deadline);
  Event greet(int link, const Json& hello);

  const RunOptions& options_;
  Agent agent_;
  std::unique_ptr<Links> links_;  // Null, like the listener, in a job of one host.
  std::unique_ptr<detail::TcpListener> listener_;
  std::map<int, int> link_of_;  // By host.
  std::deque<Event> kept_;
};

}  // namespace lockstep::cli
