#include "run/hosts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include <lockstep/error.hpp>
#include <lockstep/os/launcher.hpp>

namespace lockstep::cli {

Hosts::Hosts(const RunOptions& options, Signals& signals)
    : options_(options), agent_(options, signals) {
  if (options.most_hosts == 1) return;
  links_ = std::make_unique<Links>(options.host_timeout);
  listener_ =
      std::make_unique<detail::TcpListener>(options.address, credentials_between_launchers(),
                                            [this](int socket) { links_->add(socket); });
}

std::vector<int> Hosts::present() const {
  std::vector<int> hosts{0};
  for (const auto& [host, link] : link_of_) hosts.push_back(host);
  return hosts;
}

Hosts::Event Hosts::next(std::optional<Signals::Clock::time_point> deadline) {
  if (kept_.empty()) return receive(deadline);
  Event first = std::move(kept_.front());
  kept_.pop_front();
  return first;
}

Hosts::Event Hosts::receive(std::optional<Signals::Clock::time_point> deadline) {
  while (auto arrival = links_ ? links_->take() : std::nullopt) {
    const auto known =
        std::ranges::find(link_of_, arrival->link, &std::pair<const int, int>::second);
    if (arrival->message.at("is") == "hello") return greet(arrival->link, arrival->message);
    if (known == link_of_.end()) continue;
    Event event{known->first, std::move(arrival->message)};
    if (event.is("lost")) link_of_.erase(known);
    return event;
  }
  return {0, agent_.next_news(deadline)};
}

Hosts::Event Hosts::greet(int link, const Json& hello) {
  const int host = hello.at("host");
  std::string refusal;
  if (hello.at("least") != options_.least_hosts || hello.at("most") != options_.most_hosts) {
    refusal = fmt::format("host {} is turned away: its --hosts differs from that of host 0", host);
  } else if (host <= 0 || host >= options_.most_hosts) {
    refusal = fmt::format("host {} is turned away: --hosts has no such rank", host);
  } else if (!link_of_.emplace(host, link).second) {
    refusal = fmt::format("a second host with --host-rank {} is turned away", host);
  }
  if (!refusal.empty()) {
    say(refusal);
    links_->send(link, {{"is", "exit"}, {"status", 2}, {"text", refusal}});
  }
  return {host, hello};
}

void Hosts::tell(int host, const Json& order) {
  if (host == 0) agent_.obey(order);
  if (link_of_.contains(host)) links_->send(link_of_[host], order);
}

std::map<int, Json> Hosts::ask(const std::map<int, Json>& orders) {
  std::set<int> awaited;
  for (const auto& [host, order] : orders) {
    if (!link_of_.contains(host)) continue;
    tell(host, order);
    awaited.insert(host);
  }
  std::map<int, Json> replies;
  if (orders.contains(0)) replies[0] = agent_.obey(orders.at(0));
  while (!awaited.empty()) {
    Event event = receive(std::nullopt);
    if (ending_signal_in(event.news) != 0 && orders.begin()->second.at("is") == "examine")
      throw Error(ErrorCode::failed, "the job was stopped during the health check");
    if (event.is("reply") || event.is("lost")) awaited.erase(event.host);
    if (event.is("reply")) {
      replies[event.host] = std::move(event.news);
    } else if (!event.news.is_null()) {
      kept_.push_back(std::move(event));
    }
  }
  for (const auto& [host, reply] : replies) {
    if (!reply.contains("error")) continue;
    throw Error(
        reply.at("status") == 2 ? ErrorCode::invalid_setting : ErrorCode::failed,
        (links_ ? fmt::format("on host {}: ", host) : "") + reply.at("error").get<std::string>());
  }
  return replies;
}

std::map<int, Json> Hosts::ask(const std::vector<int>& hosts, const Json& order) {
  std::map<int, Json> orders;
  for (const int host : hosts) orders[host] = order;
  return ask(orders);
}

void Hosts::announce(const std::string& text) {
  say(text);
  if (os::read_launcher() == os::Launcher::slurm) return;  // All hosts' output goes to one place.
  for (const auto& [host, link] : link_of_) links_->send(link, {{"is", "say"}, {"text", text}});
}

void Hosts::dismiss(int status) {
  listener_.reset();
  for (const auto& [host, link] : link_of_)
    links_->send(link, {{"is", "exit"}, {"status", status}});
}

}  // namespace lockstep::cli
