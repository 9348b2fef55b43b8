// A rank's side of the store.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include <lockstep/plugin/abi.h>
#include <lockstep/settings.hpp>

namespace lockstep::detail {

// One join. Its calls throw plugin::Error, so that a plugin can use them through the ABI.
class StoreClient {
 public:
  explicit StoreClient(const Settings& settings);
  StoreClient(const StoreClient&) = delete;
  StoreClient& operator=(const StoreClient&) = delete;
  ~StoreClient();

  void put(std::string_view key, std::string_view value);

  // The result lasts until the next get.
  [[nodiscard]] const std::string& get(int rank, std::string_view key);

  [[nodiscard]] lks_store table();

  // Tells the launcher that this rank has failed only because another has, if it can be reached.
  static void blame(const Settings& settings, int culprit) noexcept;

 private:
  class Connection;

  const Settings& settings_;
  std::unique_ptr<Connection> connection_;  // Null in a job of one rank.
  std::map<std::string, std::string, std::less<>> own_;
  std::string value_;
};

}  // namespace lockstep::detail
