#include "collectives/healing_state.hpp"

#include <algorithm>
#include <csignal>
#include <thread>

#include <lockstep/error.hpp>
#include <lockstep/os/blocked_signals.hpp>
#include <lockstep/plugin/error.hpp>

namespace lockstep::detail {
namespace {

using Json = HealingState::Json;

// The launcher answers several times a second, but may have to wait for a host that is silent.
constexpr std::chrono::duration<double> kLeastTimeout{60};

Json ask(LauncherClient& launcher, const Json& message) {
  std::string bytes;
  Json::to_cbor(message, bytes);
  while (true) {
    Json answer = Json::from_cbor(launcher.call(bytes));
    if (answer.at("is") != "wait") return answer;
  }
}

}  // namespace

HealingState* HealingState::of(const std::shared_ptr<const Rendezvous>& rendezvous,
                               const Settings& settings) {
  if (!rendezvous->heals) return nullptr;
  static auto* const kState = new HealingState(rendezvous, settings);
  return kState;
}

HealingState::HealingState(std::shared_ptr<const Rendezvous> rendezvous, const Settings& settings)
    : rendezvous_(std::move(rendezvous)),
      timeout_(std::max(settings.timeout, kLeastTimeout)),
      rank_(rendezvous_->place.rank),
      size_(rendezvous_->place.world_size),
      generation_{.number = -1, .members = {rank_}} {
  auto now = call({{"is", "hello"}}).at("generation").get<Generation>();
  now.committed = 0;  // An earlier program may have been this rank.
  if (std::ranges::count(now.members, rank()) > 0) enter(std::move(now));
  const os::BlockedSignals blocked;
  std::thread(&HealingState::watch, this).detach();
}

Generation HealingState::generation() const {
  const std::scoped_lock lock(mutex_);
  return generation_;
}

void HealingState::on_end_of(int generation, std::function<void()> abort) {
  std::unique_lock lock(mutex_);
  if (generation < 0) return;
  aborts_.emplace(generation, std::move(abort));
  lock.unlock();
  abort_up_to(-1);
}

void HealingState::abort_up_to(int generation) {
  const std::scoped_lock lock(mutex_);
  ended_ = std::max(ended_, generation);
  while (!aborts_.empty() && aborts_.begin()->first <= ended_)
    aborts_.extract(aborts_.begin()).mapped()();
}

void HealingState::end_generation() { abort_up_to(number_); }

void HealingState::enter(Generation next) {
  end_generation();
  const std::scoped_lock lock(mutex_);
  rank_ = static_cast<int>(std::ranges::find(next.members, rendezvous_->place.rank) -
                           next.members.begin());
  size_ = static_cast<int>(next.members.size());
  number_ = next.number;
  committed = next.committed;
  generation_ = std::move(next);
}

Json HealingState::call(const Json& message) const {
  plugin::ErrorSlot error;
  Json answer;
  const lks_status status = plugin::guard(&error, [&] {
    LauncherClient launcher(*rendezvous_, timeout_);
    answer = ask(launcher, message);
  });
  if (status != LKS_OK) throw Error(ErrorCode::failed, Error(error, "").what());
  return answer;
}

void HealingState::report_abort() const { call({{"is", "abort"}}); }

// If the launcher has gone, so will this process.
void HealingState::watch() {
  plugin::ErrorSlot ignored;
  plugin::guard(&ignored, [&] {
    LauncherClient launcher(*rendezvous_, std::chrono::hours(24 * 365));
    for (Json known{{"is", "watch"}};;) {
      known = ask(launcher, known);
      if (known.at("is") == "lost") raise(SIGKILL);  // The job has gone on without it.
      const int number = known.at("generation");
      if (known.at("is_broken").get<bool>()) abort_up_to(number);
      changes_in_ = known.at("has_changes").get<bool>() ? number : -2;
    }
  });
}

}  // namespace lockstep::detail
