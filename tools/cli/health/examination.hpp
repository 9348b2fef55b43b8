// The whole health check.
#pragma once

#include "health/devices.hpp"
#include "health/host.hpp"

namespace lockstep::cli {

// What a later examination compares with.
struct Baseline {
  DeviceList devices;
  HostRecord host;
};

// `used` has the identities of the job's devices, and `command` is a site's own check, or empty.
[[nodiscard]] Findings examine(const Baseline& baseline, const std::set<std::string>& used,
                               const std::string& command);

[[nodiscard]] bool has_fault(const Findings& findings);
[[nodiscard]] std::string describe(const Finding& finding);

}  // namespace lockstep::cli
