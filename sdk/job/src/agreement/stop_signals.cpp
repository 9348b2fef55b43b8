#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <mutex>

#include <lockstep/detail/stop_signals.hpp>
#include <lockstep/error.hpp>

namespace lockstep::detail {
namespace {

constexpr std::array kSignals{SIGINT, SIGTERM, SIGUSR1};

std::atomic<int> latest_signal{0};
std::mutex handlers_mutex;  // Guards the next two.
int holders = 0;
std::array<struct sigaction, kSignals.size()> earlier_actions;

void note(int number) { latest_signal = number; }

}  // namespace

StopSignals::StopSignals() {
  const std::scoped_lock lock(handlers_mutex);
  if (holders++ > 0) return;
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &earlier_actions[i]);
    struct sigaction action{};
    action.sa_handler = note;
    action.sa_flags = SA_RESTART | (kSignals[i] == SIGINT ? SA_RESETHAND : 0);
    if (earlier_actions[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  const std::scoped_lock lock(handlers_mutex);
  if (--holders > 0) return;
  for (std::size_t i = 0; i < kSignals.size(); ++i)
    sigaction(kSignals[i], &earlier_actions[i], nullptr);
  latest_signal = 0;
}

int StopSignals::latest() noexcept { return latest_signal; }

void throw_stopped(const std::string& message) {
  static const std::terminate_handler kEarlier = std::set_terminate([] {
    if (const auto exception = std::current_exception()) {
      if (const Error error = as_error(exception); error.code() == ErrorCode::stopped) {
        std::fprintf(stderr, "lockstep: %s\n", error.what());
        std::fflush(nullptr);
        _exit(exit_status(error));
      }
    }
    kEarlier();
  });
  throw Error(ErrorCode::stopped, message);
}

}  // namespace lockstep::detail
