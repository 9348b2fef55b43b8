// The store through which the ranks of a job find each other.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/os/endpoint.hpp>

namespace lockstep::detail {

// The store's name, and on another host also @ and the address of its listener.
inline constexpr const char* kStoreVariable = "LOCKSTEP_STORE";

// If set, the seconds between the heartbeats of a rank.
inline constexpr const char* kHeartbeatVariable = "LOCKSTEP_HEARTBEAT";

// Serves on a thread of its own, on a local socket, to this user alone. Thread-safe.
class StoreServer {
 public:
  // A launcher's store serves programs that take turns at being a rank. Each rank 0 has its own.
  enum class Owner : std::uint8_t { launcher, rank_zero };

  StoreServer(int ranks, const std::string& name, Owner owner);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

  // Also serves whoever has the token, over TCP. Returns the port. Call it once at the most.
  int listen(const os::Endpoint& where, const std::string& token);

  // Waits until nobody is in the middle of a join, but no longer than this.
  void wait_until_idle(std::chrono::duration<double> limit) const;

  // Says that a rank's process has ended, so that nobody waits for it to join.
  void mark_ended(int rank);

  // Makes room for one more rank, with the next number.
  void add_rank();

  // The peer because of which a rank says that it has failed.
  [[nodiscard]] std::optional<int> culprit_of(int rank) const;
  void forget_culprits();

  // Why a rank says that its own hardware is faulty.
  [[nodiscard]] std::optional<std::string> fault_of(int rank) const;

  struct Call {
    std::uint64_t caller;  // A connection, which makes one call at a time.
    int rank;
    std::string text;  // Empty if the connection has closed.
  };

  // Until this, calls are refused. `notify` runs on the store's thread when there is one to take.
  void allow_calls(std::function<void()> notify);
  [[nodiscard]] std::optional<Call> take_call();
  void answer(std::uint64_t caller, std::string text);

  // The backend that a rank has last joined with, unless that is cpu. Else empty.
  [[nodiscard]] std::string backend() const;

  struct Heartbeat {
    std::chrono::steady_clock::time_point time;
    std::string activity;  // Empty if the rank has nothing pending.
    std::string backend;   // Of the Env that has.
  };
  [[nodiscard]] std::optional<Heartbeat> latest_heartbeat(int rank) const;
  [[nodiscard]] std::chrono::steady_clock::time_point latest_progress() const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace lockstep::detail
