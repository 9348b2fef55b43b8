// A backend's devices, and their health.
#pragma once

#include <cstdint>
#include <optional>
#include <set>

#include "health/findings.hpp"

namespace lockstep::cli {

struct DeviceRecord {
  int index;
  std::string
      identity;  // Its PCI address if it has one, since numbers shift when a device is lost.
  bool is_accelerator;
  std::optional<int> numa_node;
  std::optional<bool> is_lost;
  std::optional<std::int64_t> uncorrected_errors;
  std::string detail;
};

struct DeviceList {
  std::string backend;
  std::vector<DeviceRecord> devices;
  std::string obstacle;       // Why there are none.
  std::optional<int> chosen;  // By the `device` setting.
};

// Of the backend that the settings choose, unless one is named. It opens no device.
[[nodiscard]] DeviceList list_devices(const std::string& backend = "");

// Judges those that `used` names, by what has changed between the lists, and tests each.
[[nodiscard]] Findings examine_devices(const DeviceList& before, const DeviceList& now,
                                       const std::set<std::string>& used);

// The test itself, which `lockstep doctor --test-here` reaches. Returns an exit status.
[[nodiscard]] int test_device_here(const std::string& backend, int index);

}  // namespace lockstep::cli
