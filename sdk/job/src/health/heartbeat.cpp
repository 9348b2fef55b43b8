#include "health/heartbeat.hpp"

#include <fmt/format.h>

#include <charconv>
#include <condition_variable>
#include <cstring>
#include <thread>

#include <lockstep/detail/backend.hpp>
#include <lockstep/env.hpp>
#include <lockstep/rendezvous/store_client.hpp>
#include <lockstep/rendezvous/store_server.hpp>

namespace lockstep::detail {
namespace {

struct Started {
  explicit Started(const Runtime& /*runtime*/) {}
  mutable std::atomic_flag flag;
};

void beat(const std::stop_token& stop, const Runtime& runtime,
          const std::shared_ptr<const Rendezvous>& rendezvous,
          std::chrono::duration<double> interval) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::optional<std::uint64_t> completed;
  for (std::condition_variable_any never; !stop.stop_requested();
       never.wait_for(lock, stop, interval, [] { return false; })) {
    const Activity activity = activity_of(runtime);
    StoreClient::heartbeat(*rendezvous, runtime.settings().backend,
                           std::exchange(completed, activity.completed) != activity.completed,
                           activity.pending == 0
                               ? ""
                               : fmt::format("waits for \"{:.200}\", the oldest of {} pending",
                                             activity.oldest, activity.pending));
  }
}

}  // namespace

void start_heartbeat(const Runtime& runtime, const std::shared_ptr<const Rendezvous>& rendezvous) {
  const char* given = std::getenv(kHeartbeatVariable);
  double seconds = 0;
  if (given != nullptr) std::from_chars(given, given + std::strlen(given), seconds);
  if (seconds <= 0 || !rendezvous->has_launcher || attachment<Started>(runtime).flag.test_and_set())
    return;
  // An Env drops its listeners as it ends, and with this one the thread.
  const auto thread = std::make_shared<std::jthread>(beat, runtime, rendezvous,
                                                     std::chrono::duration<double>(seconds));
  runtime.events()[kEnvStopped].listen({"", [thread](const std::any&) {}});
}

}  // namespace lockstep::detail
