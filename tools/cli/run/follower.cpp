#include "run/follower.hpp"

#include <fmt/format.h>

#include <lockstep/error.hpp>

#include "run/agent.hpp"
#include "run/links.hpp"

namespace lockstep::cli {
namespace {

using Clock = Signals::Clock;

class Follower {
 public:
  Follower(const RunOptions& options, Signals& signals)
      : options_(options), agent_(options, signals), links_(options.host_timeout) {}

  int run() {
    if (const int number = connect()) return 128 + number;
    send({{"is", "hello"},
          {"host", options_.host_rank},
          {"least", options_.least_hosts},
          {"most", options_.most_hosts}});
    while (true) {
      while (const auto arrival = links_.take()) {
        if (const auto status = take(arrival->message)) return *status;
      }
      const Json news = agent_.next_news(std::nullopt);
      if (!news.is_null() && news.at("is") != "nothing" && has_started_) send(news);
      if (const int number = ending_signal_in(news); number != 0 && !agent_.has_ranks())
        return 128 + number;
    }
  }

 private:
  void send(const Json& message) { links_.send(link_, message); }

  // Returns 0, or the signal that has ended the wait.
  int connect() {
    const detail::Credentials credentials = credentials_between_launchers();
    const auto timeout = detail::Config({}).settings().timeout;
    const auto deadline = Signals::after(timeout);
    const auto mention_at = Signals::after(options_.host_timeout);
    for (bool has_mentioned = false;;) {
      std::string obstacle;
      if (const int socket = dial(options_.address, credentials, std::chrono::seconds(3), obstacle);
          socket >= 0) {
        link_ = links_.add(socket);
        return 0;
      }
      if (Clock::now() >= deadline) {
        throw Error(ErrorCode::timeout,
                    fmt::format("cannot reach host 0 at {} within {:g} s: {}",
                                options_.address.text(), timeout.count(), obstacle));
      }
      if (Clock::now() >= mention_at && !std::exchange(has_mentioned, true))
        say(fmt::format("waiting for host 0 at {}: {}", options_.address.text(), obstacle));
      if (const int number =
              ending_signal_in(agent_.next_news(Signals::after(std::chrono::milliseconds(100)))))
        return number;
    }
  }

  // The status to exit with, if it is time.
  std::optional<int> take(const Json& message) {
    const std::string what = message.at("is");
    if (message.contains("text")) say(message.at("text"));
    if (what == "say") return std::nullopt;
    if (what == "exit" && !has_started_ && !message.contains("text"))
      say("the job has ended without this host");
    if (what == "exit") return message.at("status").get<int>();
    if (what == "lost") {
      say(fmt::format("host 0 is lost, so the job ends here: {}",
                      message.at("why").get<std::string>()));
      stop_ranks();
      return 1;
    }
    has_started_ = has_started_ || what == "start";
    if (const Json reply = agent_.obey(message); !reply.is_null()) send(reply);
    return std::nullopt;
  }

  void stop_ranks() {
    agent_.signal(SIGTERM);
    agent_.signal(SIGCONT);
    const auto deadline = Signals::after(std::min(options_.grace, kGraceAfterLoss));
    while (agent_.is_any_running() && Clock::now() < deadline &&
           ending_signal_in(agent_.next_news(deadline)) != SIGINT)
      continue;
  }

  const RunOptions& options_;
  Agent agent_;
  Links links_;
  int link_ = 0;
  bool has_started_ = false;
};

}  // namespace

int follow(const RunOptions& options, Signals& signals) { return Follower(options, signals).run(); }

}  // namespace lockstep::cli
