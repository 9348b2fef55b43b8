// The store through which the ranks of a job find each other. It may change at any time.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>

namespace lockstep::detail {

// The variable that gives a rank the store's address.
inline constexpr const char* kStoreVariable = "LOCKSTEP_STORE";

// If set, the seconds between the pulses of a rank.
inline constexpr const char* kPulseVariable = "LOCKSTEP_PULSE";

// Serves on a thread of its own, on a local socket that has no file, to this user alone.
// Thread-safe.
class StoreServer {
 public:
  explicit StoreServer(int ranks);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

  [[nodiscard]] const std::string& address() const;

  // Says that a rank's process has ended, so that nobody waits for it to join.
  void mark_ended(int rank);

  // The peer because of which a rank says that it has failed.
  [[nodiscard]] std::optional<int> culprit_of(int rank) const;

  // The backend that a rank has last joined with, unless that is cpu. Else empty.
  [[nodiscard]] std::string backend() const;

  struct Pulse {
    std::chrono::steady_clock::time_point time;
    std::string activity;  // Empty if the rank has nothing pending.
    std::string backend;   // Of the Env that has.
  };
  [[nodiscard]] std::optional<Pulse> latest_pulse(int rank) const;
  [[nodiscard]] std::chrono::steady_clock::time_point latest_progress() const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace lockstep::detail
