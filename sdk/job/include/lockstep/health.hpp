// What is known of a device beyond its description: its health, and its place in the host.
//
// Thread safety: any thread may call these.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <lockstep/runtime.hpp>

namespace lockstep {

struct Health {
  // Whether it has fallen off the bus, or needs a reset. Empty, like the next, if that is unknown.
  std::optional<bool> lost;
  std::optional<std::int64_t> uncorrected_errors;  // In its memory, since the driver was loaded.
  std::string detail;                              // Why it is lost, or something is unknown.
};

// It does not use the device, so it also works after an error that has lost it.
[[nodiscard]] Health health(const Runtime& runtime);

// The NUMA node that the device is attached to. Nothing for the CPU, or if Linux knows of none.
[[nodiscard]] std::optional<int> numa_node(const Runtime& runtime);

}  // namespace lockstep
