// The store through which the ranks of a job find each other. It may change at any time.
#pragma once

#include <memory>
#include <optional>
#include <string>

namespace lockstep::detail {

// The variable that gives a rank the store's address.
inline constexpr const char* kStoreVariable = "LOCKSTEP_STORE";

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

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace lockstep::detail
