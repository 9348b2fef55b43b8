// What Linux knows of the host's memory, its InfiniBand ports and its GPU driver's complaints.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>

#include "health/findings.hpp"

namespace lockstep::cli {

// What cannot be read is left empty.
struct HostRecord {
  struct Port {
    bool is_active;
    std::int64_t times_down;
  };
  struct Xid {
    std::string pci_address;  // Without its function.
    int number;
    std::string message;
  };

  std::optional<std::int64_t> uncorrected_errors;
  std::map<std::string, Port> ports;
  std::optional<std::map<std::uint64_t, Xid>> xids;  // By their numbers in the kernel's log.
};

[[nodiscard]] HostRecord read_host();

// As it was when the host started.
[[nodiscard]] inline HostRecord fresh_host() {
  return {0, {}, std::map<std::uint64_t, HostRecord::Xid>()};
}

// Only what has changed is a fault, and an Xid only on one of the `used` devices.
[[nodiscard]] Findings examine_host(const HostRecord& before, const HostRecord& now,
                                    const std::set<std::string>& used);

}  // namespace lockstep::cli
