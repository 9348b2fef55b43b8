// A rank's side of the store.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <lockstep/plugin/abi.h>
#include <lockstep/rendezvous/network.hpp>
#include <lockstep/rendezvous/rendezvous.hpp>
#include <lockstep/settings.hpp>

namespace lockstep::detail {

// One join. Its calls throw plugin::Error, so that a plugin can use them through the ABI.
class StoreClient {
 public:
  // With `members`, which are ranks of the job, it is a join of that group. Ranks are then counted
  // within it. Joins of different generations never meet.
  StoreClient(Settings job, std::shared_ptr<const Rendezvous> rendezvous,
              std::vector<int> members = {}, int generation = 0);
  StoreClient(const StoreClient&) = delete;
  StoreClient& operator=(const StoreClient&) = delete;
  ~StoreClient();

  // Those of the job, but with this rank's place in the group.
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  [[nodiscard]] const std::shared_ptr<const Rendezvous>& rendezvous() const { return rendezvous_; }

  // Between this rank and the store.
  [[nodiscard]] Ends ends() const;

  void put(std::string_view key, std::string_view value);

  // The result lasts until the next get.
  [[nodiscard]] const std::string& get(int rank, std::string_view key);

  // What each rank has for a key.
  [[nodiscard]] std::vector<std::string> exchange(std::string_view key, std::string_view own);

  [[nodiscard]] lks_store table();

  // Tells the launcher that this rank has failed only because another has, if it can be reached.
  static void blame(const Rendezvous& rendezvous, int culprit) noexcept;

  // Likewise, whether instructions have completed since the last time, and what is pending.
  static void heartbeat(const Rendezvous& rendezvous, const std::string& backend, bool has_got_on,
                        const std::string& activity) noexcept;

  // Likewise, that this rank's own hardware is faulty.
  static void report_fault(const Rendezvous& rendezvous, const std::string& cause) noexcept;

 private:
  friend class LauncherClient;
  class Connection;

  [[nodiscard]] bool join(std::string& obstacle);
  [[nodiscard]] int in_job(int rank) const { return members_.empty() ? rank : members_[rank]; }

  Settings settings_;
  const std::shared_ptr<const Rendezvous> rendezvous_;
  const std::vector<int> members_;
  const int generation_;
  std::unique_ptr<Connection> connection_;  // Null in a job of one rank.
  std::map<std::string, std::string, std::less<>> own_;
  std::string value_;
};

// Makes calls that the launcher itself answers, one at a time. It throws plugin::Error.
class LauncherClient {
 public:
  LauncherClient(const Rendezvous& rendezvous, std::chrono::duration<double> timeout);
  LauncherClient(const LauncherClient&) = delete;
  LauncherClient& operator=(const LauncherClient&) = delete;
  ~LauncherClient();

  [[nodiscard]] std::string call(std::string text);

 private:
  const int rank_;
  std::unique_ptr<StoreClient::Connection> connection_;
};

}  // namespace lockstep::detail
